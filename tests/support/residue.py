"""Searching every file under some folders for a text, as it is stored and as it decodes."""

import io
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq


def files_holding(text, *folders):
    """A path that has the text counts too."""
    paths = [path for folder in folders for path in Path(folder).rglob("*")]
    return sorted(
        str(path)
        for path in paths
        if any(text in str(path.relative_to(f)) for f in folders if path.is_relative_to(f))
        or _holds(text.encode(), _content(path))
    )


def _content(path):
    """A running service may delete a file at any moment."""
    with suppress(FileNotFoundError, IsADirectoryError):
        return path.read_bytes()
    return b""


def _holds(wanted, content):
    if wanted in content:
        return True
    for read in (_parquet, _arrow_file, _arrow_streams):
        with suppress(pa.ArrowException, OSError):
            if any(_is_in_value(wanted, each) for each in read(content)):
                return True
    return False


def _parquet(content):
    file = pq.ParquetFile(io.BytesIO(content))
    yield str(file.metadata.to_dict())
    yield file.read().to_pylist()


def _arrow_file(content):
    yield pa.ipc.open_file(content).read_all().to_pylist()


def _arrow_streams(content):
    """Redis's files have compressed streams at any offset."""
    at = -1
    while (at := content.find(b"\xff\xff\xff\xff", at + 1)) >= 0:
        with suppress(pa.ArrowException, OSError):
            yield pa.ipc.open_stream(pa.py_buffer(content[at:])).read_all().to_pylist()


def _is_in_value(wanted, value):
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return any(_is_in_value(wanted, each) for each in value)
    if isinstance(value, bytes):
        return _holds(wanted, value)
    return wanted.decode() in str(value)
