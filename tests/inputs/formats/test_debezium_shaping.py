"""Events have the input's names, while the key, the sequence and the types name the result."""

import datetime as dt
import json
from decimal import Decimal

import pyarrow as pa
import pytest

from headrace import Table
from support.landing import AT_ONCE, load
from support.readers import by_key, read_deltalake, values

KEPT = "__debezium_unavailable_value"


def event(op, after=None, before=None, *, table="t", lsn=1):
    source = {"connector": "postgresql", "db": "app", "schema": "public", "table": table}
    return {"before": before, "after": after, "source": source | {"lsn": lsn}, "op": op}


def typed(payload, **fields):
    members = [{"field": name} | kind for name, kind in fields.items()]
    images = [{"field": name, "type": "struct", "fields": members} for name in ("before", "after")]
    return {"schema": {"type": "struct", "fields": images}, "payload": payload}


@pytest.fixture(params=["in bulk", "singly"])
def loading(request, landing, path):
    names = iter(range(100))

    def work(events, key="id", **keywords):
        if not path.exists():
            Table.create(path, key, options=AT_ONCE | {"format": "debezium"}, **keywords)
        content = events if request.param == "in bulk" else json.dumps(events, indent=1)
        return load(landing, path, {f"{next(names)}.json": content})

    return work


@pytest.mark.parametrize(
    ("rename", "key", "value"),
    [
        ({"No": "id", "Text": "v"}, "No", "Text"),
        ({"No": "id", "Text": "v"}, "id", "v"),
    ],
)
def test_deletes_key_changes_and_kept_values_follow_a_rename(loading, path, rename, key, value):
    loading([event("c", {key: n, value: f"row {n}"}) for n in (1, 2, 3)], rename=rename)

    worker = loading(
        [
            event("d", before={key: 1, value: None}),
            event("u", {key: 20, value: "moved"}, {key: 2, value: "row 2"}),
            event("u", {key: 3, value: KEPT}),
        ]
    )

    assert (values(path), worker.rejects) == ({20: "moved", 3: "row 3"}, [])


def test_flat_rows_are_known_by_a_renamed_key(loading, path):
    records = [{"No": 1, "v": "a"}, {"No": 2, "v": "b"}, {"No": 2, "__deleted": "true"}, {"No": 3}]

    worker = loading(records, rename={"No": "id"})

    assert (values(path), [reject.line is not None for reject in worker.rejects]) == (
        {1: "a"},
        [True],
    )


@pytest.mark.parametrize("position", ["source.lsn", "__lsn"])
def test_a_renamed_position_orders_changes_and_snapshots(loading, path, position):
    steps = [("r", "snapshot", 50), ("u", "open transaction", 40), ("u", "late", 30)]
    events = [event(op, {"id": 1, "v": v}, lsn=lsn) for op, v, lsn in steps]
    if position == "__lsn":
        events = [{"id": 1, "v": v, "__op": op, "__lsn": lsn} for op, v, lsn in steps]

    loading(events, sequence="lsn", rename={position: "lsn"})

    assert read_deltalake(path).to_pylist() == [{"id": 1, "v": "open transaction", "lsn": 40}]


def test_a_delete_with_a_blank_in_its_renamed_sequence_is_rejected(loading, path):
    events = [
        event("c", {"id": 1, "Changed": "2026-05-01T08:00:00Z", "v": "a"}),
        event("d", before={"id": 1, "Changed": "1970-01-01T00:00:00Z", "v": None}),
    ]

    (reject,) = loading(events, sequence="at", rename={"Changed": "at"}).rejects

    assert ("by key alone" in reject.reason, values(path)) == (True, {1: "a"})


def test_values_take_the_types_of_their_new_names(loading, path):
    free = {"type": "struct", "name": "io.debezium.data.VariableScaleDecimal", "fields": []}
    day = {"type": "int32", "name": "io.debezium.time.Date"}
    tiny = {"scale": 30, "value": "AQ=="}
    row = {"No": 1, "Share": tiny, "Day": 1, "Small": 5}
    fields = {"No": {"type": "int64"}, "Share": free, "Day": day, "Small": {"type": "int16"}}
    rename = {"No": "id", "Share": "share_text", "Day": "born", "Small": "n"}
    Table.create(path, "id", rename=rename, options=AT_ONCE | {"format": "debezium"}).alter(
        types={"share_text": "string"}
    )

    loading([typed(event("c", row), **fields)])

    (found,) = (table := read_deltalake(path)).to_pylist()
    assert (Decimal(found["share_text"]), found["born"]) == (Decimal("1e-30"), dt.date(1970, 1, 2))
    assert table.schema.field("n").type == pa.int16()


def test_a_source_table_joins_by_its_shaped_columns_and_another_stays_out(loading, path):
    shaping = {"rename": {"No": "id"}, "drop": ["ssn"], "derive": {"twice": "v * 2"}}
    loading([event("c", {"No": 1, "v": 1, "ssn": "x"})], **shaping)

    worker = loading(
        [
            event("c", {"No": 2, "v": 2, "ssn": "y"}, table="t_2"),
            event("c", {"No": 3, "v": 3, "other": 0}, table="u"),
        ]
    )

    assert values(path, "twice") == {1: 2, 2: 4}
    assert ["'app.public.u'" in reject.reason for reject in worker.rejects] == [True]


def test_a_derived_key_is_deleted_and_changed_by_the_columns_that_make_it(loading, path):
    def row(region, number):
        return {"Region": region, "no": number, "v": number}

    shaping = {"rename": {"Region": "area"}, "derive": {"id": "area || '-' || CAST(no AS TEXT)"}}
    loading([event("c", row("eu", n)) for n in (1, 2, 3)], **shaping)

    worker = loading([event("d", before=row("eu", 1)), event("u", row("us", 2), row("eu", 2))])

    assert (values(path), worker.rejects) == ({"us-2": 2, "eu-3": 3}, [])


def test_a_derived_sequence_orders_deletes_too(loading, path):
    def row(key, made, changed):
        return {"id": key, "made": made, "changed": changed, "v": "a"}

    derive = {"at": "COALESCE(changed, made)"}
    loading([event("c", row(1, 5, 7)), event("c", row(2, 5, None))], sequence="at", derive=derive)

    worker = loading([event("d", before=row(1, 5, 6)), event("d", before=row(2, 5, None))])

    assert (list(by_key(read_deltalake(path))), worker.rejects) == ([1], [])


def test_a_hashed_key_is_the_same_before_and_after_the_table_has_columns(
    loading, path, monkeypatch
):
    monkeypatch.setenv("HEADRACE_HASH_KEY", "a secret of sufficient length for the test")
    fields = {"id": {"type": "int64", "name": "io.debezium.time.Timestamp"}, "v": {"type": "int64"}}

    for v in (1, 2):
        loading([typed(event("u", {"id": 1500, "v": v}), **fields)], hash=["id"])

    assert list(values(path).values()) == [2]
