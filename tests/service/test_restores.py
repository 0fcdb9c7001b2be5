"""A running cluster whose table is replaced by its backup."""

import copy
import shutil

import pytest

from support.cluster import Producer
from support.processes import wait_until
from support.readers import by_key, read_deltalake
from support.tables import counts


@pytest.mark.slow
def test_writes_go_on_after_a_restore_has_undone_a_rebalance(start_cluster):
    cluster = start_cluster({"t": {"shards": 2}}, groups=1, spare=1)
    client, path = cluster.client, cluster.path("t")
    producer = Producer(client, "t", 0)

    def write():
        receipt, expected = producer.push("upsert")
        assert counts(receipt.wait(30)) == expected
        assert by_key(read_deltalake(path)) == producer.model.rows

    write()
    backup, model = shutil.copytree(path, path.with_name("backup")), copy.deepcopy(producer.model)
    client.execute_migration(client.calculate_plan(1, 2))
    write()

    path.rename(path.with_name("replaced"))
    backup.rename(path)
    producer.model = model

    wait_until(lambda: cluster.routing("t") == [0, 0], 30)
    write()
    client.execute_migration(client.calculate_plan(1, 2))
    assert cluster.routing("t") == [0, 1]
    write()
