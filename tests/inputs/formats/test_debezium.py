import base64
import datetime as dt
import json
import random
from decimal import Decimal

import pyarrow as pa
import pytest

from headrace import Table
from headrace.inputs.fit.conform import conform
from headrace.inputs.fit.inference import parse_type
from headrace.inputs.formats.debezium import reading
from headrace.inputs.roles import Roles
from support.files import drop
from support.inputs import chunks_of
from support.landing import AT_ONCE, Landing, load
from support.readers import by_key, read_deltalake, values

KEPT = "__debezium_unavailable_value"
FREE = {"type": "struct", "name": "io.debezium.data.VariableScaleDecimal", "fields": []}


def event(op, after=None, before=None, *, table="t", lsn=1, **source):
    source = {"connector": "postgresql", "db": "app", "schema": "public", "table": table} | source
    return {"before": before, "after": after, "source": source | {"lsn": lsn}, "op": op}


def typed(payload, **fields):
    members = [{"field": "id", "type": "int64"}, *({"field": n} | f for n, f in fields.items())]
    if "after" in payload:
        members = [{"field": i, "type": "struct", "fields": members} for i in ("before", "after")]
    return {"schema": {"type": "struct", "fields": members}, "payload": payload}


def logical(name, kind="int64"):
    return {"type": kind, "name": f"io.debezium.time.{name}"}


def fixed(precision, scale):
    parameters = {"scale": str(scale), "connect.decimal.precision": str(precision)}
    return {
        "type": "bytes",
        "name": "org.apache.kafka.connect.data.Decimal",
        "parameters": parameters,
    }


def unscaled(number):
    return base64.b64encode(number.to_bytes(number.bit_length() // 8 + 1, signed=True)).decode()


def free(number, scale):
    return {"scale": scale, "value": unscaled(number)}


@pytest.fixture(params=["in bulk", "singly"])
def loading(request, landing, path):
    """Loads events by each of the two parsers, which must agree."""
    names = iter(range(100))

    def work(events, sequence=None, **options):
        if not path.exists():
            options = AT_ONCE | {"format": "debezium"} | options
            Table.create(path, key="id", sequence=sequence, options=options)
        content = events if request.param == "in bulk" else json.dumps(events, indent=1)
        return load(landing, path, {f"{next(names)}.json": content})

    return work


def reasons(worker):
    return [reject.reason for reject in worker.rejects]


def history(pick, has_schemas):
    """Return some lines, with the rows and the rejected lines that a naive reader finds."""
    lines, rows, positions, bad = [], {}, {}, []
    for number in range(1, 1501):
        key, old, lsn = pick.randrange(60), None, number - pick.choice([0] * 9 + [200])
        op, table = pick.choice("cuuuud"), pick.choice(["t"] * 5 + ["other"])
        row = {"id": key, "text": pick.choice([None, "é\n", KEPT, "a" * 300]), "n": number}
        row["tags"] = pick.choice(
            [None, [], [1, 2], [1, 2], [3], list(KEPT.encode())][: 5 + (number % 50 == 0)]
        )
        if op == "c" or (op == "u" and pick.random() < 0.1):
            row |= {"text": "new", "tags": [0]}
            old = {"id": pick.randrange(60)} if op == "u" else None
        if table == "other":
            row = {"id": str(key), "n": 0.5, "extra": {"a": 1}}
        images = (None, row) if op == "d" else (row, old)
        record = event(op, *images, table=table, lsn=lsn)
        line = json.dumps(typed(record, text={"type": "string"}) if has_schemas else record)
        if pick.random() < 0.005:
            damaged = [line[:-1], line[:99] + "}", f"{line} {line}", f"{line} null {{}}", "[1]"]
            damaged += ['{"a":{"b":1}', '{"op":"c","after":5}', '{"a":' * 9000 + "1" + "}" * 9000]
            lines.append(pick.choice(damaged))
            bad.append(len(lines))
            continue
        lines += [line, *(["null"] if op == "d" else pick.choice([[]] * 20 + [[""]]))]
        changes = [(old["id"], None)] if old and old["id"] != key else []
        for changed, new in [*changes, (key, images[0])] if table == "t" else []:
            if lsn >= positions.get(changed, lsn):
                positions[changed], stored = lsn, rows.pop(changed, {})
                if new:
                    left = {n for n, v in new.items() if v in (KEPT, list(KEPT.encode()))}
                    rows[changed] = new | {n: stored.get(n) for n in left} | {"source.lsn": lsn}
    return lines, rows, bad


@pytest.mark.parametrize("chunk_bytes", [60_000, 170_000, 16 << 20])
@pytest.mark.parametrize("seed", range(4))
def test_any_history_gives_the_rows_of_a_dictionary(landing, path, seed, chunk_bytes):
    lines, rows, bad = history(random.Random(seed), has_schemas=seed % 2)
    options = AT_ONCE | {"format": "debezium", "source_table": "t"}
    Table.create(path, key="id", sequence="source.lsn", options=options)
    drop(landing, "a.jsonl", ("\r\n" if seed > 1 else "\n").join(lines))

    (worker := Landing(landing, path, chunk_bytes=chunk_bytes)).run()

    assert by_key(read_deltalake(path)) == rows
    assert sorted((r.line, r.record) for r in worker.rejects) == [(n, lines[n - 1]) for n in bad]


@pytest.mark.parametrize("has_schemas", [False, True])
@pytest.mark.parametrize("at", [0, 2500])
@pytest.mark.parametrize("bad", ['{"after":}', json.dumps(event("d", before=5))])
def test_a_bad_line_sends_only_its_neighbours_to_the_slow_parser(
    tmp_path, monkeypatch, has_schemas, at, bad
):
    events = [event("u", {"id": n}, {"id": n} if n > 999 else None) for n in range(5000)]
    lines = [json.dumps(typed(each) if has_schemas else each) for each in events]
    lines.insert(at, lines[0].replace(json.dumps(events[0]), bad))
    slow, gather = [], reading.gather_events
    monkeypatch.setattr(
        reading, "gather_events", lambda r, *rest: slow.extend(r) or gather(r, *rest)
    )

    (chunk,) = chunks_of(
        drop(tmp_path, "a", "\n".join(lines)), format="debezium", roles=Roles(key=["id"])
    )

    assert chunk.batch.rows["id"].to_pylist() == list(range(5000))
    assert [reject.line for reject in chunk.batch.unparsed] == [at + 1]
    assert len(slow) < 500


def test_long_numbers_keep_their_digits(loading, path):
    numbers = [1, 2**63 + 1, 2**53 + 1]

    loading([event("c", {"id": key, "v": v}) for key, v in enumerate(numbers)])

    assert list(map(values(path).get, range(3))) == numbers


def test_a_rejected_event_brings_no_column_and_no_type(loading, path):
    loading([event("c", {"id": 1, "v": 1}), event("c", {"id": None, "v": 0.5, "new": 1})])

    assert read_deltalake(path).schema == pa.schema({"id": pa.int64(), "v": pa.int64()})


def test_changes_win_over_the_snapshot_before_them_whatever_its_position(loading, path):
    loading(
        [event("r", {"id": n, "v": "read"}, lsn=lsn) for n, lsn in [(1, 9), (2, None)]],
        "source.lsn",
    )

    loading([event("u", {"id": n, "v": "streamed"}, lsn=5) for n in (1, 2)])

    assert values(path) == {1: "streamed", 2: "streamed"}


def test_a_flat_snapshot_ranks_below_changes_too(loading, path):
    flat = [("r", 9, "read"), ("u", 5, "streamed")]

    loading([{"id": 1, "v": v, "__op": op, "__lsn": lsn} for op, lsn, v in flat], "__lsn")

    assert values(path) == {1: "streamed"}


def test_a_snapshot_keeps_a_sequence_of_the_rows_own(loading, path):
    loading([event("r", {"id": 1, "v": 9}), event("u", {"id": 1, "v": 5})], "v")

    assert values(path) == {1: 9}


@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize(
    ("stored", "blank", "fields"),
    [
        ({"v": 5}, {"v": 0}, None),
        ({"v": 5, "s": "shut"}, {"v": 0, "s": "open"}, None),
        ({"v": 5, "s": "shut"}, {"v": 1, "s": ""}, None),
        ({"v": 5, "s": "shut"}, {"v": None, "s": None}, None),
        ({"v": "2026-01-01"}, {"v": "1970-01-01"}, None),
        ({"v": 5, "s": "shut"}, {"v": 0, "s": "open"}, {"v": logical("MicroTimestamp")}),
        ({"v": 5}, {"v": 0}, {"v": logical("Date", "int32")}),
        ({"v": "BQ=="}, {"v": "AA=="}, {"v": fixed(5, 0)}),
        (
            {"v": 5, "s": "shut"},
            {"v": 3, "s": "open"},
            {"v": {"type": "int32", "default": 3}, "s": {"type": "string", "default": "open"}},
        ),
    ],
)
def test_a_delete_with_only_its_key_is_a_reject(loading, is_flat, stored, blank, fields):
    rows = [{"id": 1} | stored, {"id": 1} | blank]
    events = [event("c", rows[0]), event("d", before=rows[1])]
    if is_flat:
        events = [row | {"__op": op} for row, op in zip(rows, "cd", strict=True)]

    worker = loading([typed(each, **fields) if fields else each for each in events], "v")

    assert ["by key alone" in reason for reason in reasons(worker)] == [True]


def test_a_delete_that_may_hold_defaults_is_applied_or_rejected_but_never_stale(loading, path):
    first = {"v": 1, "s": "open"}
    loading([event("c", {"id": 1} | first), event("c", {"id": 2, "v": 3, "s": "shut"})], "v")

    worker = loading([event("d", before={"id": key} | first) for key in (1, 2)])

    assert (values(path), worker.totals.get("stale"), worker.totals["rejected"]) == (
        {2: 3},
        None,
        1,
    )
    assert ["by key alone" in reason for reason in reasons(worker)] == [True]


def test_a_whole_row_of_version_0_is_deleted_where_that_can_be_told(loading, path):
    rows = [{"id": key, "v": 0, "s": "shut"} for key in range(3)]
    fields = {"v": {"type": "int32"}, "s": {"type": "string"}}
    deletes = [typed(event("d", before=rows[0]), **fields)]
    loading([event("c", row) for row in rows], "v")

    loading([*deletes, event("d", before=rows[1], connector="mysql")])

    assert values(path) == {2: 0}


@pytest.mark.parametrize("name", ["orders", "public.orders", "app.public.orders,none_such"])
def test_source_table_takes_the_named_tables_and_counts_the_rest(cli, tmp_path, path, name):
    events = [event("c", {"id": 1, "v": "a"}, table="orders"), event("t", table="old_orders")]
    events += [event("c", {"id": 1, "x": 1}, table="old_orders")]
    flags = ["--format", "debezium", "--key", "id", "--set", f"source_table={name}"]

    summary = cli.json("upsert", path, drop(tmp_path, "a.jsonl", events), *flags)

    assert (summary["filtered"], summary["rejected"]) == (2, 0)
    assert read_deltalake(path).to_pylist() == [{"id": 1, "v": "a"}]


@pytest.mark.parametrize("files", [1, 6])
@pytest.mark.parametrize("is_one_batch", [False, True])
def test_another_source_table_joins_only_by_a_row_with_the_same_columns(
    landing, path, files, is_one_batch
):
    events = [
        event("c", {"code": "no key"}, table="log"),
        event("c", {"id": 1, "v": 1}, table="a"),
        event("c", {"id": 1, "v": 0.5, "total": 4}, table="invoices"),
        event("d", before={"id": 1}, table="b"),
        event("c", {"id": 2, "v": None}, table="b"),
        event("c", {"id": 3, "v": 3}, table="b"),
    ]
    parts = {f"{n}.jsonl": events[n : n + 6 // files] for n in range(0, 6, 6 // files)}

    for some in [parts] if is_one_batch else [{name: part} for name, part in parts.items()]:
        worker = load(landing, path, some, format="debezium")

    assert values(path) == {1: 1, 2: None, 3: 3}
    assert read_deltalake(path).schema == pa.schema({"id": pa.int64(), "v": pa.int64()})
    assert len(worker.rejects) == 3
    assert all("source_table" in reason for reason in reasons(worker)[1:])


def test_a_source_table_may_change_its_own_columns(loading, path):
    loading([event("c", {"id": 1, "v": 1})])

    worker = loading([event("c", {"id": 2, "v": 2, "w": 1}), event("d", before={"id": 1})])

    assert (values(path), worker.rejects) == ({2: 2}, [])


@pytest.mark.parametrize("marks", [{"__deleted": "true"}, {"__deleted": True}, {"__op": "d"}])
def test_flat_events_delete_by_their_own_marks(loading, path, marks):
    rows = [{"id": key, "op": "x", "payload": "p", "__deleted": "false"} for key in (1, 2)]

    loading([*rows, {"id": 1} | marks])

    assert read_deltalake(path).to_pylist() == [{"id": 2, "op": "x", "payload": "p"}]


def test_flat_events_need_no_mark_but_other_messages_are_not_rows(loading, path):
    others = [{"id": 1}, {"ts_ms": 5}, {"status": "END", "id": 1, "event_count": 2}]

    worker = loading([{"id": 1, "v": "a"}, *others, {"id": 2, "v": "b", "__op": "t"}])

    assert read_deltalake(path).to_pylist() == [{"id": 1, "v": "a"}]
    assert len(worker.rejects) == 4


def test_flat_events_whose_deletes_are_only_tombstones_bring_a_notice(landing, path):
    content = '{"id": 1, "v": "a", "__op": "c"}\nnull\n'

    worker = load(landing, path, {"a.jsonl": content}, format="debezium")

    assert any("handling.mode=rewrite" in name for name in worker.totals)


def test_a_routed_messages_key_does_not_blank_its_row(loading, path):
    worker = loading([{"id": 1, "v": "a"}, {"id": 1, "__dbz__physicalTableIdentifier": "t"}])

    assert (values(path), len(worker.rejects)) == ({1: "a"}, 1)


def test_columns_that_a_table_gains_later_let_no_other_table_join_earlier(loading, path):
    first, wider = {"id": 1, "v": "ours"}, {"v": "theirs", "w": 1}
    events = [event("c", first, table="t"), event("c", first | wider, table="u")]

    worker = loading([*events, event("c", {"id": 2} | wider, table="t")])

    assert (values(path), len(worker.rejects)) == ({1: "ours", 2: "theirs"}, 1)


def test_a_delete_that_may_hold_defaults_is_rejected_if_it_comes_before_its_row(loading):
    events = [event("d", before={"id": 1, "v": 0, "s": "open"}), event("c", {"id": 1, "v": 5})]

    assert ["by key alone" in reason for reason in reasons(loading(events, "v"))] == [True]


def test_a_whole_row_of_version_0_is_deleted_without_schemas(loading, path):
    rows = [{"id": key, "v": 0, "s": "shut"} for key in range(2)]

    loading([*(event("c", row) for row in rows), event("d", before=rows[0])], "v")

    assert values(path) == {1: 0}


@pytest.mark.parametrize(
    ("rejected", "later", "expected"),
    [
        (("r", 100), ("d", 90), {}),
        (("r", None), ("u", 900), {1: "2"}),
        (("u", 50), ("r", 100), {1: "2"}),
    ],
)
def test_a_replay_puts_no_row_over_what_followed_it_around_a_snapshot(
    cli, loading, path, rejected, later, expected
):
    row = {"id": 1, "v": 2}
    loading([event("c", row | {"v": 1}, lsn=10)], "source.lsn")
    loading([event(rejected[0], row | {"v": "text"}, lsn=rejected[1])])
    loading([event(later[0], row, row, lsn=later[1])])

    cli("alter", path, "--type", "v=string")
    cli.start("rejects", path, "--replay").wait()

    assert values(path) == expected


@pytest.mark.parametrize(
    ("record", "status"), [(event("c", {"id": 1}), 1), ({"id": 1, "__deleted": "true"}, 0)]
)
def test_events_that_are_loaded_as_plain_json_bring_the_flags_name(cli, path, record, status):
    done = cli("upsert", path, drop(cli.folder, "a.jsonl", [record]), "--key", "id", status=status)

    assert "--format debezium" in done.stderr


def test_flat_events_of_another_table_are_rejected(loading, path):
    worker = loading([{"id": 1, "v": 1, "__table": "a"}, {"id": 1, "x": 1, "__table": "b"}])

    assert (values(path), len(worker.rejects)) == ({1: 1}, 1)


def test_a_plain_row_among_whole_events_is_rejected(loading, path):
    worker = loading([event("c", {"id": 1, "v": "a"}), {"id": 1, "v": "stray"}])

    assert (values(path), len(worker.rejects)) == ({1: "a"}, 1)


@pytest.mark.parametrize("field", [{"field": True}, {"type": "array"}, fixed("many", 2)])
def test_an_event_with_a_broken_schema_is_rejected_alone(loading, path, field):
    worker = loading(
        [event("c", {"id": 1, "v": 1}), typed(event("c", {"id": 2}), v={"type": "int8"} | field)]
    )

    assert (values(path), len(worker.rejects)) == ({1: 1}, 1)


def test_mongodbs_events_are_rejected_by_name(loading):
    worker = loading([event(op, '{"_id": 1}', connector="mongodb") for op in "cd"])

    assert ["MongoDB" in reason for reason in reasons(worker)] == [True, True]


@pytest.mark.parametrize(
    ("field", "given", "declared", "stored", "outcome"),
    [
        (fixed(38, 2), unscaled(1 - 10**38), None, Decimal("-" + "9" * 36 + ".99"), ""),
        (fixed(5, -2), unscaled(12), None, Decimal(1200), ""),
        (fixed(65, 30), unscaled(10**45), None, Decimal(10**15), ""),
        (fixed(10, 2), 12.5, None, Decimal("12.50"), ""),
        (fixed(10, 2), unscaled(-128), "string", "-1.28", ""),
        (fixed(10, 2), "not base64!", None, None, "rejected"),
        (FREE, free(2 * 10**20 // 3, 20), None, Decimal("0." + "6" * 17 + "7"), "rounded"),
        (FREE, free(2 * 10**60 // 3, 60), None, Decimal("0." + "6" * 17 + "7"), "rounded"),
        (FREE, free(12, -3), None, Decimal(12000), ""),
        (FREE, free(10**20, 0), None, None, "lost"),
        (FREE, free(10**50, 0), None, None, "lost"),
        (FREE, free(10**30, 0), "decimal(38,0)", Decimal(10**30), ""),
        (FREE, free(10**50 + 1, 1), "string", "1" + "0" * 49 + ".1", ""),
        (FREE, free(1, 30), "string", "0." + "0" * 29 + "1", ""),
        (FREE, free(10**20 // 3, 20), "double", 1 / 3, "rounded"),
        ({"type": "array", "items": FREE}, [free(10**50, 0), free(1, 0)], None, [None, 1], "lost"),
        ({"type": "string"}, "NAN", "decimal(9,2)", None, "lost"),
        ({"type": "double"}, "-Infinity", None, float("-inf"), ""),
        (logical("Date", "int32"), 2_146_033_979, None, dt.date.max, "infinite"),
        (logical("Date", "int32"), -735_160, None, dt.date.min, "lost"),
        (logical("IsoDate", "string"), "2026-01-02Z", None, dt.date(2026, 1, 2), ""),
        (logical("Timestamp"), -9_223_372_036_832_400_000, None, dt.datetime.min, "infinite"),
        (logical("MicroTimestamp"), 2**63 - 1, "string", "infinity", ""),
        (logical("MicroTimestamp"), 1_500_000, "string", "1970-01-01T00:00:01.5", ""),
        (
            logical("NanoTimestamp"),
            1_000_001_700,
            None,
            dt.datetime(1970, 1, 1, 0, 0, 1, 1),
            "micro",
        ),
        (logical("NanoTimestamp"), 253_402_214_400 * 10**9, None, dt.datetime(9999, 12, 31), ""),
        (logical("MicroTime"), -90_061_500_000, None, "-25:01:01.5", ""),
        (logical("ZonedTimestamp", "string"), "infinity", "string", "infinity", ""),
        (None, "infinity", "timestamp", dt.datetime.max.replace(tzinfo=dt.UTC), "infinite"),
    ],
)
def test_a_value_is_stored_as_nearly_as_its_column_allows(
    tmp_path, field, given, declared, stored, outcome
):
    record = event("u", {"id": 1, "v": given})
    file = drop(tmp_path, "a.jsonl", [typed(record, v=field) if field else record])
    roles = Roles(key=["id"], types={"v": parse_type(declared)} if declared else {})

    (chunk,) = chunks_of(file, format="debezium", roles=roles)
    changes = conform([chunk.batch], pa.schema([]), roles)

    is_reject = outcome in ("lost", "rejected")
    assert changes.rows.to_pylist() == [{"id": 1, "v": stored}] * (outcome != "rejected")
    assert ["'v'" in r.reason or " v," in r.reason for r in changes.rejects] == [True] * is_reject
    assert [outcome in n for n in changes.notices] == [True] * (bool(outcome) and not is_reject)


def test_two_keys_are_never_rounded_into_one(loading, path):
    keys = [free(10**20, 20), free(10**20 + 1, 20)]

    worker = loading([typed(event("c", {"id": k, "v": n}), id=FREE) for n, k in enumerate(keys)])

    assert (values(path), len(worker.rejects)) == ({1: 0}, 1)


def test_a_column_that_becomes_a_free_numeric_widens_for_its_digits(loading, path):
    loading([typed(event("c", {"id": 1, "v": unscaled(150)}), v=fixed(5, 2))])

    loading([typed(event("c", {"id": 2, "v": free(12345, 4)}), v=FREE)])

    assert values(path) == {1: Decimal("1.5"), 2: Decimal("1.2345")}
