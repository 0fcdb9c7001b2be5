"""Creating a table from what a user declares, or opening the one that is there if it agrees."""

import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pyarrow as pa

from headrace.declaration import Declaration, DeclaredMerging, DeclaredShaping
from headrace.delta.log.listing import LOG
from headrace.delta.schema import type_name, type_to_json
from headrace.errors import InvalidUsage, TableExists, TableNotFound
from headrace.inputs.fit.inference import storable_type
from headrace.inputs.fit.periods import period_columns
from headrace.inputs.fit.shaping.hashing import check_key
from headrace.inputs.roles import check_columns, check_role_types, is_among
from headrace.inputs.values.names import check_new_names
from headrace.options import LANDING_OPTIONS, parse_options
from headrace.storage.storage import Storage
from headrace.table.admin.altering import known_types, parse_types, set_options, set_shaping
from headrace.table.admin.columns.outdated import definition_up_to_date, up_to_date
from headrace.table.admin.merging import (
    check_merging,
    flag_differences,
    merging_differences,
    with_merging,
)
from headrace.table.admin.shaping import (
    as_flags,
    changed_steps,
    check_shaping,
    describe_changes,
    reshaped,
    shaping_differences,
    with_shaping,
    with_steps,
)
from headrace.table.core.definition import Definition, column_names
from headrace.table.core.transaction import Transaction, transact
from headrace.table.core.view import TableView


class NeedsNewTable(InvalidUsage):
    """The declaration differs from the table in something that cannot be changed."""


def with_rules(
    definition: Definition, shaping: DeclaredShaping, merging: DeclaredMerging
) -> Definition:
    """Return a new table's definition with its shaping and its merge rules."""
    definition = with_shaping(with_merging(definition, merging), shaping)
    check_merging(definition)
    return definition


def create_table(
    storage: Storage, definition: Definition, schema: object = None, *, exist_ok: bool = False
) -> TableView:
    """Store a new table. With a `schema`, declare its types and commit its columns.

    With `exist_ok`, a table that is there already, or that wins a race, is opened if it agrees.
    """
    columns = _storable_schema(schema)
    types = {c.name: type_to_json(c.type) for c in columns if not pa.types.is_null(c.type)}
    definition = replace(definition, types=types)
    check_merging(definition)
    # A dropped column's type is declared for the expressions that read it.
    columns = pa.schema(c for c in columns if not is_among(c.name, definition.shaping.drop))
    if schema is not None:
        check_shaping(definition, columns)
        check_columns(columns.names, definition.roles, "The schema", first=True)
        check_role_types(columns, definition.roles)
        check_new_names(columns, partition_by=definition.partition_by)
    view = _open_if_alike(storage, definition) if exist_ok else None
    if view is None:
        view = TableView(storage, definition)
        try:
            definition.create(storage)
        except TableExists:
            if not exist_ok or (view := _open_if_alike(storage, definition)) is None:
                raise
    # Whoever declared the same columns may commit them: their creator may be slow, or have died.
    if schema is not None and view.definition.types == types:
        _commit_first_columns(view, columns)
    return view


def _storable_schema(schema: object) -> pa.Schema:
    try:
        fields = pa.schema([] if schema is None else schema)
    except (TypeError, ValueError) as error:
        raise InvalidUsage(f"schema must be an Arrow schema: {error}.") from error
    return pa.schema([(field.name, storable_type(field.name, field.type)) for field in fields])


def _commit_first_columns(view: TableView, columns: pa.Schema) -> None:
    def attempt(transaction: Transaction) -> None:
        if view.version is None:
            schema, definition = columns, view.definition
            if definition.merging.scd2:
                schema = pa.schema([*columns, *period_columns(columns, definition.sequence)])
            transaction.commit("CREATE TABLE", schema=schema)

    transact(view, attempt)


def _open_if_alike(storage: Storage, wanted: Definition) -> TableView | None:
    """Return None if there is no Headrace table, and raise if there is one that differs."""
    with suppress(TableNotFound):
        view = TableView.open(storage)
        view.catch_up()
        if differences := list(_differences(view, definition_up_to_date(view, wanted))):
            unused = " It has never had a row, so you can delete it. Its rejects go with it."
            raise TableExists(
                f"There is already a table at {storage.location}, and it has "
                f"{'; '.join(differences)}. Make the call agree with it, open it with Table.open, "
                f"or use a new path.{'' if view.snapshot.schema else unused}"
            )
        return view
    return None


def _differences(view: TableView, wanted: Definition) -> Iterator[str]:
    """Say what a table has in place of what is wanted, in the keywords of `Table.create`."""
    for role in ("key", "sequence", "partition_by"):
        stored, given = getattr(view.definition, role), getattr(wanted, role)
        if not _are_same_columns(stored, given):
            yield f"{role}={stored or None}, not {given or None}"
    for name in ("shards", "deletion_vectors"):
        if (stored := getattr(view.definition, name)) != (given := getattr(wanted, name)):
            yield f"{name}={stored}, not {given}"
    for name, stored, given in merging_differences(view.definition.merging, wanted.merging):
        yield f"{name}={stored or None}, not {given or None}"
    yield from shaping_differences(view.definition.shaping, wanted.shaping)
    known = known_types(view)
    for name, kind in wanted.roles.types.items():
        if (found := known.get(name.lower())) is None:
            yield f"no column {name!r}"
        elif found != kind:
            yield f"column {name!r} as {type_name(found)}, not {type_name(kind)}"
    for name, value in wanted.options.items():
        if (current := getattr(view.options, name)) != value:
            yield f"the option {name}={current!r}, not {value!r}"


def _are_same_columns(some: list[str], others: list[str]) -> bool:
    return list(map(str.lower, some)) == list(map(str.lower, others))


def open_or_define(
    table: str | Storage, flags: Declaration, *, sets_any_option: bool = False
) -> tuple[TableView, bool]:
    """Return the table, and whether it is new. Nothing is stored until `save`."""
    options = parse_options(flags.options)
    types = parse_types(flags.types)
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
        return TableView(storage, with_rules(definition, flags.shaping, flags.merging)), True
    view.catch_up()
    flags = up_to_date(view, flags)
    options, types = parse_options(flags.options), parse_types(flags.types)
    _check_agreement(view, flags, types, {} if sets_any_option else options)
    stored = view.definition.shaping
    if differing := changed_steps(stored, wanted := with_steps(stored, flags.shaping)):
        if not sets_any_option:
            step = differing[0]
            has = as_flags(stored, step) if getattr(stored, step) else f"no --{step}"
            raise InvalidUsage(
                f"Table {view.storage.location} has {has}; leave the flag out, or change it for "
                f"later input with: headrace alter TABLE {as_flags(wanted, step)}"
            )
        stored = reshaped(view, flags.shaping).shaping
    check_key(stored)
    view.propose_options(options)
    return view, False


def shaping_changes(view: TableView, flags: Declaration) -> list[str]:
    """Say what `save` would change in a table's shaping."""
    stored = view.definition.shaping
    wanted = with_steps(stored, up_to_date(view, flags).shaping)
    return [f"change {each}" for each in describe_changes(stored, wanted)]


def save(view: TableView, flags: Declaration, *, is_new: bool) -> TableView:
    """Store changed options and shaping, or a new table, unless another has just created it."""
    if not is_new:
        flags = up_to_date(view, flags)
        if shaping_changes(view, flags):
            set_shaping(view, flags.shaping)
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
        return NeedsNewTable(
            f"Table {view.storage.location} was created {has}; leave the flag out, or use a "
            "new table."
        )

    for flag, given, stored in [
        ("--key", flags.key, definition.key),
        ("--sequence", flags.sequence, definition.sequence),
        ("--partition-by", flags.partition_by, definition.partition_by),
    ]:
        if given is not None and not _are_same_columns(given, stored):
            if stored == [",".join(given)]:
                raise NeedsNewTable(
                    f"Table {view.storage.location} was created with the one column "
                    f"{stored[0]!r} for {flag}; delete it if it has no rows, or use a new table."
                )
            raise refuse(flag, ",".join(stored))
    if flags.shards not in (None, definition.shards):
        raise InvalidUsage(
            f"Table {view.storage.location} was created with --shards {definition.shards}; leave "
            f"the flag out, or first run: headrace reshard TABLE --shards {flags.shards}"
        )
    if flags.deletion_vectors not in (None, definition.deletion_vectors):
        raise refuse("deletion_vectors", str(definition.deletion_vectors).lower())
    for flag, spelled in flag_differences(definition.merging, flags.merging):
        raise refuse(flag, spelled)
    known = known_types(view)
    for name, kind in types.items():
        if (found := known.get(name.lower())) is None:
            raise refuse("--type", None)
        if found != kind:
            raise NeedsNewTable(
                f"Column {name!r} of {view.storage.location} is {type_name(found)} already; "
                "leave --type out, or use a new table."
            )
    for name, value in options.items():
        if name not in LANDING_OPTIONS and (current := getattr(view.options, name)) != value:
            raise InvalidUsage(
                f"Table {view.storage.location} has {name}={current}; leave the flag out, or "
                "change it with 'headrace alter --set'."
            )
