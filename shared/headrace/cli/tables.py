"""Opening the table that a command names, or defining it from the flags."""

import shlex
from collections.abc import Mapping
from typing import Any

from headrace.cli.flags import TableFlags
from headrace.delta.log_listing import LOG
from headrace.delta.schema import type_name, type_to_json
from headrace.errors import InvalidUsage, TableExists, TableNotFound
from headrace.inputs.fit.inference import parse_type
from headrace.options import LANDING_OPTIONS, parse_options
from headrace.service.config import nearby_config
from headrace.storage.storage import Storage, resolve
from headrace.table.admin.altering import set_options
from headrace.table.core.definition import Definition, column_names
from headrace.table.core.view import TableStore


def open_table(location: str) -> TableStore:
    try:
        return TableStore.open(Storage(location))
    except TableNotFound as error:
        paths = {table.name: table.path for table in getattr(nearby_config(), "tables", ())}
        if paths.get(location, resolve(location)) == resolve(location):
            raise
        raise TableNotFound(
            f"{location!r} is a table's name in headrace.toml; give its path, {paths[location]}."
        ) from error


def open_or_define(
    location: str, flags: TableFlags, *, sets_any_option: bool = False
) -> tuple[TableStore, bool]:
    """Return the table, and whether it is new. Nothing is stored until `save`."""
    options = parse_options(flags.options)
    types = {name: parse_type(kind) for name, kind in flags.types.items()}
    try:
        store = TableStore.open(Storage(location))
    except TableNotFound:
        if Storage(location).names(LOG):
            raise
        if flags.key is None:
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
        return TableStore(Storage(location), definition), True
    store.catch_up()
    _check_agreement(store, flags, types, {} if sets_any_option else options)
    store.propose_options(options)
    return store, False


def save(store: TableStore, flags: TableFlags, *, is_new: bool) -> TableStore:
    """Store changed options, or a new table, unless another command has just created it."""
    if not is_new:
        if store.options != store.definition.parsed_options:
            set_options(store, parse_options(flags.options))
        store.propose_options({})
        return store
    try:
        store.definition.create(store.storage)
    except TableExists:
        store, is_new = open_or_define(store.storage.location, flags)
        if is_new:
            raise
        return save(store, flags, is_new=False)
    return store


def _check_agreement(
    store: TableStore, flags: TableFlags, types: Mapping[str, Any], options: Mapping[str, Any]
) -> None:
    definition = store.definition

    def refuse(flag: str, stored: object) -> InvalidUsage:
        has = f"with {flag} {shlex.quote(str(stored))}" if stored else f"without that {flag}"
        return InvalidUsage(
            f"Table {store.storage.location} was created {has}; leave the flag out, or use a "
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
    known = {field.name.lower(): field.type for field in store.snapshot.schema}
    known |= {name.lower(): kind for name, kind in definition.roles.types.items()}
    for name, kind in types.items():
        if (found := known.get(name.lower())) is None:
            raise refuse("--type", None)
        if found != kind:
            raise InvalidUsage(
                f"Column {name!r} of {store.storage.location} is {type_name(found)} already; "
                "leave --type out, or use a new table."
            )
    for name, value in options.items():
        if name not in LANDING_OPTIONS and (current := getattr(store.options, name)) != value:
            raise InvalidUsage(
                f"Table {store.storage.location} has {name}={current}; leave the flag out, or "
                "change it with 'headrace alter --set'."
            )
