"""Options, types and columns that change beside a running cluster."""

import pyarrow as pa
import pytest
from deltalake import DeltaTable

import headrace
from support.cluster import up, write_config
from support.files import drop
from support.processes import wait_until
from support.readers import by_key, read_deltalake, values
from support.tables import counts, rows

pytestmark = pytest.mark.slow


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


def test_pushes_that_wait_for_a_worker_land_in_the_columns_that_they_meant(start_cluster, cli):
    cluster = start_cluster({"t": {"shards": 2}}, groups=1)
    client = cluster.client
    client.upsert("t", rows([1], a=1, b=10, gone=0)).wait(60)
    cluster.kill(0)
    waiting = client.upsert("t", rows([2], a=2, b=20, gone=0))

    renames = [f"--rename-column={pair}" for pair in ("a=b", "b=a", "id=no")]
    cli("alter", "lake/t", *renames, "--drop-column", "gone")
    later = client.upsert("t", [{"no": 3, "b": 3, "a": 30}])
    cluster.start(0, "worker", "--group", 0)

    assert [counts(each.wait(60)) for each in (waiting, later)] == [{"inserted": 1}] * 2
    found = by_key(read_deltalake(cluster.path("t")), "no")
    assert found == {n: {"no": n, "b": n, "a": 10 * n} for n in (1, 2, 3)}


def test_a_service_goes_on_with_a_file_that_the_table_has_outgrown(cli, landing):
    table = {"partition_by": "p", "shards": 2, "where": "a > 0", "drop": ["ssn"]}
    table |= {"types": {"gone": "long"}, "landing": str(landing), "options": {"settle_time": 0}}
    write_config(cli.folder, {"t": table}, groups=2, flower={"enabled": False})
    path, (process, url) = cli.folder / "lake" / "t", up(cli)
    client = headrace.connect(url)
    receipts = [client.upsert("t", rows([0], p="x", a=1, gone=1))]
    receipts[0].wait(60)

    renames = [f"--rename-column={pair}" for pair in ("id=no", "a=b", "p=part")]
    altering = cli.start("alter", path, *renames, "--drop-column", "gone")
    while altering.poll() is None or len(receipts) < 3:
        receipts.append(client.upsert("t", rows([len(receipts)], p="x", a=1, gone=1)))
        receipts[-1].wait(60)
    receipts.append(client.upsert("t", rows([len(receipts)], p="x", a=1, gone=1)))
    receipts[-1].wait(60)
    process.terminate()
    process.wait(60)
    cli("reshard", path, "--shards", 3)
    drop(landing, "old.jsonl", rows([len(receipts)], p="x", a=1, gone=1) + rows([0], p="x", a=0))
    up(cli)

    wanted = {n: {"no": n, "part": "x", "b": 1} for n in range(1, len(receipts) + 1)}
    wait_until(lambda: by_key(read_deltalake(path), "no") == wanted)
    said = cli("check").stdout
    assert "write shards = 3, or run 'headrace reshard TABLE --shards 2'" in said
    assert 'write key = ["no"], and partition_by = ["part"], and types = {}' in said
    assert 'where = "b > 0"' in said
    assert "1 table would stay as before" in said


def test_flags_with_the_old_names_still_load(cli, landing):
    flags = "--key", "id", "--sequence", "at", "--type", "a=string", "--derive", "b=upper(a)"
    drop(landing, "1.csv", "id,at,a\n1,1,x\n")
    cli("upsert", "lake/t", landing / "1.csv", *flags)
    cli("alter", "lake/t", *(f"--rename-column={name}=new_{name}" for name in ("id", "at", "a")))
    drop(landing, "2.csv", "id,at,a\n1,2,y\n")

    cli("run", landing, "lake/t", *flags, "--once", "--set", "settle_time=0")

    found = read_deltalake(cli.folder / "lake" / "t").to_pylist()
    assert found == [{"new_id": 1, "new_at": 2, "new_a": "y", "b": "Y"}]
