"""What it costs a cluster to follow a table's options."""

import pytest

import headrace
from headrace.cluster.core.mirror import RedisMirror
from headrace.cluster.core.registry import Registry
from headrace.table.core.view import TableView
from support.tables import open_view, rows


def test_new_options_cost_the_registrar_one_read_and_a_worker_no_reopening(
    rig, cli, path, monkeypatch
):
    rig, reads = rig(), []
    redis = rig.server.client
    rig.wait(rig.client.upsert("t", rows([1])))
    rig.registrar.renew()
    cli("alter", path, "--set", "push_max_bytes=2kB")
    RedisMirror(redis, Registry(redis).find("t"), open_view(path)).send()

    with monkeypatch.context() as counting:
        catch_up = TableView.catch_up
        counting.setattr(TableView, "catch_up", lambda store: reads.append(catch_up(store)))
        for _ in range(5):
            rig.registrar.renew()
    monkeypatch.delattr(TableView, "open")

    assert len(reads) == 1
    with pytest.raises(headrace.InvalidInput, match="push_max_bytes"):
        rig.client.upsert("t", rows(range(1000)))
    assert rig.wait(rig.client.upsert("t", rows([2]))).inserted == 1
