"""The columns and the key that a mirrored table should have, and giving it those."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import pyarrow as pa

from headrace.errors import InvalidUsage, did_you_mean
from headrace.inputs.fit.periods import period_columns
from headrace.inputs.fit.shaping.deriving import derived_type
from headrace.inputs.fit.shaping.sql import parse
from headrace.inputs.learned import Learned
from headrace.inputs.roles import check_columns, check_role_types, is_among
from headrace.inputs.shaping import Shaping
from headrace.inputs.values.kinds import is_moment, is_number
from headrace.sources.postgres.decoding.batches import Converter
from headrace.sources.postgres.destination.records import SOURCE_PATH, SourceRecord
from headrace.sources.postgres.relations import Relation
from headrace.table.core.definition import Definition, stored_names
from headrace.table.core.transaction import KEY_CHANGE, Transaction, transact
from headrace.table.core.view import TableView
from headrace.table.journals.erased import has_erased_keys
from headrace.table.write.columns.values import WouldLoseValues
from headrace.table.write.retyping import change_columns


def key_of(relation: Relation, definition: Definition) -> list[str]:
    return [definition.shaping.renamed(name) for name in relation.key]


def has_key_of(relation: Relation, definition: Definition) -> bool:
    return stored_names(key_of(relation, definition), definition.key) == definition.key


def wanted_columns(relation: Relation, definition: Definition) -> pa.Schema:
    """Return a relation's columns as they are after the table's shaping."""
    roles, shaping = definition.roles, definition.shaping
    declared = {name.lower(): kind for name, kind in roles.types.items()}
    columns: dict[str, pa.Field] = {}

    def add(name: str, kind: pa.DataType) -> None:
        columns[name.lower()] = pa.field(name, declared.get(name.lower(), kind))

    for column in Converter.of(relation, roles).schema:
        add(shaping.renamed(column.name), column.type)
    for name, sql in shaping.derive.items():
        add(name, derived_type(sql, pa.schema(columns.values())))
    kept = pa.schema(
        column.with_type(pa.string()) if is_among(name, shaping.hash) else column
        for name, column in columns.items()
        if not is_among(name, shaping.unstored)
    )
    return pa.schema([*kept, *period_columns(kept, [])]) if definition.merging.scd2 else kept


def check_source(relation: Relation, definition: Definition) -> None:
    """Raise if a table's shaping or its partitions need what its source lacks."""
    shaping = definition.shaping
    known = [*(shaping.renamed(column.name) for column in relation.columns), *shaping.derive]
    for sql in shaping.expressions.values():
        for name in (name for name in parse(sql).columns if not is_among(name, known)):
            fix = did_you_mean(name, known) or "correct the expression."
            raise InvalidUsage(f"It has no column {name!r}, which {sql!r} reads; {fix}")
    wanted = wanted_columns(relation, definition)
    roles = replace(definition.roles, key=key_of(relation, definition))
    check_columns(wanted.names, roles, "The source", first=True)
    check_role_types(wanted, roles)


def secret_columns(relation: Relation, shaping: Shaping) -> list[int]:
    secrets = shaping.secrets
    return [
        c.number for c in relation.columns if secrets and shaping.renamed(c.name).lower() in secrets
    ]


def check_secrets(
    relation: Relation, shaping: Shaping, record: SourceRecord | None, *, is_shared: bool
) -> None:
    """Raise if a column that is to be hashed or dropped might be stored under another name.

    Rules that are shared with other tables may name columns which this one does not have.
    """
    names = {column.number: shaping.renamed(column.name) for column in relation.columns}
    plain = [name for name in names.values() if name.lower() not in shaping.secrets]
    missing = {n for n in shaping.secrets if not is_among(n, [*names.values(), *shaping.derive])}
    if record is not None and record.relation.oid == relation.oid:
        for old in record.relation.columns:
            was_secret = shaping.renamed(old.name).lower() in shaping.secrets
            if was_secret and (new := names.get(old.number)) in plain:
                raise InvalidUsage(
                    f"The column {old.name!r}, which is hashed or dropped, is now called "
                    f"{new!r}; rename it back in the table's shaping, or name it there too."
                )
        # These were right at the last copy, and the source has dropped them.
        missing -= Shaping.from_json(record.rules["shaping"], SOURCE_PATH).secrets
    for name in sorted(missing):
        if (fix := did_you_mean(name, plain)) or not is_shared:
            raise InvalidUsage(
                f"It has no column {name!r} to hash or drop; {fix or 'check its spelling.'}"
            )


def differing_columns(view: TableView, wanted: pa.Schema) -> tuple[list[pa.Field], list[str]]:
    """Return the columns to add or to retype, and the names of those to drop.

    A history keeps every column, and has as text one whose past does not fit its type.
    """
    if not view.definition.merging.scd2:
        changed, stored = _changed(view, wanted), view.snapshot.schema.names
        new = [column.name for column in changed if column.name not in stored]
        return changed, [n for n in stored if is_among(n, new) or not is_among(n, wanted.names)]
    texts = [column.name for column in view.snapshot.schema if column.type == pa.string()]
    return [column for column in _changed(view, wanted) if column.name not in texts], []


def add_columns(view: TableView, relation: Relation, first: int) -> bool:
    """Add a source's last columns. Return False if the table has one already, as a history may."""
    view.catch_up()
    names = [view.definition.shaping.renamed(column.name) for column in relation.columns[first:]]
    changed = _changed(view, wanted_columns(relation, view.definition))
    new = [column for column in changed if is_among(column.name, names)]
    if any(is_among(column.name, view.snapshot.schema.names) for column in new):
        return False
    change_columns(view, new)
    return True


def follow_columns(view: TableView, relation: Relation) -> None:
    """Give a table its source's columns and key. A copy must follow, to mend the values."""
    view.catch_up()
    definition = view.definition
    wanted = wanted_columns(relation, definition)
    roles = replace(definition.roles, key=key_of(relation, definition))
    changed = _changed(view, wanted)
    fixed = [column for column in changed if roles.is_fixed(column.name)]
    if view.version is None or not (has_key_of(relation, definition) and _could_widen(view, fixed)):
        _start_afresh(view, wanted, list(roles.key))
    elif definition.merging.scd2:
        for column in changed:
            try:
                change_columns(view, [column])
            except WouldLoseValues:
                change_columns(view, [column.with_type(pa.string())], spells_misfits=True)
    else:
        change_columns(view, *differing_columns(view, wanted), nulls_misfits=True)


def _changed(view: TableView, wanted: pa.Schema) -> list[pa.Field]:
    """A column that changes only its case is a new one, unless rows or a history depend on it."""
    stored, changed = {column.name.lower(): column for column in view.snapshot.schema}, []
    definition = view.definition
    for column in wanted:
        old = stored.get(column.name.lower())
        keeps_case = definition.merging.scd2 or definition.roles.is_fixed(column.name)
        if old is None or (old.name != column.name and not keeps_case):
            changed.append(column)
            continue
        # A derived column widens by itself, as its values need.
        is_open = is_among(old.name, definition.shaping.derive)
        is_alike = any(test(old.type) and test(column.type) for test in (is_number, is_moment))
        if old.type != column.type and not (is_open and is_alike):
            changed.append(column.with_name(old.name))
    return changed


def _could_widen(view: TableView, columns: Sequence[pa.Field]) -> bool:
    with suppress(InvalidUsage, WouldLoseValues):
        change_columns(view, columns)
        return True
    return False


def _start_afresh(view: TableView, columns: pa.Schema, key: list[str]) -> None:
    """Take out every row in the commit that changes what tells rows apart."""

    def attempt(transaction: Transaction) -> None:
        files = list(view.snapshot.files.values())
        if files and view.definition.merging.scd2:
            raise InvalidUsage(
                "Its primary key or a partition column has changed, which its history cannot "
                f"follow. Move {view.storage.location} away, and a new history begins."
            )
        if has_erased_keys(view):
            raise InvalidUsage(
                "Its key or a partition column has changed, and a copy could not tell the rows of "
                f"its erased keys. Make sure that the source no longer has them, and delete "
                f"{view.storage.location}, which is then copied again."
            )
        transaction.commit(
            "CREATE TABLE" if view.version is None else KEY_CHANGE,
            [file.remove(view.now_ms()) for file in files],
            schema=columns,
            definition=replace(view.definition, key=key, hashed_as={}, learned=Learned()),
        )

    transact(view, attempt)
