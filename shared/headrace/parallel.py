"""Dividing work up, and threads for what releases the GIL: Parquet, hashing and storage calls."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

THREADS_MAX = 8
CORES = min(
    THREADS_MAX,
    len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1,
)


def map_in_threads(
    work: Callable[[Item], Result], items: Sequence[Item], threads: int = THREADS_MAX
) -> list[Result]:
    """Return `work(item)` for each item, in order."""
    with meanwhile(work, items, threads if min(len(items), threads) > 1 else 0) as results:
        pass
    return results


@contextmanager
def meanwhile(
    work: Callable[[Item], Result], items: Sequence[Item], threads: int
) -> Iterator[list[Result]]:
    """Work on the items in threads during the block. The list has their results once it ends."""
    results: list[Result] = []
    with ExitStack() as stack:
        coming: Iterator[Result] = map(work, items)
        if threads and items:
            # A pool per call costs microseconds, and lets calls nest without deadlock.
            pool = ThreadPoolExecutor(min(len(items), threads), thread_name_prefix="headrace")
            stack.callback(pool.shutdown, cancel_futures=True)
            try:
                coming = pool.map(work, items)
            except RuntimeError as error:
                if "interpreter shutdown" not in str(error):  # A last write needs no threads.
                    raise
        yield results
        results += coming


def gather(
    items: Iterable[Item],
    size_of: Callable[[Item], int],
    bytes_max: int,
    is_last: Callable[[Item], bool] = lambda item: False,
) -> Iterator[list[Item]]:
    """Yield the items in lists, each of which ends once it has passed a size."""
    group: list[Item] = []
    size = 0
    for item in items:
        group.append(item)
        size += size_of(item)
        if size >= bytes_max or is_last(item):
            yield group
            group, size = [], 0
    if group:
        yield group


def one_ahead(items: Iterator[Item]) -> Generator[Item, None, None]:
    """Yield the items, making the next in a thread while the caller works on this one."""
    with ThreadPoolExecutor(1, thread_name_prefix="headrace") as pool:
        coming: Future[list[Item]] = pool.submit(list, islice(items, 1))
        while ready := coming.result():
            coming = pool.submit(list, islice(items, 1))
            yield ready.pop()
