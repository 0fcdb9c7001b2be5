"""No name that a reader cannot handle becomes a column, and every other name does."""

import polars as pl
import pyarrow as pa
import pytest

import headrace
from headrace import Table
from headrace.table.write.retyping import retype
from support.entrances import ENTRANCES, by_file, create
from support.readers import READERS, by_key
from support.tables import open_view

UNREADABLE = [
    {"a\0b": 1},
    {"a\ud800": 1},
    {"": 1},
    {"_Metadata": 1},
    {"__delta_internal_is_row_deleted": 1},
    {"_tmp_metadata_row_index": 1},
    {"__delta_rs_file_id__": 1},
    {"s.a": 1},
    {"s": {"a\0b": 1}},
    {"s": {"a\ud800": 1}},
    {"s": {"null": 1}},
    {"list": [{"": 1}]},
]
READABLE = ["a\x01\x7fb", "a.b", "a`b", "a ,;{}()\n\t=b", "x" * 300, "ß", "ss", "é", "e\u0301"]


@pytest.mark.parametrize("write", ENTRANCES)
def test_a_record_with_an_unreadable_name_is_rejected_and_the_others_load(path, write):
    create(path, shards=2)
    good = {"id": 0, "s": {"a": 1}}

    rejects = write(path, [good, *({"id": n, **bad} for n, bad in enumerate(UNREADABLE, 1))])

    assert len(rejects) == len(UNREADABLE)
    assert all("rename it" in r.reason or "not valid Unicode" in r.reason for r in rejects)
    assert [by_key(read(path)) for read in READERS] == [{0: good}] * len(READERS)


@pytest.mark.parametrize("read", READERS)
def test_odd_names_that_the_readers_handle_are_columns_fields_and_partitions(path, read):
    cells = dict.fromkeys(READABLE, "v")
    record = {"id": 1, **cells, "null": 1, "*": 1, "s": cells | {"_metadata": 1}}

    create(path, partition_by=READABLE[:4]).upsert([record])

    assert by_key(read(path)) == {1: record}


@pytest.mark.parametrize("cells", [{"a\0b": [1]}, {"s": [{"a\0b": 1}]}, {"_metadata": [1]}])
@pytest.mark.parametrize(
    "make", [pa.table, pl.DataFrame, pa.record_batch, lambda c: pa.table(c).to_reader()]
)
def test_an_arrow_table_with_an_unreadable_name_is_refused(path, cells, make):
    table = create(path)

    with pytest.raises(headrace.InvalidInput, match=r"cannot have .* rename it"):
        table.upsert(make({"id": [1], **cells}), on_bad_rows="reject")
    assert table.version is None


def test_a_csv_file_with_an_unreadable_name_is_set_aside(path):
    create(path)

    (reject,) = by_file(path, "csv", "id,_metadata\n1,a\n")

    assert "'_metadata', whose name is reserved by Spark" in reject.reason


@pytest.mark.parametrize("name", ["*", "^a$", "é" * 25_001], ids=["star", "pattern", "long"])
def test_some_names_are_unreadable_only_in_a_partition_column(path, name):
    with pytest.raises(headrace.InvalidInput, match="in a partition column"):
        create(path, partition_by=name).upsert([{"id": 1, name: "a"}])


def test_a_declared_column_may_not_have_an_unreadable_name(tmp_path, path):
    with pytest.raises(headrace.InvalidInput, match="reserved by Spark"):
        create(tmp_path / "other", schema=pa.schema({"id": pa.int64(), "_metadata": pa.int64()}))
    assert not (tmp_path / "other").exists()
    create(path).upsert([{"id": 1}])

    with pytest.raises(headrace.InvalidInput, match="reserved by Spark"):
        retype(open_view(path), "_metadata", pa.string())


def test_a_column_that_a_table_has_already_stays_writable(path, released):
    released.run(
        "Table.create(sys.argv[1], key='id').upsert([{'id': 1, '_metadata': {'null': 1}}])", path
    )
    record = {"id": 2, "_metadata": {"null": 2, "more": 3}, "new": 4}

    Table.open(path).upsert([record])

    assert Table.open(path).get({"id": 2}) == record
