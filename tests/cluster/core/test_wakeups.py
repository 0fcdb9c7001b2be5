import json
import time
from dataclasses import replace
from itertools import product
from types import SimpleNamespace
from unittest import mock

import fakeredis
import pytest
from celery import Celery

from headrace import InvalidUsage, ServiceError, StorageError, Table
from headrace.cluster.core import names
from headrace.cluster.core.agenda import Agenda
from headrace.cluster.core.fills import RedisFillStore
from headrace.cluster.core.registry import Registration, Registry
from headrace.cluster.core.routing import Routing, follow_routing
from headrace.cluster.core.transport.connection import check_redis
from headrace.cluster.core.transport.wakeups import Wakeups, publisher
from headrace.cluster.worker.deaths import Deaths
from headrace.cluster.worker.jobs import BEFORE_JOB, Jobs
from headrace.table.core.layout import ShardPartition
from headrace.table.core.transaction import transact
from headrace.table.maintenance.log_compaction import is_log_compaction_due
from headrace_scheduler import schedule, survey
from headrace_scheduler.groups import GroupWaker
from headrace_scheduler.survey import Survey
from support.processes import free_port
from support.tables import open_view

QUEUE = names.group_queue(0)


class Outbox(list):
    def __call__(self, task, queue, arguments):
        self.append((task, queue, *arguments))


@pytest.fixture
def redis():
    return fakeredis.FakeRedis(decode_responses=True)


@pytest.fixture
def orders(redis, path):
    Table.create(path, key="id")
    table = Registration(
        name="orders", location=str(path), table_id="1", landing={"in": None}, format="auto"
    )
    Registry(redis).register(table)
    follow_routing(redis, table, Routing([0], [0]), Routing([], []))
    redis.set(names.lease_key(0), "worker", ex=60)
    Agenda(redis, names.RECONCILE, "worker").postpone("orders", 60)
    return table


def test_two_beats_queue_one_poll_until_it_starts(redis, orders):
    sent = Outbox()
    for _ in range(2):
        GroupWaker(redis, Wakeups(sent, redis)).run()
    assert sent == [(names.POLL, names.group_queue(0), "orders")]

    Wakeups(sent, redis).note_started(names.POLL, QUEUE, "orders")
    GroupWaker(redis, Wakeups(sent, redis)).run()
    assert len(sent) == 2


def test_a_round_costs_as_many_commands_for_many_idle_tables_as_for_one(redis, orders):
    def commands_of_a_round():
        with mock.patch.object(redis, "execute_command", wraps=redis.execute_command) as execute:
            GroupWaker(redis, Wakeups(sent, redis)).run()
        return execute.call_count

    sent, many = Outbox(), [replace(orders, name=f"t{number}") for number in range(80)]
    Agenda(redis, names.POLL, "worker").postpone("orders", 60)
    *_, alone = commands_of_a_round(), commands_of_a_round()
    for table in many:
        Registry(redis).register(table)
        follow_routing(redis, table, Routing([0], [0]), Routing([], []))
    commands_of_a_round()
    assert len(sent) == 50  # Of 160 that are due.

    for task, table in product([names.POLL, names.RECONCILE], many):
        Agenda(redis, task, "worker").postpone(table.name, 60)
    assert (commands_of_a_round(), len(sent)) == (alone, 50)


def test_a_quiet_table_is_surveyed_seldom_unless_it_or_redis_changes(
    redis, orders, path, clock, monkeypatch
):
    def surveys_in(seconds):
        jobs.clear()
        for _ in range(2 * seconds):
            clock.now += 0.5
            beat.wake_maintenance()
        return len(jobs)

    monkeypatch.setattr(survey, "time", SimpleNamespace(monotonic=lambda: clock.now))
    beat, jobs = Survey(Outbox(), redis), []
    BEFORE_JOB.enable(lambda task, table: jobs.append(task))
    assert surveys_in(130) < 20

    Table.open(path).upsert([{"id": 1}])
    surveys_in(2)
    assert redis.hget(names.status_key("orders"), "rows") == "1"

    surveys_in(130)
    redis.delete(names.status_key("orders"), *redis.keys("headrace:rounds:*"))
    surveys_in(1)
    assert redis.hget(names.status_key("orders"), "rows") == "1"


def test_what_a_killed_run_leaves_in_redis_expires(redis, orders):
    GroupWaker(redis, Wakeups(Outbox(), redis)).run()
    Registry(redis).note_failure("orders", names.POLL, QUEUE, "no", is_transient=True)

    assert [key for key in redis.scan_iter() if redis.ttl(key) < 0] == [names.TABLES]
    redis.delete(names.registration_key("orders"))
    assert (Registry(redis).tables(), redis.exists(names.TABLES)) == ([], 0)


def test_a_second_table_cannot_take_a_name_that_is_in_use(redis, orders):
    with pytest.raises(InvalidUsage, match="already serves a table named 'orders'"):
        Registry(redis).claim_name(replace(orders, location="elsewhere"), lambda *_: False)
    assert Registry(redis).tables() == [orders]


def test_a_task_can_only_name_a_registered_table(redis, orders):
    jobs = Jobs(Outbox(), redis, QUEUE, lambda registration, store: store)

    assert jobs.run(names.POLL, orders.location, lambda store: "ran") == "not registered"


def test_a_failure_is_shown_and_held_back_until_the_task_succeeds(redis, orders):
    sent = Outbox()
    jobs = Jobs(sent, redis, QUEUE, lambda registration, store: store)

    def fail(store):
        raise StorageError("The disk is full.")

    for _ in range(9):
        jobs.run(names.POLL, "orders", fail)
    GroupWaker(redis, jobs.wakeups).run()
    (failure,) = jobs.registry.failures("orders").values()
    assert (failure.message, failure.times, sent) == ("The disk is full.", 9, [])

    jobs.run(names.POLL, "orders", lambda store: "fine")
    assert jobs.registry.failures("orders") == {}


def test_a_workers_deaths_do_not_add_up_but_its_timeouts_do(redis, orders):
    jobs = Jobs(Outbox(), redis, QUEUE, lambda registration, store: store)

    def restart(*, after_a_timeout):
        if after_a_timeout:
            jobs.note_failure(names.LOAD, ("orders",), "Too slow.")
        Deaths(jobs.registry, QUEUE).note_crash(names.LOAD, "orders")
        return [each.times for each in jobs.registry.failures("orders").values()]

    assert [restart(after_a_timeout=False) for _ in range(3)] == [[], [1], [1]]
    assert [restart(after_a_timeout=True) for _ in range(3)] == [[2], [3], [4]]


def test_a_run_gives_up_on_endless_deaths_and_the_next_run_tries_again(redis, orders):
    registry, lasting = Registry(redis), []

    for death in range(1, 30):
        Deaths(registry, QUEUE).note_crash(names.LOAD, "orders")
        if any(failure.is_lasting for failure in registry.failures("orders").values()):
            lasting.append(death)
            registry.note_success("orders", names.LOAD, QUEUE)

    assert lasting == [20]


def test_deaths_are_forgotten_only_when_a_sync_is_over(redis, orders):
    registry = Registry(redis)

    def restart_and_take_a_turn(*, is_provisional):
        (deaths := Deaths(registry, QUEUE)).note_crash(names.LOAD, "orders")
        registry.note_success("orders", names.LOAD, QUEUE)
        deaths.note_turn(names.LOAD, "orders", is_provisional=is_provisional)
        return any("keeps dying" in each.message for each in registry.failures("orders").values())

    turns = [True, True, True, False, True]
    reported = [restart_and_take_a_turn(is_provisional=each) for each in turns]

    assert reported == [False, True, True, False, False]


def test_clean_stops_in_the_middle_of_a_sync_are_no_deaths(redis, orders):
    for _ in range(3):
        (deaths := Deaths(Registry(redis), QUEUE)).note_crash(names.LOAD, "orders")
        deaths.note_turn(names.LOAD, "orders", is_provisional=True)
        deaths.note_stop()

    assert Registry(redis).failures("orders") == {}


def fail_on(redis, queue, *tasks):
    for task in tasks:
        Registry(redis).note_failure("orders", task, queue, "The disk is full.", is_transient=True)


def failing_tasks(redis):
    return {failure.task for failure in Registry(redis).failures("orders").values()}


@pytest.mark.parametrize("stays_up", [True, False])
def test_a_groups_failures_end_when_its_last_shard_moves_away(redis, orders, stays_up):
    tasks = {names.POLL, names.LOAD, names.DRAIN}
    redis.xadd(names.inbox_keys("orders")[0], {"header": "waiting"})
    fail_on(redis, QUEUE, *tasks)
    fail_on(redis, "audit", names.FEED)
    GroupWaker(redis, Wakeups(Outbox(), redis)).run()
    assert failing_tasks(redis) == tasks | {names.FEED}

    redis.set(names.lease_key(1), "another")
    follow_routing(redis, orders, Routing([1], [1]), Routing([], []))
    if not stays_up:
        redis.delete(names.lease_key(0))
    GroupWaker(redis, Wakeups(Outbox(), redis)).run()
    assert failing_tasks(redis) == {names.FEED}


def test_a_task_that_failed_after_its_last_commit_does_not_stay_failing(redis, orders):
    sent = Outbox()
    fail_on(redis, QUEUE, names.DRAIN, names.LOAD)

    GroupWaker(redis, Wakeups(sent, redis)).run()

    # Only the load itself can tell that no file is left.
    assert failing_tasks(redis) == {names.LOAD}
    assert (names.LOAD, QUEUE, "orders") in sent


def test_maintenance_is_failing_only_while_it_is_due(redis, orders, path):
    Table.open(path).upsert([{"id": 1}])
    store = open_view(path)
    while not is_log_compaction_due(store):
        transact(store, lambda transaction: transaction.commit("WRITE"))
    fail_on(redis, names.MAINTENANCE_QUEUE, *names.MAINTENANCE_TASKS)
    fail_on(redis, QUEUE, names.POLL)

    Survey(Outbox(), redis).wake_maintenance()

    assert failing_tasks(redis) == {names.CHECKPOINT, names.POLL}


@pytest.mark.parametrize(("retry_in", "failing"), [(600, {names.REFRESH}), (-1, set())])
def test_a_refresh_stays_failing_while_it_waits_to_be_tried_again(redis, orders, retry_in, failing):
    def back_off(_, fill):
        fill.failures, fill.retry_at = 9, time.time() + retry_in

    RedisFillStore(redis, "orders").update([ShardPartition(0, ())], back_off)
    fail_on(redis, names.MAINTENANCE_QUEUE, names.REFRESH)

    Survey(Outbox(), redis).wake_maintenance()

    assert failing_tasks(redis) == failing


def test_maintenance_that_keeps_being_killed_is_reported(redis, orders):
    jobs = Jobs(Outbox(), redis, QUEUE, lambda registration, store: store)
    for _ in range(3):
        jobs.registry.count_unfinished("orders", names.COMPACT)

    seen = jobs.run(names.COMPACT, "orders", lambda store: jobs.registry.failures("orders"))

    assert "keeps being killed" in seen[f"{names.COMPACT} {QUEUE}"].message
    assert (jobs.registry.failures("orders"), redis.keys("headrace:unfinished:*")) == ({}, [])


def test_a_clock_that_is_set_back_in_redis_prolongs_no_lease_and_no_wait(redis, orders):
    waker = GroupWaker(redis, Wakeups(sent := Outbox(), redis))
    waker.run()
    waker.run()
    assert (len(sent), redis.get(names.lease_key(0))) == (1, "worker")

    with mock.patch("time.time", return_value=time.time() - 600):
        waker.run()
        assert redis.get(names.lease_key(0)) is None
        redis.set(names.lease_key(0), "worker")
        waker.run()

    assert sorted(task for task, *_ in sent[1:]) == [names.POLL, names.RECONCILE]


def test_beat_keeps_its_pace_whatever_the_time_of_day(monkeypatch):
    app, rounds, now = Celery(set_as_current=False), [], [0]
    app.conf.update(beat_schedule=schedule.SCHEDULE, result_expires=None)
    monkeypatch.setattr(schedule, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(schedule.TableScheduler, "apply_entry", lambda _, e: rounds.append(e.task))
    scheduler = schedule.TableScheduler(app)

    for _ in range(4):
        now[0] += scheduler.tick() / 2
        now[0] += scheduler.tick()

    assert (sorted(rounds), now) == ([names.POLL] * 4 + [names.SURVEY] * 4, [2])


def test_a_sentinel_that_is_down_is_reported_in_one_short_line():
    with pytest.raises(ServiceError, match=r"No master found for 'main': .*refused") as raised:
        check_redis(f"sentinel://127.0.0.1:{free_port()}/main/0")

    assert len(str(raised.value)) < 250


def test_a_task_has_no_expiry_for_a_workers_clock_to_judge(redis_server):
    publisher(redis_server.url)(names.POLL, QUEUE, ["orders"])

    message = json.loads(redis_server.client.rpop(QUEUE))

    assert (message["headers"]["task"], message["headers"].get("expires")) == (names.POLL, None)
    assert "expiration" not in message["properties"]
