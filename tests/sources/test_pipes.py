import gzip
import io
import os
import pty
import sys
import tempfile
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from headrace import InvalidUsage, StorageError, Table
from headrace.declaration import Declaration
from headrace.errors import UnreadableFile
from headrace.inputs.formats.input_file import ReadSettings
from headrace.inputs.formats.readers import read_chunks
from headrace.sources.files import named_files
from headrace.sources.loading import load

ROWS = [{"id": 1, "v": "a"}, {"id": 2, "v": "b"}]
CSV = b"id,v\n1,a\n2,b\n"


def parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), content := io.BytesIO())
    return content.getvalue()


@pytest.fixture
def pipe_in(monkeypatch):
    return lambda content: monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))


def upsert(path, *files):
    return load(str(path), list(map(str, files)), Declaration(key=["id"]))[1]


def rows_of(path):
    return Table.open(path).to_arrow().sort_by("id").to_pylist()


@pytest.mark.parametrize(
    "content",
    [CSV, gzip.compress(CSV), b'{"id":1,"v":"a"}\n{"id":2,"v":"b"}', parquet(ROWS)],
    ids=["csv", "gzip", "json", "parquet"],
)
def test_standard_input_is_read_by_its_content(path, pipe_in, content):
    pipe_in(content)

    upsert(path, "-")

    assert rows_of(path) == ROWS


def test_standard_input_keeps_its_place_among_the_files_and_names_its_rejects(path, pipe_in):
    (first := path.with_name("first.csv")).write_text("id,v\n1,old\n")
    pipe_in(CSV + b",c\n")

    result = upsert(path, first, "-")

    assert rows_of(path) == ROWS
    assert [(reject.origin, reject.line) for reject in result.rejects] == [("standard input", 4)]


def test_the_copy_can_be_read_twice_and_never_has_a_name(tmp_path, pipe_in, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    pipe_in(CSV)

    with named_files(["-"], ReadSettings()) as [file]:
        assert [len(chunk.batch.rows) for _ in "12" for chunk in read_chunks(file)] == [2, 2]
        assert list(tmp_path.iterdir()) == []


def test_no_room_for_the_copy_names_the_fix(path, pipe_in, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(path / "gone"))
    pipe_in(CSV)

    with pytest.raises(StorageError, match="set TMPDIR"):
        upsert(path, "-")


def test_a_named_pipe_is_read(path):
    os.mkfifo(pipe := path.with_name("pipe"))
    writer = threading.Thread(target=pipe.write_bytes, args=[CSV], daemon=True)
    writer.start()

    upsert(path, pipe)

    assert rows_of(path) == ROWS


def test_a_wrong_path_is_reported_before_standard_input_is_read(path, pipe_in):
    pipe_in(CSV)

    with pytest.raises(UnreadableFile, match="There is no file"):
        upsert(path, "-", path.with_name("absent.csv"))

    assert sys.stdin.buffer.read() == CSV


def test_standard_input_cannot_be_named_twice(path):
    with pytest.raises(InvalidUsage, match="only once"):
        upsert(path, "-", "/dev/stdin")


def test_a_terminal_is_not_waited_for(path, monkeypatch):
    ours, theirs = pty.openpty()
    with open(ours), open(theirs) as terminal:
        monkeypatch.setattr(sys, "stdin", terminal)

        with pytest.raises(InvalidUsage, match="nothing is piped in"):
            upsert(path, "-")
