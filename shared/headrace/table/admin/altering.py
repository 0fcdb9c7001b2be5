"""Changing a table's columns, shaping and options, in commits that every writer follows."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa

from headrace.declaration import DeclaredShaping
from headrace.delta.column_mapping import BY_NAME, MODE, is_mapped
from headrace.delta.protocol import CHANGE_DATA_FEED, is_active
from headrace.delta.schema import type_name, type_to_json
from headrace.errors import InvalidUsage
from headrace.inputs.column_change import ColumnChange
from headrace.inputs.fit.inference import parse_type, storable_type
from headrace.inputs.roles import is_among
from headrace.table.admin.columns.checking import checked
from headrace.table.admin.columns.renaming import AlterResult, preview, rename_and_drop
from headrace.table.admin.merging import check_merging
from headrace.table.admin.shaping import reshaped
from headrace.table.core.definition import Definition
from headrace.table.core.transaction import Transaction, transact
from headrace.table.core.view import TableView
from headrace.table.write.columns.rewriting import OnProgress
from headrace.table.write.retyping import retype


def parse_types(given: Mapping[str, str | pa.DataType]) -> dict[str, pa.DataType]:
    """Check the types that a user gave for columns, each as a name or as an Arrow type."""
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise InvalidUsage(f"types must be a dict of column names and types, not {given!r}.")
    parsed = {}
    for name, kind in given.items():
        if isinstance(kind, pa.DataType):
            kind = type_name(storable_type(name, kind))
        elif not isinstance(kind, str):
            raise InvalidUsage(
                f"The type of {name!r} must be a name such as 'long', or an Arrow type, "
                f"not {kind!r}."
            )
        parsed[name] = parse_type(kind)
    return parsed


def known_types(view: TableView) -> dict[str, pa.DataType]:
    """Return the types of a table's columns, present or only declared, by lower-case name."""
    known = {field.name.lower(): field.type for field in view.snapshot.schema}
    return known | {name.lower(): kind for name, kind in view.definition.roles.types.items()}


def alter(
    view: TableView,
    types: Mapping[str, pa.DataType],
    options: Mapping[str, Any],
    shaping: DeclaredShaping | None = None,
    columns: ColumnChange | None = None,
    *,
    dry_run: bool = False,
    on_progress: OnProgress | None = None,
) -> AlterResult:
    """Change each type in turn, the shaping, the options, and last the columns' names.

    The types and the options are parsed. A mistake is raised before any change.
    """
    shaping, declared = shaping or DeclaredShaping(), {n: type_to_json(k) for n, k in types.items()}
    asked = columns or ColumnChange()

    def check() -> tuple[Definition, ColumnChange]:
        _settings(view, options)
        definition = _reshaped(view, shaping, declared).with_options(options)
        for name in (name for name in types if not asked.after(name)):
            raise InvalidUsage(f"Column {name!r} is both given a type and dropped; choose one.")
        return definition, checked(view, definition, asked) if asked else asked

    definition, change = view.at_latest(check)
    notices = tuple(
        f"The input's {old!r} is a column of its own again, and is no longer stored as {new!r}."
        for old, new in view.definition.shaping.former.items()
        if new and old not in definition.shaping.former
    )
    if dry_run:
        view.check_writable()
        will_map = bool(options.get("column_mapping"))
        result = view.at_latest(lambda: preview(view, definition, change, will_map=will_map))
        return replace(result, notices=notices + result.notices)
    dropped = definition.shaping.drop
    unstored = [
        n for n in types if is_among(n, dropped) and not is_among(n, view.snapshot.schema.names)
    ]
    for name, kind in types.items():
        if name not in unstored:
            retype(view, name, kind, on_progress)
    set_shaping(view, shaping, {name: declared[name] for name in unstored})
    set_options(view, options)
    result = AlterResult(version=view.version)
    if change:
        result = rename_and_drop(view, lambda: asked, on_progress=on_progress)
    return replace(result, notices=notices + result.notices)


def set_shaping(
    view: TableView, given: DeclaredShaping, types: Mapping[str, Any] | None = None
) -> None:
    """`types` are those of dropped columns, by which only expressions go."""

    def attempt(transaction: Transaction) -> None:
        definition = _reshaped(view, given, types)
        if definition.to_json() != view.definition.to_json():
            transaction.commit("SET TBLPROPERTIES", definition=definition)

    if types or given != DeclaredShaping():
        transact(view, attempt)


def _reshaped(
    view: TableView, given: DeclaredShaping, types: Mapping[str, Any] | None
) -> Definition:
    definition = reshaped(view, given, types)
    if given != DeclaredShaping():
        check_merging(definition)
    return definition


def set_options(view: TableView, options: Mapping[str, Any]) -> None:
    """The options are parsed. Those that another process sets at the same time also hold."""

    def attempt(transaction: Transaction) -> None:
        definition, settings = view.definition.with_options(options), _settings(view, options)
        if settings or definition != view.definition:
            transaction.commit("SET TBLPROPERTIES", settings=settings, definition=definition)

    transact(view, attempt)


def _settings(view: TableView, options: Mapping[str, Any]) -> dict[str, str]:
    """Return the Delta settings that must change with some options."""
    settings: dict[str, str] = {}
    if view.version is None:
        return settings
    has_feed = is_active(view.snapshot, "changeDataFeed", CHANGE_DATA_FEED)
    if options.get("change_data_feed", has_feed) != has_feed:
        settings[CHANGE_DATA_FEED] = str(not has_feed).lower()
    has_mapping = is_mapped(view.snapshot)
    if options.get("column_mapping", has_mapping) != has_mapping:
        if has_mapping:
            raise InvalidUsage(
                "Column mapping cannot be turned off again; for a reader that lacks it, copy the "
                "rows into a new table."
            )
        settings[MODE] = BY_NAME
    return settings
