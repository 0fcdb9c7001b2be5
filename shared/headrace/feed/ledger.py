"""One table's account in a subscription: what is sent, what is acknowledged, and what is stored."""

import threading
from collections import deque
from dataclasses import dataclass
from typing import Any

from headrace.storage.storage import Storage
from headrace.table.core.subscriptions import (
    FeedPosition,
    Subscribed,
    is_subscribed,
    write_subscription,
)


@dataclass(eq=False)
class Delivery:
    """A batch that the consumer has been given, and the position after it."""

    after: FeedPosition
    size: int = 0
    is_acknowledged: bool = False


class Ledger:
    """The batches of one table that await their ack, and its position. Threads may share it."""

    def __init__(self, storage: Storage, name: str | None, start: FeedPosition) -> None:
        self._storage, self._name = storage, name
        self._lock, self._storing = threading.Lock(), threading.Lock()
        self._owed: deque[Delivery] = deque()
        self.position = start  # All before it is acknowledged.
        self._stored: Subscribed | None = None

    def send(self, owed: Delivery) -> None:
        with self._lock:
            self._owed.append(owed)

    def pass_over(self, after: FeedPosition) -> None:
        """Note a stretch that has no events."""
        with self._lock:
            if self._owed:
                self._owed[-1].after = after
            else:
                self.position = after

    def acknowledge(self, owed: Delivery) -> int:
        """Return the bytes that it frees. A schema change counts as taken once later rows are."""
        with self._lock:
            if owed.is_acknowledged:
                return 0
            owed.is_acknowledged = True
            for earlier in self._owed:
                if earlier is owed:
                    break
                earlier.is_acknowledged |= earlier.size == 0
            while self._owed and self._owed[0].is_acknowledged:
                self.position = self._owed.popleft().after
            return owed.size

    def store(self, **status: Any) -> None:
        if self._name is not None:
            with self._storing:
                subscribed = Subscribed(position=self.position, **status)
                # One that has been dropped, or whose table has gone, is not made again.
                if subscribed != self._stored and (
                    self._stored is None or is_subscribed(self._storage, self._name)
                ):
                    write_subscription(self._storage, self._name, subscribed)
                    self._stored = subscribed
