"""Existing tables, and other programs that write beside Headrace."""

import datetime as dt
import json
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

import headrace
from headrace import Table
from support.engines import on_the_java_worker, read_spark
from support.files import age, live_files
from support.readers import by_key, read_deltalake, values
from support.servers.replica import Replica
from support.tables import before_next_commit, counts, rows

OUTSIDE = Path(__file__).parents[3] / "shared" / "outside"
MANIFEST = OUTSIDE / "manifest.json"
TABLES = (
    [e for e in json.loads(MANIFEST.read_text()) if e["kind"] == "delta"]
    if MANIFEST.exists()
    else []
)


def contents(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


def unpacked(entry, folder):
    with tarfile.open(OUTSIDE / entry["file"]) as archive:
        archive.extractall(folder, filter="data")
    return next(folder.rglob("_delta_log")).parent


def append(path, records, **keywords):
    write_deltalake(path, pa.Table.from_pylist(records), mode="append", **keywords)


def commit(path, *actions):
    version = max(int(file.stem) for file in path.glob("_delta_log/*.json")) + 1
    (path / "_delta_log" / f"{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


def changed_metadata(path, settings=None, **of_column_v):
    lines = (path / "_delta_log" / f"{0:020}.json").read_text().splitlines()
    metadata = next(json.loads(line)["metaData"] for line in lines if '"metaData"' in line)
    schema = json.loads(metadata["schemaString"])
    schema["fields"][1] |= of_column_v
    return {
        "metaData": metadata | {"schemaString": json.dumps(schema), "configuration": settings or {}}
    }


@pytest.mark.skipif(not TABLES, reason=f"needs {MANIFEST}")
@pytest.mark.parametrize("vectors", [None, True])
@pytest.mark.parametrize("entry", TABLES, ids=lambda entry: entry["name"])
def test_an_outside_table_is_adopted_and_written_to_or_refused_untouched(tmp_path, entry, vectors):
    path, before = unpacked(entry, tmp_path), contents(tmp_path)
    if entry["key"] is None:
        with pytest.raises(headrace.DuplicateKeys, match="repeat another's key"):
            Table.adopt(path, key=entry["duplicates_on"], deletion_vectors=vectors)
        assert contents(tmp_path) == before
        return
    (key,), protocol = entry["key"], repr(DeltaTable(path).protocol())
    answer = pq.read_table(OUTSIDE / entry["expected"])

    table = Table.adopt(path, key=key, deletion_vectors=vectors, options={"checkpoint_interval": 2})

    assert before.items() <= contents(tmp_path).items()
    stored = table.to_arrow()
    expected = by_key(answer.select(stored.column_names).cast(stored.schema), key)
    assert by_key(stored, key) == expected
    first, last = stored[:1].to_pylist()[0], stored[-1:].to_pylist()[0]
    fresh = "new" if isinstance(first[key], str) else 999
    moved = [last | {key: first[key]}, first | {key: fresh}]
    assert counts(table.upsert(pa.Table.from_pylist(moved, stored.schema))) == {
        "inserted": 1,
        "updated": 1,
    }
    assert counts(table.delete([last])) == {"deleted": 1}
    expected |= by_key(moved, key)
    del expected[last[key]]
    assert by_key(read_deltalake(path), key) == expected
    table.compact(full=True)
    assert (by_key(read_deltalake(path), key), by_key(Table.open(path).to_arrow(), key)) == (
        expected,
        expected,
    )
    assert table.verify().ok
    assert vectors or repr(DeltaTable(path).protocol()) == protocol


@on_the_java_worker
@pytest.mark.skipif(not TABLES, reason=f"needs {MANIFEST}")
@pytest.mark.parametrize(
    "entry", [e for e in TABLES if e["reader_features"]], ids=lambda entry: entry["name"]
)
def test_spark_reads_and_writes_an_outside_table_after_headrace(spark, tmp_path, entry):
    path, (key,) = unpacked(entry, tmp_path), entry["key"]
    table = Table.adopt(path, key=key)
    first = table.to_arrow()[:1]
    fresh = 999
    table.upsert([*first.to_pylist(), first.to_pylist()[0] | {key: fresh}])
    expected = by_key(table.to_arrow(), key)
    del expected[fresh]

    spark.sql(f"DELETE FROM delta.`{path}` WHERE {key} = {fresh!r}")

    assert by_key(table.to_arrow(), key) == expected
    assert by_key(read_spark(spark, path).cast(first.schema), key) == expected


def test_duplicate_and_null_keys_are_reported_and_a_repair_keeps_the_newest_and_loses_nothing(
    cli, path
):
    append(
        path,
        [
            {"id": 1, "n": 2, "v": "newest"},
            {"id": 2, "n": 1, "v": "a"},
            {"id": None, "n": 1, "v": "b"},
        ],
    )
    append(
        path,
        [
            {"id": 1, "n": None, "v": "c"},
            {"id": 2, "n": 1, "v": "later"},
            {"id": 3, "n": 1, "v": "one"},
        ],
    )
    before, command = contents(path), ["adopt", path, "--key", "id", "--sequence", "n"]

    line = cli.error(*command)
    assert '(2, such as {"id": 1}, {"id": 2}) and rows with a null key (1)' in line
    assert "headrace adopt" in cli.error("upsert", path, "a.csv", "--key", "id")
    assert contents(path) == before

    assert cli.json(*command, "--repair", status=3)["duplicate_rows"] == 2
    assert values(path) == {1: "newest", 2: "later", 3: "one"}
    kept = map(json.loads, cli("rejects", path, "--json").stdout.splitlines())
    assert sorted(json.loads(reject["record"])["v"] for reject in kept) == ["a", "b", "c"]


@pytest.mark.parametrize("vectors", [True, False])
def test_a_duplicate_from_another_writer_stops_writes_until_a_repair(path, vectors):
    table = Table.create(path, key="id", shards=2, deletion_vectors=vectors)
    table.upsert(rows([1, 2], v="a"))
    append(path, rows([1], v="theirs"))

    with pytest.raises(headrace.DuplicateKeys, match="headrace repair"):
        table.upsert(rows([1, 2], v="b"))
    assert table.repair() == headrace.RepairResult(duplicate_rows=1)

    events = [row for batch in headrace.subscribe(path, since=2) for row in batch.rows.to_pylist()]
    assert events[-1] == {"id": 1, "v": "theirs", "_change_type": "insert"}
    table.upsert(rows([2], v="b"))
    assert (values(path), table.verify().ok) == ({1: "theirs", 2: "b"}, True)


def writer_feature(name):
    return {"protocol": {"minReaderVersion": 1, "minWriterVersion": 7, "writerFeatures": [name]}}


OBSTACLES = {
    "icebergCompatV2": lambda path: writer_feature("icebergCompatV2"),
    "delta.appendOnly": lambda path: changed_metadata(path, {"delta.appendOnly": "true"}),
    "delta.constraints.positive": lambda path: changed_metadata(
        path, {"delta.constraints.positive": "id > 0"}
    ),
    "delta.identity.start": lambda path: changed_metadata(
        path, metadata={"delta.identity.start": 1}
    ),
    r"char\(3\)": lambda path: changed_metadata(
        path, metadata={"__CHAR_VARCHAR_TYPE_STRING": "char(3)"}
    ),
    "'v.x'": lambda path: changed_metadata(
        path,
        type={
            "type": "struct",
            "fields": [
                {
                    "name": "x",
                    "type": "long",
                    "nullable": True,
                    "metadata": {"delta.invariants": "{}"},
                }
            ],
        },
    ),
    "variant": lambda path: changed_metadata(path, type="variant"),
}


@pytest.mark.parametrize("is_later", [False, True])
@pytest.mark.parametrize("name", OBSTACLES)
def test_what_cannot_be_honoured_is_refused_by_name_before_any_write(path, name, is_later):
    append(path, rows([1], v="a"))
    table = Table.adopt(path, key="id") if is_later else None
    commit(path, OBSTACLES[name](path))
    before = contents(path)

    with pytest.raises(headrace.UnsupportedTable, match=name):
        table.upsert(rows([2])) if is_later else Table.adopt(path, key="id")
    assert contents(path) == before


def test_not_null_at_any_depth_and_varchar_are_honoured_and_kept(path):
    tags = pa.list_(pa.field("element", pa.string(), False))
    code = pa.field("code", pa.string(), False, {"__CHAR_VARCHAR_TYPE_STRING": "varchar(2)"})
    schema = pa.schema([pa.field("id", pa.int64(), False), code, ("tags", tags)])
    write_deltalake(path, pa.Table.from_pylist(rows([1], code="ok"), schema))
    table, declared = Table.adopt(path, key="id"), json.loads(DeltaTable(path).schema().to_json())
    records = [
        {"id": 2},
        {"id": 3, "code": "long"},
        {"id": 4, "code": "ok", "tags": [None]},
        {"id": 5, "code": "éé", "new": 1},
    ]

    result = table.upsert(records, on_bad_rows="reject")
    table.patch(rows([1], tags=["a"]))
    table.delete(rows([9]))

    assert [reject.line for reject in result.rejects] == [1, 2, 3]
    with pytest.raises(headrace.BadRows, match="NOT NULL"):
        table.patch(rows([6], tags=["a"]))
    assert values(path, "code") == {1: "ok", 5: "éé"}
    assert json.loads(DeltaTable(path).schema().to_json())["fields"][:3] == declared["fields"]


def test_tuning_is_kept_and_the_protocol_and_history_are_left_alone_until_asked(cli, path):
    settings = {
        "delta.checkpoint.writeStatsAsStruct": "true",
        "delta.checkpoint.writeStatsAsJson": "false",
    }
    settings |= {
        "delta.targetFileSize": "1000000",
        "delta.logRetentionDuration": "interval 90 days",
    }
    append(
        path,
        rows([1, 2], p=1, v="a", day=dt.date(2026, 1, 2)),
        configuration=settings,
        partition_by="p",
    )
    DeltaTable(path).delete("id = 2")
    DeltaTable(path).create_checkpoint()
    age(path, 60 * 86_400)
    table = Table.adopt(path, key="id")

    with pytest.raises(headrace.InvalidInput, match="would raise the table's protocol"):
        table.upsert(rows([3], p=1, at=dt.datetime(2026, 1, 1)))
    table.upsert(rows([3], p=2, v="b", new=1))
    table.compact()

    theirs = DeltaTable(path)
    assert (theirs.metadata().configuration, theirs.protocol().min_writer_version) == (settings, 2)
    assert len(read_deltalake(path, version=0)) == 2
    adds = (
        pq.read_table(max(path.glob("_delta_log/*.checkpoint.parquet")))["add"]
        .drop_null()
        .to_pylist()
    )
    found = {add["partitionValues_parsed"]["p"]: add["stats_parsed"]["maxValues"] for add in adds}
    assert (found[1]["day"], found[2]["id"], "stats" in adds[0]) == (dt.date(2026, 1, 2), 3, False)
    assert not any(name.startswith("_delta_log") for name in table.vacuum().paths)
    cli("alter", path, "--type", "at=timestamp_ntz")
    assert DeltaTable(path).protocol().reader_features == ["timestampNtz"]


def test_without_vectors_only_the_files_of_the_keys_are_rewritten_and_to_pandas_works(path):
    table = Table.create(path, key="id", deletion_vectors=False, options={"target_row_num": 2})
    table.upsert(rows(range(6), v="a"))
    before = live_files(path)

    table.upsert(rows([0], v="b"))

    assert len(before - live_files(path)) == 1
    assert DeltaTable(path).to_pandas().sort_values("id")["v"].tolist() == ["b", *"aaaaa"]


def merge(path):
    source = pa.Table.from_pylist(rows([2, 50], p="a", v="merged"))
    merger = DeltaTable(path).merge(source, "t.id = s.id", "s", "t")
    merger.when_matched_update_all().when_not_matched_insert_all().execute()


THEIRS = {
    "append": lambda path: append(path, rows([50, 51], p="b", v="appended")),
    "delete": lambda path: DeltaTable(path).delete("id < 3"),
    "update": lambda path: DeltaTable(path).update(new_values={"p": "c"}, predicate="id < 3"),
    "merge": merge,
    "optimize": lambda path: DeltaTable(path).optimize.compact(),
    "restore": lambda path: DeltaTable(path).restore(0),
    "vacuum": lambda path: DeltaTable(path).vacuum(dry_run=False),
    "new column": lambda path: append(path, rows([50], p="a", v="a", extra=1), schema_mode="merge"),
    "overwrite": lambda path: write_deltalake(
        path, pa.Table.from_pylist(rows([1, 7], p="a", v="only")), mode="overwrite"
    ),
}


@pytest.mark.parametrize("is_racing", [False, True])
@pytest.mark.parametrize("vectors", [True, False])
@pytest.mark.parametrize("operation", THEIRS)
def test_the_index_the_buckets_and_the_feed_follow_another_writer(
    path, monkeypatch, operation, vectors, is_racing
):
    table = Table.create(path, key="id", partition_by="p", shards=2, deletion_vectors=vectors)
    table.upsert(rows(range(10), p="a", v="first"))
    table.upsert(rows(range(2, 12), p="a", v="second"))
    table.delete(rows([4]))
    after_them = {}

    def interfere():
        THEIRS[operation](path)
        after_them.update(by_key(read_deltalake(path)))

    before_next_commit(monkeypatch, interfere) if is_racing else interfere()
    ours = rows([1, 2, 4, 11, 50], p="a", v="ours")
    result = table.upsert(ours)

    blank = dict.fromkeys(table.schema.names)
    expected = after_them | {row["id"]: blank | row for row in ours}
    assert result.updated == len(after_them.keys() & {1, 2, 4, 11, 50})
    assert by_key(read_deltalake(path)) == expected
    table.patch(rows(expected))
    table.compact(full=True)
    assert sum(bucket.rows for bucket in table.buckets()) == len(expected)
    assert (by_key(read_deltalake(path)), table.verify().ok) == (expected, True)
    assert Replica().consume(headrace.subscribe(path, since=0)).tables[str(path)] == expected


def test_a_column_without_values_becomes_text_once_another_writer_has_seen_it_so(path):
    table = Table.create(path, key="id")
    table.upsert(rows([1], v=None))
    append(path, rows([2], v="theirs"))

    table.upsert(rows([3], v=5))
    table.compact(full=True)

    assert values(path) == {1: None, 2: "theirs", 3: "5"}
    assert Table.open(path).get({"id": 2})["v"] == "theirs"


def test_many_small_foreign_files_are_compacted_into_buckets_beside_a_racing_write(
    path, monkeypatch
):
    for key in range(0, 40, 4):
        append(path, rows(range(key, key + 4), v="a"))
    table = Table.adopt(
        path, key="id", shards=2, deletion_vectors=True, options={"target_row_num": 8}
    )
    before_next_commit(monkeypatch, lambda: Table.open(path).delete(rows(range(0, 40, 3))))

    table.compact()

    assert values(path) == {key: "a" for key in range(40) if key % 3}
    assert sum(bucket.rows for bucket in table.buckets()) == len(values(path))
    assert (max(bucket.rows for bucket in table.buckets()) <= 8, table.verify().ok) == (True, True)


def test_a_key_that_another_writer_drops_stops_writes_by_name(path):
    table = Table.create(path, key="id", deletion_vectors=False)
    table.upsert(rows([1], v="a"))
    write_deltalake(path, pa.table({"v": ["b"]}), mode="overwrite", schema_mode="overwrite")

    with pytest.raises(headrace.UnsupportedTable, match="dropped or retyped 'id'"):
        table.upsert(rows([2]))


def test_a_null_struct_with_required_fields_stays_readable_by_old_readers(path):
    inner = pa.struct([pa.field("a", pa.string(), False), ("b", pa.int64())])
    schema = pa.schema({"id": pa.int64(), "v": inner, "many": pa.list_(inner), "n": pa.int64()})
    cell = {"a": "x", "b": None}
    write_deltalake(
        path, pa.Table.from_pylist([{"id": 1, "v": cell, "many": [cell, None]}, {"id": 2}], schema)
    )
    table = Table.adopt(path, key="id")

    table.patch(rows([2], n=1))
    table.compact(full=True)

    found = by_key(DeltaTable(path).to_pyarrow_table())
    assert [(found[key]["v"], found[key]["many"]) for key in (1, 2)] == [
        (cell, [cell, None]),
        (None, None),
    ]


def test_vacuum_keeps_to_the_tables_own_retention_unless_forced(path):
    append(
        path, rows([1, 2]), configuration={"delta.deletedFileRetentionDuration": "interval 30 days"}
    )
    DeltaTable(path).delete("id = 1")
    age(path, 8 * 86_400)
    table = Table.adopt(path, key="id")

    assert table.vacuum().paths == ()
    with pytest.raises(headrace.InvalidUsage, match="deletedFileRetentionDuration"):
        table.vacuum("2d")
    assert len(table.vacuum("2d", force=True).paths) == 1
