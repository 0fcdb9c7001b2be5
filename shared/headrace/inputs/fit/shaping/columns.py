"""Taking a column apart by the types of its cells, and putting one together from parts."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.inputs.batch import Notation
from headrace.inputs.fit.casting import cast_column
from headrace.inputs.values.arrays import Integers, Mask, groups_of, one_chunk, to_indices
from headrace.inputs.values.plain_arrays import simplify, union_positions, without_wrappers
from headrace.inputs.values.python_values import unite


class Part(NamedTuple):
    """Some cells of one type, with their rows in ascending order."""

    rows: Integers
    values: pa.Array


def parts_of(column: pa.Array | pa.ChunkedArray, only: Mask | None = None) -> Iterator[Part]:
    values = simplify(one_chunk(column))
    rows: Integers = np.arange(len(values))
    if only is not None and not only.all():
        values = values.take(rows := np.flatnonzero(only))
    if not pa.types.is_union(values.type):
        yield Part(rows, values)
        return
    members = [values.field(code) for code in range(values.type.num_fields)]
    ends, positions = np.cumsum([len(member) for member in members]), union_positions(values)
    for code, own in groups_of(ends.searchsorted(positions, "right")):
        member = members[code].take(positions[own] - ends[code] + len(members[code]))
        yield from (Part(rows[own][part.rows], part.values) for part in parts_of(member))


def joined(parts: Iterable[Part], length: int) -> pa.Array:
    """Make a column that is null in the rows of no part, and a union if their types differ."""
    by_type: dict[pa.DataType, list[Part]] = {}
    for part in parts:
        if part.values.null_count < len(part.values):
            by_type.setdefault(part.values.type, []).append(part)
    members = [
        (np.concatenate([p.rows for p in alike]), pa.concat_arrays([p.values for p in alike]))
        if alike[1:]
        else alike[0]
        for alike in by_type.values()
    ]
    if not members:
        return pa.nulls(length)
    if (
        len(members) == 1
        and len(members[0][0]) == length
        and len(next(iter(by_type.values()))) == 1
    ):
        return members[0][1]
    # The first member takes the nulls. Arrow wants each member's cells in their rows' order.
    is_first = np.ones(length, np.bool_)
    for rows, _ in members[1:]:
        is_first[rows] = False
    ordered = []
    for number, (rows, values) in enumerate(members):
        source = np.full(length, -1)
        source[rows] = np.arange(len(rows))
        own = np.flatnonzero(source >= 0 if number else is_first)
        ordered.append((own, values.take(to_indices(source[own]))))
    return unite(ordered, length)


def text_of(values: pa.Array) -> pa.Array:
    """Spell values as a text file most plainly would. What has no spelling becomes null."""
    values = simplify(without_wrappers(values))
    kind = values.type
    if pa.types.is_timestamp(kind):
        text = values.cast(pa.timestamp(kind.unit)).cast(pa.string())
        text = pc.replace_substring(_without_last_zeros(text), " ", "T")
        return pc.binary_join_element_wise(text, "Z", "") if kind.tz else text
    if pa.types.is_decimal(kind):
        text = values.cast(pa.string())
        if pc.any(pc.match_substring(text, "E")).as_py():  # Arrow's way with the very small.
            text = pa.array([None if v is None else format(v, "f") for v in values.to_pylist()])
        return _without_last_zeros(text)
    text, _ = cast_column(pa.chunked_array([values]), pa.string(), Notation.TYPED, declared=False)
    return one_chunk(text)


def _without_last_zeros(text: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(text, r"\.0*$|(\.\d*[1-9])0*$", r"\1")
