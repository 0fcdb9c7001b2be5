"""Declaring how a table merges, and the combinations that make no sense."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from headrace.declaration import DeclaredMerging
from headrace.errors import InvalidInput, InvalidUsage, did_you_mean
from headrace.inputs.merging import FUNCTIONS, PERIOD, Merging
from headrace.inputs.roles import check_merged_types, is_among
from headrace.table.core.definition import Definition, by_column, column_names


def with_merging(definition: Definition, given: DeclaredMerging) -> Definition:
    """Return a new table's definition with its merge rules, or raise for a mistake in them."""
    definition = replace(definition, merging=parse_merging(given))
    check_merging(definition)
    return definition


def check_merging(definition: Definition) -> None:
    if reason := next(_conflicts(definition), None):
        raise InvalidUsage(reason)
    try:
        check_merged_types(definition.roles.types, definition.merging)
    except InvalidInput as error:
        raise InvalidUsage(str(error)) from None


def merging_differences(stored: Merging, wanted: Merging) -> Iterator[tuple[str, Any, Any]]:
    """Yield each keyword in which the two differ, with its stored and its wanted value."""
    for name in ("scd2", "scd2_ignore", "aggregate", "sequence_groups"):
        values = getattr(stored, name), getattr(wanted, name)
        if _plain(values[0]) != _plain(values[1]):
            yield name, *values


def flag_differences(stored: Merging, given: DeclaredMerging) -> Iterator[tuple[str, str]]:
    """Yield each flag that was given otherwise than the table has it, with the table's value."""
    for name, value, _ in merging_differences(stored, parse_merging(given)):
        if getattr(given, name) is not None:
            yield "--" + name.replace("_", "-").replace("groups", "group"), _spelled(value)


def parse_merging(given: DeclaredMerging) -> Merging:
    if not isinstance(given.scd2, bool | None):
        raise InvalidUsage(f"scd2 must be True or False, not {given.scd2!r}.")
    aggregate = by_column("aggregate", given.aggregate, '{"clicks": "sum"}')
    groups = by_column("sequence_groups", given.sequence_groups, '{"crm_at": ["name"]}')
    functions = {name: str(function).strip().lower() for name, function in aggregate.items()}
    for name, function in functions.items():
        if function not in FUNCTIONS:
            fix = did_you_mean(function, FUNCTIONS) or f"use one of {', '.join(FUNCTIONS)}."
            raise InvalidUsage(f"There is no function {aggregate[name]!r} for {name!r}; {fix}")
    return Merging(
        scd2=bool(given.scd2),
        scd2_ignore=column_names("scd2_ignore", given.scd2_ignore),
        aggregate=functions,
        sequence_groups={
            name: column_names(f"The sequence group of {name!r}", columns)
            for name, columns in groups.items()
        },
    )


def _conflicts(definition: Definition) -> Iterator[str]:
    merging, shaping = definition.merging, definition.shaping
    if merging.scd2_ignore and not merging.scd2:
        yield "scd2_ignore says which changes start no new version, so it needs scd2."
    if merging.scd2 and merging.aggregate:
        yield (
            "A table cannot have both scd2 and aggregate: a late record would change the total in "
            "every later version. Keep the totals in one table, and feed a history from it."
        )
    if merging.scd2 and merging.sequence_groups:
        yield (
            "A table cannot have both scd2 and sequence groups: a history needs one order for the "
            "whole row. Join the feeds in one table, and feed a history from it."
        )
    named = [*definition.key, *definition.sequence, *definition.partition_by, *definition.types]
    named += [*merging.scd2_ignore, *shaping.derive, *shaping.rename.values()]
    for name in (name for name in named if merging.scd2 and is_among(name, PERIOD)):
        yield f"A table with scd2 fills in {name} by itself, so it can have no role or declaration."
    for name in (name for name, columns in merging.sequence_groups.items() if not columns):
        yield f"The sequence group of {name!r} has no columns; name those that follow it."
    for name in (n for n in merging.aggregated("sum") if is_among(n, definition.partition_by)):
        yield f"Column {name!r} is a sum, so as a partition its row would move with every record."

    roles = [(name, "in the key") for name in definition.key]
    roles += [(name, "in the sequence") for name in definition.sequence]
    roles += [(name, "aggregated") for name in merging.aggregate]
    for sequence, columns in merging.sequence_groups.items():
        roles += [(sequence, "the sequence of a group")]
        roles += [(name, f"in the group of {sequence!r}") for name in columns]
    ignored = (name for name in merging.scd2_ignore if not is_among(name, definition.sequence))
    roles += [(name, "ignored by scd2") for name in ignored]
    seen: dict[str, str] = {}
    for name, role in roles:
        if name.lower() in seen:
            yield (
                f"Column {name!r} cannot be both {seen[name.lower()]} and {role}, because each "
                "decides its value in another way; derive a copy of it for one of the two."
            )
        seen[name.lower()] = role


def _plain(value: Any) -> Any:
    """Neither the case of a column's name nor the order of columns makes a difference."""
    if isinstance(value, Mapping):
        return {name.lower(): _plain(item) for name, item in value.items()}
    return {name.lower() for name in value} if isinstance(value, list) else value


def _spelled(value: Any) -> str:
    if isinstance(value, Mapping):
        return " ".join(f"{name}={_spelled(item)}" for name, item in value.items())
    return ",".join(value) if isinstance(value, list) else str(value or "")
