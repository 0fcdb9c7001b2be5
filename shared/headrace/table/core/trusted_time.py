"""The time by which a table forgets things, which a clock that leaps and comes back cannot move.

Nothing tells a leap forward from a month without writes. So a reading that is far from the last one
is only noted, and is believed once a later reading has borne it out.
"""

from dataclasses import dataclass

from headrace.options import DAY, HOUR

LEAP_MS = int(DAY * 1000)
_STORED_LAG_MS_MAX = int(HOUR * 1000)


@dataclass(frozen=True)
class TrustedTime:
    """The latest time that a table believes."""

    at_ms: int
    leap_ms: int | None = None  # The first reading after a leap that is not believed yet.

    def after(self, reading_ms: int) -> "TrustedTime":
        """Take in a reading of the clock."""
        if abs(reading_ms - self.at_ms) <= LEAP_MS:
            return TrustedTime(max(self.at_ms, reading_ms))
        leap_ms = self.leap_ms
        if leap_ms is not None and reading_ms < self.at_ms < leap_ms:
            return self  # The leap forward may have been a quiet time, and records must outlast it.
        if leap_ms is None or reading_ms < leap_ms or leap_ms < self.at_ms < reading_ms:
            return TrustedTime(self.at_ms, reading_ms)
        if reading_ms < leap_ms + LEAP_MS:
            return self
        return TrustedTime(leap_ms + LEAP_MS).after(reading_ms)

    def is_worth_storing_over(self, stored: "TrustedTime") -> bool:
        return self.leap_ms != stored.leap_ms or abs(self.at_ms - stored.at_ms) > _STORED_LAG_MS_MAX
