"""Vacuum: deleting the files that no retained version, and no commit in flight, can need."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from headrace.delta import vectors
from headrace.delta.actions import Action, DataFile
from headrace.delta.log import read_commit
from headrace.delta.log_listing import LogListing, commit_path
from headrace.delta.log_upkeep import entries_before
from headrace.delta.protocol import check_writable
from headrace.delta.storage import STAGING, Entry
from headrace.errors import InvalidUsage, VersionNotFound
from headrace.options import HOUR, SAFE_RETENTION
from headrace.table.documents import STATE_ROOT, decode_document, encode_document
from headrace.table.state import state_number, state_path
from headrace.table.store import UNCOMMITTED_SECONDS_MAX, TableStore

MARKER = f"{STATE_ROOT}/vacuum.json"
_ORPHAN_SECONDS_MIN = 2 * UNCOMMITTED_SECONDS_MAX
# A writer confirms its commit against the one before, so the newest entries outlast any retention.
_LOG_VERSIONS_MIN = 50
_STATE = re.compile(
    rf"{STATE_ROOT}/(state/[^/]*|.*/[0-9a-f]{{32}}\.parquet(#\d+)?)"
)  # And journals.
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
    oldest_version: int
    superseded: list[Entry]
    orphans: list[Entry]
    log_entries: list[str]


class VacuumSchedule:
    """The time of the last vacuum is in the table, so that cron jobs and beats agree on it."""

    def __init__(self, store: TableStore) -> None:
        self._store = store
        self._last: float | None = None

    def is_due(self) -> bool:
        store = self._store
        if store.snapshot.metadata is None:
            return False
        interval = min(HOUR, max(1, store.options.history_retention / 4))
        if self._last is None or abs(store.clock() - self._last) >= interval:
            self._last = (store.snapshot.metadata.get("createdTime") or 0) / 1000
            with suppress(FileNotFoundError):
                self._last = (
                    decode_document(store.storage, MARKER, store.storage.read(MARKER))["at_ms"]
                    / 1000
                )
        return abs(store.clock() - self._last) >= interval


def vacuum(
    store: TableStore, retention: float | None = None, *, dry_run: bool = False, force: bool = False
) -> VacuumResult:
    """`retention`, in seconds, stands in for the table's own."""
    if (
        retention is not None
        and retention < min(SAFE_RETENTION, store.options.history_retention)
        and not force
    ):
        raise InvalidUsage(
            "A retention of under an hour can delete files that a running query is reading; "
            "give a longer one, or force it."
        )
    find = partial(store.at_latest, partial(_find_garbage, store, retention))
    garbage = find()
    if garbage is None:
        return VacuumResult()
    if garbage.orphans and not dry_run:
        # Their writer may only be stalled. A commit makes it lose, and it then writes them again.
        store.until_committed(lambda: store.commit("VACUUM START") or None)
        fenced, garbage = set(garbage.orphans), find() or garbage
        garbage.orphans[:] = [entry for entry in garbage.orphans if entry in fenced]
    files = [*garbage.superseded, *garbage.orphans]
    if not dry_run:
        # The log goes last: it is how a vacuum that is cut off would know these files again.
        store.storage.delete([entry.path for entry in files])
        for path in garbage.log_entries:
            store.storage.delete([path])
        store.storage.replace(MARKER, encode_document({"at_ms": store.now_ms()}))
    return VacuumResult(
        paths=(*sorted(entry.path for entry in files), *garbage.log_entries),
        size=sum(entry.size for entry in files),
        oldest_version=garbage.oldest_version,
    )


def _find_garbage(store: TableStore, retention: float | None) -> _Garbage | None:
    if store.version is None:
        return None
    storage, now = store.storage, store.clock()
    # Files are listed before the log is read, so the log accounts for every committed one.
    present = storage.walk(skip=_is_left_alone, follow_links=False)
    store.catch_up()
    check_writable(store.snapshot, storage.location)
    latest, listing = store.snapshot.version, LogListing.read(storage)

    def committed_at(version: int) -> float:
        return storage.stat(commit_path(version)).modified_ns / 1e9

    def version_at(time: float) -> int:
        return listing.oldest + bisect_right(
            range(listing.oldest + 1, latest + 1), time, key=committed_at
        )

    options = store.options
    oldest = version_at(now - (options.history_retention if retention is None else retention))
    if retention is None:
        retention = options.history_retention
        oldest = max(
            oldest, min(latest + 1 - options.history_max_versions, version_at(now - SAFE_RETENTION))
        )

    try:
        needed = set(_paths_of(store.log.snapshot_at(oldest).files.values()))
    except VersionNotFound as error:  # Another vacuum is at work.
        raise FileNotFoundError(str(error)) from error
    expired: set[str] = set()
    for version in range(listing.oldest + 1, latest + 1):
        actions = read_commit(storage, version)
        if version > oldest:
            needed.update(_paths_of(_files_in(actions, "add")))
        else:
            expired.update(_paths_of(_files_in(actions, "remove")))
    if (number := state_number(store.snapshot)) is not None:
        needed.add(state_path(number))
    needed.update(segment.path for journal in store.state.journals.values() for segment in journal)

    # State is written anew for each attempt, so what predates a commit can join no later one.
    state_before = committed_at(oldest) if oldest in listing.commits else 0.0
    orphans_before = now - max(retention, _ORPHAN_SECONDS_MIN)
    superseded, orphans = [], []
    for entry in present:
        if entry.path in needed:
            continue
        written, is_state = entry.modified_ns / 1e9, _STATE.fullmatch(entry.path)
        if entry.path in expired or (is_state and written < state_before):
            superseded.append(entry)
        elif written < orphans_before and (is_state or _MAY_BE_ORPHAN.fullmatch(entry.path)):
            orphans.append(entry)

    settled = max(latest - _LOG_VERSIONS_MIN, version_at(now - SAFE_RETENTION))
    # Readers start from `_last_checkpoint`, so what it names must stay.
    checkpoint = listing.checkpoint_for(min(oldest, settled, store.log.last_checkpoint()))
    return _Garbage(oldest, superseded, orphans, entries_before(storage, checkpoint or 0))


def _is_left_alone(name: str) -> bool:
    is_ours = name in (STATE_ROOT, vectors.FOLDER) or "=" in name
    return name.startswith(("_", ".")) and not is_ours


def _files_in(actions: Iterable[Action], kind: str) -> Iterator[DataFile]:
    return (DataFile.named_by(action[kind]) for action in actions if kind in action)


def _paths_of(files: Iterable[DataFile]) -> Iterator[str]:
    for file in files:
        yield file.storage_path
        if file.vector and not file.vector.is_inline:
            yield file.vector.path
