"""A landing folder as one table's source: which of its files are new, too old, or done with."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from headrace.errors import InvalidInput, InvalidUsage, MissingColumn
from headrace.inputs.fit.conform import check_batches
from headrace.inputs.formats.input_file import ReadSettings
from headrace.inputs.formats.readers import read_chunks
from headrace.sources.landing.exports import Export, find_exports, is_marker
from headrace.sources.landing.folder_records import (
    FolderRecord,
    compare_content,
    find_sources,
    forget_deleted_sources,
    in_seconds,
    last_behind,
    new_source_name,
    read_sources,
    refuse_copy,
)
from headrace.sources.landing.full_loads import loading_order
from headrace.sources.landing.listing import Folder, is_ignored
from headrace.sources.landing.outcomes import FileStatus, Logged
from headrace.sources.landing.parts import input_file
from headrace.sources.landing.seen_log import SeenLog
from headrace.storage.backend import FileEntry
from headrace.storage.storage import Storage, is_within
from headrace.table.core.transaction import leave_format_1
from headrace.table.core.view import TableView
from headrace.table.sync.verdict import check_syncable

PURGED = (
    "It is older than the files that input_retention has purged from the seen log, so it may be "
    "loaded already."
)


@dataclass
class Listing:
    """A folder's files at one moment, each in the order of loading."""

    new: list[FileEntry] = field(default_factory=list)
    too_old: dict[FileEntry, str] = field(default_factory=dict)  # With the limit that says so.
    loaded: list[FileEntry] = field(default_factory=list)  # And so due for cleaning.
    undone: list[FileEntry] = field(default_factory=list)  # Logged, and waiting or of no use.
    # In the mode sync: the new files by export, and those whose export is not whole, with why.
    exports: list[Export] = field(default_factory=list)
    held: dict[FileEntry, str] = field(default_factory=dict)
    files: int = 0  # How many were looked at.
    is_whole: bool = True


class LandingFolder:
    """A folder that feeds a table, with its seen log."""

    def __init__(self, view: TableView, folder: Folder, record: FolderRecord | None) -> None:
        """Get one from `of` or `all_of`."""
        self.view, self.folder, self.storage = view, folder, folder.storage
        self._record = record
        name = record.name if record else new_source_name(view, self.storage.location)
        self.log = SeenLog(view, name)
        self.remembered_mode = record.mode if record else "upsert"
        self._first_seen: dict[FileEntry, float] = {}

    @classmethod
    def of(cls, view: TableView, folders: Sequence[Folder]) -> list["LandingFolder"]:
        """Return the folders that a table is about to be run with. Nothing is written."""
        check_apart([folder.storage for folder in folders], view.storage)
        records = find_sources(view, folders)
        found = [cls(view, folder, record) for folder, record in zip(folders, records, strict=True)]
        for each in found:
            each._check_repointed(records)
        return found

    @classmethod
    def all_of(cls, view: TableView) -> list["LandingFolder"]:
        """Return the folders that a table has been run with."""
        return [cls(view, record.folder, record) for record in read_sources(view.storage)]

    @property
    def mode(self) -> str:
        return self.folder.mode or self.remembered_mode

    @property
    def moved_from(self) -> str | None:
        earlier = self._record.location if self._record else self.storage.location
        return None if earlier == self.storage.location else earlier

    @property
    def is_known(self) -> bool:
        """Only a folder that the table has been run with may be cleaned."""
        table, location = self.view.storage.location, self.storage.location
        if (record := self._record) is None:
            return False
        is_here = location in (record.location, Storage(record.location).location)
        return is_here or (record.is_beside(table, location) and record.is_gone)

    def record(self) -> None:
        """Note where it is. Commands go through `attach`, which checks first."""
        record = FolderRecord(
            name=self.log.source,
            location=self.storage.location,
            glob=self.folder.glob,
            table=self.view.storage.location,
            link=self.folder.link or (self._record.link if self._record else None),
            mode=self.mode,
        )
        if record != self._record:
            leave_format_1(self.view)
            if (last := last_behind(self.view.storage, record.link)) and last.name != record.name:
                replace(last, link=None).write(self.view.storage)
            record.write(self.view.storage)
            self._record, self.remembered_mode = record, record.mode

    def order(self, entry: FileEntry) -> tuple[bool, int, str]:
        return loading_order(self.view.options, entry)

    def list_files(self) -> Listing:
        # The log first: a listing older than the log could bring back a file's earlier content.
        self.log.catch_up()
        listing = self._list_whole()
        return self._list_whole() if self._has_changed_mode(listing) else listing

    def list_changed(self, paths: Collection[str]) -> Listing | None:
        """List only these paths. Return None if that would not show all that they stand for."""
        self.log.catch_up()
        if self.mode == "sync" or (entries := self.folder.look_at(paths)) is None:
            return None
        listing = replace(self._sorted_out(entries), is_whole=False)
        return None if self._has_changed_mode(listing) else listing

    def _has_changed_mode(self, listing: Listing) -> bool:
        """A running worker follows the folder's record, which it reads only when that matters."""
        before = self.mode
        if self.folder.mode is None and self._record and (listing.new or listing.held):
            self.remembered_mode = self.log.read_folder_mode()
        return self.mode != before

    def _list_whole(self) -> Listing:
        if self.mode != "sync":
            return self._sorted_out(self.folder.list_files())
        entries = self.folder.list_files(with_markers=True)
        listing = self._sorted_out([entry for entry in entries if not is_marker(entry)])
        new, loaded = set(listing.new), set(listing.loaded)
        # An export goes whole or not at all, whatever the age or the past of some of its files.
        for export in find_exports(entries):
            if not loaded.issuperset(export.files):
                loaded.difference_update(export.files)
            if new.isdisjoint(export.files):
                continue
            unread = [e for e in export.files if listing.too_old.pop(e, None) or e in new]
            if reason := export.why_not_whole(self.storage):
                listing.held |= dict.fromkeys(unread, reason)
            elif newer := self._newer_than(export):
                reason = (
                    f"Its export is older than {newer.path}, which it would undo; to sync it all "
                    "the same, run 'headrace files TABLE PATH --reload'."
                )
                listing.too_old |= dict.fromkeys(unread, reason)
            else:
                listing.exports.append(export)
        listing.new = sorted((e for each in listing.exports for e in each.files), key=self.order)
        listing.loaded = [entry for entry in listing.loaded if entry in loaded]
        return listing

    def _newer_than(self, export: Export) -> FileEntry | None:
        """Return a newer file of another export, unless that was refused or dated in the future."""
        log, own_ns = self.log, export.newest.modified_ns
        if (newest_ns := log.newest_ns) is None or newest_ns <= own_ns:
            return None
        newer = (
            entry
            for entry in reversed(log.latest)
            if own_ns < entry.modified_ns <= newest_ns
            and not export.has_place_for(entry.path)
            and log.latest_status(entry) in (FileStatus.LOADED, FileStatus.WAITING)
        )
        return next(newer, None)

    def _check_repointed(self, running: Collection[FolderRecord | None]) -> None:
        """Following a link to another folder must leave no file behind, and load none again."""
        last = last_behind(self.view.storage, self.folder.link)
        if last is None or last == self._record:
            return
        if last not in running and not last.is_gone:
            LandingFolder(self.view, last.folder, last)._check_loaded(self.folder)
        self._check_no_copies()

    def _check_loaded(self, successor: Folder) -> None:
        listing = self.list_files()
        waiting = (e for e in listing.undone if self.log.latest_status(e) is FileStatus.WAITING)
        if owed := [*waiting, *listing.new, *listing.held]:
            raise InvalidUsage(
                f"{successor.link} now leads to {successor.storage.location}, but "
                f"{self.storage.location} has files that are not loaded yet, such as "
                f"{owed[0].path}. Point the link back until they are, or take them out."
            )

    def _check_no_copies(self) -> None:
        new = self.list_files().new if os.path.isdir(self.storage.location) else []
        for other in self.all_of(self.view) if new else ():
            if other.log.source != self.log.source:
                other.log.catch_up()
                loaded = set(map(in_seconds, other._loaded()))
                copies = [entry for entry in new if entry.size and in_seconds(entry) in loaded]
                if copies and compare_content(other.storage, self.storage, copies) is not False:
                    refuse_copy(self.folder, other.storage.location, copies[0])

    def _loaded(self) -> Iterator[FileEntry]:
        return (e for e in self.log.latest if self.log.latest_status(e) is FileStatus.LOADED)

    def _sorted_out(self, entries: list[FileEntry]) -> Listing:
        entries.sort(key=self.order)
        listing, limits = Listing(files=len(entries)), self._limits()
        restored = self._restored(entries)
        for entry in (entry for entry in entries if entry not in restored):
            logged = self.log.latest.get(entry)
            # One that was skipped had gone, or changed, and is now back as it was.
            if logged is None or self.log.status_of(logged) is FileStatus.SKIPPED:
                if reason := next((why for ns, why in limits if entry.modified_ns < ns), None):
                    listing.too_old[entry] = reason
                else:
                    listing.new.append(entry)
            elif self.log.status_of(logged) is not FileStatus.LOADED or logged.has_only_rejects:
                listing.undone.append(entry)
            elif self._is_done_with(logged):
                listing.loaded.append(entry)
        return listing

    def _restored(self, entries: Sequence[FileEntry]) -> set[FileEntry]:
        """Return the loaded files that are back from an archive, which keeps whole seconds."""
        log, entries = self.log, entries if self.storage.is_local else []
        cut = {e for e in entries if e.modified_ns % 10**9 == 0 and e not in log.latest}
        return cut and cut.intersection(map(in_seconds, self._loaded()))

    def note_unlogged(self, new: Sequence[FileEntry]) -> None:
        """Note since when each of the files that are not logged yet has been as it is."""
        now = self.view.clock()
        # A time that is still to come was noted before the clock was set back.
        self._first_seen = {entry: min(now, self._first_seen.get(entry, now)) for entry in new}

    def first_unsettled(self) -> FileEntry | None:
        """Return the first of the unlogged files that may still be being written."""
        settled_before = self.view.clock() - self.view.options.settle_time
        for entry in self._first_seen:
            # Watching a file settles it even if its clock runs ahead of ours.
            if (
                self._first_seen[entry] > settled_before
                and self.storage.last_touched(entry) > settled_before
            ):
                return entry
        return None

    def _is_done_with(self, file: Logged) -> bool:
        """A file that a link leads out to is kept."""
        is_cleaned = self.view.options.clean_source != "off" and self.is_known
        return is_cleaned and not self.storage.is_behind_link(file.entry.path)

    def _limits(self) -> list[tuple[int, str]]:
        """Return each time before which files are not read, with the reason."""
        options, log = self.view.options, self.log
        limits = []
        if log.compacted.floor_ns is not None:
            limits.append((log.compacted.floor_ns, PURGED))
        if options.input_retention is not None:
            oldest_ns = int((self.view.clock() - options.input_retention) * 1e9)
            limits.append((oldest_ns, "It is older than input_retention."))
        if options.max_file_age is not None and log.newest_ns is not None:
            oldest_ns = log.newest_ns - int(options.max_file_age * 1e9)
            limits.append(
                (oldest_ns, "It is older than the newest file by more than max_file_age.")
            )
        return limits


def attach(folders: Sequence[LandingFolder], *, confirms_cleaning: bool) -> None:
    """Make folders their table's sources."""
    check_cleaning(folders, confirms_cleaning=confirms_cleaning)
    for folder in folders:
        folder.record()
    for view in {folder.view for folder in folders}:
        forget_deleted_sources(view)


def check_modes(folders: Sequence[LandingFolder], format: str) -> None:
    """Raise for a mode in which none of a folder's files could be loaded."""
    for folder in folders:
        chosen = folder.view.options.format if format == "auto" else format
        if folder.mode == "sync":
            check_syncable(folder.view.definition, chosen)
        elif folder.mode == "patch" and chosen in ("debezium", "dms"):
            raise InvalidUsage(
                f"The format {chosen} says itself what each record changes, so "
                f"{folder.storage.location} cannot be loaded as patches; use the mode upsert."
            )


def check_some_file_fits(listings: Mapping[LandingFolder, Listing], format: str) -> None:
    """Catch a misspelt key before it is fixed, and a wrong format before it rejects all."""
    errors = []
    for folder, listing in listings.items():
        view = folder.view
        settings = view.read_settings(ReadSettings(format=format))
        for entry in (entry for entry in listing.new if entry.size):
            try:
                chunk = next(read_chunks(input_file(folder.storage, entry, settings)))
                check_batches([chunk.batch], view.snapshot.schema, view.definition.roles)
            except InvalidInput as error:
                errors.append(error)
            except FileNotFoundError:
                continue
            else:
                return
    if errors:
        raise next((each for each in errors if isinstance(each, MissingColumn)), errors[0])


def check_cleaning(folders: Sequence[LandingFolder], *, confirms_cleaning: bool) -> None:
    """A stored clean_source must not reach a folder that was only meant for a backfill."""
    if confirms_cleaning:
        return
    for folder in folders:
        how = folder.view.options.clean_source
        if how != "off" and not folder.is_known and read_sources(folder.view.storage):
            raise InvalidUsage(
                f"This table has clean_source={how}, and {folder.storage.location} is new to it; "
                "confirm or change that with --set."
            )


def check_apart(folders: Sequence[Storage], table: Storage, state: Storage | None = None) -> None:
    """Headrace's own files must not be taken for input, nor input for a table's leftovers."""
    if len({folder.location for folder in folders}) < len(folders):
        raise InvalidUsage("A landing folder is named twice; name it once, with one pattern.")
    states = [] if state is None else [("--state-dir", state)]
    for folder in folders:
        if os.path.isfile(folder.location):
            raise InvalidUsage(
                f"{folder.location} is a file; name its folder, or quote the pattern."
            )
        others = [("other landing folder", other) for other in folders if other is not folder]
        for name, other in [("table", table), *states, *others]:
            steps = other.location.removeprefix(folder.location).split("/")
            if is_within(other.location, folder.location) and not any(map(is_ignored, steps)):
                raise InvalidUsage(f"The {name} is inside the landing folder; put it elsewhere.")
    for name, other in [*states, *(("landing folder", f) for f in folders)]:
        if is_within(other.location, table.location):
            raise InvalidUsage(f"The {name} is inside the table's folder; put it elsewhere.")
