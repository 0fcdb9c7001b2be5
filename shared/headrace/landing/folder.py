"""A landing folder as one table's source: which of its files are new, too old, or done with."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from headrace.delta.backend import Entry
from headrace.delta.storage import Storage
from headrace.landing.listing import Folder, arrival_order
from headrace.landing.outcomes import Fate, Logged
from headrace.landing.seen_log import SOURCES, SeenLog
from headrace.table.documents import STATE_ROOT, decode_document, encode_document
from headrace.table.store import TableStore

PURGED = (
    "It is older than the files that input_retention has purged from the seen log, so it may be "
    "loaded already."
)


@dataclass
class Listing:
    """A folder's files at one moment, each in arrival order."""

    new: list[Entry] = field(default_factory=list)
    too_old: dict[Entry, str] = field(default_factory=dict)  # With the limit that says so.
    loaded: list[Entry] = field(default_factory=list)  # And so due for cleaning.


class LandingFolder:
    def __init__(self, store: TableStore, folder: Folder) -> None:
        self.store, self.folder, self.storage = store, folder, folder.storage
        # A folder that moves is a new source.
        name = hashlib.sha256(os.fsencode(self.storage.location)).hexdigest()[:16]
        self.log = SeenLog(store, f"{SOURCES}/{name}")
        self._first_seen: dict[Entry, float] = {}

    @classmethod
    def all_of(cls, store: TableStore) -> list["LandingFolder"]:
        """Return the folders that a table has been run with."""
        folders = []
        for name in store.storage.names(f"{STATE_ROOT}/{SOURCES}"):
            path = f"{STATE_ROOT}/{SOURCES}/{name}/folder.json"
            with suppress(FileNotFoundError):
                fields = decode_document(store.storage, path, store.storage.read(path))
                folders.append(cls(store, Folder(Storage(fields["location"]), fields["glob"])))
        return folders

    def record(self) -> None:
        content = encode_document({"location": self.storage.location, "glob": self.folder.glob})
        self.store.storage.replace(f"{STATE_ROOT}/{self.log.source}/folder.json", content)

    def list_files(self) -> Listing:
        # The log first: a listing older than the log could bring back a file's earlier content.
        self.log.catch_up()
        entries = sorted(self.folder.list_files(), key=arrival_order)
        listing, limits = Listing(), self._limits()
        for entry in entries:
            logged = self.log.latest.get(entry)
            # One that was skipped had gone, or changed, and is now back as it was.
            if logged is None or self.log.fate_of(logged) is Fate.SKIPPED:
                if reason := next((why for ns, why in limits if entry.modified_ns < ns), None):
                    listing.too_old[entry] = reason
                else:
                    listing.new.append(entry)
            elif self._is_done_with(logged):
                listing.loaded.append(entry)
        return listing

    def first_unsettled(self, new: Sequence[Entry]) -> Entry | None:
        now = self.store.clock()
        self._first_seen = {entry: self._first_seen.get(entry, now) for entry in new}
        settled_before = now - self.store.options.settle_time
        for entry in new:
            # Watching a file settles it even if its clock runs ahead of ours.
            if (
                self._first_seen[entry] > settled_before
                and self.storage.last_touched(entry) > settled_before
            ):
                return entry
        return None

    def _is_done_with(self, file: Logged) -> bool:
        """A file that gave only rejects is kept, and so is one that a link leads out to."""
        if self.store.options.clean_source == "off" or self.log.fate_of(file) is not Fate.LOADED:
            return False
        return bool(file.rows or not file.rejected) and not self.storage.is_behind_link(
            file.entry.path
        )

    def _limits(self) -> list[tuple[int, str]]:
        """Return each time before which files are not read, with the reason."""
        options, log = self.store.options, self.log
        limits = []
        if log.compacted.floor_ns is not None:
            limits.append((log.compacted.floor_ns, PURGED))
        if options.input_retention is not None:
            oldest_ns = int((self.store.clock() - options.input_retention) * 1e9)
            limits.append((oldest_ns, "It is older than input_retention."))
        if options.max_file_age is not None and log.newest_ns is not None:
            oldest_ns = log.newest_ns - int(options.max_file_age * 1e9)
            limits.append(
                (oldest_ns, "It is older than the newest file by more than max_file_age.")
            )
        return limits
