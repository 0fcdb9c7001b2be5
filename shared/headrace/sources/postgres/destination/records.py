"""What a lake and each of its tables have on record about their source."""

import hashlib
import socket
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from headrace.errors import UnsupportedTable
from headrace.sources.postgres.chunks import LogPosition
from headrace.sources.postgres.relations import Relation
from headrace.sources.postgres.settings import TableName
from headrace.storage.storage import Storage
from headrace.table.core.documents import STATE_ROOT, document, encode_document

PREFIX = "headrace_"  # Of every mirror's slot and publication.
MIRROR_PATH = f"{STATE_ROOT}/mirror.json"
SOURCE_PATH = f"{STATE_ROOT}/source.json"
_WAY_BACK = "delete it, and the tables that it describes are copied again"

Record = TypeVar("Record", bound=Struct)


class MirrorRecord(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A lake's database and slot. It is stored before the slot is told of its floor."""

    url: str  # Without its secrets.
    database: str
    system: int
    slot: str
    publication: str | None  # An administrator's.
    publication_oid: int
    floor: int  # No table has a change between its position here and this one.
    tables: list[tuple[TableName, LogPosition | None]]
    # By oid, each table that has had hashed or dropped columns, with their numbers.
    withholding: dict[int, tuple[TableName, list[int]]]


class SourceRecord(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A table's source as the catalog last described it, and the terms of its last copy."""

    url: str  # Without its secrets.
    slot: str
    publication: str
    copy: int
    relation: Relation
    rules: dict[str, Any]  # The shaping and the declared types.
    empty_at: dict[int, int] = {}  # By oid, where each partition since that copy was found empty.


def slot_name(lake: Storage, database: str) -> str:
    """It follows from the lake's place, so that the slot can be found when the lake is gone."""
    host = socket.gethostname() if lake.is_local else ""
    return PREFIX + hashlib.sha256(ascii([host, lake.location, database]).encode()).hexdigest()[:16]


def read_record(storage: Storage, path: str, kind: type[Record]) -> Record | None:
    try:
        with document(storage, path, _WAY_BACK) as stored:
            try:
                return msgspec.convert(stored, kind, str_keys=True)
            except msgspec.ValidationError as error:
                raise UnsupportedTable(
                    f"{storage.location}/{path} has what this release does not know ({error}); "
                    "upgrade Headrace."
                ) from None
    except FileNotFoundError:
        return None


def store_record(storage: Storage, path: str, record: Struct) -> None:
    storage.replace(path, encode_document(msgspec.to_builtins(record, str_keys=True)))
