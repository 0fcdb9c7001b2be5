"""Changing a table's column types, shaping and options, in commits that every writer follows."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from headrace.declaration import DeclaredShaping
from headrace.delta.protocol import CHANGE_DATA_FEED, is_active
from headrace.delta.schema import type_name, type_to_json
from headrace.errors import InvalidUsage
from headrace.inputs.fit.inference import parse_type, storable_type
from headrace.inputs.roles import is_among
from headrace.table.admin.merging import check_merging
from headrace.table.admin.shaping import reshaped
from headrace.table.core.definition import Definition
from headrace.table.core.transaction import Transaction, transact
from headrace.table.core.view import TableView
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


def alter(
    view: TableView,
    types: Mapping[str, pa.DataType],
    options: Mapping[str, Any],
    shaping: DeclaredShaping | None = None,
) -> None:
    """Change each type in turn, and then the shaping and the options. These two are parsed."""
    view.catch_up()
    view.definition.with_options(options)  # A mistake in them must come before any change.
    shaping, declared = shaping or DeclaredShaping(), {n: type_to_json(k) for n, k in types.items()}
    dropped = view.at_latest(lambda: _reshaped(view, shaping, declared)).shaping.drop
    unstored = [
        n for n in types if is_among(n, dropped) and not is_among(n, view.snapshot.schema.names)
    ]
    for name, kind in types.items():
        if name not in unstored:
            retype(view, name, kind)
    set_shaping(view, shaping, {name: declared[name] for name in unstored})
    set_options(view, options)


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
        definition, settings = view.definition.with_options(options), {}
        has_feed = is_active(view.snapshot, "changeDataFeed", CHANGE_DATA_FEED)
        if view.version is not None and options.get("change_data_feed", has_feed) != has_feed:
            settings[CHANGE_DATA_FEED] = str(not has_feed).lower()
        if settings or definition != view.definition:
            transaction.commit("SET TBLPROPERTIES", settings=settings, definition=definition)

    transact(view, attempt)
