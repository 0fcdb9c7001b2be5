"""The files under `_headrace/`: JSON and Parquet, each with a format version and a checksum."""

import json
import secrets
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from headrace.delta.arrow_reading import open_parquet, read_columns
from headrace.delta.snapshot import Snapshot
from headrace.errors import CorruptTable, UnsupportedTable
from headrace.storage.checksums import BLANK, FOOTER_KEY, FOOTER_SEAL, ChecksumMismatch
from headrace.storage.damage import RESTORE, damaged, decoding
from headrace.storage.storage import Storage, Uploads

STATE_ROOT = "_headrace"
FORMAT = 2
_UNCHECKED_FORMAT = 1  # It is the same, without checksums.
_FORMAT_KEY = b"headrace.format"
_NOTES_KEY = b"headrace.notes"

_to_json = json.JSONEncoder(separators=(",", ":")).encode


class _DamagedOrLater(CorruptTable, UnsupportedTable):
    """A file that fails its checksum, and that a later release may also have written."""


def encode_document(fields: Mapping[str, Any]) -> bytes:
    text = _to_json({"format": FORMAT, **fields})
    return f'{text[:-1]},"checksum":"{_checksum(text)}"}}'.encode()


@contextmanager
def document(storage: Storage, path: str, way_back: str = RESTORE) -> Iterator[dict[str, Any]]:
    """Yield a JSON file's members, to be decoded in the block, which refuses unknown ones.

    The checksum is judged last, so that a member which was added by hand is refused by its name.
    """
    content = storage.read(path)
    with decoding(storage, path, way_back):
        fields: dict[str, Any] = json.loads(content)
        checksum = fields.pop("checksum", None)
        is_unchecked = checksum is None and fields["format"] == _UNCHECKED_FORMAT
        is_sound = is_unchecked or checksum == _checksum(_to_json(fields))
        with _unless_damaged(is_sound, way_back):
            _check_format(storage, path, fields.pop("format"))
            yield fields


def check_document(storage: Storage, path: str, way_back: str = RESTORE) -> None:
    with document(storage, path, way_back):
        pass


def encode_records(records: pa.Table, notes: Mapping[str, Any] | None = None) -> bytes:
    sink = pa.BufferOutputStream()
    metadata = {_FORMAT_KEY: str(FORMAT)} | ({_NOTES_KEY: json.dumps(notes)} if notes else {})
    stamped = records.replace_schema_metadata(metadata)
    with pq.ParquetWriter(
        sink, stamped.schema, compression="zstd", use_dictionary=False, write_statistics=False
    ) as writer:
        writer.write_table(stamped)
        writer.add_key_value_metadata({FOOTER_KEY: BLANK})
    return FOOTER_SEAL.fill_in(bytes(sink.getvalue()))


def read_records(storage: Storage, path: str) -> pa.Table:
    return read_annotated_records(storage, path)[0]


def read_annotated_records(storage: Storage, path: str) -> tuple[pa.Table, dict[str, Any]]:
    content = storage.read(path)
    with decoding(storage, path):
        records = read_columns(_checked_records(storage, path, content))
        notes = json.loads(records.schema.metadata.get(_NOTES_KEY, "{}"))
    return records.replace_schema_metadata(None), notes


def read_records_in_slices(storage: Storage, path: str, rows_max: int) -> Iterator[pa.Table]:
    """Yield a file's records in order. Only its encoded bytes are held whole."""
    content = storage.read(path)
    with decoding(storage, path):
        file = _checked_records(storage, path, content)
        for batch in file.iter_batches(rows_max, use_threads=False):
            yield pa.Table.from_batches([batch]).replace_schema_metadata(None)


def _checked_records(storage: Storage, path: str, content: bytes) -> pq.ParquetFile:
    is_sealed = FOOTER_SEAL.check(content)
    file = open_parquet(content)
    _check_format(storage, path, found := int(file.schema_arrow.metadata[_FORMAT_KEY]))
    if not is_sealed and found != _UNCHECKED_FORMAT:
        raise damaged(storage, path, ChecksumMismatch())
    return file


def _checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"


@contextmanager
def _unless_damaged(is_sound: bool, way_back: str) -> Iterator[None]:
    try:
        yield
    except UnsupportedTable as error:
        if is_sound:
            raise
        raise _DamagedOrLater(
            f"{error} It also fails its checksum, so if no later release wrote it, {way_back}."
        ) from None
    except Exception:
        if is_sound:
            raise
    if not is_sound:
        raise ChecksumMismatch


def _check_format(storage: Storage, path: str, found: object) -> None:
    if found not in (_UNCHECKED_FORMAT, FORMAT):
        raise UnsupportedTable(
            f"{storage.location}/{path} has format {found}, and this release reads formats up to "
            f"{FORMAT}; upgrade Headrace."
        )


_RANDOM_BITS = 24


@dataclass(frozen=True)
class Pointer:
    """A kind of document that changes only by a commit, such as the state or the definition.

    Each is written first, under a new number. The commit points to it with a `txn` action, which
    every program's checkpoints keep, and which a RESTORE leaves alone.
    """

    application: str
    folder: str

    def number_in(self, snapshot: Snapshot) -> int | None:
        number: int | None = snapshot.transactions.get(self.application, {}).get("version")
        return number

    def path(self, number: int) -> str:
        return f"{STATE_ROOT}/{self.folder}/{number:020}.json"

    def write_next(
        self, storage: Storage, snapshot: Snapshot, fields: Mapping[str, Any], uploads: Uploads
    ) -> int:
        """Store a document under a higher number, which no other writer has, and return that."""
        generation = ((self.number_in(snapshot) or 0) >> _RANDOM_BITS) + 1
        number = generation << _RANDOM_BITS | secrets.randbits(_RANDOM_BITS)
        storage.write(self.path(number), encode_document(fields), uploads, is_exclusive=True)
        return number


STATE = Pointer("headrace.state", "state")
DEFINITION = Pointer("headrace.definition", "definitions")

# A `txn` action whose version is that of an erase's latest commit.
ERASURE = "headrace.erasure"


def last_erasure(snapshot: Snapshot) -> int | None:
    version: int | None = snapshot.transactions.get(ERASURE, {}).get("version")
    return version
