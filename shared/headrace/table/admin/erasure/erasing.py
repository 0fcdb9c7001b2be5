"""An erase, step by step. Each step can be repeated, so the next erase finishes one that crashed.

1. One commit deletes the rows, scrubs the journals, and notes the keys' hashes.
2. The live files that still have those rows, masked, are compacted.
3. A second commit fences whatever other writers have staged meanwhile.
4. The history that names any file which had the rows is deleted, and so is every stray file.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pyarrow as pa

from headrace.delta.data.parquet import read_rows
from headrace.delta.log.upkeep import begin_log_at
from headrace.delta.vectors import to_rows
from headrace.errors import InvalidUsage
from headrace.failpoints import Failpoint
from headrace.table.admin.erasure import marking, subscribers
from headrace.table.admin.erasure.dead_files import DeadFiles
from headrace.table.admin.erasure.earlier_states import earlier_states
from headrace.table.admin.erasure.leftovers import clear_first_commit, find_leftovers
from headrace.table.admin.erasure.scrubbing import Scrubber
from headrace.table.admin.past.finder import KeyFinder
from headrace.table.admin.past.walk import oldest_readable
from headrace.table.cache.purging import purge_cache
from headrace.table.core.keys.hashing import Hashes
from headrace.table.core.transaction import Transaction, transact
from headrace.table.core.view import TableView
from headrace.table.journals.erased import note_finished, unfinished_erasures
from headrace.table.maintenance.compaction import compact_files
from headrace.table.maintenance.folder_listing import FolderListing
from headrace.table.maintenance.vacuum import note_oldest_kept, paths_in_use

# After each step. It passes the step's number.
AFTER_STEP = Failpoint("after a step of an erase")

_UNREACHED = (
    "The files that you have loaded or landed, those in _archive included, and their names.",
    "The sources: databases, topics, and producers, which may send the rows again.",
    "Backups and copies of the table, and the old versions that a bucket keeps.",
    "What subscribers have been sent, with the tables and the queues that they feed.",
    "The service's logs, and the reasons for rejecting whole files, which may quote a cell.",
)
_OTHER_CACHES = "The caches of other machines' programs, until they next write to the table."
_SERVICE = "A service's caches and embedded Redis, until it has run for a few minutes."
_RETURNED = "The new rows that newer records have given the keys meanwhile; erase them again."


@dataclass(frozen=True, kw_only=True)
class EraseResult:
    """What an erase did or, in a dry run, would do."""

    version: int
    """The table's version afterwards."""
    keys: int
    """The distinct keys that were given."""
    rows: int
    """The live rows that were deleted."""
    absent: int
    """The keys that had no live row, whether they were deleted before or are misspelt."""
    rejects: int
    """The rejects that held a key, or may have."""
    files_rewritten: int
    """The live data files that held a key, in a live row or a masked one."""
    versions_lost: int
    """The versions that could be read before, and no longer can."""
    oldest_version: int
    """The oldest version that can still be read. A dry run may give one that is yet to come."""
    subscriptions_lost: tuple[str, ...]
    """The named subscriptions that miss changes, and must start again from a snapshot."""
    unreached: tuple[str, ...]
    """Sentences about the places that may still have the values."""


class Erasure:
    """The erase of some keys. A preview reads no file that the erase would then read again."""

    def __init__(
        self,
        view: TableView,
        keys: pa.Table,
        cache_dirs: Sequence[Path],
        on_progress: Callable[[str], None] = lambda line: None,
        service: str = _SERVICE,
    ) -> None:
        """The keys are as the table stores them. `service` says what it cannot reach of one."""
        self._service = service
        self._view, self._cache_dirs, self._on_progress = view, cache_dirs, on_progress
        if not len(keys):
            raise InvalidUsage("There is no key to erase; give at least one that fits the table.")
        self._keys = marking.distinct_hashes(view, keys)
        unfinished, self._versions = view.at_latest(partial(unfinished_erasures, view))
        self._every_key, _ = Hashes.concatenate([self._keys, unfinished]).sort()
        self._own = KeyFinder(view, self._keys)
        self._all = KeyFinder(view, self._every_key) if len(unfinished) else self._own
        self._scrubber, self._dead = Scrubber(view, keys), DeadFiles(view)

    def preview(self) -> EraseResult:
        return self._view.at_latest(self._preview)

    def run(self, clear_elsewhere: Callable[[], Sequence[str]] = list) -> EraseResult:
        """`clear_elsewhere` is the last step, and returns sentences on what it has not reached."""
        view, dead, on_progress = self._view, self._dead, self._on_progress
        on_progress("Searching the data files...")
        holders = view.at_latest(self._all.present_holders)
        readable = range(oldest_readable(view), view.snapshot.version + 1)
        absent = view.at_latest(self._count_absent)
        marked = marking.mark(view, self._keys, self._scrubber, self._own, dead)
        AFTER_STEP(1)
        while True:
            searched, metadata = self._rewrite_holders()
            AFTER_STEP(2)
            listed = FolderListing.read(view.storage)
            if (fenced := transact(view, partial(self._fence, metadata))) is not None:
                break
        version, needed = fenced
        AFTER_STEP(3)
        view.at_latest(dead.catch_up)
        oldest = self._first_clean_version(searched, version - 1)
        lost = subscribers.let_pass(view, oldest, dead, on_progress)
        needed |= view.at_latest(partial(paths_in_use, view))
        needed |= view.at_latest(
            partial(earlier_states, view, listed.files, oldest, self._every_key)
        )
        leftovers = find_leftovers(view, listed, needed, dead, oldest, self._all)
        self._forget(oldest, leftovers.deleted)
        left = [f"{path} in the table's folder; delete it yourself." for path in leftovers.left]
        left += clear_elsewhere()
        note_finished(view, self._versions | {marked.version or 0})
        if view.at_latest(self._own.live_rows):
            left.append(_RETURNED)
        result = self._result(marked.deleted, absent, len(holders), readable, oldest, lost)
        return replace(result, unreached=(*result.unreached, *left))

    def _preview(self) -> EraseResult:
        view = self._view
        view.check_writable()
        self._on_progress("Searching the data files...")
        holders, version = self._all.present_holders(), view.snapshot.version
        self._dead.catch_up()
        rows = sum(len(live) for _, live in self._own.live_rows())
        oldest = version + 1 if holders else self._first_clean_version(version, version)
        lost = [
            name
            for name, each in subscribers.behind(view, oldest).items()
            if not subscribers.is_running(each)
            and (rows or subscribers.has_changes_ahead(each, self._dead, oldest))
        ]
        readable = range(oldest_readable(view), version + 1)
        return self._result(rows, self._count_absent(), len(holders), readable, oldest, lost)

    def _first_clean_version(self, added_by: int, removed_by: int) -> int:
        return self._dead.first_clean_version(
            self._all, self._scrubber.mentions, added_by, removed_by, self._on_progress
        )

    def _result(
        self, rows: int, absent: int, files: int, readable: range, oldest: int, lost: Sequence[str]
    ) -> EraseResult:
        return EraseResult(
            version=self._view.snapshot.version,
            keys=len(self._keys),
            rows=rows,
            absent=absent,
            rejects=self._view.at_latest(self._scrubber.count_rejects),
            files_rewritten=files,
            versions_lost=len(range(readable.start, min(oldest, readable.stop))),
            oldest_version=max(oldest, readable.start),
            subscriptions_lost=tuple(lost),
            unreached=(*_UNREACHED, _OTHER_CACHES, self._service),
        )

    def _count_absent(self) -> int:
        view = self._view
        key, live = view.columns(view.definition.key), self._own.live_rows()
        found = (read_rows(view.storage, file, key, to_rows(rows)) for file, rows in live)
        present = marking.distinct_hashes(view, pa.concat_tables([key.empty_table(), *found]))
        return len(self._keys) - len(present)

    def _rewrite_holders(self) -> tuple[int, object]:
        """Return the version that was searched, and its metadata. A live row has come since."""
        view = self._view

        def masking() -> list[str]:
            return [
                file.path for file, rows in self._all.present_holders() if rows & view.mask(file)
            ]

        paths = view.at_latest(masking)
        searched, total = (view.snapshot.version, view.snapshot.metadata), len(paths)
        while paths := [path for path in paths if path in view.snapshot.files]:
            self._on_progress(f"Rewriting file {total - len(paths) + 1:,} of {total:,}...")
            compact_files(view, paths, self._cache_dirs)
        return searched

    def _fence(self, metadata: object, transaction: Transaction) -> tuple[int, set[str]] | None:
        """Return its version and the paths in use.

        Return None instead if a change of columns may have copied masked rows since the search.
        """
        view = self._view
        if view.snapshot.metadata != metadata:
            return None
        transaction.commit(
            "ERASE", [marking.fence(view)], state=self._scrubber.scrubbed(transaction)
        )
        return view.snapshot.version, paths_in_use(view)

    def _forget(self, oldest: int, paths: Sequence[str]) -> None:
        view, storage = self._view, self._view.storage
        self._on_progress("Deleting the history that had the rows...")
        note_oldest_kept(view, oldest)
        storage.delete(paths)
        storage.delete_empty_folders(lambda name: "=" in name)  # They are named by values.
        AFTER_STEP(4)
        if oldest > 0:
            clear_first_commit(storage)
            view.at_latest(partial(begin_log_at, view.log, oldest))
        for cache_dir in self._cache_dirs:
            purge_cache(view, cache_dir)
