"""What a tombstone does, wherever the batches around it are cut."""

import pytest

import headrace
from headrace.sources.kafka import broker
from support.processes import wait_until
from support.readers import read_deltalake
from support.topics import event, on_the_kafka_worker

pytestmark = on_the_kafka_worker

ONE, TWO = {"id": 1}, {"id": 2}
STALE = [(ONE, event("c", ONE, lsn=9)), (ONE, event("d", ONE, lsn=5))]
OTHER = (TWO, event("d", TWO))
NULLS = ["null", '{"schema": null, "payload": null}', '{"payload":null,"schema":{"type":"struct"}}']


def ids(path):
    return sorted(read_deltalake(path)["id"].to_pylist())


@pytest.mark.parametrize("way", ["together", "by one consumer", "with restarts"])
@pytest.mark.parametrize(
    ("messages", "left"),
    [
        ([*STALE, (ONE, None), (ONE, None)], [1]),
        ([*STALE, OTHER, (ONE, NULLS[1])], [1]),
        ([*STALE, (None, event("t", None, lsn=2)), (ONE, None)], [1]),
        ([*STALE, *[OTHER] * 19, (ONE, None)], [1]),
        ([*STALE, *[OTHER] * 20, (ONE, None)], []),
        ([STALE[0], (TWO, event("u", TWO, lsn=10) | {"before": ONE}), (TWO, None)], []),
    ],
    ids=["twice", "spelled out", "after a truncate", "near", "far", "after a change of key"],
)
def test_one_is_passed_over_only_soon_after_a_delete(topic, path, monkeypatch, way, messages, left):
    table = headrace.Table.create(path, key="id", sequence="source.lsn")
    if way == "by one consumer":
        monkeypatch.setattr(broker, "_CONSUMED_MAX", 1)
        monkeypatch.setattr(broker, "_PIECE_MESSAGES", 1)
    parts = [messages[:2], messages[2:-1], messages[-1:]] if way == "with restarts" else [messages]

    for part in parts:
        topic.send(*part, partition=0)
        table.load(topic.url, format="debezium")

    assert (ids(path), table.rejects()) == (left, [])


def test_one_repeats_a_delete_of_an_earlier_transaction(topic, path):
    table, by = headrace.Table.create(path, key="id", sequence="source.lsn"), topic.transactional()

    for part, end in ((STALE, 3), ([(ONE, None)], 5)):
        by.begin_transaction()
        topic.send(*part, partition=0, by=by)
        by.commit_transaction()
        wait_until(lambda end=end: topic.ends()[0] == end)
        table.load(topic.url, format="debezium")

    assert ids(path) == [1]


@pytest.mark.parametrize("format", ["auto", "debezium"])
def test_one_may_be_spelled_out(topic, path, format):
    topic.send(*({"id": n, "v": n} for n in range(4)), partition=0)
    topic.send(*(({"id": n}, null) for n, null in enumerate(NULLS)), partition=0)

    headrace.Table.create(path, key="id").load(topic.url, format=format)

    assert read_deltalake(path).to_pylist() == [{"id": 3, "v": 3}]


def test_one_before_the_first_row_holds_off_an_older_message(topic, path):
    table = headrace.Table.create(path, key="id", sequence="_timestamp")
    topic.send((ONE, None), timestamp=1001)
    table.load(topic.url)

    topic.send(ONE, TWO, timestamp=1000)
    table.load(topic.url)

    assert ids(path) == [2]


def test_a_plain_one_counts_once_a_delete_has_shown_the_keys_type(topic, path, monkeypatch):
    monkeypatch.setattr(broker, "_CONSUMED_MAX", 1)
    monkeypatch.setattr(broker, "_PIECE_MESSAGES", 1)
    topic.send((ONE, None), ("3", None), timestamp=1001, partition=0)
    topic.send({"id": 3}, TWO, timestamp=1000, partition=0)

    headrace.Table.create(path, key="id", sequence="_timestamp").load(topic.url)

    assert ids(path) == [2]


@pytest.mark.parametrize("is_apart", [False, True])
@pytest.mark.parametrize("sequence", ["_offset", "_timestamp"])
def test_a_plain_key_before_the_first_row_chooses_no_type(topic, path, sequence, is_apart):
    table = headrace.Table.create(path, key="id", sequence=sequence)
    topic.send(("abc", None), partition=0)
    if is_apart:
        table.load(topic.url)

    topic.send(("2", TWO), partition=0)
    table.load(topic.url)

    assert ids(path) == [2]


@pytest.mark.parametrize("keys", [(1, 2), ("01", "02"), ("2026-03-01", "2026-03-02")])
def test_one_deletes_a_row_of_an_earlier_batch_in_the_first_commit(topic, path, monkeypatch, keys):
    monkeypatch.setattr(broker, "_CONSUMED_MAX", 1)
    monkeypatch.setattr(broker, "_PIECE_MESSAGES", 1)
    values = [{"id": key} if isinstance(key, int) else {"v": 1} for key in keys]
    topic.send(*zip(map(str, keys), values, strict=True), (str(keys[0]), None), partition=0)

    headrace.Table.create(path, key="id").load(topic.url)

    assert ids(path) == [keys[1]]
