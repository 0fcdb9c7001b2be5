"""A subscription's clock."""

import time
from collections.abc import Callable


class SteadyClock:
    """The time of day, except that it goes on when that is set back.

    Changes wait for their time to come, so they would otherwise be held up for as long.
    """

    def __init__(self, time_of_day: Callable[[], float]) -> None:
        self.time_of_day = time_of_day
        self._shown, self._shown_at = time_of_day(), time.monotonic()

    def __call__(self) -> float:
        now, at = self.time_of_day(), time.monotonic()
        self._shown = now if now >= self._shown else self._shown + at - self._shown_at
        self._shown_at = at
        return self._shown
