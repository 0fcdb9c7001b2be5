"""Opening a table that agrees with a declaration, or defining a new one from it."""

import shlex
from collections.abc import Mapping
from typing import Any

from headrace.declaration import Declaration
from headrace.delta.log_listing import LOG
from headrace.delta.schema import type_name, type_to_json
from headrace.errors import InvalidUsage, TableExists, TableNotFound
from headrace.inputs.fit.inference import parse_type
from headrace.options import LANDING_OPTIONS, parse_options
from headrace.storage.storage import Storage
from headrace.table.admin.altering import set_options
from headrace.table.core.definition import Definition, column_names
from headrace.table.core.view import TableView


def open_or_define(
    table: str | Storage, flags: Declaration, *, sets_any_option: bool = False
) -> tuple[TableView, bool]:
    """Return the table, and whether it is new. Nothing is stored until `save`."""
    options = parse_options(flags.options)
    types = {name: parse_type(kind) for name, kind in flags.types.items()}
    storage = table if isinstance(table, Storage) else Storage(table)
    try:
        view = TableView.open(storage)
    except TableNotFound:
        if storage.names(LOG):
            raise
        if flags.key is None:
            location = table if isinstance(table, str) else storage.location
            raise InvalidUsage(
                f"There is no Headrace table at {location}; to create one, name its key with --key."
            ) from None
        definition = Definition(
            key=column_names("--key", flags.key),
            sequence=column_names("--sequence", flags.sequence),
            partition_by=column_names("--partition-by", flags.partition_by),
            shards=1 if flags.shards is None else flags.shards,
            deletion_vectors=flags.deletion_vectors is not False,
            types={name: type_to_json(kind) for name, kind in types.items()},
            options=options,
        )
        return TableView(storage, definition), True
    view.catch_up()
    _check_agreement(view, flags, types, {} if sets_any_option else options)
    view.propose_options(options)
    return view, False


def save(view: TableView, flags: Declaration, *, is_new: bool) -> TableView:
    """Store changed options, or a new table, unless another command has just created it."""
    if not is_new:
        if view.options != view.definition.parsed_options:
            set_options(view, parse_options(flags.options))
        view.propose_options({})
        return view
    try:
        view.definition.create(view.storage)
    except TableExists:
        view, is_new = open_or_define(view.storage, flags)
        if is_new:
            raise
        return save(view, flags, is_new=False)
    return view


def _check_agreement(
    view: TableView, flags: Declaration, types: Mapping[str, Any], options: Mapping[str, Any]
) -> None:
    definition = view.definition

    def refuse(flag: str, stored: object) -> InvalidUsage:
        has = f"with {flag} {shlex.quote(str(stored))}" if stored else f"without that {flag}"
        return InvalidUsage(
            f"Table {view.storage.location} was created {has}; leave the flag out, or use a "
            "new table."
        )

    for flag, given, stored in [
        ("--key", flags.key, definition.key),
        ("--sequence", flags.sequence, definition.sequence),
        ("--partition-by", flags.partition_by, definition.partition_by),
    ]:
        if given is not None and list(map(str.lower, given)) != list(map(str.lower, stored)):
            raise refuse(flag, ",".join(stored))
    if flags.shards not in (None, definition.shards):
        raise refuse("--shards", definition.shards)
    if flags.deletion_vectors not in (None, definition.deletion_vectors):
        raise refuse("deletion_vectors", str(definition.deletion_vectors).lower())
    known = {field.name.lower(): field.type for field in view.snapshot.schema}
    known |= {name.lower(): kind for name, kind in definition.roles.types.items()}
    for name, kind in types.items():
        if (found := known.get(name.lower())) is None:
            raise refuse("--type", None)
        if found != kind:
            raise InvalidUsage(
                f"Column {name!r} of {view.storage.location} is {type_name(found)} already; "
                "leave --type out, or use a new table."
            )
    for name, value in options.items():
        if name not in LANDING_OPTIONS and (current := getattr(view.options, name)) != value:
            raise InvalidUsage(
                f"Table {view.storage.location} has {name}={current}; leave the flag out, or "
                "change it with 'headrace alter --set'."
            )
