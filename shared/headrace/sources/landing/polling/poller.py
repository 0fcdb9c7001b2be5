"""A poll: list a table's folders, log the files that are ready, and clear away the loaded ones."""

import logging
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from math import inf

from headrace.errors import StorageError
from headrace.options import Options
from headrace.sources.landing.folder import PURGED, LandingFolder, Listing
from headrace.sources.landing.full_loads import follows_full_load, has_waiting_full_load
from headrace.sources.landing.listing import arrival_order
from headrace.sources.landing.outcomes import FileStatus
from headrace.sources.landing.polling.cleaning import clean
from headrace.sources.landing.polling.health import FolderHealth
from headrace.sources.landing.polling.lister import Lister
from headrace.sources.landing.polling.watcher import FolderSubscription
from headrace.sources.landing.seen_log import BatchMode
from headrace.storage.backend import FileEntry

logger = logging.getLogger(__name__)


class Poller:
    """Polls the landing folders of one table."""

    def __init__(
        self,
        folders: Sequence[LandingFolder],
        subscribe: Callable[[str], FolderSubscription] | None = None,
    ) -> None:
        """`subscribe` has a local folder watched, from the first poll on."""
        self._folders, self._subscribe = folders, subscribe
        self._reported: dict[LandingFolder, set[FileEntry]] = {}
        self._listers: dict[LandingFolder, Lister] = {}
        self.health = FolderHealth(folders)

    def rest_seconds(self) -> float:
        """Return how long the next poll may wait, unless the watcher asks for one."""
        return min((lister.rest_seconds() for lister in self._listers.values()), default=inf)

    def poll(self, should_pause: Callable[[], bool] = lambda: False) -> int:
        """Return how many files were logged. A folder's failure is raised after the rest."""
        listings, failures = {}, []
        self._listers = self._listers or {f: Lister(f, self._subscribe) for f in self._folders}
        for folder, lister in self._listers.items():
            try:
                listings[folder] = lister.list_files()
            except StorageError as error:
                failures.append(error)
            else:
                folder.note_unlogged(listings[folder].new)
        self.health.note_totals()
        logged = _log_in_order(listings, should_pause)
        for folder, listing in listings.items():
            self._report_skipped(folder, listing)
            self.health.note_listing(folder, listing)
            for entry in listing.loaded:
                if should_pause():
                    break
                clean(folder.storage, entry, folder.view.options.clean_source)
        if failures:
            raise failures[0]
        return logged

    def _report_skipped(self, folder: LandingFolder, listing: Listing) -> None:
        skipped = {entry for entry, reason in listing.too_old.items() if reason != PURGED}
        if fresh := skipped - (reported := self._reported.get(folder, set())):
            example = min(fresh, key=arrival_order)
            logger.warning(
                "Skipping %d files, such as %r: %s",
                len(fresh),
                example.path,
                listing.too_old[example],
            )
        self._reported[folder] = skipped if listing.is_whole else skipped | reported


def log_again(folder: LandingFolder, files: Sequence[FileEntry]) -> None:
    """Log files whatever became of them before, but for those that are waiting already."""
    log = folder.log
    for batch in split_into_batches(files, folder.view.options):
        while owed := [
            entry for entry in batch if log.latest_status(entry) is not FileStatus.WAITING
        ]:
            if log.append(owed, BatchMode(folder.mode)):
                break
            log.catch_up()


def log_export_again(folder: LandingFolder, files: Sequence[FileEntry], *, force: bool) -> None:
    """Log an export whatever became of it before, unless it is waiting on the same terms."""
    log, mode = folder.log, BatchMode("sync", force)

    def is_waiting() -> bool:
        pending = (n for n in range(log.position.batch, log.end) if log.modes[n] == mode)
        return any([file.entry for file in log.batches[n]] == list(files) for n in pending)

    while not (is_waiting() or log.append(files, mode)):
        log.catch_up()


def split_into_batches(files: Sequence[FileEntry], options: Options) -> Iterator[list[FileEntry]]:
    batch: list[FileEntry] = []
    size = 0
    for entry in files:
        is_full = len(batch) >= options.max_files_per_batch
        if batch and (is_full or size + entry.size > options.max_bytes_per_batch):
            yield batch
            batch, size = [], 0
        batch.append(entry)
        size += entry.size
    if batch:
        yield batch


def _log_in_order(listings: dict[LandingFolder, Listing], should_pause: Callable[[], bool]) -> int:
    """A batch ends where the next file is another folder's, which keeps one order across them."""
    # An export's newest file stands for all of it.
    exports = {(e.newest, f): e.files for f, listing in listings.items() for e in listing.exports}
    ready = [(e, f) for f, listing in listings.items() if not listing.exports for e in listing.new]
    ready += exports
    unsettled = [folder.order(entry) for folder in listings if (entry := folder.first_unsettled())]
    # No file may overtake one that is still settling.
    if barrier := min(unsettled, default=None):
        ready = [(entry, folder) for entry, folder in ready if folder.order(entry) < barrier]
    ready.sort(key=lambda file: file[1].order(file[0]))
    logged = 0
    for (folder, follows), files in groupby(
        ready, lambda file: (file[1], follows_full_load(file[1].view.options, file[0]))
    ):
        # The loader takes the folders by their files' times, so these wait for a later poll.
        if follows and any(has_waiting_full_load(f.log) for f in listings if f is not folder):
            break
        if listings[folder].exports:
            batches = [exports[file] for file in files]
        else:
            batches = list(split_into_batches([entry for entry, _ in files], folder.view.options))
        for batch in batches:
            if (logged and should_pause()) or not folder.log.append(batch, BatchMode(folder.mode)):
                return logged
            logged += len(batch)
    return logged
