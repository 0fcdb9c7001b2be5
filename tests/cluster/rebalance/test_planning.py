from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace import InvalidUsage
from headrace.cluster.rebalance.planning import calculate_plan


def routed(owners):
    return [("t", shard, group) for shard, group in enumerate(owners)]


def after(owners, plan):
    moved = {move.shard: move.target for move in plan.moves}
    return [moved.get(shard, group) for shard, group in enumerate(owners)]


@pytest.mark.parametrize(
    ("shards", "current", "target", "strategy", "moves"),
    [
        (12, 3, 4, "modulo", 9),
        (12, 3, 4, "fewest-moves", 3),
        (256, 4, 5, "modulo", 204),
        (256, 4, 5, "fewest-moves", 51),
    ],
)
def test_a_plan_has_the_known_number_of_moves_and_the_next_none(
    shards, current, target, strategy, moves
):
    owners = [shard % current for shard in range(shards)]

    plan = calculate_plan(routed(owners), current, target, strategy)

    assert len(plan.moves) == moves
    assert calculate_plan(routed(after(owners, plan)), target, target, strategy).moves == ()


@given(owners=st.lists(st.integers(0, 6), max_size=30), target=st.integers(1, 7))
def test_fewest_moves_balances_as_evenly_as_modulo_with_no_more_moves(owners, target):
    fewest, modulo = (
        calculate_plan(routed(owners), 7, target, s) for s in ("fewest-moves", "modulo")
    )

    sizes = [sorted(Counter(after(owners, plan)).values()) for plan in (fewest, modulo)]
    assert (sizes[0], len(fewest.moves) <= len(modulo.moves)) == (sizes[1], True)
    assert all(group < target for group in after(owners, fewest))


@pytest.mark.parametrize(("current", "target"), [(0, 2), (2, 0), (2, "3")])
def test_both_counts_must_be_above_zero(current, target):
    with pytest.raises(InvalidUsage, match="above 0"):
        calculate_plan([], current, target, "modulo")
