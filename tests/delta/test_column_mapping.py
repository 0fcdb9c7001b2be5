"""Column mapping, as Headrace itself turns it on and changes it."""

import json
import shutil
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

import headrace
from headrace import Table
from headrace.delta.column_mapping import MAX_ID, MODE, column_id, is_mapped, physical_name
from headrace.delta.data.parquet import read_data_file
from headrace.table.core.transaction import transact
from support.mapping import change_columns, map_columns, mapped_table
from support.readers import by_key, read_deltalake, read_duckdb
from support.tables import before_next_commit, open_view, rows


def everywhere(path):
    """Return the rows by key, once Headrace and two other readers agree on them."""
    found = by_key(Table.open(path).to_arrow())
    assert by_key(read_deltalake(path)) == found
    assert by_key(read_duckdb(path)) == found
    return found


@pytest.mark.parametrize(("vectors", "versions"), [(True, (3, 7)), (False, (2, 5))])
def test_turning_it_on_keeps_the_files_and_names_them_as_they_are(path, vectors, versions):
    table = Table.create(path, key="id", deletion_vectors=vectors)
    table.upsert(rows([1, 2], v="a", s={"x": 1}))
    files = set(open_view(path).snapshot.files)

    snapshot = map_columns(path).snapshot

    protocol = DeltaTable(path).protocol()
    assert (protocol.min_reader_version, protocol.min_writer_version) == versions
    assert is_mapped(snapshot)
    assert [(physical_name(c), column_id(c)) for c in snapshot.schema] == [
        ("id", 1),
        ("v", 2),
        ("s", 3),
    ]
    assert (snapshot.configuration[MAX_ID], set(snapshot.files)) == ("4", files)
    table.upsert(rows([2], v="b", s={"x": 2}))
    assert everywhere(path) == by_key(rows([1], v="a", s={"x": 1}) + rows([2], v="b", s={"x": 2}))


def test_a_rename_and_a_drop_write_no_file_and_old_versions_keep_their_names(path):
    table = mapped_table(path, rows([1, 2], a="a", b="b", c="c"))
    before, files = table.version, set(open_view(path).snapshot.files)

    view = change_columns(path, a="b", b="a", c=None)

    assert set(view.snapshot.files) == files
    assert everywhere(path) == by_key(rows([1, 2], b="a", a="b"))
    assert by_key(table.to_arrow(before)) == by_key(rows([1, 2], a="a", b="b", c="c"))


@pytest.mark.parametrize("patch_cache", [False, True])
def test_a_column_that_is_dropped_and_added_again_has_none_of_its_old_values(path, patch_cache):
    table = mapped_table(
        path, rows([1, 2, 3], a="a", c="old"), options={"patch_cache": patch_cache}
    )
    table.patch(rows([3], a="cached"))
    change_columns(path, c=None)
    table.alter(types={"c": "string"})

    table.patch([{"id": 1, "c": "new"}, {"id": 2, "a": "patched"}])
    table.patch(rows([3], a="again"))

    assert everywhere(path) == {
        1: {"id": 1, "a": "a", "c": "new"},
        2: {"id": 2, "a": "patched", "c": None},
        3: {"id": 3, "a": "again", "c": None},
    }


def test_a_partition_column_is_renamed_under_a_writer_and_survives_a_checkpoint(path):
    table = mapped_table(path, rows([1, 2], p="x", v=1) + rows([3], p="y", v=1), partition_by="p")
    view = open_view(path)
    schema = view.snapshot.schema.set(1, view.snapshot.schema.field("p").with_name("q"))
    definition = replace(view.definition, partition_by=["q"])

    transact(view, lambda t: t.commit("RENAME COLUMN", schema=schema, definition=definition))
    table.upsert(rows([2, 4], q="y", v=2))
    table.compact(full=True)

    assert everywhere(path) == by_key(
        rows([1], q="x", v=1) + rows([3], q="y", v=1) + rows([2, 4], q="y", v=2)
    )
    assert len(open_view(path).snapshot.files) == 2
    assert table.verify().ok


def test_new_columns_and_fields_get_ids_and_physical_names_which_the_files_carry(path):
    table = mapped_table(path, rows([1], s={"x": 1}))
    kind = pa.map_(pa.string(), pa.struct({"k": pa.int64()}))
    new = pa.Table.from_pylist(rows([2], s={"x": 2, "y": "y"}, items=[{"n": 1}]))

    table.upsert(new.append_column("m", pa.array([[("a", {"k": 1})]], kind)))

    snapshot = open_view(path).snapshot
    file = max(snapshot.files.values(), key=lambda file: file.size)
    stored = str(pq.ParquetFile(path / file.path).schema)
    assert snapshot.configuration[MAX_ID] == "8"
    assert [f"field_id={n} " in stored for n in range(1, 9)] == [True] * 8
    assert stored.count(" col-") == 5
    assert everywhere(path) == by_key(
        rows([1], s={"x": 1, "y": None}, items=None, m=None)
        + rows([2], s={"x": 2, "y": "y"}, items=[{"n": 1}], m=[("a", {"k": 1})])
    )


@pytest.mark.parametrize("rival", ["adds the same", "adds another", "maps", "replaces"])
def test_a_write_that_loses_its_race_to_a_change_of_columns_stages_its_rows_again(
    path, monkeypatch, rival
):
    table = Table.create(path, key="id")
    table.upsert(rows([1], v="v"))
    if rival != "maps":
        map_columns(path)

    def replace_column():
        change_columns(path, v=None)
        Table.open(path).alter(types={"v": "string"})
        Table.open(path).upsert(rows([1], v="v"))

    rivals = {
        "adds the same": lambda: Table.open(path).upsert(rows([3], v="v", new="theirs")),
        "adds another": lambda: Table.open(path).upsert(rows([3], v="v", other=5)),
        "maps": lambda: map_columns(path),
        "replaces": replace_column,
    }
    before_next_commit(monkeypatch, rivals[rival])

    table.upsert(rows([2], v="mine", new="mine"))

    found, snapshot = everywhere(path)[2], open_view(path).snapshot
    # The write began before the drop, so its `v` is the column that has gone.
    assert (found["v"], found["new"]) == (None if rival == "replaces" else "mine", "mine")
    assert len(set(map(column_id, snapshot.schema))) == len(snapshot.schema)
    assert snapshot.configuration[MAX_ID] == str(max(map(column_id, snapshot.schema)))


def test_not_null_and_the_list_of_statistics_follow_a_rename(path):
    mapped_table(path, rows([1], a="a", b="b", c="c"))
    view = open_view(path)
    schema = json.loads(view.snapshot.metadata["schemaString"])
    schema["fields"][1]["nullable"] = False
    listed = {"delta.dataSkippingStatsColumns": "id, `a`,c"}
    changed = {
        "schemaString": json.dumps(schema),
        "configuration": view.snapshot.configuration | listed,
    }
    transact(view, lambda t: t.commit("ALTER", [{"metaData": view.snapshot.metadata | changed}]))

    snapshot = change_columns(path, a="b", b="a", c=None).snapshot

    assert list(snapshot.constraints) == ["b"]
    assert snapshot.configuration["delta.dataSkippingStatsColumns"] == "id,`b`"


def test_a_schema_of_today_finds_its_columns_in_a_file_of_an_earlier_version(path):
    table = mapped_table(path, rows([1], p="x", a="a", c="dropped"), partition_by="p")
    (file,) = open_view(path).snapshot.files.values()
    change_columns(path, a="p", p="a", c=None)
    table.alter(types={"c": "string"})
    view = open_view(path)

    found = read_data_file(view.storage, file, view.snapshot.schema.append(pa.field("new", "int8")))

    assert found.to_pylist() == rows([1], a="x", p="a", c=None, new=None)


def test_another_tables_identities_are_not_taken_over(path, tmp_path):
    theirs = mapped_table(tmp_path / "theirs", rows([1], a="a", s={"x": 1}))
    theirs.upsert(rows([1], a="a", s={"x": 1, "y": 2}))

    Table.create(path, key="id", schema=theirs.to_arrow().schema).upsert(theirs.to_arrow())

    assert "columnMapping" not in open_view(path).snapshot.metadata["schemaString"]
    assert everywhere(path) == by_key(rows([1], a="a", s={"x": 1, "y": 2}))


@pytest.mark.parametrize("mode", ["none", "id"])
def test_the_mode_cannot_change_under_the_files(path, mode):
    mapped_table(path, rows([1], v="v"))

    with pytest.raises(headrace.InvalidUsage, match=f"cannot go from 'name' to '{mode}'"):
        transact(open_view(path), lambda t: t.commit("SET", settings={MODE: mode}))


def test_a_table_that_asks_for_it_is_mapped_from_its_first_write(path):
    table = Table.create(path, key="id", partition_by="p", options={"column_mapping": True})

    table.upsert(rows([1], p="x", s={"x": 1}, untyped=None))
    table.upsert(rows([2], p="y", s=None, untyped=1.5))

    assert list(map(column_id, open_view(path).snapshot.schema)) == [1, 2, 3, 5]
    assert everywhere(path) == by_key(
        rows([1], p="x", s={"x": 1}, untyped=None) + rows([2], p="y", s=None, untyped=1.5)
    )


def test_large_files_are_compacted_and_synced_by_identity_after_a_swap(path):
    """Such files have dictionaries, and their digests are cached."""
    given = pa.Table.from_pylist([{"id": n, "a": f"a{n % 3}", "b": f"b{n}"} for n in range(5000)])
    table = mapped_table(path, given)
    assert table.sync(given).unchanged == 5000

    change_columns(path, a="b", b="a")
    swapped = given.rename_columns(["id", "b", "a"])

    assert table.sync(swapped).unchanged == 5000
    table.upsert(swapped[:1])
    table.compact(full=True)
    assert everywhere(path) == by_key(swapped)
    assert table.sync(given).updated == 5000


def test_statistics_have_physical_names_so_a_reader_skips_no_file_wrongly(path):
    table = mapped_table(path, rows([1], a=1, b=100))
    change_columns(path, a="b", b="a")

    table.upsert(rows([2], a=200, b=2, new=7))

    assert set(by_key(read_duckdb(path, "a = 200 AND b = 2 AND new = 7"))) == {2}
    assert set(by_key(read_duckdb(path, "a = 100"))) == {1}


def by_id(path, rows_in_file):
    """Make a table whose one file has the given columns, as one converted from Iceberg may."""
    mapped_table(path, rows([1], a="a", s={"x": 1, "y": 2}))
    view = open_view(path)
    (file,), metadata = view.snapshot.files.values(), view.snapshot.metadata
    pq.write_table(rows_in_file, path / "other.parquet")
    other = replace(file, path="other.parquet", size=(path / "other.parquet").stat().st_size)
    changed = {"metaData": metadata | {"configuration": metadata["configuration"] | {MODE: "id"}}}
    actions = [changed, file.remove(0), replace(other, tags=None).add()]
    transact(view, lambda t: t.commit("CONVERT", actions))


def test_by_id_a_files_own_names_count_for_nothing(path):
    def field(name, kind, number):
        return pa.field(name, kind, metadata={"PARQUET:field_id": str(number)})

    inside = pa.struct([field("x", pa.int64(), 5), field("y", pa.int64(), 99)])
    schema = [field("a", pa.int64(), 1), field("id", pa.string(), 2), field("z", inside, 3)]
    by_id(path, pa.table([[1], ["text"], [{"x": 5, "y": 6}]], schema=pa.schema(schema)))

    assert Table.open(path).to_arrow().to_pylist() == rows([1], a="text", s={"x": None, "y": 5})
    assert Table.open(path).patch(rows([1], a="patched")).updated == 1
    assert Table.open(path).get({"id": 1})["s"] == {"x": None, "y": 5}


def test_by_id_a_file_without_ids_is_refused(path):
    by_id(path, pa.table({"id": [1]}))

    with pytest.raises(headrace.UnsupportedTable, match="has no field ids"):
        Table.open(path).to_arrow()


def test_adoption_turns_it_on_if_asked_and_follows_a_key_that_is_renamed_before_any_write(path):
    write_deltalake(path, pa.Table.from_pylist(rows([1], v="a")))
    Table.adopt(path, key="id", options={"column_mapping": True})
    shutil.rmtree(path / "_headrace")
    with pytest.raises(headrace.InvalidUsage, match="has column mapping, and keeps it"):
        Table.adopt(path, key="id", options={"column_mapping": False})
    table = Table.adopt(path, key="id")

    change_columns(path, id="v", v="id")

    assert table.upsert([{"v": 1, "id": "b"}]).updated == 1
    assert read_deltalake(path).to_pylist() == [{"v": 1, "id": "b"}]


def test_a_column_that_the_table_is_clustered_by_is_not_dropped(path):
    table = mapped_table(path, rows([1], a=1))
    noted = json.dumps({"clusteringColumns": [["a"]]})
    domain = {"domain": "delta.clustering", "configuration": noted, "removed": False}
    transact(open_view(path), lambda t: t.commit("CLUSTER BY", [{"domainMetadata": domain}]))
    table.alter(rename_columns={"a": "b"})

    with pytest.raises(headrace.InvalidUsage, match="clustered by 'b'"):
        table.alter(drop_columns=["b"])


def test_a_mode_without_the_protocol_or_the_ids_is_refused(path):
    table = Table.create(path, key="id")
    table.upsert(rows([1]))
    view = open_view(path)
    changed = view.snapshot.metadata | {"configuration": {MODE: "name"}}
    assert view.log.commit([{"metaData": changed}])

    with pytest.raises(headrace.UnsupportedTable, match="lacks the protocol or the columns' ids"):
        table.to_arrow()
