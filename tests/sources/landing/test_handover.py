import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from headrace.sources.landing.handover import HandoverQueue
from support.processes import wait_until

A, B = 1, 2


@pytest.fixture
def queue():
    return HandoverQueue(batches_max=1, bytes_max=100)


@pytest.fixture
def park(queue):
    """Start a `put`, and return its future once it is parked."""
    with ThreadPoolExecutor(4) as pool:

        def start(producer, item, into=queue, **placing):
            putting = pool.submit(into.put, producer, item, **placing)
            wait_until(lambda: producer in into.parked)
            return putting

        yield start
        for producer in queue.parked:
            queue.wake_up(producer)


def test_a_wakeup_is_sticky_and_is_used_up_only_by_a_full_queue(queue, park):
    queue.wake_up(A)

    assert queue.put(A, "first") is True
    assert queue.put(A, "second") is False
    third = park(A, "third")

    assert (queue.poll(), third.result(), queue.poll(), queue.poll()) == (
        "first",
        True,
        "third",
        None,
    )


def test_a_put_with_room_makes_no_state(queue):
    queue.put(A, "item")

    assert queue.producer_states == 0


def test_a_large_id_makes_one_state_and_release_is_idempotent_and_private(queue):
    queue.wake_up(10**9)
    assert queue.producer_states == 1
    queue.wake_up(B)

    queue.release_producer(10**9)
    queue.release_producer(10**9)

    assert queue.producer_states == 1
    assert (queue.put(B, "fills"), queue.put(B, "is still woken")) == (True, False)


@pytest.mark.parametrize("ending", ["room", "wake-up"])
def test_release_while_parked_strands_nobody(queue, park, ending):
    queue.put(A, "fills")
    parked = park(A, "waits")

    queue.release_producer(A)
    queue.poll() if ending == "room" else queue.wake_up(A)

    assert (parked.result(), queue.producer_states) == (ending == "room", 0)


@pytest.mark.parametrize("signal", ["room", "wake-up"])
def test_release_while_signalled_and_not_yet_running_strands_nobody(queue, park, signal):
    queue.put(A, "fills")
    parked = park(A, "waits")

    with queue._changed:  # The producer cannot run until this is given up.
        queue.poll() if signal == "room" else queue.wake_up(A)
        queue.release_producer(A)

    assert (parked.result(), queue.producer_states) == (signal == "room", 0)


def test_a_waiter_that_an_exception_removes_swallows_no_signal(queue, park, monkeypatch):
    queue.put(A, "fills")

    def interrupt(*timeout):
        raise KeyboardInterrupt

    with monkeypatch.context() as patched:
        patched.setattr(queue._changed, "wait", interrupt)
        with pytest.raises(KeyboardInterrupt):
            queue.put(A, "never")
    assert queue.producer_states == 0
    parked = park(B, "waits")

    assert (queue.poll(), parked.result(), queue.poll()) == ("fills", True, "waits")


def test_waking_one_of_two_waiters_leaves_the_next_room_to_the_other(queue, park):
    queue.put(A, "fills")
    first, second = park(A, "a"), park(B, "b")

    queue.wake_up(A)
    queue.poll()

    assert (first.result(), second.result(), queue.poll()) == (False, True, "b")


def test_bytes_are_bounded_but_one_oversized_batch_may_enter_an_empty_queue(park):
    queue = HandoverQueue(batches_max=10, bytes_max=100)
    assert queue.put(A, "huge", size=500)
    small = park(A, "small", into=queue, size=60)

    assert (queue.poll(), small.result(), queue.put(A, "fits", size=40)) == ("huge", True, True)
    over = park(A, "over", into=queue, size=1)
    assert queue.bytes == 100
    assert (queue.poll(), over.result(), queue.bytes) == ("small", True, 41)


def test_a_later_file_that_fills_the_queue_does_not_block_the_one_that_is_needed(queue, park):
    queue.put(B, "third file", lane=2)
    second = park(A, "second file", lane=1)

    assert queue.put(0, "first file", lane=0)
    assert queue.poll(0) == "first file"
    assert A in queue.parked
    assert queue.poll(1) is None
    assert (second.result(), queue.poll(1), queue.poll(2)) == (True, "second file", "third file")


def test_availability_completes_when_the_wanted_lane_has_a_batch():
    queue = HandoverQueue(batches_max=10, bytes_max=100)
    for _ in range(2):
        assert queue.poll() is None
        available = queue.availability()
        queue.put(B, "later", lane=1)
        assert not available.done()

        threading.Thread(target=queue.put, args=[A, "item"]).start()

        available.result()
        assert queue.poll() == "item"
