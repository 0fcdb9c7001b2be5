"""Changing a column's type. Readers cannot widen old files, so every file is written again."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import pyarrow as pa

from headrace.delta.actions import DataFile
from headrace.delta.constraints import TEXT_TYPE
from headrace.delta.parquet import read_data_file
from headrace.delta.schema import type_name, type_to_json, without_metadata
from headrace.delta.vectors import unmasked
from headrace.errors import CommitUnknown, HeadraceError, InvalidInput, InvalidUsage
from headrace.inputs.batch import Notation
from headrace.inputs.casting import cast_column
from headrace.inputs.json_values import to_json, to_python
from headrace.inputs.roles import is_among
from headrace.table.definition import stored_names
from headrace.table.store import UNCOMMITTED_SECONDS_MAX, TableStore


class WouldLoseValues(InvalidInput):
    """A stored value does not fit the new type."""


def retype(store: TableStore, name: str, kind: pa.DataType, *, is_widening: bool = False) -> None:
    """Give a column a type, adding the column if need be, in one commit.

    The type is declared, unless this is a write's widening, which leaves a declared column alone.
    """
    # Masked rows are kept, so a file's vector fits its copy, and a lost race redoes only new files.
    copies: dict[tuple[str, str], tuple[DataFile, float]] = {}

    def copy_of(file: DataFile, schema: pa.Schema, column: pa.Field) -> DataFile:
        key = file.path, str(schema)
        if key not in copies or store.clock() - copies[key][1] >= UNCOMMITTED_SECONDS_MAX:
            started, rows = store.clock(), _converted(store, file, column)
            copies[key] = (
                store.write_file(store.layout.bucket_of(file.path), rows, file.partition_values),
                started,
            )
        return replace(copies[key][0], vector=file.vector)

    def attempt() -> bool | None:
        store.check_writable()
        schema, definition = store.snapshot.schema, store.definition
        if not is_widening:
            definition = definition.with_type(name, type_to_json(kind))
        elif is_among(name, definition.types):
            return True
        commit = partial(store.commit, definition=definition)
        (stored,) = stored_names([name], schema.names)
        if schema and stored not in schema.names:
            return commit("ADD COLUMNS", schema=schema.append(pa.field(name, kind))) or None
        if not schema or (old := schema.field(stored)).type == kind:
            return definition == store.definition or commit("CHANGE COLUMN") or None
        is_typed = not pa.types.is_null(old.type)
        if is_typed and store.definition.roles.is_fixed(name):
            raise InvalidUsage(
                f"The type of {stored!r}, a key, sequence or partition column, cannot change."
            )
        files = list(store.snapshot.files.values()) if is_typed else []
        if not store.may_mask and any(file.vector for file in files):
            raise InvalidUsage(
                "The table takes no new deletion vectors; first run 'headrace compact --full'."
            )
        # These describe the old type.
        old = without_metadata(old, {"delta.typeChanges", TEXT_TYPE})
        actions = [copy_of(file, schema, old.with_type(kind)).add() for file in files]
        actions += [file.remove(store.now_ms()) for file in files]
        changed = schema.set(schema.get_field_index(stored), old.with_type(kind))
        return commit("CHANGE COLUMN", actions, schema=changed) or None

    try:
        store.until_committed(attempt)
    except HeadraceError as error:
        with suppress(HeadraceError):
            if not isinstance(error, CommitUnknown):
                store.storage.delete([file.path for file, _ in copies.values()])
        raise


def _converted(store: TableStore, file: DataFile, column: pa.Field) -> pa.Table:
    rows = read_data_file(store.storage, file, store.snapshot.schema)
    old = rows[column.name]
    values, misfits = cast_column(old, column.type, Notation.TYPED, declared=True)
    if misfits is not None and len(
        lost := old.filter(misfits & unmasked(store.mask(file), len(rows)))
    ):
        raise WouldLoseValues(
            f"Column {column.name!r} holds {to_json(to_python(lost[:1])[0])[:60]}, which does not "
            f"fit {type_name(column.type)}; change that row, or choose another type."
        )
    return rows.set_column(rows.schema.get_field_index(column.name), column, values)
