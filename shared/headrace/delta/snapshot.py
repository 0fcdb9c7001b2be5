"""What a Delta table holds at one version."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from headrace.delta.actions import Action, DataFile
from headrace.delta.schema import schema_from_json
from headrace.delta.vectors import Vector

NO_VERSION = -1


class Snapshot:
    """It moves forward in place, so that following a commit costs only what the commit changed."""

    def __init__(self) -> None:
        self.version = NO_VERSION
        self.protocol: dict[str, Any] | None = None
        self.metadata: dict[str, Any] | None = None
        self.schema = pa.schema([])
        self.files: dict[str, DataFile] = {}
        self.transactions: dict[str, dict[str, Any]] = {}
        self.domains: dict[str, dict[str, Any]] = {}
        self.vectors_on_disk = 0
        self._watchers: list[set[str]] = []

    @property
    def configuration(self) -> dict[str, str]:
        return (self.metadata or {}).get("configuration") or {}

    def watch(self) -> set[str]:
        """Return a set of all files' paths, to which the path of each later change is added."""
        changed = set(self.files)
        self._watchers.append(changed)
        return changed

    def unwatch(self, changed: set[str]) -> None:
        self._watchers = [watcher for watcher in self._watchers if watcher is not changed]

    def apply(self, actions: Sequence[Action], version: int) -> None:
        # A commit's actions have no order, so a remove must not undo the add that replaces it.
        for action in actions:
            if remove := action.get("remove"):
                vector = remove.get("deletionVector")
                file = self.files.get(remove["path"])
                if file and file.vector == (Vector.from_json(vector) if vector else None):
                    self._set_file(file.path, None)
        for action in actions:
            if add := action.get("add"):
                self._set_file(add["path"], DataFile.from_json(add))
            elif txn := action.get("txn"):
                self.transactions[txn["appId"]] = txn
            elif metadata := action.get("metaData"):
                self.metadata, self.schema = metadata, schema_from_json(metadata["schemaString"])
            elif protocol := action.get("protocol"):
                self.protocol = protocol
            elif domain := action.get("domainMetadata"):
                self.domains[domain["domain"]] = domain
        self.version = version

    def _set_file(self, path: str, file: DataFile | None) -> None:
        self.vectors_on_disk += _has_vector_on_disk(file) - _has_vector_on_disk(
            self.files.get(path)
        )
        if file is None:
            del self.files[path]
        else:
            self.files[path] = file
        for changed in self._watchers:
            changed.add(path)


def _has_vector_on_disk(file: DataFile | None) -> bool:
    return file is not None and file.vector is not None and not file.vector.is_inline
