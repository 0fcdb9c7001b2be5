"""The leaves of a column: its places that hold plain values, inside any structs, lists and maps."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from headrace.inputs.roles import is_among
from headrace.inputs.values.arrays import children_of
from headrace.inputs.values.kinds import is_sequence
from headrace.inputs.values.names import FieldPath
from headrace.inputs.values.plain_arrays import map_entries, simplify
from headrace.inputs.values.python_values import UNCONVERTIBLE

ELEMENT, VALUE = "element", "value"  # Delta's steps into a list and into a map.


class Leaf(NamedTuple):
    """One place in a column that holds plain values."""

    path: FieldPath  # From the column's name on.
    fields: FieldPath  # The same, without the steps into lists and maps that lead to a struct.
    type: pa.DataType
    values: Sequence[pa.Array]  # What some input has there, of whatever types.

    def is_named_in(self, names: Sequence[str]) -> bool:
        return is_among(".".join(self.path), names) or is_among(".".join(self.fields), names)


def leaves_of(column: pa.Field, values: pa.Array | None = None) -> Iterator[Leaf]:
    """Values that have another shape than the column are left out. A map's keys are no leaf."""
    given = [] if values is None else [values]
    return _leaves(Leaf((column.name,), (column.name,), column.type, given))


def _leaves(at: Leaf) -> Iterator[Leaf]:
    kind, given = at.type, [plain for values in at.values for plain in _members(values)]
    if pa.types.is_struct(kind):
        structs = [values for values in given if pa.types.is_struct(values.type)]
        children = [pair for s in structs for pair in zip(s.type, children_of(s), strict=True)]
        by_name: dict[str, list[pa.Array]] = {}
        for field, child in children:
            by_name.setdefault(field.name.lower(), []).append(child)
        for field in kind:
            own = by_name.get(field.name.lower(), [])
            yield from _leaves(
                Leaf((*at.path, field.name), (*at.fields, field.name), field.type, own)
            )
    elif pa.types.is_map(kind):
        entries = (map_entries(values) for values in given if pa.types.is_map(values.type))
        items = [children_of(each.flatten())[1] for each in entries]
        yield from _leaves(_inside(at, VALUE, kind.item_type, items))
    elif pa.types.is_list(kind):
        elements = [values.flatten() for values in given if is_sequence(values.type)]
        yield from _leaves(_inside(at, ELEMENT, kind.value_type, elements))
    else:
        yield at._replace(values=given)


def _inside(at: Leaf, step: str, kind: pa.DataType, values: Sequence[pa.Array]) -> Leaf:
    fields = at.fields if pa.types.is_struct(kind) else (*at.fields, step)
    return Leaf((*at.path, step), fields, kind, values)


def _members(values: pa.Array) -> Iterator[pa.Array]:
    values = simplify(values)
    if pa.types.is_union(values.type):
        for code in range(values.type.num_fields):
            yield from _members(values.field(code))
    elif values.type != UNCONVERTIBLE and values.null_count < len(values):
        yield values


def with_type_at(kind: pa.DataType, steps: FieldPath, new: pa.DataType) -> pa.DataType:
    """Return a type with another at the end of some steps. A struct gains a field that it lacks."""
    if not steps:
        return new
    if pa.types.is_map(kind):
        return pa.map_(kind.key_type, with_type_at(kind.item_type, steps[1:], new))
    if pa.types.is_list(kind):
        return pa.list_(kind.value_field.with_type(with_type_at(kind.value_type, steps[1:], new)))
    fields = {field.name: field for field in kind}
    field = fields.get(steps[0], pa.field(steps[0], new))
    fields[steps[0]] = field.with_type(with_type_at(field.type, steps[1:], new))
    return pa.struct(list(fields.values()))


def find_path(schema: pa.Schema, name: str) -> FieldPath | None:
    """Return the place that a dotted name stands for, which may be a struct's new field."""
    for column in schema:
        if column.name.lower() == name.lower():
            return (column.name,)
    leaves = [leaf for column in schema for leaf in leaves_of(column)]
    for leaf in leaves:
        if leaf.is_named_in([name]):
            return leaf.path
    parent, _, new = name.rpartition(".")
    for leaf in leaves:
        for path in _structs_above(schema, leaf.path):
            short = [step for n, step in enumerate(path) if not _is_step_in(schema, path, n)]
            if is_among(parent, [".".join(path), ".".join(short)]):
                known = {field.name.lower(): field.name for field in type_at(schema, path)}
                return (*path, known.get(new.lower(), new))
    return None


def type_at(schema: pa.Schema, path: FieldPath) -> pa.DataType:
    kind = pa.struct(list(schema))
    for step in path:
        if pa.types.is_struct(kind):
            kind = kind.field(step).type
        else:
            kind = kind.item_type if pa.types.is_map(kind) else kind.value_type
    return kind


def _structs_above(schema: pa.Schema, path: FieldPath) -> Iterator[FieldPath]:
    above = (path[:length] for length in range(1, len(path)))
    return (each for each in above if pa.types.is_struct(type_at(schema, each)))


def _is_step_in(schema: pa.Schema, path: FieldPath, position: int) -> bool:
    return not pa.types.is_struct(type_at(schema, path[:position]))
