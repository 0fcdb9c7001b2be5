"""The files under `_headrace/`: JSON and Parquet, each with a format version."""

import json
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from headrace.delta.storage import Storage
from headrace.errors import CorruptTable, UnsupportedTable

STATE_ROOT = "_headrace"
FORMAT = 1
_FORMAT_KEY = b"headrace.format"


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


def encode_records(records: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    stamped = records.replace_schema_metadata({_FORMAT_KEY: str(FORMAT)})
    pq.write_table(stamped, sink, compression="zstd", use_dictionary=False, write_statistics=False)
    return bytes(sink.getvalue())


def read_records(storage: Storage, path: str) -> pa.Table:
    content = storage.read(path)
    try:
        records = pq.ParquetFile(pa.BufferReader(content)).read()
        found = int(records.schema.metadata[_FORMAT_KEY])
    except (pa.ArrowException, OSError, KeyError, TypeError) as error:
        raise _damaged(storage, path) from error
    _check_format(storage, path, found)
    return records.replace_schema_metadata(None)


def _check_format(storage: Storage, path: str, found: object) -> None:
    if found != FORMAT:
        raise UnsupportedTable(
            f"{storage.location}/{path} has format {found}, and this release reads only format "
            f"{FORMAT}; upgrade Headrace."
        )


def _damaged(storage: Storage, path: str) -> CorruptTable:
    return CorruptTable(f"{storage.location}/{path} is damaged; restore it from a backup.")
