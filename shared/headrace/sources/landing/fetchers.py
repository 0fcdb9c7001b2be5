"""Threads that decode files in parallel. They exist only while there are files to take."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

from headrace.errors import FetchFailed
from headrace.sources.landing.handover import HandoverQueue

Item = TypeVar("Item")


@dataclass(frozen=True)
class Fetched(Generic[Item]):
    """A decoded part of a file, with the bytes that it holds."""

    item: Item
    size: int
    is_last: bool  # Of its file.


@dataclass(frozen=True)
class FetchTask(Generic[Item]):
    """A file to decode, and the function that decodes it."""

    file: str
    read: Callable[[], Iterable[Fetched[Item]]]


class Fetcher(Generic[Item]):
    """A thread that takes tasks from its pool until none is left."""

    def __init__(self, number: int, pool: "FetcherPool[Item]") -> None:
        self.number, self._pool = number, pool
        self._lock = threading.Lock()
        self._running: tuple[int, FetchTask[Item]] | None = None
        self._is_shut_down = False
        self.thread = threading.Thread(target=self._run, name=f"fetcher-{number}", daemon=True)

    def shut_down(self) -> None:
        with self._lock:
            self._is_shut_down = True
            # Waking one that has no task would make state in the queue that nothing releases.
            if self._running is not None:
                self._pool.queue.wake_up(self.number)

    def _run(self) -> None:
        try:
            while running := self._take_task():
                self._fetch(*running)
        finally:
            with self._lock:
                self._running = None
            self._pool.queue.release_producer(self.number)
            self._pool.retire(self)

    def _take_task(self) -> tuple[int, FetchTask[Item]] | None:
        with self._lock:
            self._running = None if self._is_shut_down else self._pool.next_task()
            return self._running

    def _fetch(self, lane: int, task: FetchTask[Item]) -> None:
        try:
            for fetched in task.read():
                # A wake-up alone is no reason to drop a batch: the consumer would wait for ever.
                while not (self._is_shut_down or self._hand_over(fetched, lane)):
                    pass
                if self._is_shut_down or fetched.is_last:
                    return
            raise EOFError("its reader stopped before the last batch")
        except Exception as error:
            failure = FetchFailed(f"Cannot read {task.file}: {str(error) or type(error).__name__}")
            failure.__cause__ = error
            self._pool.fail(lane, failure)
        except BaseException as error:
            self._pool.fail(lane, error)

    def _hand_over(self, fetched: Fetched[Item], lane: int) -> bool:
        return self._pool.queue.put(self.number, fetched, fetched.size, lane)


class FetcherPool(Generic[Item]):
    """The fetchers of one loader. They take files in order, so the next one always has one."""

    def __init__(self, fetchers_max: int, queue: HandoverQueue[Fetched[Item]]) -> None:
        self.queue, self._fetchers_max = queue, fetchers_max
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._tasks: deque[tuple[int, FetchTask[Item]]] = deque()
        self._failures: dict[int, BaseException] = {}
        self.fetchers: set[Fetcher[Item]] = set()

    @contextmanager
    def fetching(self, tasks: Iterable[FetchTask[Item]]) -> Iterator[Iterator[Item]]:
        """Yield the tasks' items in order. A failure surfaces in its turn, or else on leaving."""
        self._tasks, self._failures = deque(enumerate(tasks)), {}
        lanes = len(self._tasks)
        started = [
            Fetcher(next(self._numbers), self) for _ in range(min(lanes, self._fetchers_max))
        ]
        self.fetchers.update(started)
        try:
            for fetcher in started:
                fetcher.thread.start()
            yield self._in_order(lanes)
        finally:
            for fetcher in started:
                fetcher.shut_down()
            for fetcher in started:
                if fetcher.thread.ident is not None:
                    fetcher.thread.join()
            self._tasks.clear()
            self.queue.clear()
        if self._failures:
            raise self._failures[min(self._failures)]

    def next_task(self) -> tuple[int, FetchTask[Item]] | None:
        with self._lock:
            return self._tasks.popleft() if self._tasks and not self._failures else None

    def fail(self, lane: int, error: BaseException) -> None:
        with self._lock:
            self._failures[lane] = error
        self.queue.notify_available()

    def retire(self, fetcher: Fetcher[Item]) -> None:
        with self._lock:
            self.fetchers.discard(fetcher)

    def _in_order(self, lanes: int) -> Iterator[Item]:
        for lane in range(lanes):
            while True:
                fetched = self._take(lane)
                yield fetched.item
                if fetched.is_last:
                    break

    def _take(self, lane: int) -> Fetched[Item]:
        while (fetched := self.queue.poll(lane)) is None:
            if lane in self._failures:
                # Its fetcher may have handed over a batch between that poll and its failure.
                if (fetched := self.queue.poll(lane)) is None:
                    raise self._failures[lane]
                break
            self.queue.availability().result()
        return fetched
