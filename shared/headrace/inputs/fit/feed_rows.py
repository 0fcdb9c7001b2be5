"""Rows of a change feed, which say in `_change_type` what happened to them, as those changes."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.errors import InvalidInput
from headrace.inputs.batch import Batch, Notation, Operation
from headrace.inputs.fit.casting import cast_column
from headrace.inputs.fit.markers import marker_text, position_of
from headrace.inputs.fit.subsets import only_rows
from headrace.inputs.roles import Roles, is_among
from headrace.inputs.values.arrays import Mask, to_mask
from headrace.inputs.values.json_values import to_json

_CHANGE_TYPE = "_change_type"
_CHANGES = ["insert", "update_preimage", "update_postimage", "delete"]
_COMMIT_COLUMNS = ["_commit_version", "_commit_timestamp"]
_LINE_MEMBERS = {"kind", "table", "version", "row"}  # Of the lines that `headrace changes` prints.


def with_feed_changes(batch: Batch, schema: pa.Schema, roles: Roles) -> Batch:
    """A table that has the column, or declares it, keeps it as data like any other."""
    subject, names = batch.origin or "The batch", batch.rows.column_names
    if _LINE_MEMBERS.issubset(names) and _changes_in(batch, "kind", schema, roles) is not None:
        raise InvalidInput(
            f"{subject} holds events of 'headrace changes', not rows; print them with --output "
            "debezium and load them with --format debezium, or declare --type kind=string to "
            "store the events themselves."
        )
    if (changes := _changes_in(batch, _CHANGE_TYPE, schema, roles)) is None:
        return _without_empty_marks(batch, schema, roles)
    deletes, before, after = (
        to_mask(pc.equal(changes, change))
        for change in ("delete", "update_preimage", "update_postimage")
    )
    # The caller, a format or `delete_when` has said which rows to delete, and these are among them.
    if batch.operation is Operation.DELETE or (
        batch.deletes is not None and batch.deletes[deletes].all()
    ):
        return batch
    if doubt := _doubt(batch, changes) or _changed_key(batch, roles, before, after):
        raise InvalidInput(
            f"{subject} is a change feed, by its column {_CHANGE_TYPE!r}, but {doubt}. To store "
            f"that column as data instead, declare it with --type {_CHANGE_TYPE}=string."
        )
    rows = batch.rows.remove_column(position_of(_CHANGE_TYPE, batch))
    marked = replace(batch, rows=rows, deletes=deletes)
    return only_rows(marked, np.flatnonzero(~before)) if before.any() else marked


def are_preimages(batch: Batch, schema: pa.Schema, roles: Roles) -> Mask:
    """Mark the rows that `with_feed_changes` passes over."""
    changes = _changes_in(batch, _CHANGE_TYPE, schema, roles)
    if changes is None or batch.operation is Operation.DELETE:
        return np.zeros(len(batch.rows), np.bool_)
    return to_mask(pc.equal(changes, "update_preimage"))


def _without_empty_marks(batch: Batch, schema: pa.Schema, roles: Roles) -> Batch:
    """A column of that name stops the table's own feed, so nulls alone do not add one."""
    position = position_of(_CHANGE_TYPE, batch)
    is_own = roles.is_fixed(_CHANGE_TYPE) or is_among(_CHANGE_TYPE, [*schema.names, *roles.types])
    if position is None or is_own or batch.rows[position].null_count < len(batch.rows):
        return batch
    return replace(batch, rows=batch.rows.remove_column(position))


def _changes_in(batch: Batch, name: str, schema: pa.Schema, roles: Roles) -> pa.ChunkedArray | None:
    """Return a column as text, if it names a change and is not the table's own."""
    if (position := position_of(name, batch)) is None:
        return None
    typed = [column.name for column in schema if not pa.types.is_null(column.type)]
    if roles.is_fixed(name) or is_among(name, [*typed, *roles.types]):
        return None
    text = marker_text(batch.rows.column(position))
    return text if _is_change(text).any() else None


def _is_change(text: pa.ChunkedArray) -> Mask:
    return to_mask(pc.is_in(text, pa.array(_CHANGES)))


def _doubt(batch: Batch, changes: pa.ChunkedArray) -> str | None:
    if len(others := changes.filter(~_is_change(changes))):
        return f"{to_json(others[0].as_py())[:60]} is none of {', '.join(_CHANGES)}; correct it"
    if batch.deletes is not None:
        return "its format, or delete_when, names other rows as its deletes"
    if batch.operation is Operation.PATCH:
        return "a patch cannot apply one; upsert it"
    # Sorting here would not do: the other half of an update may be in another batch or file.
    if any(position_of(name, batch) is not None for name in _COMMIT_COLUMNS):
        return (
            "Delta's change data feed comes in no order, and may show an update as an insert and "
            "a delete; sort all of it by _commit_version, with each version's deletes first, and "
            "then drop or rename _commit_version and _commit_timestamp"
        )
    return None


def _changed_key(batch: Batch, roles: Roles, before: Mask, after: Mask) -> str | None:
    """Passing over the preimage of an update that changes the key would leave the old row."""
    positions = [position_of(name, batch) for name in roles.key]
    if None in positions or not (before.any() and after.any()):
        return None
    columns = (batch.rows.column(position) for position in positions)
    parts = [cast_column(c, pa.string(), Notation.TYPED, declared=False)[0] for c in columns]
    keys = pc.binary_join_element_wise(*parts, "\0")
    is_left = before & to_mask(keys.is_valid()) & ~to_mask(pc.is_in(keys, keys.filter(~before)))
    if is_left[:-1].any():  # The last row's postimage may begin the next batch.
        return "an update in it changes the key; send that update as a delete and an insert"
    return None
