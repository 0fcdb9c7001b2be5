"""Pausing: before another try, and between looks at the work of another process."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Backoff:
    """Pauses that grow with each failure, up to a limit."""

    first_seconds: float
    seconds_max: float
    growth: float = 2.0  # Each pause is this many times the last.
    jitter: float = 0.0  # The share of a pause that is left to chance, so that rivals drift apart.

    def seconds(self, failures: int) -> float:
        """Return the pause after this many failures in a row, counting from 1."""
        pause = min(self.seconds_max, self.first_seconds * self.growth ** min(failures - 1, 64))
        return pause * (1 - self.jitter * random.random())


def wait_while_moving(
    look: Callable[[], object], stalled_seconds: float, pause_seconds: float = 0.05
) -> bool:
    """Look until nothing is left. Return False instead once what is left has stalled."""
    last, moved_at = None, time.monotonic()
    while left := look():
        if left != last:
            last, moved_at = left, time.monotonic()
        elif time.monotonic() > moved_at + stalled_seconds:
            return False
        time.sleep(pause_seconds)
    return True
