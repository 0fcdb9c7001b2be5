"""Tables and landing folders on a real S3 server."""

import io
import os
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

import headrace
from headrace import Table
from headrace.delta.storage import Storage
from headrace.landing.listing import is_ignored
from support import s3
from support.cluster import Cluster, Producer
from support.readers import by_key, read_deltalake, values
from support.replica import Replica
from support.tables import counts, rows

pytestmark = [
    pytest.mark.skipif(not s3.HAS_SERVER, reason="SeaweedFS's weed must be on PATH."),
    pytest.mark.xdist_group("s3"),
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with s3.seaweedfs(tmp_path_factory.mktemp("s3")) as port:
        yield port


@pytest.fixture(autouse=True)
def proxy(server, monkeypatch):
    with s3.Proxy(server) as proxy:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in proxy.environment.items():
            monkeypatch.setenv(name, value)
        yield proxy


@pytest.fixture
def root():
    return f"s3://{s3.BUCKET}/{uuid.uuid4().hex}"


def planned(proxy, method, part, faults):
    """Plant faults, one for each matching request. Return those that are left."""
    left = list(faults)
    proxy.fault = lambda m, path: left.pop(0) if left and m == method and part in path else None
    return left


def test_the_main_job_loads_archives_and_maintains_in_a_bucket(cli, root):
    folder, table, parquet = Storage(f"{root}/in"), f"{root}/table", io.BytesIO()
    pq.write_table(pa.table({"id": [2, 3], "v": ["b", "b"]}), parquet)
    folder.write("1 #é%41.csv", b"id,v\n1,a\n2,a\n")
    folder.write("day=1/2.parquet", parquet.getvalue())
    options = [
        "settle_time=0",
        "clean_source=archive",
        "max_files_per_batch=1",
        "checkpoint_interval=1",
    ]
    command = ["run", folder.location, table, "--once", *(f"--set={option}" for option in options)]

    summary = cli.json(*command, "--key", "id")

    assert (summary["files_loaded"], values(table)) == (2, {1: "a", 2: "b", 3: "b"})
    assert (folder.walk(is_ignored, follow_links=False), len(folder.names("_archive"))) == ([], 2)
    assert "_last_checkpoint" in Storage(table).names("_delta_log")
    folder.write("3.jsonl", b'{"id": 3, "v": "c"}\n')
    assert cli.json("upsert", table, f"{root}/in/3.jsonl")["updated"] == 1
    assert cli.json("files", table, "3.jsonl")["status"] == "waiting"
    assert cli.json("verify", table)["ok"]


def test_a_rebalance_moves_an_index_through_the_bucket_under_load(cli, redis_server, root, proxy):
    cluster = Cluster(cli, redis_server.url, {"t": {"path": root, "shards": 2}}, groups=1, spare=1)
    producer = Producer(cluster.client, "t", 0)
    producer.push("upsert")[0].wait(60)

    with producer.pushing() as sent:
        cluster.client.execute_migration(cluster.client.calculate_plan(1, 2))
    sent.append(producer.push())

    assert [counts(receipt.wait(60)) for receipt, _ in sent] == [wanted for _, wanted in sent]
    assert (cluster.routing("t"), by_key(read_deltalake(root))) == ([0, 1], producer.model.rows)
    assert {m for m, path in proxy.requests if "/moves/" in path and ".arrow" in path} >= {
        "PUT",
        "GET",
    }
    assert Storage(root).names("_headrace/moves") == []
    assert "dummy-secret" not in cli.stderr + str(redis_server.client.get("headrace:table:t"))


def test_racing_writers_compaction_vacuum_and_the_feed(root):
    Table.create(root, key="id", options={"compact_min_files": 3}).upsert(rows(range(9), v=0))

    def write(writer):
        table = Table.open(root)
        for number in range(1, 5):
            table.upsert(rows([writer, 10 * number + writer], v=number))

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, range(2)))
    replica = Replica().consume(headrace.subscribe(root, since=0, name="s"))
    Table.open(root).compact(full=True)
    headrace.unsubscribe(root, "s")
    Table.open(root).vacuum(0, force=True)

    assert replica.tables[root] == by_key(read_deltalake(root))
    assert (len(values(root)), values(root)[1]) == (17, 4)
    assert len([name for name in Storage(root).names() if name.endswith(".parquet")]) < 4


@pytest.mark.parametrize("fault", ["throttle", "lose the reply", "hang"])
@pytest.mark.parametrize("part", ["_delta_log/", "/shard", "/state/"])
def test_a_put_that_fails_or_loses_its_reply_takes_effect_once(root, proxy, fault, part):
    Table.create(root, key="id").upsert(rows([1], v="a"))
    table = Table.open(root, storage_options={"timeout": "4s"})
    left = planned(proxy, "PUT", part, [fault] * (1 if fault == "hang" else 2))

    result = table.upsert(rows([1, 2], v="b"), idempotency_key="k")

    assert (counts(result), table.version) == ({"inserted": 1, "updated": 1}, 1)
    assert (len(left) < 2 - (fault == "hang"), values(root)) == (True, {1: "b", 2: "b"})


def test_a_store_that_ignores_conditional_puts_is_refused(root, proxy):
    Table.create(f"{root}/old", key="id").upsert(rows([1]))
    proxy.fault = lambda method, path: "ignore the condition"

    with pytest.raises(headrace.UnsupportedTable, match="ignores conditional puts"):
        Table.create(f"{root}/new", key="id")
    with pytest.raises(headrace.UnsupportedTable, match="ignores conditional puts"):
        Table.open(f"{root}/old").upsert(rows([2]))
    assert (
        Storage(f"{root}/new").walk(lambda _: False, follow_links=False),
        DeltaTable(f"{root}/old").version(),
    ) == ([], 0)


def test_credentials_may_come_as_deltalakes_storage_options_and_a_table_is_adopted(
    root, proxy, monkeypatch
):
    options = {name: value for name, value in proxy.environment.items() if "EC2" not in name}
    odd = ["a b", "50%", "x:y/z", "é#?"]
    write_deltalake(root, pa.table({"id": range(4), "p": odd}), partition_by="p")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")

    table = Table.adopt(
        root, key="id", storage_options=options | {"AWS_S3_ALLOW_UNSAFE_RENAME": "true"}
    )
    table.upsert([{"id": 0, "p": "50%"}])

    found = by_key(pa.table(DeltaTable(root, storage_options=options).scan()))
    assert [found[key]["p"] for key in range(4)] == ["50%", *odd[1:]]
    with pytest.raises(headrace.InvalidUsage, match="storage_options"):
        Table.open(root, storage_options=options | {"regoin": "x"})


def test_a_listing_is_paged_and_a_missing_bucket_is_explained(root, cli):
    folder = Storage(root)
    list(folder.map(lambda number: folder.write(f"{number}.csv", b"x"), range(1100)))

    assert len(folder.walk(lambda _: False, follow_links=False)) == len(folder.names()) == 1100
    assert "no-such-bucket" in cli.error("cat", "s3://no-such-bucket/table")


def test_a_commit_and_a_scan_of_a_large_file_take_few_requests(root, proxy):
    numbers = np.random.default_rng(0).integers(0, 2**60, (6, 300_000))
    table = Table.create(root, key="id")
    table.upsert(
        pa.table({"id": range(300_000)} | {f"c{n}": column for n, column in enumerate(numbers)})
    )
    table.upsert(rows([1], c0=1))

    proxy.requests.clear()
    table.upsert(rows([2], c0=1))
    assert len(proxy.requests) <= 8, proxy.requests
    proxy.requests.clear()
    assert len(table.to_arrow()) == 300_000
    assert len(proxy.requests) <= 10


@pytest.mark.parametrize(
    ("url", "options"),
    [
        ("s3://key:hunter2/a@lake/t", {}),
        ("s3://lake/a#b", {}),
        ("s3://[x/t", {}),
        ("s3://lake/t", {"endpoint": "127.0.0.1:1"}),
        ("s3://lake/t", {"endpoint": "http://u:hunter2@127.0.0.1:1"}),
        ("s3://lake/t", {"access_key_id": "hunter2\n"}),
    ],
)
def test_a_mistake_in_a_url_or_a_setting_is_explained_without_its_secret(url, options):
    with pytest.raises(headrace.InvalidUsage) as raised:
        Table.open(url, storage_options=options)

    assert "hunter2" not in str(raised.value)
