"""Fitting one batch to a table's columns: what is new is added, and misfits are rejected."""

import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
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
from headrace.inputs.roles import (
    Roles,
    check_column_count,
    check_columns,
    check_role_types,
    is_among,
)
from headrace.inputs.spellings import respell_new_column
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


class MustWiden(Exception):
    """A fraction has come to a column that was inferred as integers. Start again with doubles."""

    def __init__(self, column: str) -> None:
        super().__init__(column)
        self.column = column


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
    columns = _usable_columns(batch, roles, deletes)
    grown = _grow_schema(schema, columns, batch, roles, widened)

    def cast(column: pa.Field) -> Cast:
        if column.name.lower() not in columns:
            return pa.nulls(count, column.type), None
        name, source = columns[column.name.lower()]
        return cast_cells(batch, name, source, column.type, roles)

    def faults() -> Iterator[tuple[pa.ChunkedArray, Mask, str]]:
        for column, (values, misfits) in zip(grown, converted, strict=True):
            if column.name.lower() not in columns:
                continue
            _, source = columns[column.name.lower()]
            if misfits is not None and _is_widenable(column, roles):
                yield (
                    source,
                    *_fractions(column, misfits, cast(column.with_type(pa.float64())), roles),
                )
            for faulty, complaint in find_faults(column, values, misfits, roles):
                yield source, faulty, complaint
        for column, (values, _) in zip(grown, converted, strict=True):
            if rules := roles.constraints.get(column.name):
                name, source = columns.get(column.name.lower(), (None, values))
                is_set = np.full(count, name is not None or batch.operation is Operation.UPSERT)
                for faulty, complaint in violations(rules, one_chunk(values)):
                    yield source, faulty & ~deletes & batch.given.get(name or "", is_set), complaint
        for name, source in columns.values():
            if not is_among(name, grown.names):
                complaint = f"is in the new column {name!r}; add it with 'headrace alter'."
                yield source, to_mask(pc.is_valid(source)), complaint

    converted = _for_each_column(cast, list(grown), count)
    bad = np.zeros(count, np.bool_)
    rejects: dict[int, Reject] = {}
    for source, faulty, complaint in faults():
        if (rows := np.flatnonzero(faulty & ~bad)).size:
            bad[rows] = True
            rejects.update(
                zip(rows.tolist(), rejects_for(batch, rows, source, complaint), strict=True)
            )
    if rejects and grown != schema and not bad.all():
        # A row that is not written has no say in the types.
        kept = np.flatnonzero(~bad)
        good, more = _fit(only_rows(batch, kept), schema, roles, widened)
        return good, rejects | {int(kept[row]): reject for row, reject in more.items()}

    table = pa.Table.from_arrays([values for values, _ in converted], schema=grown)
    given = {}
    for column in grown:
        name, _ = columns.get(column.name.lower(), (None, None))
        if name is not None and (batch.operation is Operation.PATCH or name in batch.given):
            given[column.name] = (batch.given.get(name, ~deletes) | deletes)[~bad]
    lacking = [name for name in schema.names if name.lower() not in columns]
    return Changes(
        rows=table.filter(~bad) if rejects else table,
        deletes=deletes[~bad],
        given=given,
        rejects=(),
        nulled_columns=lacking if batch.operation is Operation.UPSERT and not deletes.all() else (),
    ), rejects


def _is_widenable(column: pa.Field, roles: Roles) -> bool:
    is_inferred = not is_among(column.name, roles.types)
    return is_inferred and pa.types.is_integer(column.type) and not roles.is_fixed(column.name)


def _fractions(column: pa.Field, misfits: Mask, as_doubles: Cast, roles: Roles) -> tuple[Mask, str]:
    """Ask for the column to be widened, or else return the rows that would need it."""
    doubles, spoiled = as_doubles
    fractions = misfits & to_mask(
        pc.and_(pc.is_finite(doubles), pc.not_equal(pc.floor(doubles), doubles))
    )
    if fractions.any() and roles.may_widen and (spoiled is None or not (spoiled & ~misfits).any()):
        raise MustWiden(column.name)
    flag = shlex.quote(f"{column.name}=double")
    return fractions, (
        f"does not fit column {column.name!r}, of whole numbers; widen it with "
        f"'headrace alter TABLE --type {flag}'."
    )


def _for_each_column(work: Callable[[Any], Result], columns: list[Any], rows: int) -> list[Result]:
    return map_in_threads(work, columns) if rows > THREADED_ROWS_MIN else list(map(work, columns))


def _usable_columns(
    batch: Batch, roles: Roles, deletes: Mask
) -> dict[str, tuple[str, pa.ChunkedArray]]:
    """Return the name and values of each column that matters, by its name in lower case."""
    columns = {}
    deleted = int(np.count_nonzero(deletes))
    for name, values in zip(batch.rows.column_names, batch.rows.columns, strict=True):
        if not name and values.null_count == len(values):
            continue  # A separator at the end of each line makes such a column.
        if not name:
            raise InvalidInput(f"{batch.origin or 'The batch'} has a column with no name; name it.")
        if not pa.types.is_primitive(values.type) and values.nbytes > COLUMN_BYTES_MAX:
            raise InvalidInput(f"Column {name!r} holds over 2 GiB; write it in smaller batches.")
        if deleted and not is_among(name, [*roles.key, *roles.sequence]):
            if deleted == len(deletes):
                continue
            kept = to_indices(np.where(deletes, -1, np.arange(len(deletes))))
            values = pa.chunked_array([take_plain(values, kept)])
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


def only_rows(batch: Batch, rows: Integers) -> Batch:
    columns = [take_plain(column, rows) for column in batch.rows.columns]
    return replace(
        batch,
        rows=pa.table(columns, names=batch.rows.column_names),
        given={name: sets[rows] for name, sets in batch.given.items()},
        deletes=None if batch.deletes is None else batch.deletes[rows],
        locate=lambda positions: batch.locate(rows[positions]),
    )
