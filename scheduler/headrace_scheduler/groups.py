"""What the groups are owed. Beat sends it again and again, which makes up for any lost task."""

import random
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping

from redis import Redis

from headrace.cluster.core import names
from headrace.cluster.core.agenda import Agenda
from headrace.cluster.core.leases import lease_holders, live_parts
from headrace.cluster.core.redis_clock import follow_clock
from headrace.cluster.core.registry import Registration, Registry
from headrace.cluster.core.routing import Routing, read_routings
from headrace.cluster.core.transport.settings import round_seconds
from headrace.cluster.core.transport.wakeups import Wakeups
from headrace.cluster.rebalance.migration import Migrations

# Routine tasks fill a queue only this far, so that a push waits little even as a worker starts.
_QUEUE_LENGTH_MAX = 50

_Owed = set[tuple[str, int]]  # Tasks, each with its group.


class GroupWaker:
    """Beat's round of the groups. It takes a few commands, and more only for tables with work."""

    def __init__(self, redis: Redis, wakeups: Wakeups) -> None:
        self._redis, self._registry, self._wakeups = redis, Registry(redis), wakeups
        self._routed: list[tuple[Registration, Routing]] = []
        self._groups: set[int] = set()
        self._polled: dict[int | None, set[str]] = {}  # The tables with folders, by their poller.
        self._consuming: dict[int, set[str]] = {}  # Those with topics, by each of their groups.
        self._read_at = 0.0

    def run(self) -> None:
        """With many tables, most rounds send only the looks for input, which nobody else would."""
        now = follow_clock(redis := self._redis)
        is_whole = time.monotonic() >= self._read_at
        if is_whole := is_whole or redis.scard(names.TABLES) != len(self._routed):
            self._read_tables()
        live = lease_holders(redis, self._groups)
        if is_whole and live:
            self._send_owed(live)
        # A poll wakes the loaders whenever files are owed.
        everyone = {table.name for table, _ in self._routed if is_whole}
        for group, holder in live.items():
            routine = {names.RECONCILE: everyone, names.POLL: self._polled.get(group, set())}
            routine[names.CONSUME] = self._consuming.get(group, set())
            due = [
                (task, name)
                for task, tables in routine.items()
                if tables
                for name in sorted(tables - Agenda(redis, task, holder).postponed(now))
            ]
            queue = names.group_queue(group)
            room = max(0, _QUEUE_LENGTH_MAX - redis.llen(queue)) if due else 0
            for task, name in due if len(due) <= room else random.sample(due, room):
                self._wakeups.send(task, queue, name)
        Migrations(redis, self._wakeups).wake()

    def _read_tables(self) -> None:
        tables = self._registry.tables()
        routings = read_routings(self._redis, tables)
        groups = {part.group for part in live_parts(self._redis) if part.group is not None}
        self._groups = groups.union(*(routing.owners for routing in routings))
        self._routed, self._polled = list(zip(tables, routings, strict=True)), defaultdict(set)
        for table, routing in (each for each in self._routed if each[0].landing):
            self._polled[routing.poller].add(table.name)
        self._consuming = defaultdict(set)
        for table, routing in (each for each in self._routed if each[0].topics):
            for group in routing.owners:
                self._consuming[group].add(table.name)
        self._read_at = time.monotonic() + round_seconds(len(tables))

    def _send_owed(self, live: Mapping[int, str]) -> None:
        registry, listed = self._registry, [table.name for table, _ in self._routed]
        pushed = registry.with_pushes(listed) | registry.with_chunks(listed)
        failing = registry.with_failures(listed)
        for table, routing in self._routed:
            owed = {(names.DRAIN, group) for group in routing.owners if table.name in pushed}
            if table.name in failing:
                owed |= _retries(registry, table, routing, live, owed)
            for task, group in owed:
                if group in live:
                    self._wakeups.send(task, names.group_queue(group), table.name)


def _retries(
    registry: Registry, table: Registration, routing: Routing, live: Mapping[int, str], owed: _Owed
) -> _Owed:
    """Beat cannot see whether files are left, so it sends a failed load again to find out."""
    possible = owed | {(task, n) for task in (names.RECONCILE, names.RESHARD) for n in live}
    possible |= {(names.LOAD, group) for group in routing.owners}
    possible |= {(names.CONSUME, group) for group in routing.owners if table.topics}
    if table.landing and routing.poller is not None:
        possible.add((names.POLL, routing.poller))
    failing = registry.withdraw_failures(table.name, names.GROUP_TASKS, _with_queues(possible))
    return {
        (task, group) for task, group in possible if (task, names.group_queue(group)) in failing
    }


def _with_queues(tasks: Iterable[tuple[str, int]]) -> set[tuple[str, str]]:
    return {(task, names.group_queue(group)) for task, group in tasks}
