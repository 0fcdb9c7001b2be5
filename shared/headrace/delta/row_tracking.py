"""Row tracking: each row has an id that lasts, and the version that last changed it.

A row's id is its file's `baseRowId` plus its position, and its version is its file's, unless two
hidden columns say otherwise. So a row that is copied or updated takes its id along in those.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from headrace.delta import statistics
from headrace.delta.actions import Action, DataFile
from headrace.delta.protocol import is_active, is_on, supports
from headrace.delta.snapshot import Snapshot
from headrace.errors import InvalidInput, UnsupportedTable

PRESERVED = "delta.rowTracking.preserved"
_FEATURE = "rowTracking"
_ENABLED = "delta.enableRowTracking"
_SUSPENDED = "delta.rowTrackingSuspended"
_DOMAIN = "delta.rowTracking"
_MARK = "rowIdHighWaterMark"
_KIND = b"headrace.tracks"
_ROW_ID, _ROW_VERSION = b"id", b"version"
_SETTINGS = {
    _ROW_ID: "delta.rowTracking.materializedRowIdColumnName",
    _ROW_VERSION: "delta.rowTracking.materializedRowCommitVersionColumnName",
}


def hidden_columns(snapshot: Snapshot) -> tuple[pa.Field, ...]:
    """Return the column of row ids and that of commit versions, if the table preserves them."""
    if not is_active(snapshot, _FEATURE, _ENABLED):
        return ()
    settings = snapshot.configuration
    for lacking in (name for name in _SETTINGS.values() if not settings.get(name)):
        raise UnsupportedTable(
            f"The table tracks its rows, but lacks the setting {lacking!r}; turn {_ENABLED} off "
            "and on again with Spark."
        )
    return tuple(
        pa.field(settings[name], pa.int64(), metadata={_KIND: kind})
        for kind, name in _SETTINGS.items()
    )


def schema_for_copies(snapshot: Snapshot) -> pa.Schema:
    """Return the columns to read rows with, so that they keep their ids when they are staged."""
    hidden = hidden_columns(snapshot)
    return pa.schema([*snapshot.schema, *hidden]) if hidden else snapshot.schema


def check_is_not_hidden(schema: pa.Schema, hidden: Sequence[pa.Field]) -> None:
    taken = {column.name.lower() for column in hidden}
    for name in (name for name in schema.names if name.lower() in taken) if taken else ():
        raise InvalidInput(
            f"Delta's row tracking needs the column name {name!r}; give that column another."
        )


def is_hidden(field: pa.Field) -> bool:
    return _KIND in (field.metadata or ())


def stable_values(
    column: pa.Field,
    stored: pa.Array | pa.ChunkedArray,
    file: DataFile,
    positions: range | npt.NDArray[Any],
) -> pa.Array | pa.ChunkedArray:
    """Fill in a hidden column of some rows with what their file's `add` says."""
    if file.base_row_id is None or file.row_commit_version is None:
        return stored
    if column.metadata[_KIND] == _ROW_VERSION:
        return stored.fill_null(file.row_commit_version)
    if isinstance(positions, range):
        positions = np.arange(positions.start, positions.stop)
    return pc.coalesce(stored, pa.array(positions.astype(np.int64) + file.base_row_id))


def with_row_ids(snapshot: Snapshot, actions: Sequence[Action]) -> Sequence[Action]:
    """Return the next commit's actions with fresh ids for its new files, and the new mark.

    The given ones do not change, because a commit that loses its race must number them again.
    """
    if not supports(snapshot, _FEATURE) or is_on(snapshot.configuration, _SUSPENDED):
        return actions
    mark = first_mark = _high_water_mark(snapshot)
    numbered = []
    for action in actions:
        kind = "add" if "add" in action else "remove"
        if (file := action.get(kind)) is not None:
            live = snapshot.files.get(file["path"])
            file = file | (live.row_tracking() if live else {})
            if kind == "add" and file.get("baseRowId") is None:
                file["baseRowId"] = mark + 1
                mark += _count(file, live)
            if kind == "add" and file.get("defaultRowCommitVersion") is None:
                file["defaultRowCommitVersion"] = snapshot.version + 1
        numbered.append(action if file is None else {kind: file})
    if mark > first_mark:
        noted = json.dumps({_MARK: mark}, separators=(",", ":"))
        domain = {"domain": _DOMAIN, "configuration": noted, "removed": False}
        numbered.append({"domainMetadata": domain})
    return numbered


def _high_water_mark(snapshot: Snapshot) -> int:
    domain = snapshot.domains.get(_DOMAIN)
    return (
        int(json.loads(domain["configuration"])[_MARK]) if domain and not domain["removed"] else -1
    )


def _count(add: Action, live: DataFile | None) -> int:
    rows = statistics.row_count(add.get("stats"))
    if (rows := live.rows if rows is None and live else rows) is None:
        raise UnsupportedTable(
            f"Data file {add['path']!r} has no count of rows, which row tracking needs; compute "
            "the table's statistics with Spark."
        )
    return rows
