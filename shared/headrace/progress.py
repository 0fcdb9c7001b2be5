"""A sign of life from a reader that cannot pause, so that no worker takes it for hung."""

import time


class Progress:
    """When some long step in this process last got on, by the monotonic clock."""

    def __init__(self) -> None:
        self.noted_at = float("-inf")

    def note(self) -> None:
        self.noted_at = time.monotonic()


READING = Progress()
