"""A subscription's memory: Arrow bytes that are being scanned, are buffered, or await their ack."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Quota:
    """The bytes that a subscription's undelivered events may take. Threads may share it."""

    def __init__(self, size: int) -> None:
        self.size, self.used = size, 0
        self._lock = threading.Lock()

    @property
    def free(self) -> int:
        return self.size - self.used

    @contextmanager
    def reserving(self, size: int) -> Iterator[Callable[[int], None]]:
        """Yield a function that keeps some of the bytes. The rest is refunded on every way out."""
        with self._lock:
            if size > self.free:
                raise ValueError(f"{size} bytes cannot be reserved, with {self.free} free.")
            self.used += size

        def keep(part: int) -> None:
            nonlocal size
            if part > size:
                raise ValueError(f"{part} bytes cannot be kept, with {size} reserved.")
            size -= part

        try:
            yield keep
        finally:
            self.refund(size)

    def refund(self, size: int) -> None:
        with self._lock:
            self.used -= size
