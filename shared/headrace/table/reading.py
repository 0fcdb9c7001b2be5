"""Reading a table's rows."""

from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from headrace.delta.actions import DataFile
from headrace.delta.log import Log
from headrace.delta.parquet import read_data_file, read_rows
from headrace.delta.protocol import check_readable
from headrace.delta.snapshot import Snapshot
from headrace.delta.vectors import read_vector, unmasked
from headrace.errors import CorruptTable, InvalidUsage, VersionNotFound
from headrace.inputs.batch import Batch, Operation
from headrace.inputs.fit.conform import conform
from headrace.inputs.roles import Roles
from headrace.inputs.values.python_values import table_from_records
from headrace.parallel import map_in_threads
from headrace.storage.storage import Storage
from headrace.table.core.keys import hash_keys
from headrace.table.core.view import TableView
from headrace.table.index.key_index import KeyIndex

_FILES_AT_ONCE = 4


def snapshot_to_read(view: TableView, version: int | None) -> Snapshot:
    if version is None:
        view.catch_up()
        return view.snapshot
    if isinstance(version, bool) or not hasattr(version, "__index__"):
        raise InvalidUsage(f"version must be a whole number, not {version!r}.")
    snapshot = view.log.snapshot_at(int(version))
    check_readable(snapshot, view.storage.location)
    return snapshot


def scan(storage: Storage, snapshot: Snapshot) -> Iterator[pa.Table]:
    """Yield the live rows of each file."""
    files, schema = list(snapshot.files.values()), snapshot.schema
    for start in range(0, len(files), _FILES_AT_ONCE):
        some = files[start : start + _FILES_AT_ONCE]
        try:
            yield from map_in_threads(lambda file: read_live_rows(storage, file, schema), some)
        except FileNotFoundError as error:
            check_is_not_live(storage, error)
            raise VersionNotFound(
                f"A file of version {snapshot.version} of {storage.location} is gone, vacuumed or "
                "deleted; read a later version."
            ) from error


def check_is_not_live(storage: Storage, missing: FileNotFoundError) -> None:
    """Vacuum explains a missing file only if the latest version does not need it."""
    log = Log(storage)
    log.catch_up()
    for file in log.snapshot.files.values():
        vector = file.vector.path if file.vector and not file.vector.is_inline else None
        for path in filter(None, (file.storage_path, vector)):
            if path.rpartition("/")[2] in str(missing):
                raise CorruptTable(
                    f"Table {storage.location} has lost the file {path}; restore it from a backup."
                ) from missing


def read_live_rows(storage: Storage, file: DataFile, schema: pa.Schema) -> pa.Table:
    rows = read_data_file(storage, file, schema)
    if file.vector is None:
        return rows
    return rows.filter(unmasked(read_vector(storage, file.vector), len(rows)))


def find_row(view: TableView, index: KeyIndex, key: Mapping[str, Any]) -> pa.Table:
    """Return the row of a key at the view's version, or no row. Other columns are ignored."""
    definition, schema = view.definition, view.snapshot.schema
    if not isinstance(key, Mapping) or not {name.lower() for name in definition.key} <= {
        str(name).lower() for name in key
    }:
        example = ", ".join(f"{name!r}: ..." for name in definition.key)
        raise InvalidUsage(f"Give a value for each key column, as in {{{example}}}.")
    if not schema:
        return schema.empty_table()
    batch = Batch(rows=table_from_records([key], schema), operation=Operation.DELETE)
    roles = Roles(key=definition.key, types=definition.roles.types)
    changes = conform([batch], view.columns(definition.key), roles)
    if changes.rejects:
        raise InvalidUsage(f"No row can have that key: {changes.rejects[0].reason}")
    if changes.rows.schema != view.columns(definition.key):  # No stored key is that wide.
        return schema.empty_table()
    found = index.find(hash_keys(changes.rows, definition.hash_types))
    if found.file[0] < 0:
        return schema.empty_table()
    return read_rows(view.storage, found.files[found.file[0]], schema, found.row)
