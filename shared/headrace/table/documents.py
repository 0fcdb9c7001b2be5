"""The files under `_headrace/`: JSON and Parquet, each with a format version."""

import json
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from headrace.delta.arrow_reading import open_parquet, read_columns
from headrace.delta.storage import Storage
from headrace.errors import CorruptTable, UnsupportedTable

STATE_ROOT = "_headrace"
FORMAT = 1
_FORMAT_KEY = b"headrace.format"
_NOTES_KEY = b"headrace.notes"


def encode_document(fields: Mapping[str, Any]) -> bytes:
    return json.dumps({"format": FORMAT, **fields}, separators=(",", ":")).encode()


def decode_document(storage: Storage, path: str, content: bytes) -> dict[str, Any]:
    try:
        fields: dict[str, Any] = json.loads(content)
        found = fields.pop("format")
    except (ValueError, KeyError, AttributeError, TypeError) as error:
        raise _damaged(storage, path) from error
    _check_format(storage, path, found)
    return fields


def encode_records(records: pa.Table, notes: Mapping[str, Any] | None = None) -> bytes:
    sink = pa.BufferOutputStream()
    metadata = {_FORMAT_KEY: str(FORMAT)} | ({_NOTES_KEY: json.dumps(notes)} if notes else {})
    stamped = records.replace_schema_metadata(metadata)
    pq.write_table(stamped, sink, compression="zstd", use_dictionary=False, write_statistics=False)
    return bytes(sink.getvalue())


def read_records(storage: Storage, path: str) -> pa.Table:
    return read_annotated_records(storage, path)[0]


def read_annotated_records(storage: Storage, path: str) -> tuple[pa.Table, dict[str, Any]]:
    content = storage.read(path)
    try:
        records = read_columns(open_parquet(content))
        found = int(records.schema.metadata[_FORMAT_KEY])
        notes = json.loads(records.schema.metadata.get(_NOTES_KEY, "{}"))
    except (pa.ArrowException, OSError, KeyError, TypeError, ValueError) as error:
        raise _damaged(storage, path) from error
    _check_format(storage, path, found)
    return records.replace_schema_metadata(None), notes


def _check_format(storage: Storage, path: str, found: object) -> None:
    if found != FORMAT:
        raise UnsupportedTable(
            f"{storage.location}/{path} has format {found}, and this release reads only format "
            f"{FORMAT}; upgrade Headrace."
        )


def _damaged(storage: Storage, path: str) -> CorruptTable:
    return CorruptTable(f"{storage.location}/{path} is damaged; restore it from a backup.")
