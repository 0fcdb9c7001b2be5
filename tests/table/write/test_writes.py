import datetime as dt
from decimal import Decimal

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from deltalake import DeltaTable

import headrace
from headrace import Table
from support.files import actions, data_files
from support.readers import READERS, by_key, read_deltalake, values
from support.tables import counts, open_view, rows, table_with_clock

DAY = 86_400


def test_an_upsert_rewrites_no_data_file(path):
    table = Table.create(path, key=["id"])
    table.upsert(rows(range(1000), v="old"))
    (first,) = data_files(path)
    content = first.read_bytes()

    result = table.upsert(rows([5, 1000], v="new"))

    assert (result.version, counts(result)) == (1, {"inserted": 1, "updated": 1})
    assert first.read_bytes() == content
    masked, added = actions(path, 1, "add")
    assert (masked["path"], masked["deletionVector"]["cardinality"]) == (first.name, 1)
    assert added["stats"].startswith('{"numRecords":2,')


def test_an_upsert_nulls_the_columns_that_it_lacks_and_names_them(path):
    table = Table.create(path, key="id")
    table.upsert([{"id": 1, "a": "x", "b": 2}])

    assert table.upsert([{"id": 1, "b": 3}]).nulled_columns == ("a",)
    assert table.get({"id": 1}) == {"id": 1, "a": None, "b": 3}


def test_a_patch_changes_only_what_each_record_gives(path):
    table = Table.create(path, key="id")
    table.upsert(rows([1, 2], a="x", b=2))

    table.patch([{"id": 1, "a": None}, {"id": 2, "b": 9, "c": True}, {"id": 3, "b": 1}])
    table.patch(pa.table({"id": [3], "a": ["z"]}))

    assert by_key(read_deltalake(path)) == {
        1: {"id": 1, "a": None, "b": 2, "c": None},
        2: {"id": 2, "a": "x", "b": 9, "c": True},
        3: {"id": 3, "a": "z", "b": 1, "c": None},
    }


def test_a_patch_reads_old_rows_across_row_groups(path):
    table = Table.create(path, key="id")
    table.upsert(pa.table({"id": range(200_000), "a": range(200_000), "b": [0] * 200_000}))
    keys = [199_999, 0, 65_536, 65_535, 140_000]

    table.patch(rows(keys, b=1))

    assert [table.get({"id": key}) for key in keys] == [{"id": k, "a": k, "b": 1} for k in keys]


def test_empty_and_wholly_stale_batches_commit_nothing(path):
    table = Table.create(path, key="id", sequence="n")
    assert table.upsert([]).version is None
    assert not (path / "_delta_log").exists()
    table.upsert(rows([1], n=5))

    assert table.upsert(pa.table({"id": pa.array([], pa.int64())})).version == 0
    assert counts(table.upsert(rows([1], n=4, extra="x"))) == {"stale": 1}
    assert (table.version, table.schema.names) == (0, ["id", "n"])


def test_a_tombstone_stops_late_updates_until_it_expires(path, clock):
    table = table_with_clock(path, clock, key="id", sequence="n")
    table.upsert(rows([1], n=1))
    table.delete(rows([1, 2], n=5))

    for day in range(7):
        clock.now += DAY - (day == 0)
        table.upsert(rows([3], n=1))
    table.delete(rows([3], n=1))
    assert counts(Table(open_view(path, clock)).upsert(rows([1, 2], n=4))) == {"stale": 2}
    assert len(read_deltalake(path)) == 0
    clock.now += 1
    assert counts(table.upsert(rows([1, 2], n=4))) == {"inserted": 2}


def test_the_state_stays_small_however_many_commits_add_to_it(path):
    table = Table.create(path, key="id", sequence="n")
    for key in range(100):
        table.delete(rows([key], n=5), idempotency_key=str(key))

    journals = open_view(path).state.journals
    assert [len(segments) <= 9 for segments in journals.values()] == [True, True]
    assert counts(Table.open(path).upsert(rows(range(101), n=4))) == {"stale": 100, "inserted": 1}
    assert Table.open(path).delete(rows([3], n=5), idempotency_key="3").repeated


def test_a_repeated_idempotency_key_has_no_effect_until_it_expires(path, clock):
    table = table_with_clock(path, clock, key="id")
    first = table.upsert(rows([1], v="a"), idempotency_key="batch-1")
    table.upsert(rows([1], v="b"))

    same_content = pl.DataFrame({"v": ["a"], "id": pl.Series([1], dtype=pl.Int32)})
    again = Table(open_view(path, clock)).upsert(same_content, idempotency_key="batch-1")

    assert (again, again.repeated, values(path)) == (first, True, {1: "b"})
    clock.now += 7 * DAY
    assert table.upsert(rows([1], v="c"), idempotency_key="batch-1").version == 2


@pytest.mark.parametrize(
    ("operation", "other"),
    [
        ("upsert", [{"id": 1, "v": ["a", "c"]}]),
        ("upsert", [{"id": 1, "v": ["ab"]}]),
        ("upsert", [{"id": 1, "v": None}]),
        ("patch", [{"id": 1, "v": ["a", "b"]}]),
    ],
)
def test_an_idempotency_key_with_other_content_is_an_error(path, operation, other):
    table = Table.create(path, key="id")
    table.upsert([{"id": 1, "v": ["a", "b"]}], idempotency_key="k")

    with pytest.raises(headrace.IdempotencyConflict):
        getattr(table, operation)(other, idempotency_key="k")
    assert table.version == 0


BAD_ROWS = [
    ({"id": None, "n": 1}, "null is not allowed in the key column 'id'"),
    ({"id": float("nan"), "n": 1}, "'id'"),
    ({"id": 1.7, "n": 1}, "1.7 does not fit column 'id'"),
    ({"id": 3, "n": None}, "sequence column 'n'"),
    ({"id": 3, "n": 1, "v": "many"}, "\"many\" does not fit column 'v', of type long"),
    ({"id": 3, "n": 1, "v": 10**40}, "does not fit column 'v'"),
    ({"id": 3, "n": 1, "v": object()}, "does not fit column 'v'"),
    ({"id": 3, "n": 1, "p": ""}, "would read back as null"),
]


@pytest.mark.parametrize(("bad", "reason"), BAD_ROWS)
def test_a_bad_row_stops_the_write_or_is_kept_as_a_reject(path, bad, reason):
    table = Table.create(path, key="id", sequence="n", partition_by="p")
    table.upsert([{"id": 1, "n": 1, "v": 1, "p": "a"}])
    batch, files = [{"id": 2, "n": 1, "v": 2, "p": "a"}, bad], data_files(path)

    with pytest.raises(headrace.BadRows, match=f"Row 2: .*{reason}"):
        table.upsert(batch)
    assert (table.version, data_files(path)) == (0, files)

    result = table.upsert(batch, on_bad_rows="reject")
    assert counts(result) == {"inserted": 1, "rejected": 1}
    assert reason in result.rejects[0].reason
    assert values(path) == {1: 1, 2: 2}


@pytest.mark.parametrize("operation", ["upsert", "patch", "delete"])
def test_a_missing_key_or_sequence_column_is_named(path, operation):
    write = getattr(Table.create(path, key="order_id", sequence="n"), operation)

    with pytest.raises(headrace.MissingColumn, match="'order_id'; did you mean 'orderid'"):
        write([{"orderid": 1, "n": 1}])
    with pytest.raises(headrace.MissingColumn, match="sequence column 'n'"):
        write([{"order_id": 1}])


@pytest.mark.parametrize("read", READERS)
def test_new_columns_and_fields_are_null_in_older_rows(path, read):
    table = Table.create(path, key="id")
    table.upsert([{"id": 1, "later": None, "s": {"a": 1}}])
    assert by_key(read(path))[1]["later"] is None

    table.upsert([{"id": 2, "later": 7, "s": {"a": 2, "b": "x"}, "at": dt.datetime(2026, 1, 1)}])

    expected = {
        1: {"id": 1, "later": None, "s": {"a": 1, "b": None}, "at": None},
        2: {"id": 2, "later": 7, "s": {"a": 2, "b": "x"}, "at": dt.datetime(2026, 1, 1)},
    }
    assert by_key(read(path)) == by_key(table.to_arrow()) == expected


def test_column_names_match_in_any_case(path):
    table = Table.create(path, key="ID")
    table.upsert([{"Id": 1, "v": "a"}])
    table.upsert([{"id": 1, "V": "b"}])

    assert read_deltalake(path).to_pylist() == [{"Id": 1, "v": "b"}]
    with pytest.raises(headrace.InvalidInput, match="cannot tell apart"):
        table.upsert([{"id": 1, "v": "a", "V": "b"}])


SOURCES = {
    "pyarrow": lambda t: t,
    "chunked": lambda t: pa.concat_tables([t[:1], t[:0], t[1:]]),
    "batch": lambda t: t.to_batches()[0],
    "stream": lambda t: t.to_reader(),
    "dictionary": lambda t: t.set_column(1, "v", t["v"].dictionary_encode()),
    "polars": pl.from_arrow,
    "lazy polars": lambda t: pl.from_arrow(t).lazy(),
    "categorical": lambda t: pl.from_arrow(t).cast({"v": pl.Categorical, "id": pl.UInt32}),
    "duckdb": lambda t: duckdb.connect().from_arrow(t),
    "pandas": lambda t: t.to_pandas(),
    "pandas objects": lambda t: t.to_pandas().astype(object),
    "pandas index": lambda t: t.to_pandas().set_index("id"),
    "generator": lambda t: iter(t.to_pylist()),
}


@pytest.mark.parametrize("source", SOURCES)
def test_any_source_of_rows_meets_the_same_keys(path, source):
    table = Table.create(path, key="id")
    batch = pa.table({"id": [1, 2], "v": ["a", None]})
    table.upsert(SOURCES[source](batch), idempotency_key="first")

    assert counts(table.upsert(rows([1, 2], v="x"))) == {"updated": 2}
    assert counts(table.upsert(SOURCES[source](batch))) == {"updated": 2}
    assert values(path) == {1: "a", 2: None}


def test_a_missing_key_in_pandas_does_not_make_the_key_a_float(path):
    table = Table.create(path, key="id")
    result = table.upsert(pd.DataFrame({"id": [1, None], "v": [1, 2]}), on_bad_rows="reject")

    assert (counts(result), table.schema.field("id").type) == (
        {"inserted": 1, "rejected": 1},
        pa.int64(),
    )


@pytest.mark.parametrize("wrong", [{"id": 1}, "id", 7, None, [1, 2], [{1: 2}]])
def test_what_is_not_rows_is_refused(path, wrong):
    with pytest.raises(headrace.InvalidInput, match="must be"):
        Table.create(path, key="id").upsert(wrong)


EVERY_TYPE = {
    "id": pa.array([1, 2]),
    "byte": pa.array([-128, None], pa.int8()),
    "short": pa.array([300, None], pa.int16()),
    "integer": pa.array([2**31 - 1, None], pa.int32()),
    "float": pa.array([1.5, None], pa.float32()),
    "double": pa.array([float("inf"), None]),
    "boolean": pa.array([True, None]),
    "text": pa.array(["é" * 50, None]),
    "binary": pa.array([b"\xff\x00", None]),
    "date": pa.array([dt.date(1, 1, 1), None]),
    "zoned": pa.array([dt.datetime(1969, 1, 1, 0, 0, 0, 1, dt.UTC), None]),
    "local": pa.array([dt.datetime(9999, 12, 31, 23, 59, 59, 999_999), None]),
    "decimal": pa.array([Decimal("-12345678901234567890123456.789"), None], pa.decimal128(38, 3)),
    "list": pa.array([[1, None], None]),
    "struct": pa.array([{"a": [{"b": "x"}]}, None]),
    "map": pa.array([[("k", 1)], None], pa.map_(pa.string(), pa.int64())),
}


@pytest.mark.parametrize("read", READERS)
def test_every_type_reads_back_elsewhere(path, read):
    table, batch = Table.create(path, key="id"), pa.table(EVERY_TYPE)
    table.upsert(batch, idempotency_key="every type")
    table.upsert([table.get({"id": 1})])
    table.patch([{"id": 2}])

    assert by_key(table.to_arrow()) == by_key(batch)
    theirs = read(path).drop_columns("map")  # Polars turns maps into lists.
    assert by_key(theirs) == by_key(batch.drop_columns("map"))


PARTITION_VALUES = [
    ["a/b", "../up", "x%3Ay", "é", "two words", "null", "A", "a", "x" * 300, None],
    [0, -7, None],
    [True, False, None],
    [dt.date(2026, 3, 1), dt.date(1, 1, 1)],
    [dt.datetime(2026, 3, 1, 1, 2, 3, 456, dt.UTC), dt.datetime(1900, 1, 1, tzinfo=dt.UTC)],
    [dt.datetime(2026, 3, 1, 1, 2, 3, 456), None],
    [Decimal("1.50"), Decimal("0.00"), Decimal("-2.25")],
]


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize("partitions", PARTITION_VALUES, ids=lambda given: type(given[0]).__name__)
def test_partition_values_read_back_and_stay_inside_the_table(path, read, partitions):
    table = Table.create(path, key="id", partition_by="p")
    table.upsert(pa.table({"id": range(len(partitions)), "p": partitions}))
    table.upsert(pa.table({"id": range(len(partitions)), "p": partitions[::-1]}))

    expected = {key: {"id": key, "p": value} for key, value in enumerate(partitions[::-1])}
    assert by_key(read(path)) == by_key(table.to_arrow()) == expected
    assert [entry.name for entry in path.parent.iterdir()] == ["table"]


def test_a_partition_column_may_be_the_key(path):
    Table.create(path, key="id", partition_by="id").upsert(rows([1, 2], v=None))

    assert counts(Table.open(path).upsert(rows([2], v="x"))) == {"updated": 1}
    assert values(path) == {1: None, 2: "x"}


@pytest.mark.filterwarnings("ignore:The pyarrow engine")
def test_without_deletion_vectors_old_readers_can_read(path):
    table = Table.create(path, key="id", deletion_vectors=False)
    table.upsert(rows([1, 2, 3], v="a"))
    table.upsert(rows([2], v="b"))
    table.delete(rows([3]))

    assert DeltaTable(path).protocol().min_reader_version == 1
    assert by_key(DeltaTable(path).to_pyarrow_table()) == by_key(
        rows([1], v="a") + rows([2], v="b")
    )
