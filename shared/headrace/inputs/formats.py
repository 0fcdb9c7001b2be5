"""Choosing the reader for a file."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePosixPath

import pyarrow as pa

from headrace.inputs.batch import Batch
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
        raise file.unreadable(
            "may not be read by this user; change that, then touch or --reload it."
        )
    chosen = file.settings.format
    for chunk in _READERS[_detect(file) if chosen == "auto" else chosen](file, start):
        yield Chunk(_with_constants(chunk.batch, file), chunk.next) if file.constants else chunk


def _with_constants(batch: Batch, file: InputFile) -> Batch:
    """A column that the file has itself wins over its folder's."""
    rows, added = batch.rows, set()
    for name, text in file.constants.items():
        if rows.num_columns and name.lower() not in map(str.lower, rows.column_names):
            rows = rows.append_column(name, pa.repeat(pa.scalar(text, pa.string()), len(rows)))
            added.add(name)
    return replace(batch, rows=rows, from_path=frozenset(added))


def _detect(file: InputFile) -> str:
    if named := _BY_SUFFIX.get(PurePosixPath(file.path).suffix.lower()):
        return named
    head = file.read(0, 4096).removeprefix(BYTE_ORDER_MARK)
    if head.startswith(b"PAR1"):
        return "parquet"
    return "jsonl" if head.lstrip().startswith(b"{") else "csv"
