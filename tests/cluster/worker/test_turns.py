"""A group's jobs: a long one makes way for other tables, and a table has one at a time."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery.exceptions import SoftTimeLimitExceeded

from headrace.cluster.core import names
from headrace.cluster.core.transport.wakeups import Failed, Wakeups, publisher
from headrace.cluster.worker.turns import Turn, Turns
from headrace.progress import READING
from support.processes import wait_until

QUEUE = names.group_queue(0)


class Worker:
    def __init__(self, server):
        self.redis, self.failures, self.gate = server.client, [], threading.Event()
        self.wakeups = Wakeups(publisher(server.url), server.client)
        self.turns = Turns(self.wakeups, QUEUE, self.report, self.report)

    def report(self, *failure):
        self.failures.append(failure)

    def load(self, table, outcome="loaded", **keywords):
        """Run a job that lasts until the gate opens."""
        job = lambda turn: self.gate.wait(60) and outcome  # noqa: E731
        return self.turns.run((names.LOAD, (table,)), job, **keywords)


@pytest.fixture
def worker(redis_server):
    yield (worker := Worker(redis_server))
    worker.gate.set()


def pausing(turn):
    wait_until(lambda: turn.should_pause(60))
    return "paused"


def test_another_tables_task_runs_during_a_long_job_and_the_tables_own_comes_after(worker):
    worker.wakeups.send(names.DRAIN, QUEUE, "small")

    assert worker.load("large", Failed("No room.")) == "goes on in the background"
    assert worker.turns.run((names.DRAIN, ("small",)), lambda turn: "drained") == "drained"
    assert worker.turns.run((names.POLL, ("large",)), pytest.fail) == f"waits for {names.LOAD}"

    worker.gate.set()
    assert wait_until(lambda: worker.failures) == [(names.LOAD, ("large",), "No room.")]
    assert (names.POLL, "large") in worker.wakeups.waiting(QUEUE)


def test_a_tables_own_push_makes_its_load_pause(worker):
    worker.wakeups.send(names.DRAIN, QUEUE, "large")

    assert worker.turns.run((names.LOAD, ("large",)), pausing) == "paused"


def test_a_load_that_queues_its_rest_lets_the_push_that_it_held_up_go_first(worker):
    def load(turn):
        pausing(turn)
        worker.wakeups.send(names.LOAD, QUEUE, "large")

    worker.wakeups.send(names.POLL, QUEUE, "small")
    assert worker.turns.run((names.LOAD, ("large",)), load) == "goes on in the background"
    worker.turns.run((names.DRAIN, ("large",)), pytest.fail)
    wait_until(lambda: (names.DRAIN, "large") in worker.wakeups.waiting(QUEUE))
    worker.redis.delete(QUEUE)

    assert worker.turns.run((names.LOAD, ("large",)), pytest.fail) == f"waits for {names.DRAIN}"
    assert worker.wakeups.waiting(QUEUE) == [(names.LOAD, "large")]
    assert worker.turns.run((names.DRAIN, ("large",)), lambda turn: "drained") == "drained"
    assert worker.turns.run((names.LOAD, ("large",)), lambda turn: "loaded") == "loaded"


def test_a_job_that_runs_out_of_time_is_noted_and_reported_and_ends_the_worker(worker, monkeypatch):
    monkeypatch.setattr("headrace.cluster.worker.turns.TASK_SECONDS_MAX", 0)
    monkeypatch.setattr("os._exit", worker.report)
    worker.wakeups.send(names.DRAIN, QUEUE, "small")

    worker.load("large")

    failure = names.LOAD, ("large",), "headrace.load ran out of time, so the worker starts afresh."
    wait_until(lambda: worker.failures == [failure, failure, (1,)])


def test_a_job_has_more_time_while_its_reader_gets_on(worker, monkeypatch):
    class Reading:
        looks = 0

        @property
        def noted_at(self):
            self.looks += 1
            return time.monotonic() + 2 if self.looks == 1 else 0

    monkeypatch.setattr("headrace.cluster.worker.turns.TASK_SECONDS_MAX", 0)
    monkeypatch.setattr("headrace.cluster.worker.turns.READING", reading := Reading())
    monkeypatch.setattr("os._exit", worker.report)
    worker.wakeups.send(names.DRAIN, QUEUE, "small")

    worker.load("large")

    wait_until(lambda: (1,) in worker.failures)
    assert reading.looks == 2


def test_a_job_has_its_turn_renewed_once_after_a_slow_reading(monkeypatch):
    turn = Turn((names.LOAD, ("large",)), started=time.monotonic() - 100, is_wanted=True)
    assert turn.should_pause(60)

    monkeypatch.setattr(READING, "noted_at", time.monotonic() - 1)

    assert not turn.should_pause(60)
    turn.renewed -= 61
    READING.note()
    assert turn.should_pause(60)


def test_with_two_jobs_in_the_background_a_third_pauses_instead(worker):
    worker.wakeups.send(names.DRAIN, QUEUE, "small")

    assert {worker.load("a"), worker.load("b")} == {"goes on in the background"}
    assert worker.turns.run((names.LOAD, ("c",)), pausing) == "paused"


def test_a_job_that_may_crash_the_worker_runs_alone(worker):
    worker.wakeups.send(names.DRAIN, QUEUE, "small")
    order = []
    worker.turns.run((names.LOAD, ("sound",)), lambda turn: order.append(pausing(turn)))

    def suspect(turn):
        order.append("suspect")
        return pausing(turn)

    assert worker.turns.run((names.LOAD, ("other",)), suspect, lambda: True) == "paused"
    assert order == ["paused", "suspect"]


def test_a_worker_that_stops_lets_its_jobs_end_first(worker):
    with ThreadPoolExecutor(1) as pool:
        job = lambda turn: worker.gate.set() or pausing(turn)  # noqa: E731
        outcome = pool.submit(worker.turns.run, (names.LOAD, ("t",)), job)
        assert worker.gate.wait(60)

        worker.turns.stop()

        assert outcome.result(60) == "paused"


def test_a_task_is_in_its_queue_once_however_long_it_waits_and_is_sent_again_if_lost(worker):
    def send_once_the_mark_has_lapsed():
        for mark in worker.redis.keys("headrace:queued:*"):
            worker.redis.delete(mark)
        for table in ("a", "b"):
            worker.wakeups.send(names.DRAIN, QUEUE, table)
        return sorted(worker.wakeups.waiting(QUEUE))

    both = [(names.DRAIN, "a"), (names.DRAIN, "b")]
    assert [send_once_the_mark_has_lapsed() for _ in range(3)] == [both] * 3
    worker.redis.rpop(QUEUE)
    assert send_once_the_mark_has_lapsed() == both


@pytest.mark.parametrize("error", [SoftTimeLimitExceeded, RuntimeError])
def test_a_worker_that_cannot_start_a_jobs_thread_starts_afresh(worker, monkeypatch, error):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(ThreadPoolExecutor, "submit", fail)
    monkeypatch.setattr("os._exit", sys.exit)

    with pytest.raises(SystemExit, match="1"):
        worker.load("large")
