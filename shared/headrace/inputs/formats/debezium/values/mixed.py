"""Columns whose values may be of several types, and so may be unions."""

from collections import defaultdict
from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.inputs.values.arrays import Integers, Mask, groups_of, to_indices, to_mask
from headrace.inputs.values.python_values import unite

# Some rows of a column, and their values.
Member = tuple[Integers, pa.Array]


def members_of(values: pa.Array) -> list[Member]:
    if not pa.types.is_union(values.type):
        return [(np.arange(len(values)), values)]
    # Arrow gives the codes and offsets of a slice as those of the whole array.
    values = values.take(np.arange(len(values)))
    offsets = np.asarray(values.offsets)
    return [
        (rows, values.field(code).take(offsets[rows]))
        for code, rows in groups_of(np.asarray(values.type_codes))
    ]


def assemble(pieces: Iterable[Member], length: int) -> pa.Array:
    """Make one column of pieces. It is null elsewhere, and a union only if its values differ."""
    by_type: dict[pa.DataType, list[Member]] = defaultdict(list)
    for rows, piece in pieces:
        for own, values in members_of(piece):
            if values.null_count < len(values):
                by_type[values.type].append((rows if values is piece else rows[own], values))
    members = [
        (np.concatenate([rows for rows, _ in alike]), pa.concat_arrays([v for _, v in alike]))
        if alike[1:]
        else alike[0]
        for alike in by_type.values()
    ]
    if not members:
        return pa.nulls(length)
    if len(members) == 1 and _is_everything(members[0][0], length):
        return members[0][1]
    source = np.full(length, -1)
    for rows, _ in members:
        source[rows] = np.arange(len(rows))
    if len(members) == 1:
        return members[0][1].take(to_indices(source))
    if len(unset := np.flatnonzero(source < 0)):
        members.append((unset, pa.nulls(len(unset))))
    # Arrow wants each member's values in the order of their rows.
    return unite([(np.sort(r), v.take(np.argsort(r))) for r, v in members], length)


def _is_everything(rows: Integers, length: int) -> bool:
    return len(rows) == length and bool((rows[1:] > rows[:-1]).all())


def pick(values: pa.Array, rows: Integers) -> pa.Array:
    """Take some values, with null for a negative row."""
    taken = values.take(to_indices(rows))
    is_plain = not pa.types.is_union(taken.type) and taken.null_count < len(taken)
    return taken if is_plain else assemble([(np.arange(len(rows)), taken)], len(rows))


def where(values: pa.Array, test: Callable[[pa.Array], Mask]) -> Mask:
    """Apply a test to the values of each type."""
    if not pa.types.is_union(values.type):
        return test(values)
    found = np.zeros(len(values), np.bool_)
    for rows, member in members_of(values):
        found[rows] = test(member)
    return found


def are_present(values: pa.Array) -> Mask:
    """Mark the values that are not null. NaN is present."""
    return where(values, lambda member: to_mask(member.is_valid()))


def is_one_of(values: pa.Array, texts: Iterable[str]) -> Mask:
    wanted = pa.array(list(texts), pa.string())

    def test(member: pa.Array) -> Mask:
        if member.type != pa.string():
            return np.zeros(len(member), np.bool_)
        return to_mask(pc.is_in(member, wanted))

    return where(values, test)


def as_text(values: pa.Array) -> pa.Array:
    """Spell the values that are neither nested nor bytes. The others become null."""
    spelled = [
        (rows, member.cast(pa.string()))
        for rows, member in members_of(values)
        if not (pa.types.is_nested(member.type) or pa.types.is_binary(member.type))
    ]
    return assemble(spelled, len(values)).cast(pa.string())
