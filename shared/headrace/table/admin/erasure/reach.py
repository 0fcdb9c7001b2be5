"""How far back a table's history holds some keys, and which files the later versions need."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from headrace.delta.actions import DataFile
from headrace.delta.log.listing import LogListing
from headrace.table.admin.past.columns import PastColumns
from headrace.table.admin.past.commits import entry_of
from headrace.table.admin.past.finder import KeyFinder
from headrace.table.admin.past.walk import walk
from headrace.table.core.view import TableView


class _Dead(NamedTuple):
    """A data file that has left the table."""

    file: DataFile
    columns: PastColumns | None  # None if the log no longer says.
    since: int  # The version that added it. It is 0 for a file of Delta's change data feed.
    until: int  # The last version whose commit names it.


@dataclass
class Past:
    """What the log says of the files that are not live."""

    oldest: int
    dead: dict[str, _Dead] = field(default_factory=dict)  # By their paths in storage.
    changes: list[int] = field(default_factory=list)  # The versions that a subscriber hears of.
    conditions: dict[int, str] = field(default_factory=dict)  # Those of deletes, by version.
    is_restored: bool = False  # Then a row that has gone may be newer than its key's live one.

    @classmethod
    def read(cls, view: TableView) -> Self:
        past, since = cls(LogListing.read(view.storage).oldest), dict[str, int]()
        for step in walk(view, past.oldest):
            (before, earlier), (after, columns), version = step.before, step.after, step.version
            for action in step.actions if version == past.oldest else ():
                if "remove" in action:
                    past._note(DataFile.named_by(action["remove"]), None, version, version)
            for file in before:
                past._note(file, earlier, since[file.path], version)
            for file in after:
                since.setdefault(file.path, version)
                past.dead.pop(file.storage_path, None)
            for cdc in (action["cdc"] for action in step.actions if "cdc" in action):
                past._note(DataFile.from_json(cdc | {"modificationTime": 0}), columns, 0, version)
            entry = entry_of(view, version, step.actions)
            past.is_restored |= entry.operation == "RESTORE"
            if entry.source == "delete" and entry.inputs:
                past.conditions[version] = entry.inputs[0]
            if step.changes_rows or columns is not earlier:
                past.changes.append(version)
        return past

    def _note(self, file: DataFile, columns: PastColumns | None, since: int, until: int) -> None:
        self.dead[file.storage_path] = _Dead(file, columns, since, until)

    def first_clean_version(
        self, finder: KeyFinder, added_by: int, removed_by: int, on_progress: Callable[[str], None]
    ) -> int:
        """Return the version from which no commit names a file that has, or may have had, a key.

        A file that came after the version `added_by`, or outlived `removed_by`, is known to have no
        erased row. The log has the statistics of a file that is vacuumed, and nobody can say any
        more whose those are.
        """
        suspects = (f for f in self.dead.values() if f.since <= added_by and f.until <= removed_by)
        for file, columns, _, until in sorted(suspects, key=lambda each: -each.until):
            on_progress(f"Searching the files of version {until:,}...")
            try:
                rows = columns and finder.rows_in(file, columns)
            except FileNotFoundError:
                rows = None
            if rows is None or rows:
                return until + 1
        return self.oldest

    def after_mentions(self, are_in: Callable[[str], bool], until: int) -> int:
        """Return the version after the last, up to `until`, whose condition mentions a key."""
        return max(
            (n + 1 for n, sql in self.conditions.items() if n <= until and are_in(sql)), default=0
        )

    def undone_files(self) -> list[tuple[DataFile, PastColumns]]:
        """Return the dead files in which a restore may have left rows."""
        dead = self.dead.values() if self.is_restored else ()
        return [(each.file, each.columns) for each in dead if each.columns]

    def dead_before(self, version: int) -> Collection[str]:
        return {path for path, each in self.dead.items() if each.until < version}
