"""Fitting one batch to a table's columns: what is new is added, and bad rows are rejected."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.delta.constraints import violations
from headrace.delta.schema import type_name
from headrace.errors import InvalidInput
from headrace.inputs.batch import Batch, Notation, Operation, Reject, ReplayableRejects, RowMarks
from headrace.inputs.fit.casting import cast_column
from headrace.inputs.fit.faults import find_faults, refused_rows, rejects_for
from headrace.inputs.fit.growth import for_each_column, grow_schema
from headrace.inputs.fit.inference import check_is_plain
from headrace.inputs.fit.leaves import leaves_of
from headrace.inputs.fit.merge_notices import merge_notices
from headrace.inputs.fit.subsets import is_made_of_values, only_rows, rows_alone
from headrace.inputs.fit.widening import assumes_a_zone, learn_valueless, wider_type
from headrace.inputs.learned import Learned
from headrace.inputs.roles import (
    Roles,
    check_columns,
    is_among,
)
from headrace.inputs.values.arrays import Integers, Mask, one_chunk, to_indices, to_mask
from headrace.inputs.values.kinds import is_moment, is_number, is_text
from headrace.inputs.values.names import (
    check_new_names,
    column_fault,
    describe_name,
    rows_with_value,
    unreadable_names,
)
from headrace.inputs.values.plain_arrays import take_plain
from headrace.inputs.values.text_values import matches

COLUMN_BYTES_MAX = 2**31 - 1  # Arrow's offsets have 32 bits.
_UNMISTAKABLE = r"-?\d+|\d{4}-.*"

Cast = tuple[pa.Array | pa.ChunkedArray, Mask | None]


class Share(NamedTuple):
    """One batch's part of some changes."""

    rows: int
    rejects: Sequence[Reject]
    nulled_columns: Sequence[str]
    filtered: int = 0  # Besides its rows that are left out.


@dataclass(frozen=True, kw_only=True)
class Changes(RowMarks):
    """Good records in the table's columns, in arrival order."""

    rows: pa.Table
    deletes: Mask = field()  # Unlike a batch's, never None.
    rejects: Sequence[Reject]
    replayable: Sequence[ReplayableRejects] = ()
    nulled_columns: Sequence[str]
    shares: Sequence[Share] = ()  # One for each batch, in order.
    filtered: int = 0
    notices: Sequence[str] = ()
    learned: Learned = field(default_factory=Learned)  # The table's, with what these add.


class _Basis(IntEnum):
    """What a fault rests on. A row that is rejected may have steered a type that is inferred."""

    SETTLED = 0
    INFERRED_ROLE = 1
    INFERRED = 2


class _Fault(NamedTuple):
    """A reason to reject some rows of a batch, found in one column."""

    basis: _Basis
    source: pa.ChunkedArray  # The cells to quote.
    rows: Mask
    complaint: str


class _Fitted(NamedTuple):
    """A column of the table, with a batch's cells for it before and after the cast."""

    column: pa.Field
    basis: _Basis
    name: str | None  # As the batch spells it, if it has the column.
    source: pa.ChunkedArray
    values: pa.Array | pa.ChunkedArray
    misfits: Mask | None
    rounded: set[str]
    # The rows that a wider type would take, if the column cannot have it, with that type.
    held_back: tuple[Mask, pa.DataType] | None = None


def fit_batch(batch: Batch, schema: pa.Schema, roles: Roles) -> Changes:
    """The result's schema is the given one, with what the good records add to it or widen."""
    changes, by_row = _fit(batch, schema, roles)
    learned = learn_valueless(roles, schema, changes.rows, list(batch.types))
    changes = replace(changes, learned=learned)
    if not by_row:
        return changes
    rows = np.array(sorted(by_row))
    rejects = [by_row[row] for row in rows.tolist()]
    kept = as_read(batch, rows, changes.rows.schema if len(changes.rows) else schema, roles)
    positions = np.arange(len(rows))
    replayable = ReplayableRejects(kept, positions, rows - positions)
    return replace(changes, rejects=rejects, replayable=[replayable])


def cast_cells(
    batch: Batch,
    name: str,
    cells: pa.ChunkedArray,
    kind: pa.DataType,
    roles: Roles,
    rounded: set[str] | None = None,
) -> Cast:
    """Cast the cells of a batch's column, reading them as their source meant them."""
    # A folder month=01 follows month=12, and means the same kind of thing.
    declared = is_among(name, roles.types) or name in batch.from_path
    return cast_column(
        cells,
        kind,
        batch.notation_of(name),
        declared=declared,
        locale=batch.locale,
        rounded=None if is_among(name, roles.key) else rounded,  # Two keys must never become one.
    )


def as_read(batch: Batch, rows: Integers, schema: pa.Schema, roles: Roles) -> Batch:
    """Take some rows, with the numbers and dates that fit read as their file meant them."""
    kept = only_rows(batch, rows)
    types = {column.name.lower(): column.type for column in schema}
    table = kept.rows
    for position, name in enumerate(table.column_names if batch.notation is Notation.CSV else ()):
        kind, cells = types.get(name.lower(), pa.null()), table.column(position)
        is_spelled = is_number(kind) or is_moment(kind)
        if is_spelled and is_text(cells.type) and not pc.all(matches(cells, _UNMISTAKABLE)).as_py():
            with suppress(InvalidInput):
                values, misfits = cast_cells(batch, name, batch.rows.column(position), kind, roles)
                if misfits is None or not misfits[rows].any():
                    table = table.set_column(position, name, values.take(rows))
    return replace(kept, rows=table)


def _fit(batch: Batch, schema: pa.Schema, roles: Roles) -> tuple[Changes, dict[int, Reject]]:
    count, deletes = len(batch.rows), batch.are_deletes()
    check_columns(batch.rows.column_names, roles, batch.origin, first=not (schema or deletes.all()))
    columns = _usable_columns(batch, schema, roles, deletes)
    grown = grow_schema(schema, columns, batch, roles)
    grows = grown != schema

    def fit(column: pa.Field) -> _Fitted:
        basis = _basis(column, schema, roles) if grows else _Basis.SETTLED
        if column.name.lower() not in columns:
            nulls = pa.nulls(count, column.type)
            return _Fitted(column, basis, None, nulls, nulls, None, set())
        name, source = columns[column.name.lower()]
        rounded: set[str] = set()
        cast = cast_cells(batch, name, source, column.type, roles, rounded)
        narrow = _Fitted(column, basis, name, source, *cast, rounded)
        return narrow if narrow.misfits is None else _widened(batch, narrow, roles)

    fitted = for_each_column(fit, list(grown), count)
    grows = grows or any(each.basis is not _Basis.SETTLED for each in fitted)
    grown = pa.schema([each.column for each in fitted]) if grows else grown
    faults = [*_name_faults(batch, fitted, grown, schema, roles)] if grows else []
    for each in fitted:
        faults += _cell_faults(batch, each, deletes, roles)
    faults += _unknown_columns(columns, grown)

    # Those that rest on less go first, and the types are inferred again without their rows.
    basis = min((fault.basis for fault in faults if fault.rows.any()), default=_Basis.SETTLED)
    bad = np.zeros(count, np.bool_)
    if rejects := refused_rows(batch):
        bad[list(rejects)], basis = True, _Basis.SETTLED
    for fault in faults:
        if fault.basis == basis and (rows := np.flatnonzero(fault.rows & ~bad)).size:
            bad[rows] = True
            found = rejects_for(batch, rows, fault.source, fault.complaint)
            rejects.update(zip(rows.tolist(), found, strict=True))
    if grows and rejects and not bad.all():
        kept = np.flatnonzero(~bad)
        good, more = _fit(rows_alone(batch, kept, schema, roles), schema, roles)
        return good, rejects | {int(kept[row]): reject for row, reject in more.items()}
    if grows and not rejects:
        check_new_names(grown, schema, roles.partition_by)

    table = pa.Table.from_arrays([each.values for each in fitted], schema=grown)
    given = {}
    for column in grown:
        name, _ = columns.get(column.name.lower(), (None, None))
        if name is not None and (batch.operation is Operation.PATCH or name in batch.given):
            given[column.name] = batch.given.get(name, ~deletes) | deletes
    kept_alone = roles.merging.left_alone(columns).union(columns)
    lacking = [name for name in schema.names if name.lower() not in kept_alone]
    notices = [
        f"Column {each.column.name!r} has {what}."
        for each in fitted
        for what in sorted(each.rounded)
    ]
    if roles.merging:
        notices += merge_notices(table, ~(deletes | bad), batch.rows.column_names, roles)
    changes = Changes(
        rows=table.filter(~bad) if rejects else table,
        deletes=deletes,
        snapshots=batch.snapshots,
        if_stale=batch.if_stale,
        left_out=batch.left_out,
        times=batch.times,
        given=given,
        rejects=(),
        notices=notices,
        nulled_columns=lacking if batch.operation is Operation.UPSERT and not deletes.all() else (),
    )
    return changes.with_marks_of(~bad), rejects


def _basis(column: pa.Field, schema: pa.Schema, roles: Roles) -> _Basis:
    position = schema.get_field_index(column.name)
    if (position >= 0 and schema[position] == column) or is_among(column.name, roles.types):
        return _Basis.SETTLED
    return _Basis.INFERRED_ROLE if roles.is_fixed(column.name) else _Basis.INFERRED


def _name_faults(
    batch: Batch, fitted: Sequence[_Fitted], grown: pa.Schema, schema: pa.Schema, roles: Roles
) -> Iterator[_Fault]:
    """A name in a header or a schema is no row's fault, so that refuses the batch instead."""
    for path, why in unreadable_names(grown, schema, roles.partition_by):
        each = fitted[grown.get_field_index(path[0])]
        if any(f.name == each.name and is_made_of_values(batch, f) for f in batch.rows.schema):
            rows = rows_with_value(one_chunk(each.values), path[1:])
            yield _Fault(_Basis.SETTLED, each.source, rows, f"needs {describe_name(path, why)}")


def _cell_faults(batch: Batch, fitted: _Fitted, deletes: Mask, roles: Roles) -> Iterator[_Fault]:
    column, basis, name, source, values, misfits, _, held_back = fitted
    if held_back is not None:
        yield _Fault(basis, source, held_back[0], _advice(column, held_back[1]))
    if name is not None:
        is_needed = is_among(name, [*roles.key, *roles.sequence])
        for rows, complaint in find_faults(column, values, misfits, roles, batch.snapshots):
            if is_needed and basis is not _Basis.SETTLED:  # A null is no key, of whatever type.
                yield _Fault(_Basis.SETTLED, source, rows & to_mask(pc.is_null(source)), complaint)
            yield _Fault(basis, source, rows, complaint)
    if rules := roles.constraints.get(column.name):
        is_set = np.full(len(values), name is not None or batch.operation is Operation.UPSERT)
        is_written = ~deletes & batch.given.get(name or "", is_set)
        for rows, complaint in violations(rules, one_chunk(values)):
            yield _Fault(basis, source, rows & is_written, complaint)


def _unknown_columns(
    columns: Mapping[str, tuple[str, pa.ChunkedArray]], schema: pa.Schema
) -> Iterator[_Fault]:
    known = {name.lower() for name in schema.names}
    for name, source in (found for lower, found in columns.items() if lower not in known):
        complaint = f"is in the new column {name!r}; add it with 'headrace alter'."
        yield _Fault(_Basis.SETTLED, source, to_mask(pc.is_valid(source)), complaint)


def _widened(batch: Batch, narrow: _Fitted, roles: Roles) -> _Fitted:
    column, name = narrow.column, narrow.name or ""
    kind = wider_type(batch, name, column, one_chunk(narrow.source), roles)
    if kind == column.type or narrow.misfits is None:
        return narrow
    rounded: set[str] = set()
    values, misfits = cast_cells(batch, name, narrow.source, kind, roles, rounded)
    still_bad = np.zeros(len(values), np.bool_) if misfits is None else misfits
    if not (helped := narrow.misfits & ~still_bad).any():
        return narrow
    basis = _Basis.INFERRED_ROLE if roles.is_fixed(name) else _Basis.INFERRED
    if column.name in roles.kept_narrow or assumes_a_zone(column, kind):
        return narrow._replace(held_back=(helped, kind))
    if (still_bad & ~narrow.misfits).any():  # As a double does not hold every long.
        return narrow._replace(basis=basis, held_back=(helped, kind))
    return _Fitted(column.with_type(kind), basis, name, narrow.source, values, misfits, rounded)


def _advice(column: pa.Field, wider: pa.DataType) -> str:
    pairs = zip(leaves_of(column), leaves_of(column.with_type(wider)), strict=True)
    old, new = next((old, new) for old, new in pairs if old.type != new.type)
    name = ".".join(old.fields)
    flag = shlex.quote(f"{name}={type_name(new.type).replace(' ', '')}")
    return (
        f"does not fit column {name!r}, of type {type_name(old.type)}; widen it with "
        f"'headrace alter TABLE --type {flag}', or to a string if a stored value is in the way."
    )


def _usable_columns(
    batch: Batch, schema: pa.Schema, roles: Roles, deletes: Mask
) -> dict[str, tuple[str, pa.ChunkedArray]]:
    """Return the name and values of each column that matters, by its name in lower case."""
    columns = {}
    deleted = int(np.count_nonzero(deletes))
    for column, values in zip(batch.rows.schema, batch.rows.columns, strict=True):
        name = column.name
        if not pa.types.is_primitive(values.type) and values.nbytes > COLUMN_BYTES_MAX:
            raise InvalidInput(f"Column {name!r} holds over 2 GiB; write it in smaller batches.")
        check_is_plain(column)
        if deleted and not is_among(name, [*roles.key, *roles.sequence]):
            if deleted == len(deletes):
                continue
            kept = to_indices(np.where(deletes, -1, np.arange(len(deletes))))
            values = pa.chunked_array([take_plain(values, kept)])
        if column_fault(name) and not is_among(name, schema.names):
            if not pc.any(pc.is_valid(values)).as_py():
                continue  # A separator at the end of each line makes such a column.
            if not name and not is_made_of_values(batch, column):
                subject = batch.origin or "The batch"
                raise InvalidInput(f"{subject} has a column with no name; name it.")
        columns[name.lower()] = name, values
    return columns
