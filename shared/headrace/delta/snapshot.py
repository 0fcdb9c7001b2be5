"""What a Delta table holds at one version."""

import copy
import re
from collections import deque
from collections.abc import Sequence
from itertools import chain, islice
from typing import Any

import pyarrow as pa

from headrace.delta.actions import Action, DataFile
from headrace.delta.column_mapping import ColumnMapping, without_identities
from headrace.delta.constraints import Constraints, constraints_of
from headrace.delta.schema import is_untyped, schema_from_json, untyped_as_text
from headrace.delta.vectors import Vector

NO_VERSION = -1
_REMEMBERED_VERSIONS_MAX = 32
_OUR_NAME = re.compile(r"(?:^|/)(?:shard\d+-bucket\d+|part)-[0-9a-f]{32}\.parquet$")


class Snapshot:
    """A table at one version: its metadata, its live files and its transactions.

    It moves forward in place, so that following a commit costs only what the commit changed.
    """

    def __init__(self) -> None:
        self.version = NO_VERSION
        self.protocol: dict[str, Any] | None = None
        self.metadata: dict[str, Any] | None = None
        self.schema = pa.schema([])
        self.mapping: ColumnMapping | None = None
        self.files: dict[str, DataFile] = {}
        self.transactions: dict[str, dict[str, Any]] = {}
        self.domains: dict[str, dict[str, Any]] = {}
        self.commit_info: dict[str, Any] = {}  # Of this version, unless a checkpoint gave it.
        self.constraints: Constraints = {}
        self.vectors_on_disk = 0
        self.stored_rows = 0  # Masked ones included.
        self.has_stale_marks = False  # The log still calls columns untyped that no longer are.
        self._foreign_files = 0
        # For each of the latest versions, the files that it added or removed to change rows.
        self._data_changes: deque[list[str]] = deque(maxlen=_REMEMBERED_VERSIONS_MAX)
        self._watchers: list[set[str]] = []

    @property
    def configuration(self) -> dict[str, str]:
        return (self.metadata or {}).get("configuration") or {}

    @property
    def partition_columns(self) -> list[str]:
        return list((self.metadata or {}).get("partitionColumns") or ())

    def afresh(self) -> "Snapshot":
        """Return it as another object, so that whatever follows it starts again."""
        other = copy.copy(self)
        other.files, other._watchers = dict(self.files), []
        return other

    def watch(self) -> set[str]:
        """Return a set of all files' paths, to which the path of each later change is added."""
        changed = set(self.files)
        self._watchers.append(changed)
        return changed

    def unwatch(self, changed: set[str]) -> None:
        self._watchers = [watcher for watcher in self._watchers if watcher is not changed]

    def data_changes_since(self, version: int) -> list[str] | None:
        """Return the files whose rows have changed since a version, or None if it is forgotten."""
        if (count := self.version - version) >= len(self._data_changes):
            return None
        return list(chain.from_iterable(islice(reversed(self._data_changes), count)))

    def apply(self, actions: Sequence[Action], version: int) -> None:
        files = filter(None, (action.get("add") or action.get("remove") for action in actions))
        self._data_changes.append([file["path"] for file in files if file.get("dataChange", True)])
        # A commit's actions have no order, so a remove must not undo the add that replaces it.
        for action in actions:
            if remove := action.get("remove"):
                vector = remove.get("deletionVector")
                file = self.files.get(remove["path"])
                if file and file.vector == (Vector.from_json(vector) if vector else None):
                    self._set_file(file.path, None)
        for metadata in filter(None, (action.get("metaData") for action in actions)):
            self._set_metadata(metadata)
        for action in actions:
            if add := action.get("add"):
                self._set_file(add["path"], DataFile.from_json(add).mapped_by(self.mapping))
            elif txn := action.get("txn"):
                self.transactions[txn["appId"]] = txn
            elif protocol := action.get("protocol"):
                self.protocol = protocol
            elif domain := action.get("domainMetadata"):
                self.domains[domain["domain"]] = domain
        # To another program an untyped column is text, so its files settle that.
        if (
            self._foreign_files
            and pa.null() in self.schema.types
            and any(map(is_untyped, self.schema))
        ):
            self.schema, self.has_stale_marks = untyped_as_text(self.schema), True
        self.version = version
        self.commit_info = next((a["commitInfo"] or {} for a in actions if "commitInfo" in a), {})

    def amend(self, file: DataFile) -> None:
        """Note more about a live file than the log says."""
        self._set_file(file.path, file)

    def _set_metadata(self, metadata: dict[str, Any]) -> None:
        schema, mapping = schema_from_json(metadata["schemaString"]), ColumnMapping.of(metadata)
        self.metadata, self.schema = metadata, schema if mapping else without_identities(schema)
        self.constraints = constraints_of(metadata["schemaString"])
        self.has_stale_marks = False
        if mapping != self.mapping:
            self.mapping = mapping
            for file in list(self.files.values()):
                self._set_file(file.path, file.mapped_by(mapping))

    def _set_file(self, path: str, file: DataFile | None) -> None:
        old = self.files.get(path)
        self.vectors_on_disk += _has_vector_on_disk(file) - _has_vector_on_disk(old)
        self.stored_rows += (file.rows or 0 if file else 0) - (old.rows or 0 if old else 0)
        if not is_our_name(path):
            self._foreign_files += (file is not None) - (path in self.files)
        if file is None:
            del self.files[path]
        else:
            self.files[path] = file
        for changed in self._watchers:
            changed.add(path)


def is_our_name(path: str) -> bool:
    return _OUR_NAME.search(path) is not None


def _has_vector_on_disk(file: DataFile | None) -> bool:
    return file is not None and file.vector is not None and not file.vector.is_inline
