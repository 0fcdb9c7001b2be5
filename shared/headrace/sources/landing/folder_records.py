"""Which of a table's sources a landing folder is. One that has moved keeps its seen log."""

import hashlib
import itertools
import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NoReturn

from headrace.errors import CorruptTable, InvalidUsage
from headrace.sources.landing.listing import Folder
from headrace.sources.landing.seen_log import FOLDER_RECORD, SOURCES, SeenLog
from headrace.storage.backend import FileEntry
from headrace.storage.storage import Storage
from headrace.stored import Members
from headrace.table.core.documents import STATE_ROOT, document, encode_document
from headrace.table.core.transaction import Transaction, transact
from headrace.table.core.view import TableView

_MEMBERS = Members("location", "glob", "table", "link", "mode")
_COMPARED_FILES_MAX = 16
_COMPARED_BYTES_MAX = 1 << 20


@dataclass(frozen=True, kw_only=True)
class FolderRecord:
    """Where a source's folder was when the table was last run with it."""

    name: str
    location: str
    glob: str | None
    table: str | None = None  # Where the table was then. Format 1 does not say.
    link: str | None = None  # The symbolic link that led to it, until that led to another source.
    mode: str = "upsert"

    def write(self, storage: Storage) -> None:
        stored = _MEMBERS.dump(self)
        if self.mode == "upsert":  # Earlier releases refuse the member.
            del stored["mode"]
        storage.replace(_path(self.name), encode_document(stored))

    @property
    def folder(self) -> Folder:
        return Folder(Storage(self.location), self.glob)

    @property
    def is_gone(self) -> bool:
        old = Storage(self.location)
        return old.is_local and not os.path.isdir(old.location)

    def is_beside(self, table: str, location: str) -> bool:
        """Say whether a folder is where this one would be, had it moved with the table."""
        if self.table is None or self.table == table:
            return False
        return os.path.relpath(self.location, self.table) == os.path.relpath(location, table)


def read_sources(storage: Storage) -> list[FolderRecord]:
    records = []
    for name in (f"{SOURCES}/{name}" for name in storage.names(f"{STATE_ROOT}/{SOURCES}")):
        subject = f"{storage.location}/{_path(name)}"
        try:
            with document(storage, _path(name)) as stored:
                records.append(FolderRecord(name=name, **_MEMBERS.load(stored, subject)))
        except FileNotFoundError:
            files = storage.names(f"{STATE_ROOT}/{name}")
            if any(file.endswith((".json", ".parquet")) for file in files):
                raise CorruptTable(
                    f"{subject} is missing. Restore it from a backup, or delete its folder to "
                    "load every landed file again."
                ) from None
    return records


def find_sources(view: TableView, folders: Sequence[Folder]) -> list[FolderRecord | None]:
    """Return the record of each folder, at this location or an earlier one. Nothing is written."""
    unclaimed = {record.location: record for record in read_sources(view.storage)}
    found = [unclaimed.pop(folder.storage.location, None) for folder in folders]
    for number, folder in enumerate(folders):
        if found[number] is None and (record := _moved_here(view, folder, unclaimed.values())):
            found[number] = unclaimed.pop(record.location)
    return found


def last_behind(storage: Storage, link: str | None) -> FolderRecord | None:
    """Return the source that a link led to when the table was last run with it."""
    records = read_sources(storage) if link else []
    return next((record for record in records if record.link == link), None)


def refuse_copy(folder: Folder, original: str, file: FileEntry) -> NoReturn:
    """The user of a link sees only the one path, and so does not expect a second load."""
    raise InvalidUsage(
        f"{folder.link} leads to {folder.storage.location}, which has copies of files that "
        f"were loaded from {original}, such as {file.path}. They would load again over "
        "newer rows. Take them out, or rename them if they are new."
    )


def new_source_name(view: TableView, location: str) -> str:
    """The hash of the location may be taken, by a folder that was there and has moved."""
    taken = {record.name for record in read_sources(view.storage)}
    taken |= view.at_latest(lambda: view.state.totals.keys())
    seeds = (os.fsencode(location) + b"\0" * tries for tries in itertools.count())
    names = (f"{SOURCES}/{hashlib.sha256(seed).hexdigest()[:16]}" for seed in seeds)
    return next(name for name in names if name not in taken)


def forget_deleted_sources(view: TableView) -> None:
    """A seen log that was deleted by hand leaves a journal whose files are gone."""

    def attempt(transaction: Transaction) -> None:
        journals = view.state.journals
        kept = {
            name: segments
            for name, segments in journals.items()
            if not name.startswith(f"{SOURCES}/")
            or view.storage.names(f"{STATE_ROOT}/{name.rpartition('/')[0]}")
        }
        if kept != journals:
            transaction.commit("FORGET SOURCE", state=replace(view.state, journals=kept))

    transact(view, attempt)


def _moved_here(
    view: TableView, folder: Folder, records: Collection[FolderRecord]
) -> FolderRecord | None:
    table, location = view.storage.location, folder.storage.location
    listed = folder.list_files() if records else []
    last = last_behind(view.storage, folder.link)
    for record in sorted(records, key=lambda record: not record.is_beside(table, location)):
        (log := SeenLog(view, record.name)).catch_up()
        logged = {(entry.path, entry.size): entry for entry in log.latest}
        alike = [entry for entry in listed if entry.size and (entry.path, entry.size) in logged]
        same = [entry for entry in alike if entry in log.latest]
        if (old := Storage(record.location)).location == location:  # A link leads here.
            return record
        if not record.is_beside(table, location):
            # Archives and some copies keep a file's time only to the second.
            timed = [e for e in alike if in_seconds(e) == in_seconds(logged[e.path, e.size])]
            has_table_moved = record.table != table
            # A file with a new time is more likely the next day's export, unless it stands in for
            # a folder that is gone. A link stands in only for the folder that it led to last.
            may_be_copy = has_table_moved or (record.is_gone and last in (None, record))
            alike = same or timed or (alike if may_be_copy else [])
            is_same = compare_content(old, folder.storage, alike)
            if is_same and folder.link and not has_table_moved:
                refuse_copy(folder, record.location, alike[0])
            if not alike or is_same is False or (is_same and not has_table_moved):
                continue
            if not (is_same or record.is_gone or has_table_moved):
                if view.options.clean_source != "off":  # That is why the old folder lacks them.
                    continue
                raise InvalidUsage(
                    f"{location} has files, such as {alike[0].path}, with the names, sizes and "
                    f"times of some that were loaded from {record.location}. If that folder has "
                    "moved here, remove what is at its old path. If they are new, rename them."
                )
        if alike and not same:
            raise InvalidUsage(
                f"{location} looks like a copy of the landing folder {record.location}, but its "
                f"files, such as {alike[0].path}, have other times, so they would load again over "
                "newer rows. Copy them with their times (cp -a), or take the loaded ones out. If "
                "they are new files, rename them."
            )
        return record
    return None


def in_seconds(entry: FileEntry) -> FileEntry:
    return replace(entry, modified_ns=entry.modified_ns // 10**9 * 10**9)


def compare_content(old: Storage, new: Storage, files: Sequence[FileEntry]) -> bool | None:
    """Say whether the old folder's files are the same, or None if it no longer has them.

    Two folders out of one archive can have files of one name, size and time.
    """
    is_same = None
    for file in files[-_COMPARED_FILES_MAX:]:
        length = min(file.size, _COMPARED_BYTES_MAX)
        with suppress(FileNotFoundError):
            if old.read_range(file.path, 0, length) != new.read_range(file.path, 0, length):
                return False
            is_same = True
    return is_same


def _path(name: str) -> str:
    return f"{STATE_ROOT}/{name}/{FOLDER_RECORD}"
