"""Which shards must move for the cluster to have a number of groups."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from headrace.errors import InvalidUsage

STRATEGIES = ("modulo", "fewest-moves")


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


def calculate_plan(
    routing: Sequence[tuple[str, int, int]], current_groups: int, target_groups: int, strategy: str
) -> Plan:
    """`routing` has each shard's table, number and group, in the cluster's order."""
    for name, count in [("current_groups", current_groups), ("target_groups", target_groups)]:
        if type(count) is not int or count < 1:
            raise InvalidUsage(f"{name} must be a whole number above 0, not {count!r}.")
    if strategy not in STRATEGIES:
        raise InvalidUsage(f"strategy must be {' or '.join(STRATEGIES)}, not {strategy!r}.")
    if strategy == "modulo":
        targets = [number % target_groups for number in range(len(routing))]
    else:
        targets = _with_fewest_moves([group for *_, group in routing], target_groups)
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
    )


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
