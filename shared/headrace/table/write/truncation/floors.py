"""Floors: the sequence of each stripe's last truncate, below which every record is stale.

A floor does for all of a stripe's keys what a tombstone does for one, and it never expires. It is
kept as text, so it outlives a change of the sequence's type, and can come before there is one.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.delta.schema import type_name
from headrace.errors import InvalidInput
from headrace.inputs.batch import Notation
from headrace.inputs.fit.casting import cast_column
from headrace.inputs.fit.fitting import Changes
from headrace.inputs.roles import is_among
from headrace.inputs.truncates import truncating_batch
from headrace.inputs.values.arrays import Integers, Mask, one_chunk, to_mask
from headrace.table.core.definition import Definition, select_named, stored_names
from headrace.table.core.keys.hashing import Grouped
from headrace.table.core.state import Floor
from headrace.table.core.view import TableView
from headrace.table.merge.effects import STALE
from headrace.table.merge.ordering import is_open_text, sort_keys


class Order(NamedTuple):
    """How some sequences compare with a truncate's. A null is neither before it nor equal."""

    is_before: Mask
    is_equal: Mask
    is_null: Mask


def floor_of(view: TableView, given: pa.Table, notation: Notation) -> Floor:
    """Return a truncate's sequence as it is stored, or raise if it is not one of this table's."""
    wanted, schema = view.definition.sequence, view.snapshot.schema
    names = given.column_names
    if not wanted:
        raise InvalidInput("The table has no sequence, so truncate it without one.")
    if names == [""] and len(wanted) == 1:
        names = wanted
    if sorted(map(str.lower, names)) != sorted(map(str.lower, wanted)):
        example = ", ".join(f"{name!r}: ..." for name in wanted)
        raise InvalidInput(f"Give the truncate the table's sequence, as in sequence={{{example}}}.")
    given, texts = given.rename_columns(names), []
    types = {name.lower(): kind for name, kind in view.definition.roles.types.items()}
    types |= {column.name.lower(): column.type for column in schema if column.type != pa.null()}
    for name in stored_names(wanted, names):
        kind = types.get(name.lower(), given[name].type)
        declared = is_among(name, view.definition.types)
        values, _ = cast_column(given[name], kind, notation, declared=declared, rounded=set())
        if values.null_count or pa.types.is_nested(kind):
            fix = "" if given[name].null_count else f", of type {type_name(kind)}"
            raise InvalidInput(f"The truncate needs a value for the sequence {name!r}{fix}.")
        texts.append(
            values[0].as_py().hex() if kind == pa.binary() else values.cast(pa.string())[0].as_py()
        )
    return tuple(texts)


def given_floor(view: TableView, sequence: object) -> Floor:
    """As `floor_of`, for a user's value, or dict by column."""
    return floor_of(view, truncating_batch(sequence).rows, Notation.CSV)


def typed(floor: Floor, schema: pa.Schema) -> pa.Table:
    """Return a floor as one row of the sequence's columns."""
    columns = [
        pa.array([bytes.fromhex(text)])
        if column.type == pa.binary()
        else cast_column(pa.chunked_array([[text]]), column.type, Notation.CSV, declared=True)[0]
        for text, column in zip(floor, schema, strict=True)
    ]
    return pa.table(columns, names=schema.names)


def compare(definition: Definition, sequences: pa.Table, floor: Floor) -> Order:
    """Compare rows that have only the sequence's columns with a floor."""
    count = len(sequences)
    is_before, is_equal = np.zeros(count, np.bool_), np.ones(count, np.bool_)
    is_null = is_before.copy()
    limits = typed(floor, sequences.schema)
    for name, column in zip(sequences.column_names, sequences.columns, strict=True):
        is_null |= to_mask(column.is_null())
        if column.null_count == count:
            is_equal[:] = False
            continue
        pairs = [(column, limits[name][0])]
        if is_open_text(definition, name, column.type):
            # Each value is judged beside the floor alone, as a key's values are among themselves.
            both = pa.concat_arrays([one_chunk(column), pa.repeat(limits[name][0], count)])
            keys = sort_keys(name, both, np.tile(np.arange(count), 2))
            pairs = [(key[:count], key[count:]) for key in keys]
        for ours, limit in pairs:
            is_before |= is_equal & to_mask(pc.less(ours, limit))
            is_equal &= to_mask(pc.equal(ours, limit))
    return Order(is_before, is_equal, is_null)


def compare_floors(view: TableView, floor: Floor, other: Floor) -> Order:
    """Until the sequence has its types, the two are compared as text that nobody declared."""
    definition, schema = view.definition, view.snapshot.schema
    columns = pa.schema(dict.fromkeys(definition.sequence, pa.string()))
    if schema:
        columns = view.columns(definition.sequence)
    return compare(definition, typed(floor, columns), other)


def stripes_by_floor(view: TableView, stripes: Iterable[int]) -> dict[Floor, list[int]]:
    alike = defaultdict(list)
    for stripe in stripes:
        alike[view.state.shard(stripe).floor].append(stripe)
    return alike


def are_below_floors(view: TableView, changes: Changes, grouped: Grouped) -> Mask | None:
    """Mark the records from before a truncate that has been applied. None means that none is."""
    definition, floors = view.definition, view.state.floors
    if not floors:
        return None
    sequences = select_named(changes.rows, definition.sequence)
    stripe = definition.sharding.stripes_of(grouped.keys)[grouped.key_of_records()]
    is_below = np.zeros(len(stripe), np.bool_)
    for floor, stripes in stripes_by_floor(view, floors).items():
        if (is_theirs := np.isin(stripe, stripes)).any():
            is_below |= is_theirs & compare(definition, sequences, floor).is_before
    return is_below if is_below.any() else None


class Remainder(NamedTuple):
    """A write without its records below the floors. No rule sees those, so no sum counts them."""

    changes: Changes
    grouped: Grouped
    is_kept: Mask

    @classmethod
    def of(cls, changes: Changes, grouped: Grouped, is_kept: Mask) -> "Remainder":
        stays = is_kept[grouped.record]
        keys, key = np.unique(grouped.key[stays], return_inverse=True)
        return cls(
            replace(changes.with_marks_of(is_kept), rows=changes.rows.filter(is_kept)),
            Grouped(grouped.keys[keys], (np.cumsum(is_kept) - 1)[grouped.record[stays]], key),
            is_kept,
        )

    def all_effects(self, effects: Integers) -> Integers:
        every = np.full(len(self.is_kept), STALE, effects.dtype)
        every[self.is_kept] = effects
        return every
