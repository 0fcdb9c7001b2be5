"""Choosing the reader for a file."""

from collections.abc import Iterator
from pathlib import PurePosixPath

from headrace.inputs.csv_file import read_csv
from headrace.inputs.jsonl_file import read_jsonl
from headrace.inputs.parquet_file import read_parquet
from headrace.inputs.source import BYTE_ORDER_MARK, Chunk, InputFile, Offset

_READERS = {"csv": read_csv, "jsonl": read_jsonl, "parquet": read_parquet}
_BY_SUFFIX = {".csv": "csv", ".tsv": "csv", ".parquet": "parquet", ".pq": "parquet"}
_BY_SUFFIX |= {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl"}
_BEGINNING = Offset()


def read_chunks(file: InputFile, start: Offset = _BEGINNING) -> Iterator[Chunk]:
    """Yield a file's records from `start`, in at least one chunk."""
    if not file.storage.may_read(file.path):
        raise file.unreadable("may not be read by this user; change its permissions.")
    chosen = file.settings.format
    yield from _READERS[_detect(file) if chosen == "auto" else chosen](file, start)


def _detect(file: InputFile) -> str:
    if named := _BY_SUFFIX.get(PurePosixPath(file.path).suffix.lower()):
        return named
    head = file.read(0, 4096).removeprefix(BYTE_ORDER_MARK)
    if head.startswith(b"PAR1"):
        return "parquet"
    return "jsonl" if head.lstrip().startswith(b"{") else "csv"
