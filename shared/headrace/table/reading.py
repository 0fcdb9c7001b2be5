"""Reading a table's rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from headrace.declaration import Rows
from headrace.delta.actions import DataFile
from headrace.delta.data.parquet import read_data_file
from headrace.delta.log.log import Log
from headrace.delta.protocol import check_readable
from headrace.delta.snapshot import Snapshot
from headrace.delta.vectors import read_vector, unmasked
from headrace.errors import CorruptTable, InvalidInput, InvalidUsage, VersionNotFound, did_you_mean
from headrace.inputs.batch import Batch, Operation
from headrace.inputs.fit.conform import conform
from headrace.inputs.roles import Roles, is_among
from headrace.inputs.rows import batch_from_rows
from headrace.inputs.shaping import Shaping
from headrace.inputs.values.python_values import table_from_records
from headrace.parallel import map_in_threads
from headrace.storage.storage import Storage
from headrace.table.core.definition import column_names, stored_names
from headrace.table.core.keys.hashing import Grouped, hash_keys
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


def chosen_columns(schema: pa.Schema, columns: str | Sequence[str] | None) -> pa.Schema:
    """Return the columns that a user named, in any case, in the order given. None means all."""
    if columns is None or not schema:  # Before the first write, a table has no columns to name.
        return schema
    if not (names := stored_names(column_names("columns", columns), schema.names)):
        raise InvalidUsage("columns must name at least one column, or be None for all of them.")
    for name in names:
        if name not in schema.names:
            fix = did_you_mean(name, schema.names) or f"it has {', '.join(schema.names)}."
            raise InvalidUsage(f"The table has no column {name!r}; {fix}")
    return pa.schema([schema.field(name) for name in names])


def read_table(
    view: TableView, version: int | None, columns: str | Sequence[str] | None = None
) -> pa.Table:
    """Return all the live rows of a version, decoding only the columns that are asked for."""
    snapshot = snapshot_to_read(view, version)
    schema = chosen_columns(snapshot.schema, columns)
    return pa.concat_tables(list(scan(view.storage, snapshot, schema)) or [schema.empty_table()])


def scan(
    storage: Storage, snapshot: Snapshot, columns: pa.Schema | None = None
) -> Iterator[pa.Table]:
    """Yield the live rows of each file, with these columns or with all."""
    files, schema = list(snapshot.files.values()), snapshot.schema if columns is None else columns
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


def find_row(view: TableView, index: KeyIndex, key: Mapping[str, object]) -> pa.Table:
    """Return the row of a key at the view's version, or no row. Other columns are ignored."""
    schema = view.snapshot.schema
    if not isinstance(key, Mapping) or not _has_key(view, list(map(str, key))):
        raise InvalidUsage(f"Give a value for each key column, as in {_example_key(view)}.")
    if not schema:
        return schema.empty_table()
    batch = Batch(rows=table_from_records([key], schema), operation=Operation.DELETE)
    return find_rows(view, index, batch, schema)


def batch_of_keys(view: TableView, keys: Rows) -> Batch:
    """Take the key columns from the rows that a user passed, which can be read only once."""
    wanted = f"Give the keys as rows with each key column, as in [{_example_key(view)}]."
    try:
        rows = batch_from_rows(keys, Operation.DELETE, lambda: view.snapshot.schema).rows
    except InvalidInput as error:
        raise InvalidUsage(f"{wanted} {error}") from error
    names = rows.column_names
    if (names or len(rows)) and not _has_key(view, names):
        raise InvalidUsage(wanted)
    kept = [number for number, name in enumerate(names) if is_among(name, view.definition.key)]
    return Batch(rows=rows.select(kept), operation=Operation.DELETE)


def stored_keys(view: TableView, keys: Rows) -> pa.Table:
    """Return the keys that a user passed, in the table's latest types."""
    view.catch_up()
    check_has_columns(view)
    batch = batch_of_keys(view, keys)
    return (
        as_stored(view, batch)
        if len(batch.rows)
        else view.columns(view.definition.key).empty_table()
    )


def check_has_columns(view: TableView) -> None:
    if not view.snapshot.schema:
        raise InvalidUsage(
            f"Table {view.storage.location} has had no row yet, so it has no keys. To be rid of "
            "its rejects, delete its folder."
        )


def find_rows(view: TableView, index: KeyIndex, keys: Batch, columns: pa.Schema) -> pa.Table:
    """Return the rows that have these keys, each once, in the order of the keys.

    The index is asked once, and each file that holds some of the rows is opened once.
    """
    if not view.snapshot.schema or not len(keys.rows):
        return columns.empty_table()
    return rows_of_keys(view, index, as_stored(view, keys), columns)


def rows_of_keys(view: TableView, index: KeyIndex, keys: pa.Table, columns: pa.Schema) -> pa.Table:
    """As `find_rows`, for keys as the table stores them."""
    grouped = Grouped.by_key(hash_keys(keys, view.definition.hash_types))
    found = index.find(grouped.keys)
    rows, keys_read = found.read(view.storage, np.flatnonzero(found.file >= 0), columns)
    if len(rows) <= 1:
        return rows
    first_asked = grouped.record[grouped.key.searchsorted(keys_read)]
    return rows.take(np.argsort(first_asked))


def as_stored(view: TableView, keys: Batch) -> pa.Table:
    """Cast keys to the table's types, leaving out those that are too wide for any stored row."""
    definition = view.definition
    schema = view.columns(definition.key)
    # A hashed key is given as a write gives it. No other step applies to a key that is named.
    hashed = [name for name in definition.shaping.hash if is_among(name, definition.key)]
    shaping = Shaping(hash=hashed, hash_key_check=definition.shaping.hash_key_check)
    roles = Roles(key=definition.key, types=definition.roles.types, shaping=shaping)
    changes = conform([keys], schema, roles)
    if changes.rejects:
        first = changes.rejects[0]
        which = f"key {first.line} of those given" if len(keys.rows) > 1 else "that key"
        raise InvalidUsage(f"No row can have {which}: {first.reason}")
    if changes.rows.schema != schema:
        changes = conform([keys], schema, replace(roles, kept_narrow=frozenset(schema.names)))
    return changes.rows


def _has_key(view: TableView, names: Sequence[str]) -> bool:
    return all(is_among(name, names) for name in view.definition.key)


def _example_key(view: TableView) -> str:
    return "{" + ", ".join(f"{name!r}: ..." for name in view.definition.key) + "}"
