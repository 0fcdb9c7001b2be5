import json
import pickle

import pyarrow as pa
import pytest
from deltalake import write_deltalake

import headrace
from headrace import Table
from support.readers import READERS
from support.tables import rows


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        ({"key": []}, "needs a key"),
        ({"key": ["a", "A"]}, "twice"),
        ({"key": [1]}, "column names"),
        ({"key": "a", "sequence": "a"}, "both the key and the sequence"),
        ({"key": "a", "shards": 0}, "from 1 to"),
        ({"key": "a", "options": {"target_rows": 5}}, "did you mean 'target_row_num'"),
        ({"key": "a", "options": {"tombstone_retention": "soon"}}, "such as 30s"),
        ({"key": "a", "schema": pa.schema({"b": pa.int64()})}, "lacks the key column 'a'"),
        ({"key": "a", "schema": pa.schema({"a": pa.list_(pa.int64())})}, "nested"),
        ({"key": "a", "schema": pa.schema({"a": pa.duration("s")})}, "cannot store"),
    ],
)
def test_a_wrong_definition_is_refused_and_leaves_nothing(path, definition, message):
    with pytest.raises(headrace.HeadraceError, match=message):
        Table.create(path, **definition)
    assert not path.exists()


@pytest.mark.parametrize("read", READERS)
def test_a_table_with_a_schema_is_readable_at_once(path, read):
    Table.create(path, key="id", schema=pa.schema({"id": pa.int32(), "v": pa.string()}))

    assert (read(path).column_names, len(read(path))) == (["id", "v"], 0)


def test_create_never_takes_over_what_is_there(tmp_path):
    Table.create(tmp_path / "ours", key="id")
    write_deltalake(tmp_path / "theirs", pa.table({"id": [1]}))

    for name in ("ours", "theirs"):
        with pytest.raises(headrace.TableExists):
            Table.create(tmp_path / name, key="id")
    with pytest.raises(headrace.InvalidUsage, match="holds other files"):
        Table.create(tmp_path, key="id")


def test_opening_what_is_not_a_table_creates_nothing(path):
    with pytest.raises(headrace.TableNotFound, match="no table at"):
        Table.open(path)
    assert not path.exists()


def test_a_later_stored_format_asks_for_an_upgrade(path):
    Table.create(path, key="id")
    stored = path / "_headrace" / "table.json"
    stored.write_text(json.dumps(json.loads(stored.read_text()) | {"format": 3}))

    with pytest.raises(headrace.UnsupportedTable, match="upgrade Headrace"):
        Table.open(path)


def test_an_odd_path_is_only_a_path(tmp_path):
    path = tmp_path / "a b#c%20?é"
    Table.create(path, key="id").upsert(rows([1]))

    assert Table.open(path.as_uri()).to_arrow().to_pylist() == rows([1])


def test_versions_and_keys_that_cannot_exist_are_explained(path):
    table = Table.create(path, key="id")
    assert (table.get({"id": 1}), len(table.to_arrow()), table.buckets()) == (None, 0, [])
    table.upsert(rows([1]))

    for version in (-1, 1):
        with pytest.raises(headrace.VersionNotFound, match="it has 0 to 0"):
            table.to_arrow(version)
    for key in (1, {"other": 1}, {"id": "one"}):
        with pytest.raises(headrace.InvalidUsage):
            table.get(key)


def test_every_public_name_exists_and_every_error_crosses_processes():
    public = [getattr(headrace, name) for name in headrace.__all__]
    errors = [found for found in public if isinstance(found, type) and issubclass(found, Exception)]

    assert all(issubclass(error, headrace.HeadraceError) for error in errors)
    assert {str(pickle.loads(pickle.dumps(error("why")))) for error in errors} == {"why"}
