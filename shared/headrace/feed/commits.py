"""Following a table's log for the feed: what each commit did to which files, and when."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from headrace.delta.actions import Action, DataFile
from headrace.delta.log import decode_stored
from headrace.delta.log_listing import LogListing, commit_path
from headrace.delta.protocol import check_readable
from headrace.delta.snapshot import Snapshot
from headrace.errors import HistoryExpired, StorageError, VersionNotFound
from headrace.table.core import definition
from headrace.table.core.subscriptions import FeedPosition, commit_digest
from headrace.table.core.transaction import KEY_CHANGE
from headrace.table.core.view import TableView
from headrace.table.maintenance.vacuum import oldest_kept_version

_ONE_BY_ONE = 64  # Only a long backlog is worth requests for commits that may not be there.


class FileChange(NamedTuple):
    """A data file before and after a commit. None means that it was not in the table."""

    before: DataFile | None
    after: DataFile | None

    @property
    def rows(self) -> int:
        """About how many rows it added or took away."""
        return abs(_live_rows(self.before) - _live_rows(self.after))


@dataclass(frozen=True, kw_only=True)
class Commit:
    """A snapshot counts as a commit that added every file."""

    version: int
    time: float  # It only paces the scans: it never falls, and is never in the future.
    timestamp_ms: int  # As its writer's clock had it.
    changes: Sequence[FileChange]
    schema: pa.Schema
    earlier_schema: pa.Schema
    is_snapshot: bool = False

    @property
    def changes_schema(self) -> bool:
        return self.schema is not self.earlier_schema


class CommitReader:
    """A cursor over a table's log, which says what each commit did to its files."""

    def __init__(self, view: TableView, start: FeedPosition, clock: Callable[[], float]) -> None:
        self._storage, self._clock = view.storage, clock
        self._time = 0.0
        self._snapshot = Snapshot()
        # The version and digest of the last entry that it has read, which a backup may lack.
        self.last_read: tuple[int, int] | None = None
        if start.base_version < (oldest := oldest_kept_version(view)) and oldest > 0:
            raise self.expired(start.version)
        if start.version > view.snapshot.version + 1:
            raise VersionNotFound(
                f"Table {self._storage.location} has no version {start.version} yet."
            )
        if start.base_version >= 0:
            try:
                self._snapshot = view.log.snapshot_at(start.base_version)
            except VersionNotFound:
                raise self.expired(start.version) from None
            check_readable(self._snapshot, self._storage.location)
        # Cleanup deletes the oldest entries first, so while this one stands, none after it is gone.
        self._anchor: tuple[bytes, str] | None = None
        with suppress(FileNotFoundError):
            self._anchor = self._storage.read_tagged(commit_path(self.version))
            self.last_read = self.version, commit_digest(self._anchor[0])

    @property
    def version(self) -> int:
        """The last that it has read."""
        return self._snapshot.version

    def as_snapshot(self) -> Commit:
        self._time, files = self._clock(), self._snapshot.files
        return Commit(
            version=self.version,
            time=self._time,
            timestamp_ms=int(self._time * 1000),
            changes=[FileChange(None, files[path]) for path in sorted(files)],
            schema=self._snapshot.schema,
            earlier_schema=pa.schema([]),
            is_snapshot=True,
        )

    def read(self, most: int) -> list[Commit]:
        """Return the next commits. After an error, none has been passed over."""
        storage, first = self._storage, self.version + 1
        found = []
        with suppress(FileNotFoundError):
            for version in range(first, first + min(most, _ONE_BY_ONE)):
                found.append(storage.read_tagged(commit_path(version)))
            rest = [commit_path(version) for version in range(first + _ONE_BY_ONE, first + most)]
            found.extend(storage.map(storage.read_tagged, rest))
        if self._anchor is not None:
            is_unbroken = storage.etag(path := commit_path(self.version)) == self._anchor[1]
            with suppress(FileNotFoundError):  # A copy of the table has other ETags.
                is_unbroken = is_unbroken or storage.read(path) == self._anchor[0]
        else:
            is_unbroken = bool(found) or (LogListing.read(storage).oldest <= first)
        if not is_unbroken:
            raise self.expired(first)
        decoded = [
            decode_stored(storage, commit_path(n), c) for n, (c, _) in enumerate(found, first)
        ]
        infos = (action.get("commitInfo", {}) for actions in decoded for action in actions)
        if any(info.get("operation") == KEY_CHANGE for info in infos):
            raise HistoryExpired(
                f"{storage.location} has been given another key; start again from a snapshot, "
                "first dropping the subscription if it has a name."
            )
        if found:
            self._anchor = found[-1]
            self.last_read = first + len(found) - 1, commit_digest(found[-1][0])
        return list(map(self._apply, decoded))

    def expired(self, version: int) -> HistoryExpired | StorageError:
        if self._storage.etag(definition.PATH) is None:
            return StorageError(
                f"The table {self._storage.location} is gone; mount it, or put it back."
            )
        if self._is_ahead():
            return ahead_of_table(self._storage.location)
        return HistoryExpired(
            f"The changes of version {version} of {self._storage.location} have expired; start "
            "again from a snapshot, first dropping the subscription if it has a name."
        )

    def _is_ahead(self) -> bool:
        """Cleanup takes the log's oldest entries, and a restored backup lacks its newest."""
        if self.last_read is None:
            return False
        version, digest = self.last_read
        with suppress(FileNotFoundError):
            return commit_digest(self._storage.read(commit_path(version))) != digest
        latest = LogListing.read(self._storage).latest
        return latest is None or latest < version

    def _apply(self, actions: Sequence[Action]) -> Commit:
        snapshot, schema = self._snapshot, self._snapshot.schema
        touched = (action.get("add") or action.get("remove") for action in actions)
        paths = sorted({file["path"] for file in touched if file and file.get("dataChange", True)})
        before = [snapshot.files.get(path) for path in paths]
        snapshot.apply(actions, snapshot.version + 1)
        check_readable(snapshot, self._storage.location)
        if (snapshot.schema.names, snapshot.schema.types) == (schema.names, schema.types):
            snapshot.schema = schema
        info: Action = next(
            (action["commitInfo"] for action in actions if "commitInfo" in action), {}
        )
        now = self._clock()
        stamp = info.get("inCommitTimestamp", info.get("timestamp"))
        timestamp_ms = stamp if isinstance(stamp, int) else int(now * 1000)
        self._time = max(self._time, min(timestamp_ms / 1000, now))
        return Commit(
            version=snapshot.version,
            time=self._time,
            timestamp_ms=timestamp_ms,
            changes=list(map(FileChange, before, map(snapshot.files.get, paths))),
            schema=snapshot.schema,
            earlier_schema=schema,
        )


def ahead_of_table(location: str) -> HistoryExpired:
    return HistoryExpired(
        f"The subscription is ahead of {location}, which has been put back to an earlier version; "
        "start again from a snapshot, first dropping the subscription if it has a name."
    )


def _live_rows(file: DataFile | None) -> int:
    if file is None:
        return 0
    return file.size // 8 if file.rows is None else file.live_rows
