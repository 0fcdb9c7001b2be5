"""What messages become: their formats, their keys, tombstones, and those that cannot be read."""

import datetime as dt
import json
import random
import uuid
from decimal import Decimal

import pyarrow as pa
import pytest

import headrace
from headrace.sources.kafka import broker
from support.avro import encoder, record
from support.model import Model
from support.readers import READERS, read_deltalake
from support.topics import Topic, event, on_the_kafka_worker

pytestmark = on_the_kafka_worker

NOON = dt.datetime(2026, 3, 1, 12, tzinfo=dt.UTC)
NOON_MS = int(NOON.timestamp() * 1000)


def rows(path, key="id"):
    return sorted(read_deltalake(path).to_pylist(), key=lambda row: row[key])


def places(table):
    return [(reject.origin.rpartition(" ")[2], reject.line) for reject in table.rejects()]


def avro_table(path, registry, **keywords):
    return headrace.Table.create(
        path, key="id", options={"schema_registry": registry.url}, **keywords
    )


def test_json_is_read_once_however_it_is_laid_out(topic, path):
    table = headrace.Table.create(path, key="id")
    topic.send(('{"id": 1}', {"id": 1, "v": "a"}), '\ufeff {\r\n "id": 2,\n "v": "b"\n}\n')

    first, second = table.load(topic.url), table.load(topic.url)
    topic.send({"id": 2, "v": "c", "new": [1]})
    third = table.load(topic.url)

    assert (first.inserted, second.version, third.updated) == (2, first.version, 1)
    for read in READERS:
        assert sorted(read(path)["v"].to_pylist()) == ["a", "c"]


@pytest.mark.parametrize("format", ["auto", "debezium"])
def test_a_bad_message_is_a_reject_with_its_place_and_shifts_no_other(topic, path, format):
    def good(key):
        return json.dumps(
            event("c", {"id": key, "v": key}) if format == "debezium" else {"id": key, "v": key}
        )

    # As lines, the first three would be three rows.
    bad = [good(7) + good(8), good(9)[:-1] + ', "x":', '{"a": 1}}', "", "[1]", b"\x08\x96\x01\xff"]
    bad += ['{"id": 5, "v": "a\nb"}', b'{"id": 5, "v": "\xff"}', b"\0\0\0\0\x01abc", good(None)]
    topic.send(good(1), partition=1)
    topic.send(*(each for n, one in enumerate(bad) for each in (one, good(100 + n))), partition=2)
    table = headrace.Table.create(path, key="id")

    result = table.load(topic.url, format=format)

    assert [(r["id"], r["v"]) for r in rows(path)] == [(n, n) for n in (1, *range(100, 110))]
    assert places(table) == [("2", offset) for offset in range(0, 20, 2)]
    assert str(result.rejects[0]).startswith(f"{topic.url}, partition 2, offset 0: ")
    assert table.rejects()[5].record == "base64:CJYB/w=="


def test_a_message_that_spoils_its_whole_batch_is_found_and_rejected_alone(topic, path):
    table = headrace.Table.create(path, key="id")
    table.upsert([{"id": 0}])
    wide = {"id": 1} | {f"c{n}": n for n in range(6000)}
    topic.send(*({"id": n} for n in range(2, 20)), wide, *({"id": n} for n in range(20, 30)))

    table.load(topic.url)

    assert [row["id"] for row in rows(path)] == [0, *range(2, 30)]
    assert places(table) == [("0", 18)]


def test_avro_has_its_logical_types_and_its_schemas_evolve_in_any_order(topic, registry, path):
    fields = {
        "id": "int",
        "price": {"type": "bytes", "logicalType": "decimal", "precision": 8, "scale": 2},
        "at": {"type": "long", "logicalType": "timestamp-micros"},
        "local": {"type": "long", "logicalType": "local-timestamp-millis"},
        "day": {"type": "int", "logicalType": "date"},
        "ref": {"type": "string", "logicalType": "uuid"},
        "text": "string",
        "tags": {"type": "map", "values": {"type": "array", "items": "float"}},
    }
    row = {"price": Decimal("-12.50"), "at": NOON, "local": NOON.replace(tzinfo=None)}
    row |= {
        "day": NOON.date(),
        "ref": str(uuid.uuid4()),
        "text": "2026-03-01",
        "tags": {"a": [0.5]},
    }
    schemas = record(**fields), record(**fields | {"id": "long", "note": ["null", "string"]})
    old, new = (encoder(schema, registry.register(schema)) for schema in schemas)
    table = avro_table(path, registry)
    topic.send(old(row | {"id": 1}))
    table.load(topic.url)
    assert table.schema.field("price").type == pa.decimal128(8, 2)

    topic.send(new(row | {"id": 2, "note": "x"}), old(row | {"id": 2}), old(row | {"id": 3})[:-1])
    topic.send(
        new(row | {"id": 2**40, "note": "y"}), {"id": 4}, new(row | {"id": 5, "note": ""}) + b"?"
    )
    table.load(topic.url)

    row["tags"] = [("a", [0.5])]
    assert rows(path) == [
        row | {"id": 1, "note": None},
        row | {"id": 2, "note": None},
        dict.fromkeys(row) | {"id": 4, "note": None},
        row | {"id": 2**40, "note": "y"},
    ]
    assert places(table) == [("0", 3), ("0", 6)]


def test_a_registrys_json_and_the_references_of_its_avro_are_read(topic, registry, path):
    subject, inner, named = uuid.uuid4().hex, record("shop.Address", city="string"), {}
    registry.register(inner, subject=subject)
    encoder(inner, named=named)
    as_json = {"$schema": "http://json-schema.org/draft-07/schema#", "type": "object"}
    outer = record(id="long", address="shop.Address")
    header = registry.register(
        outer, references=[{"name": "shop.Address", "subject": subject, "version": 1}]
    )
    topic.send(encoder(outer, header, named)({"id": 1, "address": {"city": "Oslo"}}))
    topic.send(registry.register(as_json, "JSON") + b'{"id": 2}')

    avro_table(path, registry).load(topic.url)

    assert rows(path) == [{"id": 1, "address": {"city": "Oslo"}}, {"id": 2, "address": None}]


def test_protobuf_is_refused_by_name_and_a_stray_one_is_a_reject(topic, registry, path):
    header = registry.register('syntax = "proto3"; message Row { int32 id = 1; }', "PROTOBUF")
    table = avro_table(path, registry)
    topic.send(header + b"\0\x08\x01")
    with pytest.raises(headrace.InvalidUsage, match="offset 0: It is Protobuf, which is not read"):
        table.load(topic.url)

    topic.send({"id": 1})
    assert (table.load(topic.url).inserted, places(table)) == (1, [("0", 0)])
    topic.send(*[header + b"\0\x08\x01"] * 100)
    with pytest.raises(headrace.InvalidUsage, match="any of 100 messages"):
        table.load(topic.url)


def test_a_registry_that_is_down_or_unnamed_rejects_nothing(topic, registry, path):
    schema = record(id="long")
    topic.send(encoder(schema, registry.register(schema))({"id": 1}))
    table = headrace.Table.create(path, key="id")
    with pytest.raises(headrace.InvalidUsage, match="the option schema_registry"):
        table.load(topic.url)
    table.upsert([{"id": 0}])

    for url in (registry.url.replace("/v6", "/wrong"), f"http://{topic.kafka.address}"):
        table.alter(options={"schema_registry": url})
        with pytest.raises(headrace.ServiceError, match="gives no schemas"):
            table.load(topic.url)
    table.alter(options={"schema_registry": registry.url})

    assert (table.load(topic.url).inserted, table.rejects()) == (1, [])


@pytest.mark.parametrize("form", ["text", "json", "object", "wrapped", "avro", "avro record"])
def test_the_key_may_come_from_the_message_and_a_tombstone_deletes_it(topic, registry, path, form):
    wrapper = {"type": "struct", "fields": [{"field": "id", "type": "string"}]}
    schema = record(id="string") if form == "avro record" else {"type": "string"}
    avro = encoder(schema, registry.register(schema))
    key = {
        "text": str,
        "json": json.dumps,
        "object": lambda text: {"id": text},
        "wrapped": lambda text: {"schema": wrapper, "payload": {"id": text}},
        "avro": avro,
        "avro record": lambda text: avro({"id": text}),
    }[form]
    table = avro_table(path, registry)
    topic.send((key("007"), {"v": 1}), (key("b"), {"v": 2}), (key("b"), None), (key("c"), {"v": 3}))
    table.load(topic.url)

    topic.send((key("c"), None), (key("d"), None), (key("d"), {"v": 4}), None, {"v": 5})
    table.load(topic.url)

    assert rows(path) == [{"v": 1, "id": "007"}, {"v": 4, "id": "d"}]
    assert ["has the key column 'id'" in reject.reason for reject in table.rejects()] == [True] * 2


@pytest.mark.parametrize("seed", range(8))
def test_messages_of_one_form_give_the_key_one_type_however_they_are_cut(
    topic, tmp_path, monkeypatch, seed
):
    chance, outcomes = random.Random(seed), []
    keys = chance.choice([[1, 2, 3], ["a", "b", "c"], ["1", "2", "007"], ["2026-03-01"]])
    has_fields, is_in_value = seed % 2, seed // 2 % 2
    for step, key in enumerate(chance.choices(keys, k=8)):
        value = {"v": step} | ({"id": key} if is_in_value else {})
        is_tombstone = step < 7 and chance.random() < 0.4
        message = {"id": key} if has_fields else str(key), None if is_tombstone else value
        topic.send(message, partition=0)
    sequence = chance.choice([None, "_offset", "_timestamp"])

    for cut in (1, chance.randrange(2, 8), 8):
        monkeypatch.setattr(broker, "_CONSUMED_MAX", cut)
        monkeypatch.setattr(broker, "_PIECE_MESSAGES", cut)
        table = headrace.Table.create(tmp_path / str(cut), key="id", sequence=sequence)
        table.load(topic.url)
        outcomes.append((table.schema.field("id").type, rows(tmp_path / str(cut)), table.rejects()))

    assert outcomes == [outcomes[0]] * 3


@pytest.mark.parametrize("is_one_batch", [True, False])
def test_a_message_key_that_is_not_the_rows_deletes_nothing(topic, path, is_one_batch):
    table = headrace.Table.create(path, key="id")
    for message in [("1", {"id": 1}), ("2", {"id": 2}), ("2", None), ("1", {"id": 5}), ("1", None)]:
        topic.send(message, partition=0)
        is_one_batch or table.load(topic.url)
    table.load(topic.url)

    assert rows(path) == [{"id": 1}, {"id": 5}]
    assert "set trust_message_keys=true" in table.rejects()[0].reason
    table.alter(options={"trust_message_keys": True})
    topic.send(("1", None))
    assert table.load(topic.url).deleted == 1


def test_the_time_and_the_offset_can_be_the_sequence_and_columns(topic, path):
    shaping = {"rename": {"_timestamp": "at"}, "derive": {"place": "_topic || '/' || _key"}}
    table = headrace.Table.create(path, key="id", sequence=["at", "_offset"], **shaping)
    topic.send(("1", {"id": 1, "v": "new"}), ("2", {"id": 2}), timestamp=NOON_MS, partition=0)
    topic.send(("1", {"id": 1, "v": "old"}), ("1", None), timestamp=NOON_MS - 1, partition=1)
    topic.send(("2", None), timestamp=NOON_MS + 1, partition=2)

    table.load(topic.url)

    (row,) = rows(path)
    assert row.items() >= {"v": "new", "at": NOON, "_offset": 0, "place": f"{topic.name}/1"}.items()


@pytest.mark.parametrize("aggregate", [None, {"w": "max"}])
@pytest.mark.parametrize("seed", range(3))
def test_a_tombstone_without_a_sequence_takes_its_rows(topic, path, monkeypatch, seed, aggregate):
    monkeypatch.setattr(broker, "_CONSUMED_MAX", 7)
    monkeypatch.setattr(broker, "_PIECE_MESSAGES", 7)
    table = headrace.Table.create(path, key="id", sequence="n", shards=2, aggregate=aggregate)
    chance, model, newest = random.Random(seed), Model(["id", "n", "v"], ["n"]), {}
    for step in range(200):
        key = chance.randrange(15)
        if chance.random() < 0.3:
            topic.send((str(key), None))
            model.apply("delete", [{"id": key, "n": newest[key]}] if key in newest else [])
        else:
            topic.send(
                (str(key), row := {"id": key, "n": step // 4 + chance.randrange(9), "v": step})
            )
            model.apply("upsert", [row])
            newest[key] = max(newest.get(key, 0), row["n"])
        if chance.random() < 0.05:
            table.load(topic.url)
    table.load(topic.url)

    assert {row["id"]: row for row in rows(path)} == model.rows
    assert (table.rejects(), table.verify().problems) == ([], ())


def test_a_history_starts_its_versions_at_the_messages_times(topic, path):
    table = headrace.Table.create(path, key="id", scd2=True)
    for seconds, value in enumerate([{"id": 1, "v": "a"}, {"id": 1, "v": "b"}, None]):
        topic.send(("1", value), timestamp=NOON_MS + 1000 * seconds)

    table.load(topic.url)

    periods = [(r["v"], r["__START_AT"].second, r["__END_AT"].second) for r in rows(path, "v")]
    assert periods == [("a", 0, 1), ("b", 1, 2)]


def test_patches_change_only_what_they_have_and_the_mode_is_remembered(topic, registry, path):
    schema, table = record(id="long", b="long"), avro_table(path, registry)
    topic.send({"id": 1, "a": 1, "b": 1}, {"id": 2, "a": 2, "b": 2}, {"id": 3, "a": 3})
    table.load(topic.url, mode="patch")

    topic.send({"id": 1, "a": None}, encoder(schema, registry.register(schema))({"id": 2, "b": 9}))
    topic.send(("3", None), ("1", {"c": 5}), partition=0)
    table.load(topic.url)

    assert rows(path) == [
        {"id": 1, "a": None, "b": 1, "c": 5},
        {"id": 2, "a": 2, "b": 9, "c": None},
    ]


def test_no_secret_of_a_message_reaches_the_table(topic, path, monkeypatch):
    monkeypatch.setenv("HEADRACE_HASH_KEY", "a key for this test alone")
    table = headrace.Table.create(path, key="mail", hash="mail", drop="ssn", where="n > 0")
    topic.send(("secret1", {"ssn": "secret2", "n": 1}), ("secret3", {"n": 1}), ("secret3", None))
    topic.send('{"ssn": "secret4', {"ssn": "secret5", "n": 1}, b"secret6", ("secret7", {"n": 0}))

    result = table.load(topic.url)

    assert (len(rows(path, "n")), result.deleted, result.rejected, result.filtered) == (1, 1, 3, 1)
    assert "secret" not in repr(table.rejects())


def test_events_are_not_taken_for_rows_without_their_format(topic, path):
    topic.send(({"id": 1}, event("c", {"id": 1})), ({"id": 2}, None))

    with pytest.raises(headrace.InvalidUsage, match="use --format debezium"):
        headrace.Table.create(path, key="id").load(topic.url)


def test_a_tombstone_deletes_when_compaction_or_flattening_has_left_nothing_else(topic, path):
    table = headrace.Table.create(path, key="id", sequence="source.lsn")
    topic.send(*(({"id": n}, event("c", {"id": n}, lsn=5)) for n in (1, 2, 3)))
    topic.send(({"id": 1}, event("d", {"id": 1}, lsn=6)), ({"id": 1}, None), ({"id": 2}, None))

    result = table.load(topic.url, format="debezium")

    assert ([row["id"] for row in rows(path)], result.deleted, result.absent) == ([3], 2, 0)


def test_rows_that_look_like_something_else_are_rows(topic, registry, path):
    schema = ["null", record(id="long", op="string", before="string", after="string")]
    avro, table = encoder(schema, registry.register(schema)), avro_table(path, registry)
    topic.send(({"id": 1}, '{"schema":"public","id":1,"payload":null}'))
    topic.send(*(avro({"id": n, "op": "set", "before": "a", "after": "b"}) for n in (2, 3)))
    topic.send(({"id": 3}, avro(None)), partition=0)

    table.load(topic.url)

    assert [(row["id"], row["op"]) for row in rows(path)] == [(1, None), (2, "set")]


def test_connects_rows_need_no_key_in_their_values_and_its_plain_keys_are_judged(topic, path):
    def wrapped(**row):
        fields = [{"field": name, "type": "int64"} for name in row]
        return {"schema": {"type": "struct", "fields": fields}, "payload": row}

    def plain(number):
        return {"schema": {"type": "int64"}, "payload": number}

    topic.send((plain(1), wrapped(event_count=7)), (plain(2), wrapped(id=2)), partition=0)
    topic.send((plain(1), wrapped(id=3)), (plain(1), None), partition=0)
    table = headrace.Table.create(path, key="id")

    table.load(topic.url, format="debezium")

    assert [(row["id"], row["event_count"]) for row in rows(path)] == [(1, 7), (2, None), (3, None)]
    assert places(table) == [("0", 3)]


def test_a_misspelt_key_is_not_taken_from_the_messages(topic, path):
    topic.send(("a customer", {"order_id": 1}))

    with pytest.raises(headrace.InvalidUsage, match="did you mean 'order_id'"):
        headrace.Table.create(path, key="orderid").load(topic.url)


@pytest.mark.parametrize(("sql", "key"), [("o.no", "1"), ("CONCAT('eu-', n)", "eu-1")])
def test_a_trusted_tombstone_gives_a_derived_key_itself(topic, path, sql, key):
    options = {"trust_message_keys": True}
    table = headrace.Table.create(path, key="id", derive={"id": sql}, options=options)
    topic.send(*({"o": {"no": n}, "n": n} for n in (1, 2)))
    table.load(topic.url)

    topic.send((key, None), {"o": {"no": 3}, "n": 3}, partition=0)
    table.load(topic.url)

    assert ([row["n"] for row in rows(path)], table.rejects()) == ([2, 3], [])


def test_no_odd_key_blocks_the_topic(topic, registry, path):
    keys = [b"\0\x9a" * 8, b"\0\x1a" * 8, b"", '{"id":1e999999999999999999999}', '"\\ud800"']
    keys += ['{"id":' + "[" * 300 + "]" * 300 + "}", '{"schema":7,"payload":{"id":{}}}']
    table = avro_table(path, registry)
    for number, key in enumerate(keys):
        topic.send((key, {"id": number}), (key, None), partition=0)

    table.load(topic.url)

    assert [row["id"] for row in rows(path)] == list(range(len(keys)))
    assert len(table.rejects()) == len(keys)


def test_many_messages_that_spoil_batches_block_none_between_them(topic, path):
    table = headrace.Table.create(path, key="id", scd2=True)
    topic.send(*({"id": n} | ({"__START_AT": 1} if n % 2 else {}) for n in range(220)))

    result = table.load(topic.url)

    assert (result.inserted, result.rejected) == (110, 110)


@pytest.mark.parametrize("form", ["plain", "with its schema", "avro"])
def test_a_transactions_boundary_is_no_row(topic, registry, path, form):
    name = "io.debezium.connector.common.TransactionMetadataValue"
    value = {"status": "END", "id": "571:5", "event_count": "2"}
    if form == "avro":
        schema = record(**dict.fromkeys(value, "string")) | {"connect.name": name}
        value = encoder(schema, registry.register(schema))(value)
    elif form == "with its schema":
        fields = [{"field": each, "type": "string"} for each in value]
        value = {"schema": {"type": "struct", "name": name, "fields": fields}, "payload": value}
    topic.send(value, {"id": 1, "v": "a", "__op": "c"}, {"id": 1}, partition=0)
    table = avro_table(path, registry)

    table.load(topic.url, format="debezium")

    assert (rows(path), places(table)) == ([{"id": 1, "v": "a"}], [("0", 0), ("0", 2)])


def test_a_tombstone_of_another_source_table_deletes_nothing(topic, path):
    def key(number, table):
        return {"id": number, "__dbz__physicalTableIdentifier": f"server.public.{table}"}

    table = headrace.Table.create(path, key="id", options={"source_table": "orders"})
    topic.send(*(event("c", {"id": n}) for n in (1, 2, 3)), event("d", {"id": 1}, "people"))
    topic.send(({"id": 1}, None), (key(2, "people"), None), (key(3, "orders"), None), partition=0)

    result = table.load(topic.url, format="debezium")

    assert [row["id"] for row in rows(path)] == [1, 2]
    assert "delete.tombstone.handling.mode=rewrite" in " ".join(result.notices)


@pytest.mark.parametrize(
    ("partitions", "sequence", "left"),
    [(1, None, [3]), (2, "source.lsn", [3]), (2, None, [1, 2, 3])],
)
def test_a_truncate_applies_only_where_its_place_is_known(kafka, path, partitions, sequence, left):
    topic, table = (
        Topic(kafka, partitions),
        headrace.Table.create(path, key="id", sequence=sequence),
    )
    topic.send(event("c", {"id": 1}), event("c", {"id": 2}), event("t", None, lsn=2))
    topic.send(event("c", {"id": 3}, lsn=3))

    table.load(topic.url, format="debezium")

    assert [row["id"] for row in rows(path)] == left
    assert places(table) == [("0", 2)] * (len(left) > 1)
