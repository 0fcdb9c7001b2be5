"""The files that have left a table, and so how far back its history holds some keys."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from headrace.delta.actions import DataFile
from headrace.delta.log.listing import LogListing
from headrace.delta.snapshot import NO_VERSION
from headrace.table.admin.erasure.mentions import Mentions
from headrace.table.admin.past.columns import PastColumns
from headrace.table.admin.past.commits import entry_of
from headrace.table.admin.past.finder import KeyFinder
from headrace.table.admin.past.walk import Step, walk
from headrace.table.core.view import TableView


class _Dead(NamedTuple):
    """A data file that has left the table."""

    file: DataFile
    columns: PastColumns | None  # None if the log no longer says.
    since: int  # The version that added it. It is 0 for a file of Delta's change data feed.
    until: int  # The last version whose commit names it.


class DeadFiles:
    """What the log says of the files that are not live. It reads each commit only once."""

    def __init__(self, view: TableView) -> None:
        self._view = view
        self._begin(0, None)

    def _begin(self, oldest: int, basis: object) -> None:
        self.oldest, self._basis = oldest, basis
        self.by_path: dict[str, _Dead] = {}  # By their paths in storage.
        self.changes: list[int] = []  # The versions that a subscriber hears of.
        self.is_restored = False  # Then a row that has gone may be newer than its key's live one.
        self._conditions: dict[int, str] = {}  # Those of deletes, by version.
        self._added_in: dict[str, int] = {}
        self._version = NO_VERSION  # The last that has been read.

    def catch_up(self) -> None:
        """Read on to the view's version. Run it under `at_latest`."""
        view, oldest = self._view, LogListing.read(self._view.storage).oldest
        # Each file is noted with today's names for its columns.
        if (basis := (oldest, view.snapshot.metadata, view.definition.shaping)) != self._basis:
            self._begin(oldest, basis)
        if self._version < view.snapshot.version:
            for step in walk(view, max(oldest, self._version)):
                if step.version > self._version:
                    self._take_in(step)
                    self._version = step.version

    def _take_in(self, step: Step) -> None:
        (before, earlier), (after, columns), version = step.before, step.after, step.version
        for action in step.actions if version == self.oldest else ():
            if "remove" in action:
                self._note(DataFile.named_by(action["remove"]), None, version, version)
        for file in before:
            self._note(file, earlier, self._added_in[file.path], version)
        for file in after:
            self._added_in.setdefault(file.path, version)
            self.by_path.pop(file.storage_path, None)
        for cdc in (action["cdc"] for action in step.actions if "cdc" in action):
            self._note(DataFile.from_json(cdc | {"modificationTime": 0}), columns, 0, version)
        entry = entry_of(self._view, version, step.actions)
        self.is_restored |= entry.operation == "RESTORE"
        if entry.source == "delete" and entry.inputs:
            self._conditions[version] = entry.inputs[0]
        if step.changes_rows or columns is not earlier:
            self.changes.append(version)

    def _note(self, file: DataFile, columns: PastColumns | None, since: int, until: int) -> None:
        self.by_path[file.storage_path] = _Dead(file, columns, since, until)

    def first_clean_version(
        self,
        finder: KeyFinder,
        mentions: Mentions,
        added_by: int,
        removed_by: int,
        on_progress: Callable[[str], None],
    ) -> int:
        """Return the version from which no commit mentions a key, or a file that may have one.

        A file that came after the version `added_by`, or outlived `removed_by`, is known to have no
        erased row. The log has the statistics of a file that is vacuumed, and nobody can say any
        more whose those are.
        """
        conditions = (each for each in self._conditions.items() if each[0] <= removed_by)
        first = max((n + 1 for n, sql in conditions if mentions.are_in(sql)), default=self.oldest)
        suspects = (
            f for f in self.by_path.values() if f.since <= added_by and f.until <= removed_by
        )
        for file, columns, _, until in sorted(suspects, key=lambda each: -each.until):
            on_progress(f"Searching the files of version {until:,}...")
            try:
                rows = columns and finder.rows_in(file, columns)
            except FileNotFoundError:
                rows = None
            if rows is None or rows:
                return max(first, until + 1)
        return first

    def undone_files(self) -> list[tuple[DataFile, PastColumns]]:
        """Return the dead files in which a restore may have left rows."""
        dead = self.by_path.values() if self.is_restored else ()
        return [(each.file, each.columns) for each in dead if each.columns]

    def paths_before(self, version: int) -> Collection[str]:
        return {path for path, each in self.by_path.items() if each.until < version}
