"""Evening out the groups' loads with few moves."""

from collections.abc import Collection, Sequence

# A move costs a copy of an index, so the busiest group must be relieved by at least this share.
GAIN_MIN = 0.1
_SLACK = 0.05  # The last moves are left out if together they gain less than this.


def busiest(owners: Sequence[int], loads: Sequence[float]) -> float:
    return max(_totals(owners, loads, set(owners)).values(), default=0)


def rehoused(owners: Sequence[int], loads: Sequence[float], groups: Collection[int]) -> list[int]:
    """Give each shard of any other group to the least busy of these, or else to the emptiest."""
    targets, totals = list(owners), _totals(owners, loads, groups)
    counts = {group: owners.count(group) for group in groups}
    for shard in sorted(range(len(owners)), key=lambda shard: -loads[shard]):
        if owners[shard] not in groups:
            targets[shard] = group = min(
                groups, key=lambda g: (totals[g] if loads[shard] else 0, counts[g], g)
            )
            totals[group] += loads[shard]
            counts[group] += 1
    return targets


def evened(
    owners: Sequence[int],
    loads: Sequence[float],
    groups: Collection[int],
    pinned: Collection[int] = (),
) -> list[int]:
    """Return each shard's group. The shards whose positions are `pinned` stay where they are."""
    targets = rehoused(owners, loads, groups)
    totals = _totals(targets, loads, groups)
    movable = {shard for shard, load in enumerate(loads) if load and shard not in pinned}
    moves: list[tuple[int, int]] = []
    peaks = [max(totals.values())]
    while True:
        source, target = max(groups, key=totals.__getitem__), min(groups, key=totals.__getitem__)
        gap = totals[source] - totals[target]
        able = [shard for shard in movable if targets[shard] == source and loads[shard] < gap]
        if not able:
            break
        shard = min(able, key=lambda shard: (abs(2 * loads[shard] - gap), shard))
        movable.remove(shard)
        totals[source] -= loads[shard]
        totals[target] += loads[shard]
        moves.append((shard, target))
        peaks.append(max(totals.values()))
    count = next(n for n, peak in enumerate(peaks) if peak <= peaks[-1] * (1 + _SLACK))
    for shard, target in moves[:count] if peaks[count] <= peaks[0] * (1 - GAIN_MIN) else ():
        targets[shard] = target
    return targets


def _totals(
    owners: Sequence[int], loads: Sequence[float], groups: Collection[int]
) -> dict[int, float]:
    totals = dict.fromkeys(groups, 0.0)
    for owner, load in zip(owners, loads, strict=True):
        if owner in totals:
            totals[owner] += load
    return totals
