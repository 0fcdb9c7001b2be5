"""What the groups are owed. Beat sends it again and again, which makes up for any lost task."""

from collections.abc import Iterable
from typing import cast

from redis import Redis

from headrace.cluster.core import names
from headrace.cluster.core.leases import lease_holders, live_parts
from headrace.cluster.core.registry import Registry
from headrace.cluster.core.routing import read_routings
from headrace.cluster.core.wakeups import Wakeups
from headrace.cluster.rebalance.migration import Migrations


def wake_groups(redis: Redis, wakeups: Wakeups) -> None:
    registry = Registry(redis)
    tables = registry.tables()
    routings = read_routings(redis, tables)
    groups = {part.group for part in live_parts(redis) if part.group is not None}
    live = lease_holders(redis, groups.union(*(routing.owners for routing in routings)))
    for table, routing in zip(tables, routings, strict=True) if live else ():
        reconciled = cast(
            list[str | None], redis.mget([names.reconciled_key(g, table.name) for g in live])
        )
        owed = [
            (names.RECONCILE, g) for g, by in zip(live, reconciled, strict=True) if by != live[g]
        ]
        if table.landing:  # A poll wakes the loaders whenever files are owed.
            owed += [(names.POLL, group) for group in routing.owners[:1]]
        if redis.xlen(names.inbox_keys(table.name)[0]):
            owed += [(names.DRAIN, group) for group in set(routing.owners)]
        # Beat cannot see whether files are left, so it sends a failed load again to find out.
        loads = _with_queues((names.LOAD, group) for group in routing.owners)
        failing = registry.withdraw_failures(
            table.name, names.GROUP_TASKS, loads | _with_queues(owed)
        )
        owed += [(names.LOAD, g) for g in live if (names.LOAD, names.group_queue(g)) in failing]
        for task, group in owed:
            if group in live:
                wakeups.send(task, names.group_queue(group), table.name)
    Migrations(redis, wakeups).wake()


def _with_queues(tasks: Iterable[tuple[str, int]]) -> set[tuple[str, str]]:
    return {(task, names.group_queue(group)) for task, group in tasks}
