"""Redis names a table's location, and the table's folder may be moved, copied or restored."""

import shutil

import pytest

import headrace
from headrace import Table
from headrace.cluster.core import names
from headrace.cluster.core.fills import RedisFillStore
from headrace.cluster.core.mirror import RedisMirror
from headrace.cluster.core.registry import Registry
from headrace.cluster.core.routing import Routing, follow_routing, read_routing
from headrace.cluster.registrar import Declared, Registrar
from support.readers import values
from support.tables import open_view, rows

LOSSES = ["nothing", "its registration", "all but the inbox"]


def serve(rig, path):
    declared = Declared("t", lambda: open_view(path), [], "auto")
    registrar = Registrar(rig.server.client, [declared], 1, str(path.with_suffix(".toml")))
    registrar.start()
    return registrar


def leave_a_push(rig, loss):
    rig.wait(rig.client.upsert("t", rows([1], v="committed")))
    receipt, redis = rig.client.upsert("t", rows([2], v="waiting")), rig.server.client
    if loss != "nothing":
        Registry(redis).unregister("t")
    if loss == "all but the inbox":  # As release 0.1's `headrace run` leaves it.
        notes = names.inbox_keys("t")[2]
        for field in {*redis.hkeys(notes)} - {"bytes", "server", "era", "time", "location"}:
            redis.hdel(notes, field)
    return receipt


@pytest.mark.parametrize("loss", LOSSES)
def test_waiting_pushes_follow_a_table_that_has_moved(rig, path, loss):
    rig = rig()
    receipt = leave_a_push(rig, loss)

    serve(rig, path := path.rename(path.with_name("moved")))
    serve(rig, path := path.rename(path.with_name("moved again")))

    assert rig.wait(receipt).inserted == 1
    assert values(path) == {1: "committed", 2: "waiting"}


@pytest.mark.parametrize("loss", LOSSES)
def test_waiting_pushes_go_to_neither_a_copy_nor_a_stranger(rig, path, loss):
    rig = rig()
    leave_a_push(rig, loss)

    with pytest.raises(headrace.InvalidUsage, match=f"at {path};"):
        serve(rig, shutil.copytree(path, path.with_name("copy")))
    shutil.rmtree(path)
    Table.create(path.with_name("stranger"), key="id")
    with pytest.raises(headrace.InvalidUsage, match=f"at {path};"):
        serve(rig, path.with_name("stranger"))


def test_a_move_that_lands_after_the_table_was_read_is_not_taken_for_a_restore(rig):
    redis = rig(shards=1).server.client
    table, read, moved = Registry(redis).find("t"), Routing([0], [1]), Routing([1], [2])
    follow_routing(redis, table, moved, read)

    follow_routing(redis, table, read, Routing([0], [0]))

    assert read_routing(redis, "t") == moved


def test_fill_counts_start_afresh_when_the_table_is_restored(rig, path):
    rig = rig(shards=1)
    redis = rig.server.client
    rig.wait(rig.client.upsert("t", rows([0])))
    backup = shutil.copytree(path, path.with_name("backup"))
    for start in (100, 200, 300):
        rig.wait(rig.client.upsert("t", rows(range(start, start + 100))))
    shutil.rmtree(path)
    backup.rename(path)

    RedisMirror(redis, Registry(redis).find("t"), open_view(path)).send()
    rig.groups = [rig.start(0)]
    rig.wait(rig.client.upsert("t", rows([1])))

    assert [fill.counts for fill in RedisFillStore(redis, "t").read_all().values()] == [{0: 2}]
