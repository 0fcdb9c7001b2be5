import threading

import pytest

from headrace.errors import FetchFailed
from headrace.sources.landing.fetchers import Fetched, FetcherPool, FetchTask
from headrace.sources.landing.handover import HandoverQueue
from support.processes import wait_until


class Fatal(BaseException):
    pass


def pool_of(fetchers, batches=1, size=100):
    return FetcherPool(fetchers, HandoverQueue(batches, size))


def task(name, count=1, size=1, before=lambda: None):
    def read():
        before()
        for number in range(count):
            yield Fetched(f"{name}{number}", size, is_last=number == count - 1)

    return FetchTask(name, read)


def state_of(pool):
    threads = [thread for thread in threading.enumerate() if thread.name.startswith("fetcher-")]
    return len(pool.fetchers), pool.queue.producer_states, pool.queue.batches, len(threads)


def test_order_is_kept_when_later_files_are_ready_first_and_fill_the_queue():
    pool = pool_of(3)
    slow = task("a", 2, before=lambda: wait_until(lambda: len(pool.queue.parked) == 2))

    with pool.fetching([slow, task("b", 3), task("c", 2), task("d")]) as items:
        assert list(items) == ["a0", "a1", "b0", "b1", "b2", "c0", "c1", "d0"]


def test_files_decode_in_parallel_and_idle_fetchers_go():
    pool, together = pool_of(3, batches=10), threading.Barrier(3, timeout=30)

    with pool.fetching([task(name, before=together.wait) for name in "abc"]) as items:
        wait_until(lambda: not pool.fetchers)
        assert list(items) == ["a0", "b0", "c0"]


def test_a_single_file_gets_a_single_fetcher_that_stays_within_the_buffer():
    pool = pool_of(4, batches=100, size=100)

    with pool.fetching([task("a", count=50, size=30)]) as items:
        wait_until(lambda: pool.queue.parked)
        assert (len(pool.fetchers), pool.queue.bytes) == (1, 90)
        assert max(pool.queue.bytes for _ in items) <= 100


def test_ten_thousand_lifecycles_leave_no_state():
    pool = pool_of(2)

    for _ in range(5000):
        with pool.fetching([task("a", 3), task("b", 3)]) as items:
            next(items)  # Leaving early wakes both fetchers, wherever they are.

    assert state_of(pool) == (0, 0, 0, 0)
    assert next(pool._numbers) == 10_000


def test_a_leftover_wakeup_drops_no_batch():
    pool = pool_of(1)
    pool.queue.wake_up(0)

    with pool.fetching([task("a", 3)]) as items:
        wait_until(lambda: pool.queue.parked)
        assert list(items) == ["a0", "a1", "a2"]
    assert state_of(pool) == (0, 0, 0, 0)


@pytest.mark.parametrize("shutdown", ["before", "after"])
@pytest.mark.parametrize("where", ["reading", "handing over"])
@pytest.mark.parametrize(
    "error", [ValueError("bad byte"), Fatal()], ids=["Exception", "BaseException"]
)
def test_a_failure_while_holding_a_batch_surfaces_and_leaves_no_state(error, where, shutdown):
    pool = pool_of(1)
    holding, may_fail = threading.Event(), threading.Event()

    def fail(*batch):
        holding.set()
        may_fail.wait()
        raise error

    def read():
        held = Fetched("held", 1, is_last=False)
        if where == "reading":
            fail()
        pool.queue.put = fail
        yield held

    def fetch():
        with pool.fetching([FetchTask("a.csv", read)]) as items:
            holding.wait()
            (fetcher,) = pool.fetchers
            if shutdown == "before":
                fetcher.shut_down()
            may_fail.set()
            fetcher.thread.join()
            if shutdown == "after":
                fetcher.shut_down()
                next(items)

    with pytest.raises((FetchFailed, Fatal)) as raised:
        fetch()

    if isinstance(error, Exception):
        assert (str(raised.value), raised.value.__cause__) == ("Cannot read a.csv: bad byte", error)
    else:
        assert raised.value is error
    assert state_of(pool) == (0, 0, 0, 0)


def test_a_failure_waits_its_turn_behind_earlier_files():
    pool, taken = pool_of(2, batches=10), []

    def fail():
        raise OSError("gone")

    slow = task("a", 2, before=lambda: wait_until(lambda: len(pool.fetchers) == 1))
    with (
        pytest.raises(FetchFailed, match="b: gone"),
        pool.fetching([slow, task("b", before=fail)]) as items,
    ):
        taken.extend(items)

    assert taken == ["a0", "a1"]


def test_a_failure_without_a_message_is_named_by_its_class():
    def fail():
        raise MemoryError

    with (
        pytest.raises(FetchFailed, match="Cannot read a: MemoryError"),
        pool_of(1).fetching([task("a", before=fail)]) as items,
    ):
        list(items)
