"""Where a table is in a topic, and what happens when the topic changes under it."""

import datetime as dt

import pytest
from confluent_kafka import Consumer, TopicPartition

import headrace
from headrace.inputs.formats.input_file import ReadSettings
from headrace.sources.kafka.broker import TopicFetcher, broker_of
from headrace.sources.kafka.position import positions_of
from headrace.sources.kafka.settings import Topic as Declared
from headrace.sources.kafka.source import TopicSource
from headrace.storage.storage import Storage
from headrace.table.core.fence import ShardFence
from headrace.table.core.view import TableView
from headrace.table.standalone import StandaloneWriter
from headrace.table.write.ingest import IngestPolicy, ingest
from support.processes import wait_until
from support.readers import read_deltalake
from support.servers.kafka import PASSWORD, USER
from support.topics import Topic, on_the_kafka_worker

pytestmark = on_the_kafka_worker


def sums_table(path, **keywords):
    return headrace.Table.create(path, key="id", aggregate={"n": "sum"}, **keywords)


def sums(path):
    return {row["id"]: row["n"] for row in read_deltalake(path).to_pylist()}


def ones(*keys):
    return [{"id": key, "n": 1} for key in keys]


def offsets(path, topic):
    (view := TableView.open(Storage(path))).catch_up()
    return list(positions_of(view, Declared(url=topic.url))[0].offsets)


@pytest.mark.parametrize(
    ("start", "read"),
    [("earliest", {1, 2, 3}), ("latest", {3}), ("2026-03-01T12:00", {2, 3}), ("2999-01-01", {3})],
)
def test_a_table_starts_where_it_is_told_to_and_only_once(kafka, path, start, read):
    topic = Topic(kafka, retention_ms=-1)
    noon_ms = int(dt.datetime(2026, 3, 1, 12, tzinfo=dt.UTC).timestamp() * 1000)
    topic.send(*ones(1), timestamp=noon_ms - 1)
    topic.send(*ones(2), timestamp=noon_ms)
    table = sums_table(path, options={"start_from": start})
    table.load(topic.url)

    topic.send(*ones(3), partition=1)
    table.load(topic.url)

    assert sums(path) == dict.fromkeys(read, 1)


def test_a_topic_that_was_made_anew_stops_the_table_until_it_is_sought(topic, path):
    table = sums_table(path)
    topic.send(*ones(1))
    table.load(topic.url)
    topic.delete()
    topic.create()
    topic.send(*ones(2, 3))

    with pytest.raises(headrace.HeadraceError, match=r"made anew.*headrace seek"):
        table.load(topic.url)
    table.seek(topic.url, "next")
    table.load(topic.url)

    assert sums(path) == {1: 1, 2: 1, 3: 1}


def test_offsets_as_a_sequence_do_not_carry_over_to_a_new_topic(topic, path):
    table = headrace.Table.create(path, key="id", sequence="_offset")
    table.load(topic.url)
    topic.delete()
    topic.create()

    with pytest.raises(headrace.InvalidUsage, match="would seem stale"):
        table.seek(topic.url, "next")


def test_retention_that_overtakes_the_table_stops_it_with_a_way_to_go_on(topic, path, cli):
    table = sums_table(path)
    topic.send(*ones(1))
    topic.send(*ones(9), partition=1)
    table.load(topic.url)
    topic.send(*ones(2, 3, 4))
    topic.delete_before(3)

    said = cli.error("upsert", path, topic.url)
    sought = cli("seek", path, topic.url, "--to", "next").stdout

    assert f"deleted offsets 1 to 2 of {topic.url}, partition 0" in said
    assert sought == "The table passes over 2 offsets, and reads 0 again.\n"
    assert cli("upsert", path, topic.url).stdout.startswith("Read 1 message: 1 inserted")
    assert sums(path) == {1: 1, 4: 1, 9: 1}


def test_a_new_table_can_be_sought_past_what_it_cannot_take(topic, path):
    table = sums_table(path)
    topic.send("bad")

    table.seek(topic.url, "latest")
    topic.send(*ones(1))

    assert (table.load(topic.url).inserted, table.rejects()) == (1, [])


def test_going_back_adds_to_sums_again_only_when_forced(topic, path):
    table = sums_table(path)
    topic.send(*ones(1))
    table.load(topic.url)

    with pytest.raises(headrace.InvalidUsage, match="second time"):
        table.seek(topic.url, "earliest")
    table.seek(topic.url, dt.datetime(2000, 1, 1), force=True)
    table.load(topic.url)

    assert sums(path) == {1: 2}


def test_a_late_reader_of_a_compacted_topic_is_warned(kafka, path):
    settings = {"delete_retention_ms": 1, "segment_ms": 100, "min_cleanable_dirty_ratio": 0}
    topic = Topic(kafka, 1, cleanup_policy="compact", **settings)
    table, declared = headrace.Table.create(path, key="id"), Declared(url=topic.url)
    topic.send(("1", {"id": 1}))
    assert table.load(topic.url).notices == ()
    topic.send(("1", None))

    def has_lost_its_tombstone():
        topic.send(("2", {"id": 2}))
        state, fetcher = broker_of(declared).state(declared), TopicFetcher(declared)
        ((messages, _),) = fetcher.fetch(state.identity, (1,), state.ends, is_exact=True)
        fetcher.close()
        return messages.values.null_count == 0

    wait_until(has_lost_its_tombstone)

    assert "may have missed tombstones" in " ".join(table.load(topic.url).notices)


def test_added_partitions_are_read_from_their_start_even_after_latest(topic, path):
    table = sums_table(path, options={"start_from": "latest"})
    table.load(topic.url)
    topic.grow_to(5)
    topic.send(*ones(1, 1), partition=4)

    table.load(topic.url)

    assert (sums(path), offsets(path, topic)) == ({1: 2}, [0, 0, 0, 0, 2])


def test_only_committed_transactions_count_and_their_markers_leave_no_lag(topic, path):
    table, producer = sums_table(path), topic.transactional()
    for key, end in ((1, producer.commit_transaction), (2, producer.abort_transaction)):
        producer.begin_transaction()
        topic.send(*ones(key, key), by=producer)
        end()
    wait_until(lambda: topic.ends() == [6, 0, 0])
    producer.begin_transaction()
    topic.send(*ones(3), by=producer)
    topic.send(*ones(4))

    wait_until(lambda: table.load(topic.url) and offsets(path, topic) == [6, 0, 0])
    assert sums(path) == {1: 2}
    producer.commit_transaction()
    wait_until(lambda: table.load(topic.url) and offsets(path, topic) == [9, 0, 0])
    assert sums(path) == {1: 2, 3: 1, 4: 1}


def test_shards_from_groups_at_unlike_offsets_are_brought_together(topic, path):
    sums_table(path, shards=2)
    view, keys = TableView.open(Storage(path)), range(20)
    for partition in (0, 1, 0, 1):
        topic.send(*ones(*keys), partition=partition)

    def read(shards, until):
        source = TopicSource(Declared(url=topic.url, until=until), view, ReadSettings())
        ingest(source, StandaloneWriter(view), ShardFence(view, 0, lambda: shards), IngestPolicy())

    read([0], [30, 5, 0])
    read([1], [5, 30, 0])
    read([0, 1], None)

    assert sums(path) == dict.fromkeys(keys, 4)


def test_no_group_has_offsets(topic, path):

    topic.send(*ones(1))
    sums_table(path).load(topic.url)

    consumer = Consumer(topic.kafka.client_settings(**{"group.id": "headrace"}))
    (found,) = consumer.committed([TopicPartition(topic.name, 0)], 30)
    consumer.close()
    assert found.offset < 0


def test_sasl_and_tls_take_their_secrets_from_the_environment(topic, path, monkeypatch):
    monkeypatch.setattr("headrace.sources.kafka.broker.ANSWER_SECONDS", 1.5)
    kafka, table = topic.kafka, sums_table(path)
    topic.send(*ones(1))
    url = f"kafka://127.0.0.1:{kafka.secure_port}/{topic.name}?security.protocol=SASL_SSL"
    url += f"&sasl.mechanism=PLAIN&ssl.ca.location={kafka.certificate}&sasl.username={USER}"
    monkeypatch.setenv("HEADRACE_KAFKA_SASL_PASSWORD", "wrong-w0rd")
    with pytest.raises(headrace.ServiceError, match="Authentication failed") as refused:
        table.load(url)
    assert "w0rd" not in str(refused.value)

    monkeypatch.setenv("OWN_VARIABLE", PASSWORD)
    monkeypatch.setattr("headrace.sources.kafka.broker.ANSWER_SECONDS", 10)
    assert table.load(f"{url}&sasl.password=env:OWN_VARIABLE").inserted == 1
