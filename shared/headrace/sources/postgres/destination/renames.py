"""Giving a mirrored table the names that its source's columns have been given."""

import threading
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import msgspec

from headrace.errors import InvalidUsage, ServiceError
from headrace.failpoints import Failpoint
from headrace.inputs.column_change import ColumnChange, name_after
from headrace.inputs.roles import is_among
from headrace.inputs.shaping import Shaping
from headrace.sources.postgres.destination.records import SourceRecord
from headrace.sources.postgres.destination.table import LakeTable
from headrace.sources.postgres.relations import Relation, with_names_of
from headrace.table.admin.columns.checking import checked
from headrace.table.admin.columns.renaming import rename_and_drop

# Once the table has the new names, before its record says so. It passes the table's name.
BEFORE_RENAME_ENDS = Failpoint("before a rename ends")


@dataclass(frozen=True)
class Rename:
    """The renames that a table has yet to follow."""

    table: LakeTable
    record: SourceRecord
    relation: Relation  # The one on record, with the new names.
    change: ColumnChange  # By the table's own names.
    named_us: int

    @classmethod
    def due(cls, table: LakeTable, now: Relation) -> Self | None:
        """Return None if there are none, or if only a copy can bring the table up to date."""
        view, record = table.view, table.record
        if record is None or (relation := with_names_of(record.relation, now)) is None:
            return None
        view.catch_up()
        shaping = view.definition.shaping
        pairs = zip(record.relation.columns, relation.columns, strict=True)
        names = {shaping.renamed(a.name): shaping.renamed(b.name) for a, b in pairs if a != b}
        hidden = [*shaping.hash, *shaping.unstored]
        if table.has_new_rules or any(is_among(n, hidden) for n in (*names, *names.values())):
            return None
        with suppress(InvalidUsage):
            change = checked(view, view.definition, ColumnChange(renamed=names))
            return cls(table, record, relation, change, shaping.named_us)
        return None

    def run(self) -> None:
        view = self.table.view

        def wanted() -> ColumnChange:
            """A swap that two readers both made would be undone."""
            if view.definition.shaping.named_us != self.named_us:
                raise ServiceError("Another process has changed its columns meanwhile.")
            return self.change

        # The source may give an old name to a new column.
        rename_and_drop(view, wanted, forwards=False)
        BEFORE_RENAME_ENDS(self.relation.name)
        rules = self.table.rules
        self.table.store(msgspec.structs.replace(self.record, relation=self.relation, rules=rules))

    def start(self) -> Future[None]:
        """Run it in a thread, because a rewrite takes longer than the server waits for a reader."""
        outcome: Future[None] = Future()

        def run() -> None:
            try:
                self.run()
            except Exception as error:
                outcome.set_exception(error)
            else:
                outcome.set_result(None)

        threading.Thread(target=run, name="headrace-rename", daemon=True).start()
        return outcome

    def __str__(self) -> str:
        pairs = zip(self.record.relation.columns, self.relation.columns, strict=True)
        return ", ".join(f"{old.name} to {new.name}" for old, new in pairs if old != new)


def are_earlier_names(names: list[str], relation: Relation, shaping: Shaping) -> bool:
    """Say whether names from the stream are those that a relation's first columns once had.

    The catalog must have been compared since. Columns keep their order, so where none has ever
    been dropped, any names are.
    """
    first, changes = relation.columns[: len(names)], shaping.column_changes
    if first and first[-1].number == len(names):
        return True
    today = [shaping.renamed(column.name) for column in first]
    return any(
        [name_after(changes[start:], shaping.renamed(name)) for name in names] == today
        for start in range(len(changes))
    )
