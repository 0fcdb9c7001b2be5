"""The actions that make up a Delta commit, and their JSON."""

import getpass
import json
import posixpath
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Self
from urllib.parse import unquote

from headrace.delta import statistics
from headrace.delta.column_mapping import ColumnMapping
from headrace.delta.vectors import Vector
from headrace.errors import UnsupportedTable
from headrace.storage.checksums import BLANK, COMMIT_KEY, COMMIT_SEAL

Action = dict[str, Any]

ENGINE = "Headrace"

_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


@dataclass(frozen=True, slots=True)
class DataFile:
    """A Parquet file of the table, with the vector that masks some of its rows."""

    path: str  # As in the log, so percent-encoded.
    partition_values: Mapping[str, str | None]  # By the names that `mapping` has.
    size: int
    modified_ms: int
    stats: str | None
    rows: int | None  # Masked ones included. Other programs may leave it out.
    vector: Vector | None = None
    tags: Mapping[str, str] | None = None
    clustered_by: str | None = None  # The program that clustered it.
    base_row_id: int | None = None
    row_commit_version: int | None = None
    mapping: ColumnMapping | None = field(default=None, compare=False, repr=False)

    @classmethod
    def from_json(cls, add: Mapping[str, Any]) -> Self:
        vector = add.get("deletionVector")
        return cls(
            add["path"],
            add.get("partitionValues") or {},
            add["size"],
            add["modificationTime"],
            add.get("stats"),
            statistics.row_count(add.get("stats")),
            Vector.from_json(vector) if vector else None,
            add.get("tags"),
            add.get("clusteringProvider"),
            add.get("baseRowId"),
            add.get("defaultRowCommitVersion"),
        )

    @classmethod
    def named_by(cls, action: Mapping[str, Any]) -> Self:
        """Take only the path and the vector, which is all that a remove is sure to have."""
        vector = action.get("deletionVector")
        return cls(
            action["path"], {}, 0, 0, None, None, Vector.from_json(vector) if vector else None
        )

    @property
    def storage_path(self) -> str:
        path = unquote(self.path)
        if ":/" in self.path or path.startswith("/") or ".." in path.split("/"):
            raise UnsupportedTable(f"Data file {self.path!r} is outside the table; copy it in.")
        return posixpath.normpath(path) if "./" in path or "//" in path else path

    @property
    def stored_partition_values(self) -> Mapping[str, str | None]:
        """As the log has them, so by their physical names."""
        values = self.partition_values
        return self.mapping.to_physical(values) if self.mapping else values

    def mapped_by(self, mapping: ColumnMapping | None) -> Self:
        """Return the file as a version with this mapping has it."""
        if mapping is self.mapping:
            return self
        values = self.stored_partition_values
        logical = mapping.to_logical(values) if mapping else values
        return replace(self, partition_values=logical, mapping=mapping)

    def row_tracking(self) -> dict[str, int]:
        """Return the members of its actions that number its rows."""
        both = {"baseRowId": self.base_row_id, "defaultRowCommitVersion": self.row_commit_version}
        return {name: number for name, number in both.items() if number is not None}

    @property
    def masked_rows(self) -> int:
        return self.vector.cardinality if self.vector else 0

    @property
    def live_rows(self) -> int:
        return (self.rows or 0) - self.masked_rows

    def masked_by(self, vector: Vector, rows: int) -> Self:
        return replace(self, vector=vector, rows=rows, stats=statistics.widen(self.stats, rows))

    def add(self, *, data_change: bool = True) -> Action:
        add = self._identity() | {"modificationTime": self.modified_ms, "dataChange": data_change}
        if self.stats is not None:
            add["stats"] = self.stats
        if self.clustered_by is not None:
            add["clusteringProvider"] = self.clustered_by
        return {"add": add}

    def remove(self, now_ms: int, *, data_change: bool = True) -> Action:
        removal = {"deletionTimestamp": now_ms, "dataChange": data_change}
        return {"remove": self._identity() | removal | {"extendedFileMetadata": True}}

    def _identity(self) -> dict[str, Any]:
        partition = self.stored_partition_values
        fields = {"path": self.path, "partitionValues": partition, "size": self.size}
        if self.vector:
            fields["deletionVector"] = self.vector.to_json()
        if self.tags:
            fields["tags"] = self.tags
        return fields | self.row_tracking()


def commit_info(
    operation: str,
    now_ms: int,
    in_commit_ms: int | None = None,
    details: Mapping[str, Any] | None = None,
) -> Action:
    """Start a commit. Its id makes its bytes unlike any other commit's.

    The details come last, because the engine and the checksum are looked for in the first bytes.
    """
    return {
        "commitInfo": {
            "timestamp": now_ms,
            "operation": operation,
            "isBlindAppend": False,
            "engineInfo": ENGINE,
            "txnId": str(uuid.uuid4()),
            COMMIT_KEY: BLANK,
            **({} if in_commit_ms is None else {"inCommitTimestamp": in_commit_ms}),
            "operationParameters": {},
            **_user_name(),
            **(details or {}),
        }
    }


@cache
def _user_name() -> dict[str, str]:
    with suppress(KeyError, OSError):  # A container's user may have no name.
        return {"userName": getpass.getuser().encode(errors="backslashreplace").decode()}
    return {}


def transaction(application: str, version: int, now_ms: int) -> Action:
    return {"txn": {"appId": application, "version": version, "lastUpdated": now_ms}}


def encode_commit(actions: Iterable[Action]) -> bytes:
    return COMMIT_SEAL.fill_in("".join(_to_json(action) + "\n" for action in actions).encode())


def decode_commit(content: bytes) -> list[Action]:
    COMMIT_SEAL.check(content)
    lines = (line for line in content.split(b"\n") if line.strip())
    try:
        actions: list[Action] = json.loads(b"[" + b",".join(lines) + b"]")
    except ValueError:
        actions = []
    if not actions:
        raise ValueError("it is not a Delta commit")
    return actions
