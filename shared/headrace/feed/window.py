"""The scan window: how far in commit time a scan may run ahead of the slowest table.

It brakes at once on the newest sample of the quota's use, and accelerates slowly on all of them.
"""

from collections import deque
from collections.abc import Iterable

FIRST_SECONDS, LEAST_SECONDS, MOST_SECONDS = 5.0, 1.0, 1800.0

_SAMPLED_SECONDS = 30
_RISE_MIN = 0.02 + 1e-9
_RISE_SAMPLES_MIN = 4
_RISE_REST_SECONDS = 5
_GROWTH_REST_SECONDS = 30
_GROWTH_SAMPLES_MIN = 10
_GROWTH_SPAN_SECONDS_MIN = 24


class ScanWindow:
    """How far in commit time any table's scan may run ahead of the slowest table."""

    def __init__(self, now: float, interval: float = FIRST_SECONDS) -> None:
        self.interval = interval
        self._samples: deque[tuple[float, float]] = deque()
        self._changed_at = now
        self._eased_at: float | None = None

    def scan_max(self, positions: Iterable[float]) -> float:
        """`positions` are the commit times at which the tables that have work to do stand."""
        return min(positions) + self.interval

    def observe(self, usage: float, now: float) -> None:
        """Take a sample of the quota's use, from 0 to 1."""
        self._samples.append((now, usage))
        while self._samples[0][0] < now - _SAMPLED_SECONDS:
            self._samples.popleft()
        interval = min(max(self.interval * self._factor(usage, now), LEAST_SECONDS), MOST_SECONDS)
        if interval != self.interval:
            self.interval, self._changed_at = interval, now

    def _factor(self, latest: float, now: float) -> float:
        if latest > 0.9:
            return 1 / 4
        if latest > 0.7:
            return 1 / 2
        (oldest_at, oldest), count = self._samples[0], len(self._samples)
        is_rising = count >= _RISE_SAMPLES_MIN and latest - oldest > _RISE_MIN
        is_rested = self._eased_at is None or now - self._eased_at >= _RISE_REST_SECONDS
        if latest > 0.3 and is_rising and is_rested:
            self._eased_at = now
            return 0.9
        if (
            now - self._changed_at < _GROWTH_REST_SECONDS
            or count < _GROWTH_SAMPLES_MIN
            or now - oldest_at < _GROWTH_SPAN_SECONDS_MIN
        ):
            return 1
        # The average is never above the maximum, so this tests both.
        highest = max(usage for _, usage in self._samples)
        return 1.5 if highest < 0.1 else 1.25 if highest < 0.2 else 1
