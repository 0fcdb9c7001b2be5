"""Tables and landing folders on a real S3 server."""

import io
import os
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

import headrace
from headrace import Table
from headrace.sources.landing.listing import is_ignored
from headrace.storage.storage import Storage
from support.cluster import Cluster, Producer
from support.landing import AT_ONCE, Landing
from support.readers import by_key, read_deltalake, values
from support.residue import files_holding
from support.servers import s3
from support.servers.replica import Replica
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


def test_a_bucket_is_restored_and_then_erased_of_a_key(root, tmp_path):
    table, storage = Table.create(root, key="id", sequence="at"), Storage(root)
    table.upsert([*rows([1, 2], at=1, v="good"), *rows([7], at=1, v="zz-secret")])
    table.delete(rows([1, 7], at=9))

    assert counts(table.restore(0)) == {"inserted": 2}
    assert [entry.change for entry in table.history({"id": 7})] == ["insert", "delete", "insert"]
    table.erase(rows([7]))

    for number, entry in enumerate(storage.walk(lambda name: False, follow_links=False)):
        (tmp_path / str(number)).write_bytes(storage.read(entry.path))
    assert files_holding("good", tmp_path)
    assert files_holding("zz-secret", tmp_path) == []
    assert (values(root), table.verify().problems) == ({1: "good", 2: "good"}, ())


def test_a_rebalance_moves_an_index_through_the_bucket_under_load(cli, redis_server, root, proxy):
    cluster = Cluster(cli, redis_server.url, {"t": {"path": root, "shards": 2}}, groups=1, spare=1)
    producer = Producer(cluster.client, "t", 0)
    producer.push("upsert")[0].wait(60)

    with producer.pushing() as sent:
        cluster.client.execute_migration(cluster.client.calculate_plan(1, 2))
    sent.append(producer.push())

    assert [counts(receipt.wait(60)) for receipt, _ in sent] == [wanted for _, wanted in sent]
    assert (cluster.routing("t"), by_key(read_deltalake(root))) == ([0, 1], producer.model.rows)
    assert {m for m, path in proxy.requests if "/moves/" in path and ".run" in path} >= {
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


def test_a_listing_is_paged_and_a_missing_bucket_is_explained(root, cli, proxy):
    folder = Storage(root)
    list(folder.map(lambda number: folder.write(f"{number}.csv", b"x"), range(1100)))

    assert len(folder.walk(lambda _: False, follow_links=False)) == len(folder.names()) == 1100
    for name in ("0.csv", "999.csv"):  # On the first page, and on the last.
        proxy.aliases = {name: "odd//key"}
        assert len(folder.walk(lambda _: False, follow_links=False)) == 1100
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


def land(root, *names):
    """Land files whose one row has the file's number as its key."""
    for number, name in enumerate(names):
        Storage(f"{root}/in").write(name, f"id,v\n{number},a\n".encode())


@pytest.fixture
def worker(root, path, proxy):
    Table.create(path, key="id", options=AT_ONCE)
    return Landing(f"{root}/in", path)


def test_folder_markers_at_any_depth_are_ignored_but_an_empty_file_is_not(root, server, worker):
    markers = ["", "incoming/", "a/b/v1.2/", "done/", "done/_SUCCESS", "day=1_$folder$"]
    for key in [*markers, "empty.csv"]:
        assert (
            s3.status_of(("127.0.0.1", server), "PUT", f"{root.removeprefix('s3:/')}/in/{key}")
            == 200
        )
    land(root, "1.csv")

    worker.run()

    assert (set(worker.fates), worker.run()) == ({"1.csv", "empty.csv"}, 0)


def test_an_export_in_a_bucket_waits_for_its_marker(root, path):
    table, folder = Table.create(path, key="id", options=AT_ONCE), Storage(f"{root}/in")
    table.upsert(rows([1, 2, 3], v="a"))
    worker = Landing(f"{root}/in", path, mode="sync")
    folder.write("night/part-0.csv", b"id,v\n1,a\n")
    folder.write("night/part-1.csv", b"id,v\n2,b\n")
    assert worker.poll() == 0

    folder.write("night/_SUCCESS", b"")
    worker.run()

    assert values(path) == {1: "a", 2: "b"}
    assert table.load(f"{root}/in/night", mode="sync").unchanged == 2
    assert table.load(f"{root}/in/night/part-0.csv", mode="sync").deleted == 1


def test_an_object_that_is_listed_but_not_served_is_rejected_once(root, proxy, worker, path):
    land(root, "a.csv", "b/é.csv", "c.csv")
    proxy.fault = lambda method, path: "deny that it exists" if "/in/b/" in path else None

    worker.run()

    assert worker.fates == {"a.csv": "loaded", "b/é.csv": "rejected", "c.csv": "loaded"}
    assert (worker.run(), values(path)) == (0, {0: "a", 2: "a"})


def test_an_object_that_is_removed_before_it_loads_is_only_skipped(root, worker):
    land(root, "a.csv", "b.csv")
    worker.poll()
    Storage(f"{root}/in").delete(["a.csv"])

    worker.run()

    assert worker.fates == {"a.csv": "skipped", "b.csv": "loaded"}


@pytest.mark.parametrize("key", ["m//x.csv", "/a.csv", "m/./x.csv", "m/../a.csv", "m\x01.csv"])
def test_a_key_that_cannot_be_opened_is_rejected_and_the_rest_load(root, proxy, worker, path, key):
    land(root, "a.csv", "m.csv", "z +é.csv")
    proxy.aliases = {"m.csv": key}

    worker.run()

    assert worker.fates == {"a.csv": "loaded", key: "rejected", "z +é.csv": "loaded"}
    assert ["rename it" in reject.reason for reject in worker.rejects] == [True]
    assert (worker.run(), values(path)) == (0, {0: "a", 2: "a"})


def test_deleting_an_odd_key_never_deletes_its_tidy_twin(root):
    land(root, "a.csv")

    Storage(f"{root}/in").delete(["/a.csv"])

    assert Storage(root).names("in") == ["a.csv"]


def test_a_forbidden_object_is_rejected_and_can_be_reloaded(cli, root, proxy, path):
    land(root, "a.csv", "b.csv")
    proxy.fault = lambda method, path: "forbid" if path.endswith("/a.csv") else None
    command = ["run", f"{root}/in", path, "--once", "--key", "id", "--set", "settle_time=0"]

    assert "a.csv may not be read" in cli(*command, status=3).stderr
    assert values(path) == {1: "a"}

    proxy.fault = lambda method, path: None
    cli("files", path, "a.csv", "--reload")
    Landing(f"{root}/in", path).run()
    assert values(path) == {0: "a", 1: "a"}


@pytest.mark.parametrize("forbidden", ["", ".csv"], ids=["every request", "every object"])
def test_credentials_that_fail_for_the_whole_folder_reject_nothing(root, proxy, worker, forbidden):
    land(root, "a.csv", "b.csv")
    worker.poll()
    proxy.fault = lambda method, path: "forbid" if forbidden in path else None

    with pytest.raises(headrace.StorageError, match=r"403.*check the credentials"):
        worker.loader.load()
    proxy.fault = lambda method, path: None
    worker.run()

    assert (worker.fates, worker.rejects) == ({"a.csv": "loaded", "b.csv": "loaded"}, [])


@pytest.mark.parametrize("part", ["_delta_log/0", "/state/", "/0000", "conditional-put"])
def test_a_conditional_put_that_meets_another_in_flight_is_retried_with_pauses(
    root, proxy, monkeypatch, part
):
    Table.create(f"{root}/t", key="id", options=AT_ONCE).upsert(rows([9], v="a"))
    land(root, "a.csv")
    worker, pauses, sleep = Landing(f"{root}/in", f"{root}/t"), [], time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: pauses.append(seconds) or sleep(0))
    # The conflict lasts for a second of the writer's pauses.
    proxy.fault = lambda method, path: (
        "conflict" if method == "PUT" and part in path and sum(pauses) < 1 else None
    )

    worker.run()

    assert (sum(pauses) >= 1, values(f"{root}/t")) == (True, {0: "a", 9: "a"})


IMPATIENT = {"timeout": "1s", "retry_config": {"max_retries": 0}}


@pytest.mark.parametrize("write", [Storage.write, Storage.create])
def test_a_slow_transfer_outlives_the_timeout(root, proxy, write):
    storage, content = Storage(root, IMPATIENT), os.urandom(2_000_000)
    proxy.bytes_a_second = 1_500_000

    write(storage, "file", content)

    assert storage.read("file") == content


def test_a_server_that_falls_silent_still_times_out(root, proxy, monkeypatch):
    monkeypatch.setenv("AWS_TIMEOUT", "1s")
    storage = Storage(root, {"retry_config": {"max_retries": 0}})
    proxy.fault = lambda method, path: "hang"

    for request in (lambda: storage.write("file", bytes(300_000)), lambda: storage.read("file")):
        with pytest.raises(headrace.StorageError) as raised:
            request()
        assert isinstance(raised.value.__cause__, TimeoutError)


def test_a_large_upload_goes_in_parts_and_is_aborted_if_one_fails(root, proxy):
    storage, content = Storage(root, {"retry_config": {"max_retries": 1}}), os.urandom(9 << 20)
    planned(proxy, "PUT", "partNumber=2", ["throttle", "throttle", "throttle"])

    with pytest.raises(headrace.StorageError, match="SlowDown"):
        storage.write("file", content)
    assert [method for method, path in proxy.requests if "uploadId" in path].count("DELETE") == 1
    storage.write("file", content)

    assert storage.read("file") == content
