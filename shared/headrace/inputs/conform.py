"""Fitting batches to a table's columns: what is new is added, and what does not fit is rejected."""

import difflib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.delta.partitions import can_partition_by
from headrace.delta.schema import type_name
from headrace.errors import InvalidInput, MissingColumn
from headrace.inputs.arrays import Integers, Mask, one_chunk, to_mask
from headrace.inputs.batch import Batch, Notation, Operation, Reject, count_from_one
from headrace.inputs.casting import cast_column, is_moment, is_text, simplify
from headrace.inputs.inference import infer_sequence_type, infer_type, with_new_fields
from headrace.inputs.json_values import to_json, to_python
from headrace.parallel import Result, map_in_threads

COLUMN_BYTES_MAX = 2**31 - 1  # Arrow's offsets have 32 bits.
_QUOTED_LENGTH_MAX = 60
_SAMPLE_ROWS = 1000
_THREADED_ROWS_MIN = 20_000
_MICROSECONDS_OF_YEARS_1_TO_9999 = (-62_135_596_800_000_000, 253_402_300_799_999_999)


@dataclass(frozen=True, kw_only=True)
class Roles:
    """The columns that a table treats specially. Delta ignores the case of names, and so do we."""

    key: Sequence[str]
    sequence: Sequence[str] = ()
    partition_by: Sequence[str] = ()
    types: Mapping[str, pa.DataType] = field(default_factory=dict)  # Those that the user declared.


@dataclass(frozen=True, kw_only=True)
class Changes:
    """Good records in the table's columns, in arrival order."""

    rows: pa.Table
    deletes: Mask
    # For each column that some patch leaves alone: the records that do set it.
    given: Mapping[str, Mask]
    rejects: Sequence[Reject]
    nulled_columns: Sequence[str]


def conform(batches: Sequence[Batch], schema: pa.Schema, roles: Roles) -> Changes:
    """The result's schema is the given one, with what the good records add to it."""
    parts = []
    rejects: list[Reject] = []
    nulled: dict[str, None] = {}
    for _, alike in groupby(batches, _likeness):
        for part, operation in _conform_alike(list(alike), schema, roles):
            rejects += part.rejects
            if len(part.rows):
                parts.append((part, operation))
                schema = part.rows.schema
                nulled |= dict.fromkeys(part.nulled_columns)
    tables = [_with_schema(part.rows, schema) for part, _ in parts]
    given = {}
    if any(operation is Operation.PATCH for _, operation in parts):
        for name in schema.names:
            sets = np.concatenate([_sets(part, operation, name) for part, operation in parts])
            if not sets.all():
                given[name] = sets
    return Changes(
        rows=pa.concat_tables(tables or [schema.empty_table()]),
        deletes=np.concatenate([np.zeros(0, np.bool_), *(part.deletes for part, _ in parts)]),
        given=given,
        rejects=rejects,
        nulled_columns=list(nulled),
    )


def check_batch(batch: Batch, schema: pa.Schema, roles: Roles) -> pa.Schema:
    """Raise if a table could not take a batch at all, judging by its first rows.

    Return a schema to check the next batch against.
    """
    if len(batch.rows) == 0 and batch.rows.num_columns:
        check_columns(batch.rows.column_names, roles, batch.origin, first=False)
    sample = replace(batch, rows=batch.rows.slice(0, _SAMPLE_ROWS), lines_of=count_from_one)
    return conform([sample], schema, roles).rows.schema


def check_columns(names: Sequence[str], roles: Roles, origin: str, *, first: bool) -> None:
    """Raise unless rows with these columns can be written. The first rows need every role."""
    subject = origin or "The batch"
    seen: dict[str, str] = {}
    for name in names:
        if name and name.lower() in seen:
            raise InvalidInput(
                f"{subject} has both a column {seen[name.lower()]!r} and a column {name!r}, which "
                "Delta cannot tell apart; rename one."
            )
        seen[name.lower()] = name
    needed = {"key": roles.key, "sequence": roles.sequence}
    if first:
        needed["partition"] = roles.partition_by
    for role, columns in needed.items():
        for name in columns:
            if name.lower() not in seen:
                close = difflib.get_close_matches(name, names, n=1)
                listed = ", ".join(map(repr, names[:12])) + (", ..." if len(names) > 12 else "")
                fix = f"did you mean {close[0]!r}?" if close else f"its columns are {listed}."
                raise MissingColumn(f"{subject} lacks the {role} column {name!r}; {fix}")


def check_role_types(schema: pa.Schema, roles: Roles) -> None:
    for column in schema:
        kind, name = column.type, column.name
        if _among(name, [*roles.key, *roles.sequence]) and pa.types.is_nested(kind):
            raise InvalidInput(f"Column {name!r} is nested, so it cannot be a key or a sequence.")
        if _among(name, roles.partition_by) and not can_partition_by(kind):
            raise InvalidInput(
                f"A table cannot be partitioned by {name!r}, of type {type_name(kind)}; "
                "use a text, integer, boolean, date, timestamp or decimal column."
            )


def _among(name: str, names: Sequence[str]) -> bool:
    return name.lower() in map(str.lower, names)


def _likeness(batch: Batch) -> object:
    if batch.given or batch.unparsed or len(batch.rows) > _THREADED_ROWS_MIN:
        return object()
    return batch.rows.schema, batch.operation, batch.notation, batch.from_path


def _conform_alike(
    batches: Sequence[Batch], schema: pa.Schema, roles: Roles
) -> Iterator[tuple[Changes, Operation]]:
    """Small files cost by their number, so cast them as one where that makes no difference."""
    first = batches[0]
    joined = replace(first, rows=pa.concat_tables(batch.rows for batch in batches))
    try:
        if len(batches) == 1:
            part = (
                _conform_batch(first, schema, roles)
                if len(first.rows)
                else conform([], schema, roles)
            )
            yield replace(part, rejects=[*first.unparsed, *part.rejects]), first.operation
            return
        with suppress(InvalidInput):
            part = _conform_batch(replace(joined, lines_of=count_from_one), schema, roles)
            if not part.rejects and part.rows.schema == schema:
                yield part, first.operation
                return
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
        subject, cause = first.origin or "The batch", str(error).partition("\n")[0]
        raise InvalidInput(
            f"{subject} has a column that cannot be converted ({cause}); cast it."
        ) from error
    for half in (batches[: len(batches) // 2], batches[len(batches) // 2 :]):
        for part, operation in _conform_alike(half, schema, roles):
            schema = part.rows.schema if len(part.rows) else schema
            yield part, operation


def _conform_batch(batch: Batch, schema: pa.Schema, roles: Roles) -> Changes:
    is_delete = batch.operation is Operation.DELETE
    check_columns(batch.rows.column_names, roles, batch.origin, first=not (schema or is_delete))
    columns = _usable_columns(batch, roles)
    grown = _grow_schema(schema, columns, batch, roles)

    count = len(batch.rows)
    bad = np.zeros(count, np.bool_)
    rejects: list[Reject] = []

    def cast(column: pa.Field) -> tuple[pa.ChunkedArray, Mask | None]:
        if column.name.lower() not in columns:
            return pa.nulls(count, column.type), None
        name, source = columns[column.name.lower()]
        # A folder month=01 follows month=12, and means the same kind of thing.
        declared = _among(name, list(roles.types)) or name in batch.from_path
        return cast_column(source, column.type, batch.notation_of(name), declared=declared)

    converted = _for_each_column(cast, list(grown), count)
    for column, (values, misfits) in zip(grown, converted, strict=True):
        if column.name.lower() not in columns:
            continue
        _, source = columns[column.name.lower()]
        for faulty, complaint in _faults(column, values, misfits, roles):
            if (rows := np.flatnonzero(faulty & ~bad)).size:
                bad[rows] = True
                rejects += _rejects(batch, rows, source, complaint)

    if rejects and grown != schema and not bad.all():
        # A row that is not written has no say in the types.
        good = _conform_batch(_only(batch, np.flatnonzero(~bad)), schema, roles)
        return replace(good, rejects=sorted([*rejects, *good.rejects], key=lambda r: r.line or 0))

    table = pa.Table.from_arrays([values for values, _ in converted], schema=grown)
    given = {
        column.name: batch.given.get(columns[column.name.lower()][0], np.ones(count, np.bool_))[
            ~bad
        ]
        for column in grown
        if batch.operation is Operation.PATCH and column.name.lower() in columns
    }
    lacking = [name for name in schema.names if name.lower() not in columns]
    return Changes(
        rows=table.filter(~bad) if rejects else table,
        deletes=np.full(count - len(rejects), is_delete),
        given=given,
        rejects=sorted(rejects, key=lambda reject: reject.line or 0),
        nulled_columns=lacking if batch.operation is Operation.UPSERT else (),
    )


def _for_each_column(work: Callable[[Any], Result], columns: list[Any], rows: int) -> list[Result]:
    return map_in_threads(work, columns) if rows > _THREADED_ROWS_MIN else list(map(work, columns))


def _usable_columns(batch: Batch, roles: Roles) -> dict[str, tuple[str, pa.ChunkedArray]]:
    """Return the name and values of each column that matters, by its name in lower case."""
    columns = {}
    for name, values in zip(batch.rows.column_names, batch.rows.columns, strict=True):
        if batch.operation is Operation.DELETE and not _among(name, [*roles.key, *roles.sequence]):
            continue
        if not name and values.null_count == len(values):
            continue  # A separator at the end of each line makes such a column.
        if not name:
            raise InvalidInput(f"{batch.origin or 'The batch'} has a column with no name; name it.")
        if not pa.types.is_primitive(values.type) and values.nbytes > COLUMN_BYTES_MAX:
            raise InvalidInput(f"Column {name!r} holds over 2 GiB; write it in smaller batches.")
        columns[name.lower()] = name, values
    return columns


def _grow_schema(
    schema: pa.Schema,
    columns: Mapping[str, tuple[str, pa.ChunkedArray]],
    batch: Batch,
    roles: Roles,
) -> pa.Schema:
    fields = {column.name.lower(): column for column in schema}
    declared = {name.lower(): kind for name, kind in roles.types.items()}

    def grow(lower: str) -> pa.Field:
        name, values = columns[lower]
        known = fields.get(lower, pa.field(name, pa.null()))
        if not pa.types.is_null(known.type):
            kind = with_new_fields(name, known.type, values.type)
        elif lower in declared:
            kind = declared[lower]
        elif batch.notation_of(name) is Notation.TYPED and is_text(values.type):
            kind = pa.string()
        elif _among(name, roles.sequence):
            kind = infer_sequence_type(name, one_chunk(values), batch.notation_of(name))
        else:
            is_key = _among(name, roles.key)
            kind = infer_type(name, one_chunk(values), batch.notation_of(name), is_key=is_key)
        return known if kind == known.type else known.with_type(kind)

    fields |= zip(columns, _for_each_column(grow, list(columns), len(batch.rows)), strict=True)
    for name in roles.partition_by:  # Delta needs them even if the first write is a delete.
        fields.setdefault(name.lower(), pa.field(name, declared.get(name.lower(), pa.null())))
    grown = pa.schema(fields.values())
    check_role_types(grown, roles)
    return grown


def _faults(
    column: pa.Field, values: pa.Array, misfits: Mask | None, roles: Roles
) -> Iterator[tuple[Mask, str]]:
    """Yield rows that cannot be written, each time with words to follow the quoted value."""
    name, kind = column.name, column.type
    if misfits is not None:
        yield misfits, f"does not fit column {name!r}, of type {type_name(kind)}."
    for role, names in (("key", roles.key), ("sequence", roles.sequence)):
        if _among(name, names) and (values.null_count or pa.types.is_floating(kind)):
            absent = to_mask(pc.is_null(values, nan_is_null=True))
            yield absent, f"is not allowed in the {role} column {name!r}."
    if _among(name, roles.partition_by):
        if kind == pa.string():
            empty = to_mask(pc.equal(values, ""))
            yield empty, f"would read back as null from the partition column {name!r}; use null."
        elif is_moment(kind):
            micros = values.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
            first, last = _MICROSECONDS_OF_YEARS_1_TO_9999
            outside = to_mask(pc.or_(pc.less(micros, first), pc.greater(micros, last)))
            yield outside, f"is outside the years 1 to 9999 in the partition column {name!r}."


def _rejects(batch: Batch, rows: Integers, source: pa.ChunkedArray, complaint: str) -> list[Reject]:
    names = batch.rows.column_names
    cells = zip(*(to_python(_take(column, rows)) for column in batch.rows.columns), strict=True)
    values = to_python(_take(source, rows))
    rejects = []
    for row, line, value, record in zip(rows, batch.lines_of(rows), values, cells, strict=True):
        quoted = to_json(value)
        if len(quoted) > _QUOTED_LENGTH_MAX:
            quoted = quoted[:_QUOTED_LENGTH_MAX] + "..."
        fields = {
            name: cell
            for name, cell in zip(names, record, strict=True)
            if name not in batch.given or batch.given[name][row]
        }
        reason = f"{quoted} {complaint}"
        rejects.append(
            Reject(batch.origin, line, reason, to_json(fields), batch.operation, batch.notation)
        )
    return rejects


def _only(batch: Batch, rows: Integers) -> Batch:
    columns = [_take(column, rows) for column in batch.rows.columns]
    return replace(
        batch,
        rows=pa.table(columns, names=batch.rows.column_names),
        given={name: sets[rows] for name, sets in batch.given.items()},
        lines_of=lambda positions: batch.lines_of(rows[positions]),
    )


def _take(column: pa.ChunkedArray, rows: Integers) -> pa.Array:
    return simplify(one_chunk(column)).take(rows)


def _sets(part: Changes, operation: Operation, name: str) -> Mask:
    return part.given.get(name, np.full(len(part.rows), operation is not Operation.PATCH))


def _with_schema(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    """Give earlier rows the columns and fields that later ones added."""
    if rows.schema == schema:
        return rows
    typed = {column.name for column in rows.schema if not pa.types.is_null(column.type)}
    arrays = [
        rows[column.name].cast(column.type)
        if column.name in typed
        else pa.nulls(len(rows), column.type)
        for column in schema
    ]
    return pa.Table.from_arrays(arrays, schema=schema)
