"""The bounded queue through which fetchers hand decoded batches to the one consumer.

Each file has a lane, and the consumer takes the lanes in order. Producers' ids are never reused, so
the queue keeps state only for one that is parked or has a wake-up pending, until it is released.
"""

import threading
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Generic, TypeVar

Item = TypeVar("Item")


@dataclass
class _Producer:
    """What the queue knows of a producer that is parked, or is to be woken."""

    has_wakeup: bool = False
    is_parked: bool = False
    is_released: bool = False


class HandoverQueue(Generic[Item]):
    """A queue with a lane for each file, bounded by its batches and by their bytes."""

    def __init__(self, batches_max: int, bytes_max: int) -> None:
        self._batches_max, self._bytes_max = batches_max, bytes_max
        # All producers wait on one condition, so there is no wait list for one that left to clog.
        self._changed = threading.Condition()
        self._lanes: dict[int, deque[tuple[Item, int]]] = {}
        self._wanted_lane = 0
        self._producers: dict[int, _Producer] = {}
        self._available: Future[None] = Future()
        self.batches = self.bytes = 0

    @property
    def producer_states(self) -> int:
        return len(self._producers)

    @property
    def parked(self) -> set[int]:
        with self._changed:
            return {number for number, state in self._producers.items() if state.is_parked}

    def put(self, producer: int, item: Item, size: int = 0, lane: int = 0) -> bool:
        """Wait for room. Return False, leaving the item with its producer, if woken instead."""
        with self._changed:
            if not self._has_room(size, lane) and not self._park(producer, size, lane):
                return False
            self._lanes.setdefault(lane, deque()).append((item, size))
            self.batches, self.bytes = self.batches + 1, self.bytes + size
            if lane == self._wanted_lane:
                self.notify_available()
            return True

    def poll(self, lane: int = 0) -> Item | None:
        """Take a lane's next item. If there is none, `availability` says when to ask again."""
        with self._changed:
            self._wanted_lane = lane
            self._changed.notify_all()
            if lane not in self._lanes:
                if self._available.done():
                    self._available = Future()
                return None
            item, size = self._lanes[lane].popleft()
            if not self._lanes[lane]:
                del self._lanes[lane]
            self.batches, self.bytes = self.batches - 1, self.bytes - size
            return item

    def availability(self) -> Future[None]:
        with self._changed:
            return self._available

    def notify_available(self) -> None:
        with self._changed:
            if not self._available.done():
                self._available.set_result(None)

    def wake_up(self, producer: int) -> None:
        """Make a producer's `put` return False instead of waiting, now or when it next would."""
        with self._changed:
            self._producers.setdefault(producer, _Producer()).has_wakeup = True
            self._changed.notify_all()

    def release_producer(self, producer: int) -> None:
        with self._changed:
            if state := self._producers.get(producer):
                state.is_released = True
                # One that is still inside `put` must stay within reach of a wake-up.
                if not state.is_parked:
                    del self._producers[producer]

    def clear(self) -> None:
        with self._changed:
            self._lanes.clear()
            self.batches = self.bytes = 0
            self._changed.notify_all()

    def _has_room(self, size: int, lane: int) -> bool:
        # The consumer waits for its own lane, so later files that fill the queue cannot bar it.
        if not self._lanes or (lane == self._wanted_lane and lane not in self._lanes):
            return True
        return self.batches < self._batches_max and self.bytes + size <= self._bytes_max

    def _park(self, producer: int, size: int, lane: int) -> bool:
        state = self._producers.setdefault(producer, _Producer())
        state.is_parked = True
        try:
            self._changed.wait_for(lambda: state.has_wakeup or self._has_room(size, lane))
            if state.has_wakeup:
                state.has_wakeup = False
                return False
            return True
        finally:
            state.is_parked = False
            if state.is_released or not state.has_wakeup:
                del self._producers[producer]
