"""Topics as users run them: the command, `headrace.toml`, and a cluster that meets faults."""

import random
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
from prometheus_client import generate_latest

import headrace
from headrace.cluster.core.transport.connection import connect
from headrace.cluster.metrics import ClusterCollector
from headrace.cluster.status import StatusReader, fetch_status
from support.avro import encoder, record
from support.cluster import up, write_config
from support.monitoring import Flower
from support.processes import Headrace, wait_until
from support.readers import read_deltalake, read_duckdb
from support.servers.kafka import PASSWORD, USER
from support.topics import Topic, on_the_kafka_worker

pytestmark = on_the_kafka_worker


def count_of(path):
    with suppress(headrace.TableNotFound):
        return len(headrace.Table.open(path).to_arrow())


def test_once_reads_to_where_the_topic_ended_beside_a_folder(topic, cli, landing):
    topic.send(*((str(n), {"id": n}) for n in range(50)), "bad")
    (landing / "a.jsonl").write_text('{"id": -1}\n')
    flags = ["--key", "id", "--shards", 2, "--groups", 2, "--once", "--set", "settle_time=0"]

    first = cli.start("run", topic.url, "landing", "t", *flags)
    wait_until((cli.folder / "t").exists)
    topic.send({"id": 99})

    assert first.wait(60) == 3
    assert first.stdout.read().startswith("Loaded 1 file, and read 51 messages: 51 inserted")
    assert f"{topic.url}, partition 0, offset" in cli.stderr
    second = cli.json("run", topic.url, "t", "--once")
    assert (second["messages"], second["inserted"]) == (1, 1)


def test_mistakes_get_one_line_each_and_create_nothing(topic, cli):
    topic.send({"id": 1})
    base = f"kafka://{topic.kafka.address}"

    for status, said, url, *flags in [
        (2, "must look like", base),
        (2, "SASL_PASSWORD", topic.url.replace("//", "//ann:hunter2@")),
        (2, "is a secret", f"{topic.url}?sasl.password=hunter2"),
        (2, "sets Kafka's isolation.level itself", f"{topic.url}?isolation.level=x"),
        (2, "No such configuration property", f"{topic.url}?colour=red"),
        (1, "There is no topic", f"{base}/missing"),
        (2, "not csv", topic.url, "--format", "csv"),
        (2, "holds changes", topic.url, "--mode", "sync"),
        (2, "REGISTRY_AUTH", topic.url, "--set", "schema_registry=http://a:hunter2@127.0.0.1"),
        (2, "has the key column 'no'", topic.url, "--key", "no"),
    ]:
        key = [] if "--key" in flags else ["--key", "id"]
        line = cli.error("run", url, "t", *key, *flags, status=status)
        assert said in line
        assert "hunter2" not in line
    assert not (cli.folder / "t").exists()


def test_without_the_client_the_command_says_how_to_install_it(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nsys.modules['confluent_kafka'] = None\n"
    )
    cli = Headrace(tmp_path, str(tmp_path))

    for command in (
        ["run", "kafka://127.0.0.1:1/a", "t"],
        ["upsert", "t", "kafka://127.0.0.1:1/a"],
    ):
        assert "pip install 'headrace[kafka]'" in cli.error(*command, "--key", "id", status=2)


def test_the_password_reaches_no_file_and_no_redis(topic, cli, monkeypatch):
    monkeypatch.setenv("SHOP_PASSWORD", PASSWORD)
    for name, value in {"SASL_USERNAME": USER, "SSL_CA_LOCATION": topic.kafka.certificate}.items():
        monkeypatch.setenv(f"HEADRACE_KAFKA_{name}", str(value))
    query = "security.protocol=SASL_SSL&sasl.mechanism=PLAIN&sasl.password=env:SHOP_PASSWORD"
    topic.send({"id": 1})

    url = f"kafka://127.0.0.1:{topic.kafka.secure_port}/{topic.name}?{query}"
    service = cli.start("run", url, "t", "--key", "id")
    wait_until(lambda: "Read 1 message" in cli.stderr)
    service.send_signal(signal.SIGTERM)

    assert service.wait(30) == 0
    files = [path for path in cli.folder.rglob("*") if path.is_file()]  # Redis's own among them.
    assert any(b"SHOP_PASSWORD" in path.read_bytes() for path in files)
    assert [path for path in files if PASSWORD.encode() in path.read_bytes()] == []


def test_one_topic_feeds_several_tables_and_one_that_is_stuck_shows_its_lag(kafka, cli):
    topic = Topic(kafka, 2)

    def send(table, key):
        topic.send({"after": {"id": key}, "source": {"table": table}, "op": "c"}, partition=1)

    tables = {n: {"format": "debezium", "options": {"source_table": n}} for n in ("a", "b")}
    top = {
        "sources": {"shop": {"url": topic.url, "tables": ["a", "b"]}},
    }
    write_config(cli.folder, tables, **top)
    send("a", 1), send("b", 1), send("b", 2)
    assert f"read {topic.url}" in cli("check").stdout
    cli(
        "upsert",
        "lake/b",
        topic.url,
        "--key",
        "id",
        "--format",
        "debezium",
        "--set",
        "source_table=b",
    )
    send("b", 3), send("a", 2), send("b", 4)
    topic.delete_before(4, partition=1)

    _, url = up(cli)

    wait_until(lambda: count_of(cli.folder / "lake/a") == 1)
    wait_until(lambda: "Kafka has deleted" in " ".join(fetch_status(url)["problems"]))
    assert (
        f"b: The topic {topic.name} has 3 messages waiting, by partition 1: 3."
        in cli("status").stdout
    )
    metrics = generate_latest(ClusterCollector(StatusReader(url))).decode()
    assert (
        f'headrace_topic_lag_messages{{partition="1",table="b",topic="{topic.name}"}} 3.0'
        in metrics
    )
    wait_until(lambda: "3 messages waiting, by partition 1: 3." in Flower(cli).rows_of_tables())
    cli("seek", "lake/b", topic.url, "--to", "next")
    wait_until(lambda: count_of(cli.folder / "lake/b") == 3)
    wait_until(lambda: not fetch_status(url)["problems"])
    assert [t["topics"][0]["lag_messages"] for t in fetch_status(url)["tables"]] == [0, 0]


@pytest.mark.timeout(600)
def test_sums_equal_their_model_through_every_fault(kafka, registry, cli, monkeypatch):
    monkeypatch.setenv("HEADRACE_LEASE_SECONDS", "3")
    topic, schema, path = Topic(kafka, 2), record(id="long", n="long"), cli.folder / "lake/sums"
    avro, chance, model = encoder(schema, registry.register(schema)), random.Random(21), Counter()
    sources = {"sums": {"url": topic.url, "schema_registry": registry.url}}
    tables = {"sums": {"shards": 4, "aggregate": {"n": "sum"}}}
    write_config(cli.folder, tables, groups=2, flower={"enabled": False}, sources=sources)
    service, url = up(cli)
    has_ended, turn, bad = threading.Event(), threading.Lock(), []

    def produce():
        producer = topic.transactional()
        while not has_ended.wait(0.02):
            with turn:
                producer.list_topics(topic.name, 30)
                producer.begin_transaction()
                rows = [{"id": chance.randrange(500), "n": chance.randrange(99)} for _ in range(40)]
                messages = [*(chance.choice([dict, avro])(row) for row in rows), b"bad"]
                for half in (messages[:20], messages[20:]):
                    topic.send(*half, by=producer, partition=chance.randrange(topic.partitions))
                if chance.random() < 0.3:
                    producer.abort_transaction()
                    continue
                producer.commit_transaction()
                bad.append(1)
                for row in rows:
                    model[row["id"]] += row["n"]

    def total():
        with suppress(headrace.TableNotFound):
            rows = headrace.Table.open(path).to_arrow()
            return sum(rows["n"].to_pylist()) if len(rows) else 0

    def await_progress():
        with turn:
            sent = sum(model.values())
        wait_until(lambda: producing.done() or (total() or 0) > sent, 120)
        assert not producing.done(), producing.result()

    def kill(*parts):
        for process in (
            each for part in parts for each in wait_until(lambda p=part: cli.processes(p))
        ):
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def grow():
        with turn:
            topic.grow_to(5)

    def restart_broker():
        with turn:
            # Otherwise the broker may give one half of a transaction the next one's marker.
            wait_until(lambda: not topic.has_open_transaction())
            kafka.kill()
            try:
                wait_until(lambda: "Cannot use Kafka" in " ".join(fetch_status(url)["problems"]))
            finally:
                kafka.start()

    def restart_service():
        service.kill()
        wait_until(lambda: not cli.processes())
        up(cli)

    faults = [
        lambda: kill("headrace_workers 0"),
        grow,
        restart_broker,
        lambda: connect(url).flushall(),
        lambda: kill("headrace_workers 1", "headrace_scheduler", "-server"),
        restart_service,
        lambda: cli("rebalance", "--groups", 1),
        lambda: cli("rebalance", "--groups", 2),
    ]
    with ThreadPoolExecutor(1) as pool:
        producing = pool.submit(produce)
        try:
            await_progress()
            for fault in faults:
                fault()
                await_progress()
        finally:
            has_ended.set()
        producing.result()
    wait_until(lambda: total() >= sum(model.values()))

    def is_at_the_end():
        (status,) = fetch_status(url)["tables"][0]["topics"]
        return [each["offset"] for each in status["partitions"]] == topic.ends()

    wait_until(is_at_the_end)
    for read in (read_deltalake, read_duckdb):
        assert {row["id"]: row["n"] for row in read(path).to_pylist()} == model
    assert len(headrace.Table.open(path).rejects()) == len(bad)
    assert "Traceback" not in "".join(
        p.read_text() for p in cli.folder.glob(".headrace/logs/*.log")
    )
