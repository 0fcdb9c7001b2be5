import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from headrace import InvalidUsage, Table
from headrace.inputs.fit.conform import conform
from headrace.inputs.formats.input_file import ReadSettings
from headrace.inputs.formats.readers import read_chunks
from headrace.inputs.roles import Roles
from headrace.sources.files import NamedFiles
from headrace.sources.landing.parts import input_file
from headrace.storage.storage import Storage
from headrace.table.standalone import StandaloneWriter
from headrace.table.write.ingest import IngestPolicy, ingest
from support.files import drop
from support.inputs import chunks_of
from support.tables import open_view


@pytest.fixture
def patch(path):
    """Patches three rows of (id, "a", "b") with a file, and returns the table's rows."""
    table = Table.create(path, key="id", options={"delete_when": "gone=true"})
    table.upsert([{"id": key, "a": "a", "b": "b"} for key in (1, 2, 3)])

    def patch(name, content, **settings):
        if content is not None:
            path.with_name(name).write_text(content)
        view = open_view(path)
        settings = view.read_settings(ReadSettings(mode="patch", **settings))
        source = NamedFiles([str(path.with_name(name))], view, settings)
        ingest(source, StandaloneWriter(view), None, IngestPolicy(refuses_pieces=False))
        return [
            (r["id"], r["a"], r["b"]) for r in Table.open(path).to_arrow().sort_by("id").to_pylist()
        ]

    return patch


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def test_a_csv_file_changes_its_own_columns_and_an_empty_cell_clears(patch):
    rows = patch("p.csv", "id,a\n1,new\n2,\n4,added\n")

    assert rows == [(1, "new", "b"), (2, None, "b"), (3, "a", "b"), (4, "added", None)]


def test_a_parquet_file_changes_its_own_columns(patch, path):
    pq.write_table(pa.table({"id": [1, 2], "b": ["new", None]}), path.with_name("p.parquet"))

    assert patch("p.parquet", None) == [(1, "a", "new"), (2, "a", None), (3, "a", "b")]


@pytest.mark.parametrize("chunk_bytes", [48, 64, 1 << 20])
@pytest.mark.parametrize("shape", ["lines", "array", "with a broken line"])
def test_a_missing_member_is_left_alone_and_a_null_clears(patch, chunk_bytes, shape):
    records = [{"id": 1, " a ": None}, {"id": 2, "b": "null"}, {"id": 3}, {"id": 1, "b": "new"}]
    content = json.dumps(records) if shape == "array" else lines(*records)
    content += "{\n" * (shape == "with a broken line")

    rows = patch("p.json", content, chunk_bytes=chunk_bytes)

    assert rows == [(1, None, "new"), (2, "a", "null"), (3, "a", "b")]


def test_a_rejected_record_that_spells_a_name_its_own_way_clears_nothing(patch):
    content = lines({"id": None, "A": "x"}, {"id": 1, "a": "new", "added": 1}, {"id": 2})

    assert patch("p.jsonl", content) == [(1, "new", "b"), (2, "a", "b"), (3, "a", "b")]


@pytest.mark.parametrize("chunk_bytes", [16, 1 << 20])
def test_a_marked_row_is_deleted_and_a_later_patch_starts_it_afresh(patch, chunk_bytes):
    rows = patch("p.csv", "id,a,gone\n1,,true\n2,,true\n2,new,false\n", chunk_bytes=chunk_bytes)

    assert rows == [(2, "new", None), (3, "a", "b")]


@pytest.mark.parametrize("format", ["debezium", "dms"])
def test_a_databases_changes_cannot_be_a_patch(tmp_path, format):
    (file := tmp_path / "changes").write_text("id\n1\n")

    with pytest.raises(InvalidUsage, match="use the mode upsert"):
        chunks_of(file, format=format, mode="patch")


@pytest.mark.parametrize("chunk_bytes", [32, 1 << 20])
def test_a_record_that_lacks_its_folders_column_gets_it(landing, chunk_bytes):
    records = [{"id": 1, "month": 7}, {"id": 2}, {"id": None, "new": 1}, {"id": 3, "month": None}]
    drop(landing, "month=01/p.jsonl", records)
    settings = ReadSettings(mode="patch", chunk_bytes=chunk_bytes)
    file = input_file(Storage(landing), Storage(landing).stat("month=01/p.jsonl"), settings)
    schema = pa.schema({"id": pa.int64(), "month": pa.int64()})

    changes = conform([chunk.batch for chunk in read_chunks(file)], schema, Roles(key=["id"]))

    assert changes.rows["month"].to_pylist() == [7, 1, None]
    assert "month" not in changes.given
