"""How long to pause before trying again."""

import random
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
