"""Plans for the cluster as Redis has it now: by load, to empty a group, and by itself."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import cast

from redis import Redis

from headrace.cluster.core import names
from headrace.cluster.core.leases import lease_holders, live_parts
from headrace.cluster.core.load import read_loads
from headrace.cluster.rebalance.evening import busiest, evened, rehoused
from headrace.cluster.rebalance.migration import cluster_routing, last_stopped
from headrace.cluster.rebalance.planning import Plan, calculate_plan, plan_for, shard_loads, spread
from headrace.errors import InvalidUsage, MigrationRefused

_MEASURED_SECONDS = 300
_BUSY_SHARE_MIN = 0.25  # Of a worker's time. Below that, no write would notice a move.
_AUTOMATIC_GAIN_MIN = 0.2
# A shard that has moved stays for so long, as does what an operator stopped.
_PINNED_INTERVALS = 10


def plan_for_groups(redis: Redis, current_groups: int, target_groups: int, strategy: str) -> Plan:
    loads = read_loads(redis, _MEASURED_SECONDS) if strategy == "load" else {}
    return calculate_plan(cluster_routing(redis), current_groups, target_groups, strategy, loads)


def plan_to_empty(redis: Redis, group: int) -> Plan:
    """Move only this group's shards, to the other groups that are alive."""
    if type(group) is not int or group < 0:
        raise InvalidUsage(f"group must be a whole number from 0, not {group!r}.")
    routing = cluster_routing(redis)
    owners = [owner for *_, owner in routing]
    if not (others := open_groups(redis, owners) - {group}):
        raise MigrationRefused(
            f"No other group could take the shards of group {group}; start one with 'headrace "
            "worker --group N'."
        )
    loads = shard_loads(routing, read_loads(redis, _MEASURED_SECONDS))
    targets = rehoused(owners, loads, others)
    targets = [new if old == group else old for old, new in zip(owners, targets, strict=True)]
    return plan_for(routing, len({*owners}), len(others), targets, emptied=group)


def plan_automatically(redis: Redis, interval: float) -> Plan | None:
    """Return a plan only for a skew that has lasted through both halves of the interval."""
    migration, seconds_ago = last_stopped(redis)
    is_recent = seconds_ago < _PINNED_INTERVALS * interval
    if seconds_ago < interval or (is_recent and migration.state != "completed"):
        return None
    routing = cluster_routing(redis)
    owners = [owner for *_, owner in routing]
    # A group that is down, or half emptied, is an operator's matter.
    if not owners or not (groups := open_groups(redis, owners)).issuperset(owners):
        return None
    moved = {(move.table, move.shard) for move in migration.moves if is_recent}
    pinned = {n for n, (table, shard, _) in enumerate(routing) if (table, shard) in moved}
    halves = [
        shard_loads(routing, read_loads(redis, interval / 2, ago)) for ago in (0, interval / 2)
    ]
    targets = evened(owners, list(map(sum, zip(*halves, strict=True))), sorted(groups), pinned)
    for loads in halves:
        before, after = busiest(owners, loads), busiest(targets, loads)
        if before < _BUSY_SHARE_MIN or after > before * (1 - _AUTOMATIC_GAIN_MIN):
            return None
    return plan_for(routing, len(groups), len(groups), targets)


def plan_new_shards(redis: Redis, table: str, heirs: Sequence[int]) -> list[int]:
    """Return a group for each shard that a reshard makes. `heirs` have most of their keys now."""
    routing = cluster_routing(redis)
    busy = Counter(group for name, _, group in routing if name != table)
    groups = open_groups(redis, [group for *_, group in routing]) or set(heirs)
    return spread(heirs, sorted(groups, key=lambda group: (busy[group], group)))


def emptied_groups(redis: Redis) -> set[int]:
    return set(map(int, cast(set[str], redis.smembers(names.EMPTIED))))


def open_groups(redis: Redis, owners: Collection[int]) -> set[int]:
    """Return the groups that are alive, and have not been emptied."""
    known = {part.group for part in live_parts(redis) if part.group is not None}.union(owners)
    return lease_holders(redis, known).keys() - emptied_groups(redis)
