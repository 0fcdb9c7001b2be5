"""Fitting one batch to a table's columns: what is new is added, and misfits are rejected."""

import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.delta.constraints import violations
from headrace.errors import InvalidInput
from headrace.inputs.arrays import Integers, Mask, one_chunk, to_indices, to_mask
from headrace.inputs.batch import Batch, Misfits, Notation, Operation, Reject
from headrace.inputs.casting import cast_column, is_moment, is_number, is_text, take_plain
from headrace.inputs.faults import find_faults, rejects_for
from headrace.inputs.inference import infer_sequence_type, infer_type, with_new_fields
from headrace.inputs.learned import Learned
from headrace.inputs.names import (
    check_new_names,
    column_fault,
    describe_name,
    rows_with_value,
    unreadable_names,
)
from headrace.inputs.roles import (
    Roles,
    check_column_count,
    check_columns,
    check_role_types,
    is_among,
)
from headrace.inputs.spellings import respell_new_column
from headrace.inputs.subsets import is_made_of_values, only_rows, rows_alone
from headrace.inputs.text_values import matches
from headrace.parallel import Result, map_in_threads

COLUMN_BYTES_MAX = 2**31 - 1  # Arrow's offsets have 32 bits.
THREADED_ROWS_MIN = 20_000
_UNMISTAKABLE = r"-?\d+|\d{4}-.*"
_TOTAL = re.compile(r"\s*(grand )?(totals?|sum|summe|gesamt)\s*:?\s*", re.IGNORECASE)

Cast = tuple[pa.Array | pa.ChunkedArray, Mask | None]


class Share(NamedTuple):
    """One batch's part of some changes."""

    rows: int
    rejects: Sequence[Reject]
    nulled_columns: Sequence[str]


@dataclass(frozen=True, kw_only=True)
class Changes:
    """Good records in the table's columns, in arrival order."""

    rows: pa.Table
    deletes: Mask
    # For each column that some record leaves alone: the records that do set it.
    given: Mapping[str, Mask]
    rejects: Sequence[Reject]
    misfits: Sequence[Misfits] = ()
    nulled_columns: Sequence[str]
    shares: Sequence[Share] = ()
    snapshots: Mask | None = None
    filtered: int = 0
    notices: Sequence[str] = ()
    learned: Learned = field(default_factory=Learned)  # The table's, with what these add.


class MustWiden(Exception):
    """A fraction has come to a column that was inferred as integers. Start again with doubles."""

    def __init__(self, column: str) -> None:
        super().__init__(column)
        self.column = column


class _Basis(IntEnum):
    """What a fault rests on. A row that is rejected may have steered a type that is inferred."""

    SETTLED = 0
    INFERRED_ROLE = 1
    INFERRED = 2


class _Fault(NamedTuple):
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


class _Fractions(NamedTuple):
    """The rows that an integer column would take as doubles, and those that it then would not."""

    fitted: _Fitted
    rows: Mask
    spoiled: Mask


def fit_batch(batch: Batch, schema: pa.Schema, roles: Roles, widened: frozenset[str]) -> Changes:
    changes, by_row = _fit(batch, schema, roles, widened)
    if not by_row:
        return changes
    rows = np.array(sorted(by_row))
    rejects = [by_row[row] for row in rows.tolist()]
    kept = _as_read(batch, rows, changes.rows.schema if len(changes.rows) else schema, roles)
    misfits = Misfits(kept, rejects, rows - np.arange(len(rows)))
    return replace(changes, rejects=rejects, misfits=[misfits])


def cast_cells(
    batch: Batch, name: str, cells: pa.ChunkedArray, kind: pa.DataType, roles: Roles
) -> Cast:
    """Cast the cells of a batch's column, reading them as their source meant them."""
    # A folder month=01 follows month=12, and means the same kind of thing.
    declared = is_among(name, roles.types) or name in batch.from_path
    return cast_column(cells, kind, batch.notation_of(name), declared=declared, locale=batch.locale)


def _as_read(batch: Batch, rows: Integers, schema: pa.Schema, roles: Roles) -> Batch:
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


def _fit(
    batch: Batch, schema: pa.Schema, roles: Roles, widened: frozenset[str]
) -> tuple[Changes, dict[int, Reject]]:
    count = len(batch.rows)
    deletes = (
        np.full(count, batch.operation is Operation.DELETE)
        if batch.deletes is None
        else batch.deletes
    )
    check_columns(batch.rows.column_names, roles, batch.origin, first=not (schema or deletes.all()))
    columns = _usable_columns(batch, schema, roles, deletes)
    grown = _grow_schema(schema, columns, batch, roles, widened)
    grows = grown != schema

    def fit(column: pa.Field) -> _Fitted:
        basis = _basis(column, schema, roles) if grows else _Basis.SETTLED
        if column.name.lower() not in columns:
            nulls = pa.nulls(count, column.type)
            return _Fitted(column, basis, None, nulls, nulls, None)
        name, source = columns[column.name.lower()]
        return _Fitted(
            column, basis, name, source, *cast_cells(batch, name, source, column.type, roles)
        )

    fitted = _for_each_column(fit, list(grown), count)
    fractions = {f.column.name: _fractions(batch, f, roles) for f in fitted if _may_widen(f, roles)}
    faults = [*_name_faults(batch, fitted, grown, schema, roles)] if grows else []
    for each in fitted:
        # Whether a fraction fits is decided last, by the rows that have no other fault.
        waiting = fractions[each.column.name].rows if each.column.name in fractions else None
        for fault in _cell_faults(batch, each, deletes, roles):
            faults.append(fault if waiting is None else fault._replace(rows=fault.rows & ~waiting))
    faults += _unknown_columns(columns, grown)
    faults += _kept_narrow(list(fractions.values()), _union(faults, count), roles)

    # Those that rest on less go first, and the types are inferred again without their rows.
    basis = min((fault.basis for fault in faults if fault.rows.any()), default=_Basis.SETTLED)
    bad = np.zeros(count, np.bool_)
    rejects: dict[int, Reject] = {}
    for fault in faults:
        if fault.basis == basis and (rows := np.flatnonzero(fault.rows & ~bad)).size:
            bad[rows] = True
            found = rejects_for(batch, rows, fault.source, fault.complaint)
            rejects.update(zip(rows.tolist(), found, strict=True))
    if grows and rejects and not bad.all():
        kept = np.flatnonzero(~bad)
        good, more = _fit(rows_alone(batch, kept, schema, roles), schema, roles, widened)
        return good, rejects | {int(kept[row]): reject for row, reject in more.items()}
    if grows and not rejects:
        check_new_names(grown, schema, roles.partition_by)
    for name, wanted in fractions.items():
        if (wanted.rows & ~bad).any():
            raise MustWiden(name)

    table = pa.Table.from_arrays([each.values for each in fitted], schema=grown)
    given = {}
    for column in grown:
        name, _ = columns.get(column.name.lower(), (None, None))
        if name is not None and (batch.operation is Operation.PATCH or name in batch.given):
            given[column.name] = (batch.given.get(name, ~deletes) | deletes)[~bad]
    lacking = [name for name in schema.names if name.lower() not in columns]
    return Changes(
        rows=table.filter(~bad) if rejects else table,
        deletes=deletes[~bad],
        snapshots=None if batch.snapshots is None else batch.snapshots[~bad],
        given=given,
        rejects=(),
        nulled_columns=lacking if batch.operation is Operation.UPSERT and not deletes.all() else (),
    ), rejects


def _basis(column: pa.Field, schema: pa.Schema, roles: Roles) -> _Basis:
    position = schema.get_field_index(column.name)
    if (position >= 0 and schema[position] == column) or is_among(column.name, roles.types):
        return _Basis.SETTLED
    return _Basis.INFERRED_ROLE if roles.is_fixed(column.name) else _Basis.INFERRED


def _union(faults: Sequence[_Fault], count: int) -> Mask:
    return reduce(np.logical_or, (fault.rows for fault in faults), np.zeros(count, np.bool_))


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
    column, basis, name, source, values, misfits = fitted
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


def _may_widen(fitted: _Fitted, roles: Roles) -> bool:
    name = fitted.column.name
    has_misfits = fitted.misfits is not None and pa.types.is_integer(fitted.column.type)
    return has_misfits and not (is_among(name, roles.types) or roles.is_fixed(name))


def _fractions(batch: Batch, fitted: _Fitted, roles: Roles) -> _Fractions:
    doubles, spoiled = cast_cells(batch, fitted.name or "", fitted.source, pa.float64(), roles)
    fits = to_mask(fitted.values.is_valid())
    is_fraction = pc.and_(pc.is_finite(doubles), pc.not_equal(pc.floor(doubles), doubles))
    lost = fits & (False if spoiled is None else spoiled)
    return _Fractions(fitted, ~fits & to_mask(is_fraction), lost)


def _kept_narrow(fractions: Sequence[_Fractions], bad: Mask, roles: Roles) -> Iterator[_Fault]:
    """Yield the fractions of the columns that cannot be widened for them."""
    for fitted, rows, spoiled in fractions:
        if (name := fitted.column.name) in roles.kept_narrow or (spoiled & ~bad).any():
            complaint = (
                f"does not fit column {name!r}, of whole numbers; widen it with "
                f"'headrace alter TABLE --type {shlex.quote(f'{name}=double')}'."
            )
            yield _Fault(fitted.basis, fitted.source, rows, complaint)


def _for_each_column(work: Callable[[Any], Result], columns: list[Any], rows: int) -> list[Result]:
    return map_in_threads(work, columns) if rows > THREADED_ROWS_MIN else list(map(work, columns))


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


def _grow_schema(
    schema: pa.Schema,
    columns: Mapping[str, tuple[str, pa.ChunkedArray]],
    batch: Batch,
    roles: Roles,
    widened: frozenset[str],
) -> pa.Schema:
    fields = {column.name.lower(): column for column in schema}
    declared = {name.lower(): kind for name, kind in (*batch.types.items(), *roles.types.items())}
    declared |= dict.fromkeys(widened, pa.float64())
    is_open = roles.takes_new_columns or not schema

    def grow(lower: str) -> pa.Field:
        name, values = columns[lower]
        known = fields.get(lower, pa.field(name, pa.null()))
        if not pa.types.is_null(known.type):
            kind = with_new_fields(name, known.type, values.type) if is_open else known.type
        else:
            kind = declared[lower] if lower in declared else _infer(name, values, batch, roles)
        return known if kind == known.type else known.with_type(kind)

    wanted = [name for name in columns if is_open or name in fields or is_among(name, roles.types)]
    fields |= zip(wanted, _for_each_column(grow, wanted, len(batch.rows)), strict=True)
    for name in roles.partition_by:  # Delta needs them even if the first write is a delete.
        fields.setdefault(name.lower(), pa.field(name, declared.get(name.lower(), pa.null())))
    check_column_count(len(fields), "With these rows, the table")
    grown = pa.schema(fields.values())
    check_role_types(
        [c for c in grown if schema.get_field_index(c.name) < 0 or schema.field(c.name) != c]
        if grown != schema
        else [],
        roles,
    )
    return grown


def _infer(name: str, column: pa.ChunkedArray, batch: Batch, roles: Roles) -> pa.DataType:
    notation, is_key = batch.notation_of(name), is_among(name, roles.key)
    if notation is Notation.TYPED and is_text(column.type):
        return pa.string()
    values = one_chunk(column)
    if notation is Notation.CSV and is_text(values.type):
        # A spreadsheet's last row may add up the others. Without a say in the type, it is rejected.
        if is_key and len(values) > 1 and _TOTAL.fullmatch(values[-1].as_py() or ""):
            values = values[:-1]
        values = respell_new_column(values, batch.locale, is_key=is_key)
    if is_among(name, roles.sequence):
        return infer_sequence_type(name, values, notation)
    kind = infer_type(name, values, notation, is_key=is_key)
    # A key or a partition value of NA is more likely Namibia than nothing.
    says_only_null = (
        pa.types.is_null(kind) and is_text(values.type) and values.null_count < len(values)
    )
    return pa.string() if says_only_null and roles.is_fixed(name) else kind
