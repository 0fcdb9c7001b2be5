"""What a batch adds to a schema: new columns and fields, and the types of first values."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from headrace.inputs.batch import Batch, Notation
from headrace.inputs.fit.casting import cast_column
from headrace.inputs.fit.inference import (
    common_type,
    infer_type,
    storable_type,
    with_new_fields,
)
from headrace.inputs.fit.leaves import Leaf, leaves_of, with_type_at
from headrace.inputs.fit.sequences import check_text_order, infer_sequence_type
from headrace.inputs.roles import Roles, check_column_count, check_role_types, is_among
from headrace.inputs.values.arrays import one_chunk
from headrace.inputs.values.kinds import is_moment, is_text
from headrace.inputs.values.plain_arrays import has_value, simplify, without_wrappers
from headrace.inputs.values.spellings import respell_new_column
from headrace.inputs.values.text_values import matches
from headrace.parallel import Result, map_in_threads

THREADED_ROWS_MIN = 20_000
_TOTAL = re.compile(r"\s*(grand )?(totals?|sum|summe|gesamt)\s*:?\s*", re.IGNORECASE)
_CHECKED_CELLS = 100


def for_each_column(work: Callable[[Any], Result], columns: list[Any], rows: int) -> list[Result]:
    return map_in_threads(work, columns) if rows > THREADED_ROWS_MIN else list(map(work, columns))


def grow_schema(
    schema: pa.Schema,
    columns: Mapping[str, tuple[str, pa.ChunkedArray]],
    batch: Batch,
    roles: Roles,
) -> pa.Schema:
    """`columns` has each column's name and values, by its name in lower case."""
    fields = {column.name.lower(): column for column in schema}
    declared = {name.lower(): kind for name, kind in (*batch.types.items(), *roles.types.items())}
    is_open = roles.takes_new_columns or not schema
    sequences, sums = _sequences(roles), roles.merging.aggregated("sum")
    open_sequences = {name.lower() for name in sequences if not is_among(name, roles.types)}
    waiting = {path[0] for path in roles.learned.valueless} - roles.kept_narrow

    def grow(lower: str) -> pa.Field:
        name, values = columns[lower]
        known = fields.get(lower, pa.field(name, pa.null()))
        if pa.types.is_null(kind := known.type):
            kind = declared[lower] if lower in declared else _infer(name, values, batch, roles)
        elif known.name in waiting and not is_among(name, roles.types):
            kind = _with_first_values(known, name, values, batch, roles)
        elif is_text(kind) and is_text(values.type) and lower in open_sequences:
            check_text_order(name, simplify(one_chunk(values[:_CHECKED_CELLS])))
        if kind != known.type and is_among(name, sums) and not is_among(name, roles.types):
            kind = _type_of_sum(kind)
        if pa.types.is_nested(kind):
            if is_open and not pa.types.is_null(known.type):
                kind = with_new_fields(name, kind, values.type)
            kind = _with_declared(known, kind, roles)
        return known if kind == known.type else known.with_type(kind)

    wanted = [name for name in columns if is_open or name in fields or is_among(name, roles.types)]
    fields |= zip(wanted, for_each_column(grow, wanted, len(batch.rows)), strict=True)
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


def _sequences(roles: Roles) -> list[str]:
    return [*roles.sequence, *roles.merging.sequence_groups]


def _type_of_sum(kind: pa.DataType) -> pa.DataType:
    """A sum outgrows its parts. And a cell that is no number must not make it text."""
    if pa.types.is_decimal(kind):
        return pa.decimal128(38, kind.scale)
    return pa.float64() if pa.types.is_floating(kind) else pa.int64()


def _with_first_values(
    column: pa.Field, name: str, values: pa.ChunkedArray, batch: Batch, roles: Roles
) -> pa.DataType:
    """Return a column's type, with that of their first values in the places that have had none."""
    kind, declared = column.type, list(roles.types)
    for leaf in leaves_of(column, one_chunk(values)):
        given = [each for each in leaf.values if has_value(each) or _has_fields(leaf, each)]
        if not given or leaf.path not in roles.learned.valueless or leaf.is_named_in(declared):
            continue
        if _confirms(leaf.type, given, batch, name):
            continue
        if leaf.path[1:]:
            first = common_type([storable_type(name, each.type, nested=True) for each in given])
        else:
            first = batch.types.get(name) or _infer(name, values, batch, roles)
        if not pa.types.is_null(first):
            kind = with_type_at(kind, leaf.path[1:], first)
    return kind


def _has_fields(leaf: Leaf, values: pa.Array) -> bool:
    """An object in a list shows its shape even if its fields are null."""
    return bool(leaf.path[1:] and pa.types.is_struct(values.type) and values.type.num_fields)


def _confirms(kind: pa.DataType, given: Sequence[pa.Array], batch: Batch, name: str) -> bool:
    """A schema knows more than cells show. But frames call what is empty double, or text."""
    if kind in (pa.string(), pa.float64()):
        return all(simplify(values).type == kind for values in given)
    notation, locale = batch.notation_of(name), batch.locale
    for values in (pa.chunked_array([each]) for each in given):
        if is_text(values.type) and notation is not Notation.CSV and not is_moment(kind):
            continue
        cast, _ = cast_column(values, kind, notation, declared=False, locale=locale, rounded=set())
        if cast.null_count < len(cast):
            return True
    return False


def _with_declared(stored: pa.Field, kind: pa.DataType, roles: Roles) -> pa.DataType:
    """Give the fields that are new their declared types."""
    if kind == stored.type or not any("." in name for name in roles.types):
        return kind
    known = {leaf.path for leaf in leaves_of(stored)}
    for leaf in (leaf for leaf in leaves_of(stored.with_type(kind)) if leaf.path not in known):
        for name in (name for name in roles.types if leaf.is_named_in([name])):
            kind = with_type_at(kind, leaf.path[1:], roles.types[name])
    return kind


def _infer(name: str, column: pa.ChunkedArray, batch: Batch, roles: Roles) -> pa.DataType:
    notation, is_key = batch.notation_of(name), is_among(name, roles.key)
    is_sequence = is_among(name, _sequences(roles))
    if notation is Notation.TYPED and is_text(column.type) and not is_sequence:
        return pa.string()
    values = without_wrappers(one_chunk(column)) if is_key or is_sequence else one_chunk(column)
    if notation is Notation.CSV and pa.types.is_union(values.type):  # Its text may be spelled.
        members = (pa.chunked_array([values.field(n)]) for n in range(values.type.num_fields))
        return common_type([_infer(name, member, batch, roles) for member in members])
    if notation is Notation.CSV and is_text(values.type):
        # A spreadsheet's last row may add up the others. Without a say in the type, it is rejected.
        if is_key and len(values) > 1 and _TOTAL.fullmatch(values[-1].as_py() or ""):
            values = values[:-1]
        # What a spreadsheet has left of a long number has no say either, and so is rejected.
        if is_key and pc.any(pc.match_substring(values, "E+")).as_py():
            values = values.filter(pc.invert(matches(values, r"\d([.,]\d+)?E\+\d\d")))
            if not len(values):
                return pa.int64()
        values = respell_new_column(values, batch.locale, is_key=is_key)
    if is_sequence:
        kind = infer_sequence_type(name, values, notation)
        # A snapshot's rows may have no sequence, and the index needs its type all the same.
        return pa.int64() if kind == pa.null() and batch.snapshots is not None else kind
    kind = infer_type(name, values, notation, is_key=is_key)
    # A key or a partition value of NA is more likely Namibia than nothing.
    says_only_null = (
        pa.types.is_null(kind) and is_text(values.type) and values.null_count < len(values)
    )
    return pa.string() if says_only_null and roles.is_fixed(name) else kind
