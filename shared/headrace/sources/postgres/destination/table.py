"""A mirrored table in the lake, as the reader and its copies handle it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Self

import msgspec
import pyarrow as pa

from headrace.declaration import Declaration, DeclaredShaping
from headrace.delta.schema import type_to_json
from headrace.errors import InvalidUsage, TableNotFound
from headrace.inputs.shaping import Shaping
from headrace.options import parse_options
from headrace.sources.postgres.chunks import SOURCE, LogPosition, positions_of
from headrace.sources.postgres.destination.columns import (
    check_secrets,
    check_source,
    secret_columns,
)
from headrace.sources.postgres.destination.records import (
    SOURCE_PATH,
    MirrorRecord,
    SourceRecord,
    read_record,
    store_record,
)
from headrace.sources.postgres.relations import Relation
from headrace.sources.postgres.settings import Mirror, TableName
from headrace.storage.storage import Storage
from headrace.table.admin.altering import alter, parse_types, set_options
from headrace.table.admin.columns.outdated import edits_to_make, up_to_date
from headrace.table.admin.declare import open_or_define, save, shaping_changes
from headrace.table.admin.shaping import reshaped, with_steps
from headrace.table.core.definition import PATH, Definition
from headrace.table.core.transaction import Transaction, transact
from headrace.table.core.view import TableView


class LakeTable:
    """A table, with what its user has declared and what it has on record about its source."""

    def __init__(self, view: TableView, declaration: Declaration) -> None:
        self.view, self._declared = view, declaration
        self.record = read_record(view.storage, SOURCE_PATH, SourceRecord)

    @classmethod
    def open(cls, mirror: Mirror, name: TableName) -> Self | None:
        """Return None if there is no table, and raise if there is one that it must not touch."""
        storage, declared = Storage(mirror.location_of(name)), mirror.declaration_of(name)
        if storage.etag(PATH) is None:
            return None
        # The shaping and the types change only with a copy, and the shards are for new tables.
        fixed = replace(declared, shaping=DeclaredShaping(), types={}, options={}, shards=None)
        table = cls(view := open_or_define(storage, fixed)[0], declared)
        if not table.positions() and view.snapshot.files:
            raise InvalidUsage(
                f"{storage.location} has rows that no mirror wrote; move it away, or leave the "
                "table out."
            )
        if view.definition.sequence or view.definition.merging.combines:
            raise InvalidUsage(
                f"{storage.location} has a sequence or aggregates, which a mirrored table cannot "
                "have; move it away, or leave the table out."
            )
        return table

    @classmethod
    def checked(cls, mirror: Mirror, relation: Relation, lake: MirrorRecord | None) -> Self:
        """Return the table for a relation, or raise if it could not take it. Nothing is stored."""
        name, declared = relation.name, mirror.declaration_of(relation.name)
        if (table := cls.open(mirror, name)) is None:
            renamed = with_steps(Shaping(), declared.shaping).renamed
            flags = replace(declared, key=[renamed(column) for column in relation.key])
            table = cls(open_or_define(Storage(mirror.location_of(name)), flags)[0], flags)
            definition = table.view.definition
        else:
            types = {column: type_to_json(kind) for column, kind in table._new_types().items()}
            definition = reshaped(table.view, table._declaration.shaping, types)
        shaping = definition.shaping
        was, withheld = (lake and lake.withholding.get(relation.oid)) or (name, [])
        plain = {c.number for c in relation.columns}.difference(secret_columns(relation, shaping))
        if was != name and plain.intersection(withheld) and not mirror.has_own_declaration(name):
            raise InvalidUsage(
                f"It was called {was}, which has hashed or dropped columns; give it a per_table "
                "section of its own, or leave it out."
            )
        check_secrets(relation, shaping, table.record, is_shared=mirror.shares_declaration(name))
        check_source(relation, definition)
        return table

    @property
    def _declaration(self) -> Declaration:
        return up_to_date(self.view, self._declared)

    @property
    def edits_to_make(self) -> list[str]:
        """Its declared shards are only for new tables."""
        return list(edits_to_make(self.view, replace(self._declared, shards=None)))

    @property
    def has_unrecorded_names(self) -> bool:
        """Whether its columns have been renamed or dropped since its record was stored."""
        rules = self.record.rules["shaping"] if self.record else {}
        recorded = Shaping.from_json(rules, SOURCE_PATH)
        return recorded.named_us != self.view.definition.shaping.named_us

    @property
    def rules(self) -> dict[str, Any]:
        """What decides the values that a row of the source becomes."""
        definition = self.view.definition
        return {"shaping": definition.shaping.to_json(), "types": definition.types}

    @property
    def has_new_rules(self) -> bool:
        """Whether its rows were made by other rules than it has, or is declared to have."""
        is_pending = bool(shaping_changes(self.view, self._declaration) or self._new_types())
        return is_pending or (self.record is not None and self.record.rules != self.rules)

    def take_declared_options(self) -> None:
        set_options(self.view, parse_options(self._declaration.options))

    def take_declaration(self) -> None:
        """Store a table that is new, and give any other its declared rules and options."""
        if self.view.storage.etag(PATH) is None:
            self.view = save(self.view, self._declaration, is_new=True)
        self.take_declared_options()
        has_new_steps = shaping_changes(self.view, self._declaration)
        alter(
            self.view, self._new_types(), {}, self._declaration.shaping if has_new_steps else None
        )

    def _new_types(self) -> dict[str, pa.DataType]:
        known = {name.lower(): kind for name, kind in self.view.definition.roles.types.items()}
        declared = parse_types(self._declaration.types)
        return {name: kind for name, kind in declared.items() if known.get(name.lower()) != kind}

    def is_gone(self) -> bool:
        try:
            return Definition.read(self.view.storage).id != self.view.definition.id
        except TableNotFound:
            return True

    def positions(self) -> list[LogPosition]:
        return self.view.at_latest(lambda: positions_of(self.view))

    def move(
        self,
        to: Callable[[list[LogPosition]], LogPosition],
        counts: Mapping[str, int] | None = None,
    ) -> None:
        """Commit one position for all shards. `to` is given those that they have, and may raise."""
        view = self.view

        def attempt(transaction: Transaction) -> None:
            shards = dict.fromkeys(range(view.definition.stripes), tuple(to(positions_of(view))))
            transaction.commit(
                "SET POSITION", state=view.state.advanced(SOURCE, shards, counts or {})
            )

        transact(view, attempt)

    def store(self, record: SourceRecord) -> None:
        store_record(self.view.storage, SOURCE_PATH, record)
        self.record = record

    def store_relation(self, relation: Relation, lsn: int) -> None:
        """Its new partitions have been found empty before this position."""
        if (record := self.record) is not None:
            new = {heap.oid for heap in relation.heaps} - {h.oid for h in record.relation.heaps}
            empty_at = record.empty_at | dict.fromkeys(new, lsn)
            self.store(msgspec.structs.replace(record, relation=relation, empty_at=empty_at))
