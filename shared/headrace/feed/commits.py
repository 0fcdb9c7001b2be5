"""Following a table's log for the feed: what each commit did to which files, and when."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import pyarrow as pa

from headrace.delta.actions import Action, DataFile
from headrace.delta.column_mapping import has_identities, physical_name, renamed_as
from headrace.delta.log.listing import LogListing, commit_path
from headrace.delta.log.log import decode_stored
from headrace.delta.protocol import check_readable
from headrace.delta.snapshot import Snapshot
from headrace.errors import HistoryExpired, StorageError, VersionNotFound
from headrace.inputs.column_change import ColumnChange
from headrace.inputs.roles import Roles
from headrace.table.core import definition
from headrace.table.core.columns.rules import roles_after
from headrace.table.core.columns.versions import roles_at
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
    """What one version did to the files. A snapshot counts as a commit that added every file."""

    version: int
    time: float  # It only paces the scans: it never falls, and is never in the future.
    timestamp_ms: int  # As its writer's clock had it.
    changes: Sequence[FileChange]
    schema: pa.Schema
    earlier_schema: pa.Schema  # The same object, unless the columns have changed.
    roles: Roles  # By the names that the columns have here.
    change: ColumnChange = field(default_factory=ColumnChange)
    is_snapshot: bool = False

    @property
    def changes_schema(self) -> bool:
        return self.schema is not self.earlier_schema


class CommitReader:
    """A cursor over a table's log, which says what each commit did to its files."""

    def __init__(self, view: TableView, start: FeedPosition, clock: Callable[[], float]) -> None:
        self._view, self._storage, self._clock = view, view.storage, clock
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
        self._roles = roles_at(view, self.version, self._snapshot.schema)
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
            roles=self._roles,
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
        is_ahead = self._view.snapshot.version < first + len(found) - 1
        if is_ahead and any("metaData" in action for actions in decoded for action in actions):
            self._view.catch_up()  # Only the definition knows of a rename that rewrote the files.
        if found:
            storage.make_found_durable(commit_path(first))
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
        change = ColumnChange() if snapshot.schema is schema else self._follow_columns(schema)
        if not change and _are_alike(schema, snapshot.schema):
            schema = snapshot.schema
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
            roles=self._roles,
            change=change,
        )

    def _follow_columns(self, earlier: pa.Schema) -> ColumnChange:
        """Return what the commit that was just applied did to the columns' names."""
        schema, version, roles = self._snapshot.schema, self.version, self._roles
        if not earlier:
            self._roles = roles_at(self._view, version, schema)
            return ColumnChange()
        if has_identities(earlier) and has_identities(schema):
            now = {physical_name(column): column.name for column in schema}
            names = {column.name: now.get(physical_name(column)) for column in earlier}
        else:
            recorded = self._view.definition.shaping.column_changes
            own = next((each for each in recorded if each.version == version), ColumnChange())
            after = {name: own.after(name) for name in earlier.names}
            names = {old: new if new in schema.names else None for old, new in after.items()}
        change = ColumnChange(
            renamed={old: new for old, new in names.items() if new and new != old},
            dropped=[old for old, new in names.items() if new is None],
        )
        self._roles = replace(
            roles,
            key=roles_after(roles.key, change),
            sequence=roles_after(roles.sequence, change),
            partition_by=roles_after(roles.partition_by, change),
        )
        return change


def _are_alike(earlier: pa.Schema, schema: pa.Schema) -> bool:
    """Say whether the earlier schema reads the same values, under the same names and types."""
    if earlier is schema:
        return True
    if (earlier.names, earlier.types) != (schema.names, schema.types):
        return False
    return not has_identities(earlier) or (
        has_identities(schema) and renamed_as(earlier, schema).types == schema.types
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
