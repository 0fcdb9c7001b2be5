"""Which shards must move for the cluster to have a number of groups."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from headrace.cluster.rebalance.evening import evened
from headrace.errors import InvalidUsage

STRATEGIES = ("modulo", "fewest-moves", "load")


@dataclass(frozen=True)
class Move:
    """One shard of a table, going from the source group to the target group."""

    table: str
    shard: int
    source: int
    target: int

    def __str__(self) -> str:
        return f"{self.table} shard {self.shard}: group {self.source} to {self.target}"


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The moves, in order, with the routing that they were worked out from."""

    current_groups: int
    target_groups: int
    moves: tuple[Move, ...]
    _routing: tuple[tuple[str, int, int], ...] = field(default=(), repr=False)
    _emptied: int | None = field(default=None, repr=False)  # The group that it is to empty.
    _opened: range = field(default=range(0), repr=False)  # Those that no longer count as emptied.


def calculate_plan(
    routing: Sequence[tuple[str, int, int]],
    current_groups: int,
    target_groups: int,
    strategy: str,
    loads: Mapping[str, float] | None = None,
) -> Plan:
    """`routing` has each shard's table, number and group, in the cluster's order.

    `loads` has each table's measured load, for the strategy of that name.
    """
    for name, count in [("current_groups", current_groups), ("target_groups", target_groups)]:
        if type(count) is not int or count < 1:
            raise InvalidUsage(f"{name} must be a whole number above 0, not {count!r}.")
    if strategy not in STRATEGIES:
        raise InvalidUsage(f"strategy must be one of {', '.join(STRATEGIES)}, not {strategy!r}.")
    owners = [group for *_, group in routing]
    if strategy == "modulo":
        targets = [number % target_groups for number in range(len(routing))]
    elif strategy == "load":
        groups = range(min(target_groups, len(owners) + max(owners, default=0) + 1))
        targets = evened(owners, shard_loads(routing, loads or {}), groups)
    else:
        targets = _with_fewest_moves(owners, target_groups)
    plan = plan_for(routing, current_groups, target_groups, targets)
    return replace(plan, _opened=range(target_groups))


def plan_for(
    routing: Sequence[tuple[str, int, int]],
    current_groups: int,
    target_groups: int,
    targets: Sequence[int],
    emptied: int | None = None,
) -> Plan:
    """`targets` has the group that each shard is to be in."""
    moves = tuple(
        Move(table, shard, source, target)
        for (table, shard, source), target in zip(routing, targets, strict=True)
        if source != target
    )
    return Plan(
        current_groups=current_groups,
        target_groups=target_groups,
        moves=moves,
        _routing=tuple(routing),
        _emptied=emptied,
    )


def shard_loads(routing: Sequence[tuple[str, int, int]], loads: Mapping[str, float]) -> list[float]:
    """Keys go to shards by their hashes, so a table's shards share its load equally."""
    shards = Counter(table for table, *_ in routing)
    return [loads.get(table, 0) / shards[table] for table, *_ in routing]


def spread(owners: Sequence[int], groups: Sequence[int]) -> list[int]:
    """Even out some shards with the fewest moves. The first of the groups take any odd ones."""
    places = [groups.index(owner) if owner in groups else len(groups) for owner in owners]
    return [groups[place] for place in _with_fewest_moves(places, len(groups))]


def _with_fewest_moves(owners: Sequence[int], groups: int) -> list[int]:
    """Where the shards do not divide evenly, the groups that have most keep the odd ones."""
    held = Counter(owners)
    share, odd = divmod(len(owners), groups)
    ranked = sorted(
        range(min(groups, len(owners) + max(owners, default=0) + 1)), key=lambda g: -held[g]
    )
    room = Counter({group: share + (rank < odd) for rank, group in enumerate(ranked)})
    stays = []
    for owner in owners:
        stays.append(room[owner] > 0)
        room[owner] -= stays[-1]
    free = iter(sorted(room.elements()))
    return [owner if kept else next(free) for owner, kept in zip(owners, stays, strict=True)]
