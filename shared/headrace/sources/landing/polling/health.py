"""What is wrong with the files of a table's landing folders, although its loads succeed."""

import logging
import time
from collections import Counter
from collections.abc import Iterable, Sequence

from headrace.options import HOUR
from headrace.sources.landing.folder import LandingFolder, Listing
from headrace.sources.landing.outcomes import FileStatus
from headrace.sources.landing.seen_log import SeenLog
from headrace.storage.backend import FileEntry
from headrace.table.core.result import NULLED

_NAMED_MAX = 10  # Of the files that one poll finds.
_MISSING_SECONDS_MIN = HOUR  # So that the next good file does not hide a bad one from an alert.

logger = logging.getLogger(__name__)


class FolderHealth:
    """The rejected files that are still in the folders, and the columns that files have lacked."""

    def __init__(self, folders: Sequence[LandingFolder]) -> None:
        self._folders = folders
        self._waiting: dict[LandingFolder, set[FileEntry]] = {}
        self._rejected: dict[LandingFolder, set[FileEntry]] = {}
        self._unlogged: dict[LandingFolder, dict[str, float]] = {}  # Each path, since when.
        self._totals: Counter[str] | None = None
        self._missing: dict[str, float] = {}  # When a file last lacked each.

    @property
    def is_new(self) -> bool:
        return self._totals is None

    def resume(self, missing_columns: Iterable[str]) -> None:
        """Carry on with what an earlier worker has found."""
        self._missing = dict.fromkeys(missing_columns, time.monotonic())

    @property
    def rejected_files(self) -> int:
        return sum(map(len, self._rejected.values()))

    @property
    def missing_columns(self) -> list[str]:
        return sorted(self._missing)

    @property
    def unlogged_seconds(self) -> float | None:
        """How long a file has been waiting to settle. One that keeps growing never does."""
        times = [at for paths in self._unlogged.values() for at in paths.values()]
        return time.monotonic() - min(times) if times else None

    def note_listing(self, folder: LandingFolder, listing: Listing) -> None:
        earlier, log = self._rejected.get(folder, set()), folder.log
        known = {*listing.new, *listing.undone}
        if not listing.is_whole:
            known |= self._waiting.get(folder, set())
            known.update(folder.folder.look_at(e.path for e in earlier) or ())
        rejected = {entry for entry in known if _is_rejected(log, entry)}
        self._waiting[folder] = {
            entry for entry in known if log.latest_status(entry) is FileStatus.WAITING
        }.union(listing.new)
        self._rejected[folder] = rejected
        since, now = self._unlogged.get(folder, {}), time.monotonic()
        self._unlogged[folder] = {
            entry.path: since.get(entry.path, now)
            for entry in listing.new
            if log.latest_status(entry) is not FileStatus.WAITING
        }
        for entry in sorted(rejected - earlier, key=folder.order)[:_NAMED_MAX]:
            reason = log.latest[entry].reason or f"{entry.path}: All of its rows are rejects."
            logger.warning("A file is rejected: %s", reason, extra=_about(folder))

    def note_totals(self) -> None:
        """Look at what the commits since the last call have counted."""
        if not self._folders:
            return
        stored = self._folders[0].view.state.totals
        totals = sum((Counter(stored.get(f.log.source, {})) for f in self._folders), Counter())
        news, self._totals = totals - (totals if self._totals is None else self._totals), totals
        if not (news["inserted"] or news["updated"]):
            return
        now = time.monotonic()
        lacked = [name.removeprefix(NULLED) for name in news if name.startswith(NULLED)]
        if fresh := sorted(set(lacked) - self._missing.keys()):
            message = "A file lacks the columns %s, so its rows have nulls there."
            logger.warning(message, ", ".join(fresh), extra=_about(self._folders[0]))
        self._missing = {
            name: at for name, at in self._missing.items() if now < at + _MISSING_SECONDS_MIN
        } | dict.fromkeys(lacked, now)


def _is_rejected(log: SeenLog, entry: FileEntry) -> bool:
    fate = log.latest_status(entry)
    return fate is FileStatus.REJECTED or (
        fate is FileStatus.LOADED and log.latest[entry].has_only_rejects
    )


def _about(folder: LandingFolder) -> dict[str, str]:
    return {"table": folder.view.storage.location}
