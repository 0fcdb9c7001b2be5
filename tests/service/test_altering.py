"""Options and types that change beside a running cluster."""

import pyarrow as pa
import pytest
from deltalake import DeltaTable

import headrace
from support.processes import wait_until
from support.readers import values
from support.tables import counts, rows


def test_producers_and_workers_follow_new_options_without_a_restart(start_cluster, cli):
    client = start_cluster({"t": {}}, groups=1).client

    def is_too_large():
        try:
            client.upsert("t", rows(range(1000))).wait(60)
        except headrace.InvalidInput as error:
            return "push_max_bytes" in str(error)

    assert not is_too_large()

    cli("alter", "lake/t", "--set", "push_max_bytes=2kB", "--set", "new_columns=refuse")

    with pytest.raises(headrace.BadRows):
        client.upsert("t", rows([1], extra=1)).wait(60)
    wait_until(is_too_large, 30)


def test_a_key_and_a_column_widen_once_though_two_groups_need_it(start_cluster):
    cluster = start_cluster({"t": {"shards": 4}}, groups=2)
    narrow = pa.table({"id": pa.array(range(40), pa.int8()), "v": [1] * 40})
    cluster.client.upsert("t", narrow).wait(60)

    result = cluster.client.upsert("t", rows([*range(20), 1000, 10**25], v=0.5)).wait(60)

    assert counts(result) == {"updated": 20, "inserted": 2}
    halves = dict.fromkeys([*range(20), 1000, 10**25], 0.5)
    assert values(cluster.path("t")) == dict.fromkeys(range(20, 40), 1) | halves
    operations = [commit["operation"] for commit in DeltaTable(cluster.path("t")).history()]
    assert operations.count("CHANGE COLUMN") == 1
