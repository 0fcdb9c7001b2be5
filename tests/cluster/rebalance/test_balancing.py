"""Plans from measured load: on request, to empty a group, and by themselves."""

from collections import Counter

import fakeredis
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace import MigrationRefused
from headrace.cluster.core import load, names
from headrace.cluster.core.leases import LiveProcess, announce
from headrace.cluster.core.registry import Registration, Registry
from headrace.cluster.core.transport.wakeups import Wakeups
from headrace.cluster.rebalance.balancing import plan_automatically, plan_for_groups, plan_to_empty
from headrace.cluster.rebalance.evening import busiest, evened
from headrace.cluster.rebalance.migration import Migrations

INTERVAL = 60


@pytest.mark.parametrize(
    ("owners", "loads", "moves"),
    [
        ([0, 0, 0, 0], [5, 5, 0, 0], 1),
        ([0, 0, 1, 1], [5, 0, 5, 0], 0),
        ([0, 0, 0, 1], [100, 2, 2, 0], 0),  # One shard is the load, and it cannot be split.
        ([0, 0, 0, 1], [0, 0, 0, 0], 0),
        ([0] * 100, [1] * 100, 48),
    ],
)
def test_only_the_moves_that_relieve_the_busiest_group_are_made(owners, loads, moves):
    targets = evened(owners, loads, [0, 1])

    assert sum(old != new for old, new in zip(owners, targets, strict=True)) == moves


@given(shards=st.lists(st.tuples(st.integers(0, 4), st.integers(0, 50)), min_size=1, max_size=30))
def test_a_plan_by_load_uses_only_its_groups_and_ends_near_the_best(shards):
    owners, loads = map(list, zip(*shards, strict=True))

    targets = evened(owners, loads, range(3))

    assert set(targets) <= {0, 1, 2}
    assert busiest(targets, loads) <= 1.2 * (sum(loads) / 3 + max(loads))
    assert max(owners) > 2 or busiest(targets, loads) <= busiest(owners, loads)


class Fleet:
    """Tables of one shard, with three live groups, on a clock of the test's own."""

    def __init__(self, clock, **owners):
        self.redis, self.clock = fakeredis.FakeRedis(decode_responses=True), clock
        self.migrations = Migrations(self.redis, Wakeups(lambda *task: None, self.redis))
        for group in range(3):
            self.redis.set(names.lease_key(group), "worker")
            announce(self.redis, LiveProcess.here("group", group), 600)
        self.place(**owners)

    def place(self, **owners):
        for name, group in owners.items():
            table = Registration(name=name, location=name, table_id=name, first_owners=[group])
            Registry(self.redis).register(table)

    def work(self, seconds, **shares):
        for _ in range(seconds):
            self.clock.now += 1
            for name, share in shares.items():
                load.note_load(self.redis, name, share)

    def finish(self, plan, seconds_ago):
        started = self.migrations.start(plan)
        self.migrations.change(started, lambda found: found.after_move(is_done=True))
        self.place(**{move.table: move.target for move in plan.moves})
        self.redis.expire(names.MIGRATION, self.redis.ttl(names.MIGRATION) - seconds_ago)


@pytest.fixture
def fleet(clock, monkeypatch):
    monkeypatch.setattr(load, "redis_time", lambda redis: clock.now)
    return Fleet(clock, a=0, b=0, idle=0, other=1)


def moved(plan):
    return plan and {move.table: move.target for move in plan.moves}


def test_a_lasting_skew_is_evened_out_once_and_then_left_alone(fleet):
    fleet.work(INTERVAL // 3, a=0.45, b=0.45, other=0.1)
    assert plan_automatically(fleet.redis, INTERVAL) is None  # So far it is a burst.
    assert moved(plan_for_groups(fleet.redis, 2, 3, "load")) == {"a": 2}

    fleet.work(INTERVAL, a=0.45, b=0.45, other=0.1)
    plan = plan_automatically(fleet.redis, INTERVAL)
    assert moved(plan) == {"a": 2}
    fleet.finish(plan, seconds_ago=2 * INTERVAL)

    for shares in [{"a": 0.5, "b": 0.4}, {"a": 0.1, "b": 0.9}, {"a": 0.9, "other": 0.2}]:
        fleet.work(INTERVAL, **shares)
        assert plan_automatically(fleet.redis, INTERVAL) is None


@pytest.mark.parametrize("obstacle", ["a light load", "a dead group", "a running migration"])
def test_nothing_moves_by_itself_with(fleet, obstacle):
    share = 0.1 if obstacle == "a light load" else 0.45
    fleet.work(INTERVAL + 5, a=share, b=share)
    if obstacle == "a dead group":
        fleet.redis.delete(names.lease_key(1))
    elif obstacle == "a running migration":
        fleet.migrations.start(plan_to_empty(fleet.redis, 1))

    assert plan_automatically(fleet.redis, INTERVAL) is None


def test_an_emptied_group_gets_no_shard_until_an_operator_counts_it_again(fleet):
    fleet.work(INTERVAL + 5, a=0.45, b=0.45)
    assert Counter(moved(plan_to_empty(fleet.redis, 0)).values()) == {1: 1, 2: 2}

    fleet.finish(plan_to_empty(fleet.redis, 1), seconds_ago=20 * INTERVAL)
    assert moved(plan_automatically(fleet.redis, INTERVAL)) == {"a": 2}
    fleet.redis.delete(names.lease_key(2))
    with pytest.raises(MigrationRefused, match="No other group"):
        plan_to_empty(fleet.redis, 0)

    fleet.migrations.start(plan_for_groups(fleet.redis, 3, 2, "fewest-moves"))
    assert fleet.redis.smembers(names.EMPTIED) == set()
