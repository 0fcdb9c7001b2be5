"""Vacuum: deleting the files that no retained version, and no commit in flight, can need."""

import math
import re
import time
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

from headrace.delta import vectors
from headrace.delta.actions import Action, DataFile
from headrace.delta.log.listing import LogListing, commit_path
from headrace.delta.log.log import is_ours, read_commit
from headrace.delta.log.upkeep import entries_before
from headrace.delta.protocol import FILE_RETENTION, interval_seconds
from headrace.errors import CorruptTable, InvalidUsage, VersionNotFound
from headrace.options import DAY, HOUR, SAFE_RETENTION
from headrace.storage.backend import FileEntry
from headrace.storage.local_folder import STAGING
from headrace.storage.storage import Storage
from headrace.table.core.documents import DEFINITION, STATE, STATE_ROOT, document, encode_document
from headrace.table.core.journal import FOLDED, TOMBSTONES
from headrace.table.core.state import TableState
from headrace.table.core.subscriptions import read_durable_subscriptions
from headrace.table.core.transaction import UNCOMMITTED_SECONDS_MAX, leave_format_1, transact
from headrace.table.core.trusted_time import TrustedTime
from headrace.table.core.view import TableView
from headrace.table.journals.copies import all_copies
from headrace.table.maintenance.folder_listing import FolderListing

MARKER = f"{STATE_ROOT}/vacuum.json"
_ORPHAN_SECONDS_MIN = 2 * UNCOMMITTED_SECONDS_MAX
# A writer confirms its commit against the one before, so the newest entries outlast any retention.
_LOG_VERSIONS_MIN = 50
_DELTAS_LOG_SECONDS = 30 * DAY
_LOG_ENTRIES_MIN = 200  # So many are deleted whatever the time. Their order allows no bulk delete.
# The definition, the state and its journals. Only a folded segment outlives a lost race.
_STATE = re.compile(
    rf"{STATE_ROOT}/((state|definitions)/[^/]*"
    rf"|.*/(?P<folded>{FOLDED})?[0-9a-f]{{32}}\.parquet(#\d+)?)"
)
# What a writer that crashed can leave. `#1` marks obstore's unfinished files.
_MAY_BE_ORPHAN = re.compile(
    rf"(([^/]*=[^/]*/)*[^/]*\.parquet|({vectors.FOLDER}/)?deletion_vector_[^/]*\.bin|{STAGING}/[^/]*)(#\d+)?"
)


@dataclass(frozen=True, kw_only=True)
class VacuumResult:
    """What was deleted or, in a dry run, would be."""

    paths: tuple[str, ...] = ()
    size: int = 0
    """In bytes, without the log's entries."""
    oldest_version: int | None = None
    """The oldest version that stays readable."""


@dataclass(frozen=True)
class _Garbage:
    """What a vacuum has found to delete."""

    oldest_version: int
    is_all: bool
    superseded: list[FileEntry]
    orphans: list[FileEntry]
    log_entries: list[str]
    notes: dict[str, Any]  # Which commits are not ours, so that the next vacuum need not look.


class VacuumSchedule:
    """The time of the last vacuum is in the table, so that cron jobs and beats agree on it."""

    def __init__(self, view: TableView) -> None:
        self._view = view
        self._last: float | None = None

    def is_due(self) -> bool:
        view = self._view
        if view.snapshot.metadata is None or not view.options.auto_vacuum:
            return False
        interval = min(HOUR, max(1, view.options.history_retention / 4))
        if self._last is None or abs(view.clock() - self._last) >= interval:
            created_ms = view.snapshot.metadata.get("createdTime") or 0
            self._last = _read_marker(view).get("at_ms", created_ms) / 1000
        return abs(view.clock() - self._last) >= interval


def vacuum(
    view: TableView,
    retention: float | None = None,
    *,
    dry_run: bool = False,
    force: bool = False,
    is_routine: bool = False,
    seconds_max: float = math.inf,
) -> VacuumResult:
    """`retention` stands in for the table's own. Past `seconds_max`, the rest is left for later.

    Nobody has asked for a routine vacuum, so it waits to believe a clock that has leapt.
    """
    view.catch_up()
    is_dangerous = retention is not None and retention < min(
        SAFE_RETENTION, view.options.history_retention
    )
    if is_dangerous and not (force or dry_run):
        raise InvalidUsage(
            "A retention of under an hour can delete files that a running query is reading; "
            "give a longer one, or use --force (force=True in Python)."
        )
    theirs = interval_seconds(view.snapshot.configuration, FILE_RETENTION)
    if retention is not None and retention < theirs and not (force or dry_run):
        raise InvalidUsage(
            f"The table's {FILE_RETENTION} is longer; give as long a one, or use --force "
            "(force=True in Python)."
        )
    trusted = view.at_latest(partial(_trusted_time, view))
    now = min(view.clock(), trusted.at_ms / 1000 if is_routine and trusted.leap_ms else math.inf)
    find = partial(view.at_latest, partial(_find_beside_others, view, retention, now, seconds_max))
    garbage = find()
    if garbage is None:
        return VacuumResult()
    freed = [] if dry_run else garbage.superseded
    # First, because on a full disk nothing can be written until something has been deleted.
    view.storage.delete([entry.path for entry in freed])
    if garbage.orphans and not dry_run:
        # Their writer may only be stalled. A commit makes it lose, and it then writes them again.
        transact(view, lambda transaction: transaction.commit("VACUUM START"))
        fenced, garbage = set(garbage.orphans), find() or garbage
        garbage.orphans[:] = [entry for entry in garbage.orphans if entry in fenced]
    rest = {*garbage.superseded, *garbage.orphans}.difference(freed)
    files = [*freed, *rest]
    oldest = max(garbage.oldest_version, oldest_kept_version(view))
    if not dry_run:
        # The log goes last: it is how a vacuum that is cut off would know these files again.
        view.storage.delete([entry.path for entry in rest])
        deadline, stays_due = (
            time.monotonic() + seconds_max,
            garbage.log_entries and not garbage.is_all,
        )
        for deleted, path in enumerate(garbage.log_entries):
            if deleted >= _LOG_ENTRIES_MIN and time.monotonic() > deadline:
                stays_due, garbage.log_entries[deleted:] = True, []
                break
            view.storage.delete([path])
        marker: dict[str, Any]
        marker = {"at_ms": 0 if stays_due else view.now_ms(), "oldest_version": oldest}
        marker["time"] = {"at_ms": trusted.at_ms, "leap_ms": trusted.leap_ms}
        leave_format_1(view)
        view.storage.replace(MARKER, encode_document(marker | garbage.notes))
    return VacuumResult(
        paths=(*sorted(entry.path for entry in files), *garbage.log_entries),
        size=sum(entry.size for entry in files),
        oldest_version=oldest,
    )


def oldest_kept_version(view: TableView) -> int:
    return int(_read_marker(view).get("oldest_version", 0))


def note_oldest_kept(view: TableView, version: int) -> None:
    if version > (marker := _read_marker(view)).get("oldest_version", 0):
        view.storage.replace(MARKER, encode_document(marker | {"oldest_version": version}))


def _trusted_time(view: TableView) -> TrustedTime:
    """A table without writes has only its vacuums to show that time goes by."""
    of_commits, stored = view.trusted_time(), _read_marker(view).get("time")
    if stored is None:
        return of_commits
    of_vacuums = TrustedTime(stored["at_ms"], stored["leap_ms"]).after(view.now_ms())
    return max(of_commits, of_vacuums, key=lambda trusted: (trusted.at_ms, -(trusted.leap_ms or 0)))


def _read_marker(view: TableView) -> dict[str, Any]:
    # Without it, a vacuum only comes early.
    with suppress(FileNotFoundError, CorruptTable), document(view.storage, MARKER) as marker:
        return marker
    return {}


def _find_beside_others(
    view: TableView, retention: float | None, now: float, seconds_max: float
) -> _Garbage | None:
    if view.version is None:
        return None
    try:
        return _find_garbage(view, retention, now, time.monotonic() + seconds_max)
    except VersionNotFound as error:  # Another vacuum is cleaning the log, so look again.
        raise FileNotFoundError(str(error)) from error


def _find_garbage(
    view: TableView, retention: float | None, now: float, deadline: float
) -> _Garbage:
    storage = view.storage
    # Files are listed before the log is read, so the log accounts for every committed one.
    listed = FolderListing.read(storage, _is_left_alone)
    view.catch_up()
    view.check_writable()
    latest, listing = view.snapshot.version, LogListing.read(storage)

    def committed_at(version: int) -> float:
        return storage.stat(commit_path(version)).modified_ns / 1e9

    def version_at(time: float) -> int:
        later = range(listing.oldest + 1, latest + 1)
        return listing.oldest + bisect_right(later, time, key=committed_at)

    def surely_at(time: float) -> int:
        """A commit that was made while the clock was behind is no older than those before it."""
        first = listing.oldest + (listing.oldest not in listing.commits)
        times = storage.map(committed_at, range(first, version_at(time) + 1))
        old = takewhile(lambda committed: not time < committed <= now + DAY, times)
        return max(listing.oldest, first - 1 + sum(1 for _ in old))

    settled = version_at(now - SAFE_RETENTION)
    settings = view.snapshot.configuration
    capped = 0
    if retention is None:
        theirs = interval_seconds(settings, FILE_RETENTION)
        retention = max(view.options.history_retention, theirs)
        capped = min(
            latest + 1 - view.options.history_max_versions, settled, version_at(now - theirs)
        )
    wanted = max(surely_at(now - retention), capped)
    subscribed = read_durable_subscriptions(storage).values()
    if bases := [each.position.base_version for each in subscribed]:
        spared_from = surely_at(now - view.options.subscription_retention)
        wanted = min([wanted, *(max(base, 0) for base in bases if max(base, 0) >= spared_from)])
    expired: set[str] = set()
    oldest = listing.oldest
    commits = storage.map(partial(read_commit, storage), range(oldest + 1, wanted + 1))
    while oldest < wanted and time.monotonic() < deadline:
        oldest += 1
        expired.update(_paths_of(_files_in(next(commits), "remove")))

    retained = range(oldest + 1, latest + 1)
    needed = paths_in_use(view) | _paths_to_restore(view, oldest)
    # Only another program brings a removed file back, as RESTORE does.
    marker = _read_marker(view)
    unsorted = range(max(oldest, marker.get("sorted_through", 0)) + 1, latest + 1)
    are_ours = zip(unsorted, storage.map(partial(is_ours, storage), unsorted), strict=True)
    foreign = [version for version in marker.get("foreign_versions", ()) if version in retained]
    foreign += [version for version, is_our_own in are_ours if not is_our_own]
    needed.update(*storage.map(partial(_added_in, storage), foreign))

    # State is written anew for each attempt, so what predates a commit can join no later one.
    state_before = committed_at(oldest) if oldest in listing.commits else 0.0
    state_before = (
        min(state_before, now - min(retention, SAFE_RETENTION)) if state_before <= now else 0
    )
    orphans_before = now - max(retention, _ORPHAN_SECONDS_MIN)
    superseded, orphans, unknown = [], [], []
    for entry in (entry for entry in listed.files if entry.path not in needed):
        written, state = entry.modified_ns / 1e9, _STATE.fullmatch(entry.path)
        if entry.path in expired or (state and not state["folded"] and written < state_before):
            superseded.append(entry)
        elif listed.is_in_inner_table(entry.path):
            continue
        elif written < orphans_before and state:
            orphans.append(entry)
        elif written < orphans_before and _MAY_BE_ORPHAN.fullmatch(entry.path):
            unknown.append(entry)
    for version in retained:
        if unknown:
            added = _added_in(storage, version)
            unknown = [e for e in unknown if e.path not in added and time.monotonic() < deadline]

    # Readers start from `_last_checkpoint`, so what it names must stay.
    cleanable = min(oldest, max(latest - _LOG_VERSIONS_MIN, settled), view.log.last_checkpoint())
    is_inherited = view.definition.is_adopted and "history_retention" not in view.definition.options
    log_seconds = interval_seconds(settings, "delta.logRetentionDuration")
    log_seconds = log_seconds or (_DELTAS_LOG_SECONDS if is_inherited else 0)
    cleanable = min(cleanable, version_at(now - log_seconds))
    is_protected = "delta.requireCheckpointProtectionBeforeVersion" in settings
    if is_protected or settings.get("delta.enableExpiredLogCleanup", "").lower() == "false":
        cleanable = 0
    log_entries = entries_before(storage, listing.checkpoint_for(cleanable) or 0)
    notes = {"sorted_through": latest, "foreign_versions": foreign}
    return _Garbage(oldest, oldest >= wanted, superseded, orphans + unknown, log_entries, notes)


def _paths_to_restore(view: TableView, version: int) -> set[str]:
    """Return a version's files and tombstones. The later versions' state is younger anyway."""
    snapshot = view.log.snapshot_at(version)
    paths = set(_paths_of(snapshot.files.values()))
    if (number := STATE.number_in(snapshot)) is not None and version < view.snapshot.version:
        with suppress(FileNotFoundError, CorruptTable):
            tombstones = TableState.read(view.storage, number).segments(TOMBSTONES)
            paths.update([STATE.path(number), *(segment.path for segment in tombstones)])
    return paths


def is_state_file(path: str) -> bool:
    return _STATE.fullmatch(path) is not None


def paths_in_use(view: TableView) -> set[str]:
    paths = set(_paths_of(view.snapshot.files.values()))
    paths.update(_paths_of(copy for *_, copy in all_copies(view)))
    paths.update(segment.path for journal in view.state.journals.values() for segment in journal)
    return paths | {each.path(n) for each in (STATE, DEFINITION) if (n := view.number_of(each))}


def _added_in(storage: Storage, version: int) -> set[str]:
    return set(_paths_of(_files_in(read_commit(storage, version), "add")))


def _is_left_alone(name: str) -> bool:
    is_the_tables = name in (STATE_ROOT, vectors.FOLDER) or "=" in name
    return name.startswith(("_", ".")) and not is_the_tables


def _files_in(actions: Iterable[Action], kind: str) -> Iterator[DataFile]:
    return (DataFile.named_by(action[kind]) for action in actions if kind in action)


def _paths_of(files: Iterable[DataFile]) -> Iterator[str]:
    for file in files:
        yield file.storage_path
        if file.vector and not file.vector.is_inline:
            yield file.vector.path
