"""Declarations that a table has outgrown, because it was altered or resharded since.

A file or a command that was right once stays good, so that a service can always start again.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from functools import reduce
from typing import Any, TypeVar

from headrace.declaration import Declaration, DeclaredMerging
from headrace.delta.column_mapping import is_mapped
from headrace.inputs.column_change import ColumnChange
from headrace.inputs.merging import Merging
from headrace.inputs.shaping import STEPS, Shaping
from headrace.options import parse_options
from headrace.table.admin.altering import known_types, parse_types
from headrace.table.admin.merging import merging_differences, parse_merging
from headrace.table.admin.shaping import changed_steps, check_syntax, with_steps
from headrace.table.core.columns.rules import (
    by_column_after,
    merging_after,
    roles_after,
    steps_after,
)
from headrace.table.core.definition import Definition
from headrace.table.core.view import TableView

Value = TypeVar("Value")

_ROLES = ("key", "sequence", "partition_by")


def up_to_date(view: TableView, flags: Declaration) -> Declaration:
    """Return a declaration as it would be written for the table today."""
    flags = replace(
        flags, shards=_shards(view, flags.shards), options=_options(view, flags.options)
    )
    if not view.definition.shaping.column_changes:
        return flags
    roles: dict[str, Any] = {role: _role(view, role, getattr(flags, role)) for role in _ROLES}
    given = with_steps(Shaping(), flags.shaping)
    steps = _changed(flags.shaping, given, _shaping(view, given))
    rules = parse_merging(flags.merging)
    merging = _changed(flags.merging, rules, _merging(view, rules))
    types = _types(view, flags.types, parse_types)
    return replace(flags, **roles, types=types, shaping=steps, merging=merging)


def definition_up_to_date(view: TableView, wanted: Definition) -> Definition:
    """As `up_to_date`, for the definition with which a program would create the table."""
    roles: dict[str, Any] = {role: _role(view, role, getattr(wanted, role)) for role in _ROLES}
    return replace(
        wanted,
        **roles,
        shards=_shards(view, wanted.shards) or 1,
        options=_options(view, wanted.options),
        types=_types(view, wanted.types, lambda types: replace(wanted, types=types).roles.types),
        shaping=_shaping(view, wanted.shaping),
        merging=_merging(view, wanted.merging),
    )


def edits_to_make(view: TableView, flags: Declaration) -> Iterator[str]:
    """Say what to write in a declaration's place, in the keys of `headrace.toml`."""
    today = up_to_date(view, flags)
    if today.shards != flags.shards:
        yield (
            f"The table has been resharded, and keeps its own number; write shards = "
            f"{today.shards}, or run 'headrace reshard TABLE --shards {flags.shards}'."
        )
    if today.options != flags.options:
        yield "The table has column mapping, and keeps it; take column_mapping out."
    parts = [(flags, today, [*_ROLES, "types"]), (flags.shaping, today.shaping, STEPS)]
    parts += [(flags.merging, today.merging, [rule.name for rule in fields(DeclaredMerging)])]
    edits = [
        f"{name} = {_as_toml(getattr(new, name))}"
        for old, new, names in parts
        for name in names
        if getattr(old, name) != getattr(new, name)
    ]
    if edits:
        yield f"Columns have been renamed or dropped; write {', and '.join(edits)}."


def _shards(view: TableView, declared: int | None) -> int | None:
    return view.definition.shards if declared and view.definition.reshards else declared


def _options(view: TableView, declared: dict[str, Any]) -> dict[str, Any]:
    if is_mapped(view.snapshot) and parse_options(declared).get("column_mapping") is False:
        return {name: value for name, value in declared.items() if name != "column_mapping"}
    return declared


def _role(view: TableView, role: str, declared: list[str] | None) -> list[str] | None:
    stored = [name.lower() for name in getattr(view.definition, role)]
    return declared and _latest(
        view, declared, roles_after, lambda names: [*map(str.lower, names)] == stored
    )


def _merging(view: TableView, declared: Merging) -> Merging:
    def agrees(rules: Merging) -> bool:
        differences = merging_differences(view.definition.merging, rules)
        return not any(getattr(declared, name) for name, *_ in differences)

    return _latest(view, declared, merging_after, agrees)


def _shaping(view: TableView, declared: Shaping) -> Shaping:
    stored, columns = view.definition.shaping, view.snapshot.schema.names
    check_syntax(declared)

    def latest(step: str) -> Any:
        found = _latest(
            view,
            declared,
            lambda shaping, change: steps_after(shaping, change, columns),
            lambda shaping: step not in changed_steps(stored, shaping),
        )
        return getattr(found, step)

    return replace(declared, **{step: latest(step) for step in STEPS})


def _types(
    view: TableView, declared: dict[str, Value], parse: Callable[[Any], Mapping[str, object]]
) -> dict[str, Value]:
    known, columns = known_types(view), view.snapshot.schema.names
    return _latest(
        view,
        declared,
        lambda types, change: by_column_after(types, change, columns),
        lambda types: all(known.get(n.lower()) == kind for n, kind in parse(types).items()),
    )


def _latest(
    view: TableView,
    declared: Value,
    after: Callable[[Value, ColumnChange], Value],
    agrees: Callable[[Value], bool],
) -> Value:
    """Take a value through the fewest last changes after which it agrees with the table.

    If there are none such it asks for something new, and is read as input would be.
    """
    changes: Sequence[ColumnChange] = view.definition.shaping.column_changes
    for first in range(len(changes), -1, -1):
        if agrees(found := reduce(after, changes[first:], declared)):
            return found
    former = view.definition.shaping.former
    renamed = {old: new for old, new in former.items() if new}
    return after(declared, ColumnChange(renamed=renamed, dropped=[*former.keys() - renamed]))


def _changed(declared: Value, before: Shaping | Merging, after: Shaping | Merging) -> Value:
    """Return what was declared, with the members that have changed since it was parsed."""
    given: Any = declared
    names = (each.name for each in fields(given))
    changed = {n: getattr(after, n) for n in names if getattr(after, n) != getattr(before, n)}
    result: Value = replace(given, **changed)
    return result


def _as_toml(value: object) -> str:
    if isinstance(value, Mapping):
        pairs = (f"{_as_toml(name)} = {_as_toml(item)}" for name, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    return json.dumps(value, ensure_ascii=False)
