"""`client.truncate`, in order with the pushes around it."""

import random

import pytest

import headrace
from support.cluster import Cluster
from support.readers import values
from support.tables import counts, rows


@pytest.mark.parametrize("groups", [1, 3])
def test_a_truncate_takes_the_pushes_before_it_and_leaves_those_after(rig, path, groups):
    rig = rig(groups)
    receipts = [
        rig.client.upsert("t", rows(range(30), v=1)),
        rig.client.truncate("t"),
        rig.client.truncate("t"),
        rig.client.upsert("t", rows(range(20, 40), v=2)),
    ]

    rig.drain()

    assert [counts(receipt.wait(0)) for receipt in receipts] == [
        {"inserted": 30},
        {"deleted": 30},
        {},
        {"inserted": 20},
    ]
    assert values(path) == dict.fromkeys(range(20, 40), 2)
    assert list(path.glob("_headrace/staging/*")) == []


def test_a_truncate_that_is_sent_again_under_its_key_leaves_later_rows(rig, path):
    rig = rig(2)
    rig.client.upsert("t", rows(range(30), v=1))
    rig.client.truncate("t", idempotency_key="night")
    rig.client.upsert("t", rows([1], v=2))

    again = rig.wait(rig.client.truncate("t", idempotency_key="night"))

    assert (counts(again), again.repeated, values(path)) == ({"deleted": 30}, True, {1: 2})
    with pytest.raises(headrace.IdempotencyConflict):
        rig.wait(rig.client.upsert("t", rows([1], v=3), idempotency_key="night"))


def test_a_pushed_truncate_at_a_sequence_keeps_newer_rows(rig, path):
    rig = rig(2, sequence="v")
    rig.client.upsert("t", [{"id": n, "v": n} for n in range(20)])
    receipt = rig.client.truncate("t", sequence=14)

    late = rig.wait(rig.client.upsert("t", rows(range(100, 110), v=3)))

    assert (receipt.wait(0).deleted, counts(late)) == (15, {"stale": 10})
    assert sorted(values(path)) == [15, 16, 17, 18, 19]


def test_a_truncate_that_the_table_cannot_take_is_refused_and_kept_once(rig, path):
    rig = rig(2)
    rig.client.upsert("t", rows(range(9), v=1))
    receipt = rig.client.truncate("t", sequence=5)

    with pytest.raises(headrace.InvalidInput, match="has no sequence"):
        rig.wait(receipt)
    assert ([r.operation for r in rig.rejects()], len(values(path))) == (["truncate"], 9)


@pytest.mark.parametrize("seed", range(4))
def test_groups_that_work_at_any_pace_agree_with_a_dictionary(rig, path, seed):
    rig, draw, stored, sent = rig(3), random.Random(seed), {}, []
    for step in range(30):
        if step and draw.random() < 0.25:
            sent.append((rig.client.truncate("t"), len(stored)))
            stored = {}
        else:
            keys = draw.sample(range(60), 12)
            sent.append((rig.client.upsert("t", rows(keys, v=step)), 0))
            stored |= dict.fromkeys(keys, step)
        if draw.random() < 0.3:
            draw.choice(rig.groups).drain("t")

    rig.drain()

    assert values(path) == stored
    assert [receipt.wait(0).deleted for receipt, _ in sent] == [deleted for _, deleted in sent]


def test_a_real_cluster_truncates_in_order_with_its_pushes(cli, redis_server):
    cluster = Cluster(cli, redis_server.url, {"t": {"shards": 4}}, groups=2)
    cluster.client.upsert("t", rows(range(100), v=1))
    receipt = cluster.client.truncate("t", idempotency_key="night")
    cluster.client.upsert("t", rows(range(90, 110), v=2)).wait(120)

    assert (receipt.wait(120).deleted, receipt.state) == (100, "committed")
    assert values(cluster.path("t")) == dict.fromkeys(range(90, 110), 2)
