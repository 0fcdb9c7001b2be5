"""What it costs a cluster to follow a table's options."""

import pytest

import headrace
from headrace.cluster.core.mirror import Echo
from headrace.cluster.core.registry import Registry
from headrace.table.core.view import TableStore
from support.tables import open_store, rows


def test_new_options_cost_the_registrar_one_read_and_a_worker_no_reopening(
    rig, cli, path, monkeypatch
):
    rig, reads = rig(), []
    redis = rig.server.client
    rig.wait(rig.client.upsert("t", rows([1])))
    rig.registrar.renew()
    cli("alter", path, "--set", "push_max_bytes=2kB")
    Echo(redis, Registry(redis).find("t"), open_store(path)).send()

    with monkeypatch.context() as counting:
        catch_up = TableStore.catch_up
        counting.setattr(TableStore, "catch_up", lambda store: reads.append(catch_up(store)))
        for _ in range(5):
            rig.registrar.renew()
    monkeypatch.delattr(TableStore, "open")

    assert len(reads) == 1
    with pytest.raises(headrace.InvalidInput, match="push_max_bytes"):
        rig.client.upsert("t", rows(range(1000)))
    assert rig.wait(rig.client.upsert("t", rows([2]))).inserted == 1
