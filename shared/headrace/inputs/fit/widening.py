"""How an inferred type changes when later values need it to."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from headrace.delta.schema import TIMESTAMP, TIMESTAMP_NTZ
from headrace.inputs.batch import Batch, Notation
from headrace.inputs.fit.casting import cast_column
from headrace.inputs.fit.leaves import Leaf, leaves_of, with_type_at
from headrace.inputs.learned import Learned
from headrace.inputs.roles import Roles, is_among
from headrace.inputs.values.kinds import is_text
from headrace.inputs.values.plain_arrays import has_value
from headrace.inputs.values.spellings import respell
from headrace.inputs.values.text_values import without_null_spellings

types = pa.types

# Each widening rewrites the table, so a decimal takes all 38 digits, and gains places in steps.
_SCALES = (0, 2, 4, 6, 9, 12, 15, 18, 20, 24, 28, 32)


def wider_type(
    batch: Batch, name: str, column: pa.Field, cells: pa.Array, roles: Roles
) -> pa.DataType:
    """Return the type that takes most of a batch's values for a column, which may be its own."""
    kind = column.type
    if is_among(name, roles.types):
        return kind
    for leaf in leaves_of(column, cells):
        if leaf.is_named_in(list(roles.types)) or not [*_candidates(leaf, batch, roles)]:
            continue
        if batch.notation_of(name) is Notation.CSV:
            leaf = leaf._replace(values=[_respelled(batch, leaf, text) for text in leaf.values])
        is_key = is_among(name, roles.key)
        leaf = leaf._replace(
            values=[m for v in leaf.values if len(m := _misfits(v, leaf.type, is_key))]
        )
        best, most = leaf.type, 0
        for candidate in _candidates(leaf, batch, roles) if leaf.values else ():
            taken = sum(_count_taken(values, candidate, is_key) for values in leaf.values)
            if taken > most:
                best, most = candidate, taken
        kind = with_type_at(kind, leaf.path[1:], best)
    return kind


def _candidates(leaf: Leaf, batch: Batch, roles: Roles) -> Iterator[pa.DataType]:
    """Yield the types that a leaf may widen to, the closest first.

    Keys stay exact. The log spells partition values, so they keep their spelling.
    """
    kind, name = leaf.type, leaf.path[0]
    is_key, is_partition = is_among(name, roles.key), is_among(name, roles.partition_by)
    has_floats = any(types.is_floating(values.type) for values in leaf.values)
    has_decimals = any(types.is_decimal(values.type) for values in leaf.values)
    if types.is_integer(kind):
        yield pa.int64()
        takes_fractions = not (is_key or is_partition)
        if takes_fractions and has_floats:
            yield pa.float64()
        yield pa.decimal128(38, 0)
        if takes_fractions and has_decimals:
            yield from (pa.decimal128(38, scale) for scale in _SCALES if 0 < scale <= 18)
        if takes_fractions:
            yield pa.float64()
    elif types.is_decimal(kind):
        yield pa.decimal128(38, kind.scale)
        scales = () if is_partition else _SCALES
        yield from (pa.decimal128(38, scale) for scale in scales if scale > kind.scale)
    elif kind == pa.float32() and not is_key:
        yield pa.float64()
    elif types.is_date(kind) and not is_partition:
        yield from (TIMESTAMP_NTZ, TIMESTAMP)
    elif kind == TIMESTAMP_NTZ and not is_partition:
        yield TIMESTAMP
    # A source's own schema may say that a column has become text.
    is_text_now = len(leaf.path) == 1 and batch.types.get(name) == pa.string()
    if is_text_now and kind != pa.string() and not roles.is_fixed(name):
        yield pa.string()


def assumes_a_zone(column: pa.Field, wider: pa.DataType) -> bool:
    """Only the user can say that stored times without a zone are in UTC."""
    pairs = zip(leaves_of(column), leaves_of(column.with_type(wider)), strict=True)
    return any((old.type, new.type) == (TIMESTAMP_NTZ, TIMESTAMP) for old, new in pairs)


def _respelled(batch: Batch, leaf: Leaf, values: pa.Array) -> pa.Array:
    if not is_text(values.type):
        return values
    return respell(without_null_spellings(values), leaf.type, batch.locale)


def _cast(values: pa.Array, kind: pa.DataType, is_key: bool) -> tuple[pa.Array, pa.Array]:
    converted, misfits = cast_column(
        pa.chunked_array([values]),
        kind,
        Notation.JSON,
        declared=False,
        rounded=None if is_key else set(),
    )
    return converted, values[:0] if misfits is None else values.filter(misfits)


def _misfits(values: pa.Array, kind: pa.DataType, is_key: bool) -> pa.Array:
    return _cast(values, kind, is_key)[1]


def _count_taken(values: pa.Array, kind: pa.DataType, is_key: bool) -> int:
    """A cell that says `inf` or `NaN` among whole numbers is more likely a fault than a number."""
    converted, _ = _cast(values, kind, is_key)
    taken = pc.is_finite(converted) if types.is_floating(kind) else converted.is_valid()
    return int(pc.sum(taken).as_py() or 0)


def changed_columns(stored: pa.Schema, wanted: pa.Schema) -> list[pa.Field]:
    """Return the wanted columns in which a type that data files hold is another one."""
    if stored == wanted:
        return []
    changed = []
    for old in (column for column in stored if column.name in wanted.names):
        if (new := wanted.field(old.name)).type != old.type and old.type != pa.null():
            kinds = {leaf.path: leaf.type for leaf in leaves_of(new)}
            held = (leaf for leaf in leaves_of(old) if leaf.type != pa.null())
            if any(kinds.get(leaf.path) != leaf.type for leaf in held):
                changed.append(new)
    return changed


def learn_valueless(
    roles: Roles, before: pa.Schema, rows: pa.Table, said: Sequence[str]
) -> Learned:
    """Note which inferred types still wait for a first value. `said` have a source's own types."""
    waiting = set(roles.learned.valueless)
    if not waiting and rows.schema == before:
        return roles.learned
    names, declared = {path[0] for path in waiting}, list(roles.types)
    for column, values in zip(rows.schema, rows.columns, strict=True):
        position = before.get_field_index(column.name)
        old = before[position] if position >= 0 else pa.field(column.name, pa.null())
        if column.type == pa.null() or (old == column and column.name not in names):
            continue
        typed = {leaf.path for leaf in leaves_of(old) if leaf.type != pa.null()} - waiting
        waiting = {path for path in waiting if path[0] != column.name}
        if not is_among(column.name, [*declared, *said, *roles.key, *roles.partition_by]):
            found = [[*leaves_of(column, chunk)] for chunk in values.chunks]
            waiting.update(
                leaf.path
                for leaf, *others in zip(*found, strict=True)
                if leaf.path not in typed
                and not any(has_value(v) for each in (leaf, *others) for v in each.values)
            )
    return replace(roles.learned, valueless=tuple(sorted(waiting)))
