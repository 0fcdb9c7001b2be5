"""Following a Delta log, and adding to it with put-if-absent.

Readers fail on a table without columns, so there is no Delta log until the schema is known. What
must be committed before then (the position after an empty file, say) goes to the pre-schema log. It
has the same form, and its last entry is version 0 itself, which whoever finds copies into place.
"""

import json
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice

from headrace.delta.actions import ENGINE, Action, decode_commit, encode_commit
from headrace.delta.log.checkpoint import decoding_checkpoint, read_checkpoint
from headrace.delta.log.listing import LAST_CHECKPOINT, LogListing, checkpoint_path, commit_path
from headrace.delta.protocol import IN_COMMIT_TIMESTAMPS, is_active
from headrace.delta.snapshot import NO_VERSION, Snapshot
from headrace.errors import CommitUnknown, CorruptTable, StorageError, VersionNotFound
from headrace.failpoints import Failpoint
from headrace.storage.damage import decoding
from headrace.storage.storage import Storage

PRE_SCHEMA_LOG = "_headrace/prelude"

# Passes the storage and the actions, before a commit is attempted.
BEFORE_COMMIT = Failpoint("before a commit")
# Passes nothing, before a commit looks for versions beyond a gap in the log. True skips the search.
BEFORE_GAP_SEARCH = Failpoint("before the search for a gap")
# Passes nothing, once a commit's file exists. True trusts it without checking the anchor.
BEFORE_ANCHOR_CHECK = Failpoint("before a commit's anchor is checked")

_ATTEMPTS_MAX = 3
_IDLE_SECONDS = 60
_FRESH_SECONDS = 2
_PROBED_VERSIONS = 8
_CHECKPOINT_ACTIONS_A_COMMIT = 200
# A checkpoint is also due after this much log, which every reader has to parse.
CHECKPOINT_LOG_BYTES = 16 << 20
# After a large checkpoint, the log must first be about twice what that would take as JSON.
_LOG_BYTES_A_CHECKPOINT_ACTION = 1000
_LOG_BYTES_A_CHECKPOINT_BYTE = 4
_REMEMBERED_COMMITS_MAX = 10_000


class Log:
    """A table's Delta log, with the latest snapshot of it that this process has seen.

    It is not safe to share between threads.
    """

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.snapshot = Snapshot()
        self._checkpoint_version = NO_VERSION
        self._checkpoint_actions = 0
        self._checkpoint_bytes = 0
        # The sizes of the commits that the snapshot ends with, oldest first.
        self._commit_bytes: deque[int] = deque(maxlen=_REMEMBERED_COMMITS_MAX)
        self._pre_schema_length = 0
        self._tried_at = self._looked_at = time.monotonic()
        # The path and ETag of the log file that the snapshot ends with. Cleanup deletes the oldest
        # files first, so while this one stands, no later version's name has been freed.
        self._anchor: tuple[str, str | None] | None = None

    def catch_up(self) -> None:
        # Without an anchor the snapshot is reloaded, so an interruption cannot leave it half moved.
        anchor, self._anchor, self._looked_at = self._anchor, None, time.monotonic()
        if anchor is not None:
            with self._noticing_renames():
                newest = _read_commits(self.storage, self.snapshot, self._commit_bytes) or anchor
            if self._stands(anchor):
                if newest != anchor:
                    self.storage.make_found_durable(newest[0])
                self._anchor = newest
                return
        self._reload()

    def has_news(self) -> bool:
        """Say whether `catch_up` may find anything. It reads no file."""
        if self.snapshot.version == NO_VERSION:
            return self.storage.etag(self._next_pre_schema_path()) is not None
        has_next = self.storage.etag(commit_path(self.snapshot.version + 1)) is not None
        return has_next or self._anchor is None or not self._stands(self._anchor)

    def commit(self, actions: Sequence[Action]) -> bool:
        """Create the version after the snapshot. Return False if another writer created it first.

        After any error but `CommitUnknown`, nothing was committed.
        """
        BEFORE_COMMIT(self.storage, actions)
        if self.snapshot.version == NO_VERSION:
            return self._commit_to_pre_schema_log(actions)
        anchor, version = self._anchor, self.snapshot.version + 1
        if anchor is None:
            return False
        if not BEFORE_GAP_SEARCH() and (self._has_later_versions() or self._is_cut_off(anchor)):
            return False
        path, content = commit_path(version), encode_commit(actions)
        etag = self._create(path, content)
        if etag is None:
            return False
        self._anchor = None
        with suppress(StorageError):
            if BEFORE_ANCHOR_CHECK() or self._stands(anchor):
                with self._noticing_renames():
                    self.snapshot.apply(actions, version)
                self._commit_bytes.append(len(content))
                self._anchor = path, etag
                return True
            if LogListing.read(self.storage).oldest > version:  # Its statistics may be erased ones.
                self.storage.delete([path])
        raise CommitUnknown(
            f"Version {version} of {self.storage.location} could not be confirmed, because the log "
            "was cleaned up or unreachable meanwhile; check the table and repeat the write."
        )

    def snapshot_at(self, version: int) -> Snapshot:
        listing = LogListing.read(self.storage)
        if listing.latest is not None and 0 <= version <= listing.latest:
            with suppress(FileNotFoundError):
                snapshot, _, _ = _load(self.storage, listing, version)
                if snapshot.version == version:
                    return snapshot
        versions = "none yet" if listing.latest is None else f"{listing.oldest} to {listing.latest}"
        raise VersionNotFound(
            f"Table {self.storage.location} has no version {version}; it has {versions}."
        )

    def last_checkpoint(self) -> int:
        """Return the version that `_last_checkpoint` names, if that checkpoint is there."""
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            pointer = json.loads(self.storage.read(LAST_CHECKPOINT))
            version, self._checkpoint_actions = int(pointer["version"]), int(pointer.get("size", 0))
            self._checkpoint_bytes = int(pointer.get("sizeInBytes") or 0)
            is_single = self.storage.etag(checkpoint_path(version)) is not None
            if is_single or version in LogListing.read(self.storage).checkpoints:
                return version
        return NO_VERSION

    def has_outgrown_checkpoint(self, commits: int) -> bool:
        """Say whether this many commits, or many bytes of log, follow the last checkpoint.

        A large checkpoint takes long to write, so it is due less often by either measure.
        """

        def has_outgrown() -> bool:
            commits_min = max(commits, self._checkpoint_actions // _CHECKPOINT_ACTIONS_A_COMMIT)
            bytes_min = max(
                CHECKPOINT_LOG_BYTES,
                self._checkpoint_actions * _LOG_BYTES_A_CHECKPOINT_ACTION,
                self._checkpoint_bytes * _LOG_BYTES_A_CHECKPOINT_BYTE,
            )
            since = max(0, self.snapshot.version - max(self._checkpoint_version, 0))
            sizes = islice(reversed(self._commit_bytes), since)
            return since >= commits_min or sum(sizes) >= bytes_min

        if has_outgrown():
            self._checkpoint_version = self.last_checkpoint()  # There may be a newer one by now.
        return has_outgrown()

    def next_in_commit_ms(self, now_ms: int) -> int | None:
        """Return the time for the next commit to hold, if the table wants one. It must rise."""
        if not is_active(self.snapshot, "inCommitTimestamp", IN_COMMIT_TIMESTAMPS):
            return None
        info = read_commit(self.storage, self.snapshot.version)[0].get("commitInfo", {})
        return max(now_ms, int(info.get("inCommitTimestamp", 0)) + 1)

    @contextmanager
    def _noticing_renames(self) -> Iterator[None]:
        """Whatever follows a snapshot knows a file's partition by its columns' names."""
        before = self.snapshot.partition_columns
        yield
        if self.snapshot.partition_columns != before:
            self.snapshot = self.snapshot.afresh()

    def _has_later_versions(self) -> bool:
        """A lost commit leaves a free name behind the latest version, which must not be filled.

        A writer that has been idle lists the log. A busy one cannot be far behind, and on a disk,
        where that is cheap, it looks at the next few names.
        """
        version, before, self._tried_at = self.snapshot.version, self._tried_at, time.monotonic()
        if self._tried_at - before > _IDLE_SECONDS:
            has_later = (LogListing.read(self.storage).latest or 0) > version
        else:
            later = range(version + 2, version + 2 + _PROBED_VERSIONS * self.storage.is_local)
            has_later = any(self.storage.etag(commit_path(n)) is not None for n in later)
        if has_later and self.storage.etag(commit_path(version + 1)) is None:
            self._anchor = None
        return has_later

    def _is_cut_off(self, anchor: tuple[str, str | None]) -> bool:
        """An erase deletes even the newest entries, and a write under way should only start again.

        On an object store, a writer that has only just looked is spared the request.
        """
        is_fresh = not self.storage.is_local and time.monotonic() < self._looked_at + _FRESH_SECONDS
        return not is_fresh and not self._stands(anchor)

    def _stands(self, anchor: tuple[str, str | None]) -> bool:
        return self.storage.etag(anchor[0]) == (anchor[1] or "")

    def _reload(self) -> None:
        self._anchor = None
        for _ in range(_ATTEMPTS_MAX):
            listing = LogListing.read(self.storage)
            if listing.latest is None:
                if self._follow_pre_schema_log():
                    continue
                return
            with suppress(FileNotFoundError):  # Cleanup overtook the listing.
                snapshot, anchor, sizes = _load(self.storage, listing, listing.latest)
                if snapshot.version == listing.latest:
                    self.storage.make_found_durable(commit_path(snapshot.version))
                    self._commit_bytes = deque(sizes, _REMEMBERED_COMMITS_MAX)
                    self.snapshot, self._anchor = snapshot, anchor
                    return
        lost = max({*range(listing.latest or 0)}.difference(listing.commits), default=0)
        raise CorruptTable(
            f"The log of {self.storage.location} has a gap: {commit_path(lost)} is missing; "
            "restore it from a backup."
        )

    def _follow_pre_schema_log(self) -> bool:
        """Read the pre-schema log's new entries. Return whether it has ended, with version 0."""
        if self.snapshot.version != NO_VERSION:
            raise CorruptTable(f"The log of {self.storage.location} is gone; was it deleted?")
        while True:
            try:
                content = self.storage.read(self._next_pre_schema_path())
            except FileNotFoundError:
                return False
            actions = decode_stored(self.storage, self._next_pre_schema_path(), content)
            self.storage.make_found_durable(self._next_pre_schema_path())
            if any("metaData" in action for action in actions):
                self.storage.create(commit_path(0), content)
                return True
            self.snapshot.apply(actions, NO_VERSION)
            self._pre_schema_length += 1

    def _commit_to_pre_schema_log(self, actions: Sequence[Action]) -> bool:
        transactions = self.snapshot.transactions | {
            action["txn"]["appId"]: action["txn"] for action in actions if "txn" in action
        }
        whole = [action for action in actions if "txn" not in action]
        whole += [{"txn": txn} for txn in transactions.values()]
        if self._create(self._next_pre_schema_path(), encode_commit(whole)) is None:
            return False
        try:
            self._reload()
        except StorageError as error:
            raise CommitUnknown(f"{error} The write takes effect once that is mended.") from error
        return True

    def _next_pre_schema_path(self) -> str:
        return f"{PRE_SCHEMA_LOG}/{self._pre_schema_length:020}.json"

    def _create(self, path: str, content: bytes) -> str | None:
        """Return the ETag if the file now holds our content, and None if it holds another's."""
        failure = None
        for _ in range(_ATTEMPTS_MAX):
            try:
                if (etag := self.storage.create(path, content)) is not None:
                    return etag
            except StorageError as error:
                failure = error
            # A request whose reply was lost may have landed: only the file itself can say.
            try:
                found, etag = self.storage.read_tagged(path)
                if found != content:
                    return None
                self.storage.make_durable(path)
                return etag or ""
            except (FileNotFoundError, StorageError) as error:
                is_absent = isinstance(error, FileNotFoundError)
        if failure and is_absent and self.storage.is_local:
            raise failure  # On a disk, no request is still on its way.
        raise CommitUnknown(
            f"{failure or f'Cannot read back {path}.'} The commit may or may not have landed; "
            "check the table and repeat the write."
        )


def read_commit(storage: Storage, version: int) -> list[Action]:
    return decode_stored(storage, commit_path(version), storage.read(commit_path(version)))


def is_ours(storage: Storage, version: int) -> bool:
    """Say from its first bytes whether Headrace wrote a commit."""
    head = bytes(storage.read_range(commit_path(version), 0, 256))
    return head.startswith(b'{"commitInfo"') and f'"engineInfo":"{ENGINE}"'.encode() in head


def _load(
    storage: Storage, listing: LogListing, version: int
) -> tuple[Snapshot, tuple[str, str | None] | None, list[int]]:
    """Rebuild a version, or as much of it as the log allows.

    Return it with its anchor, and the sizes of the commits that were read.
    """
    snapshot, anchor, sizes = Snapshot(), None, []
    if (start := listing.checkpoint_for(version)) is not None:
        parts = listing.checkpoints[start]
        path = commit_path(start) if start in listing.commits else parts[0]
        anchor = path, storage.etag(path)
        with decoding_checkpoint(storage, parts[0]):
            snapshot.apply(read_checkpoint(storage, parts), start)
            if snapshot.metadata is None or snapshot.protocol is None:
                raise ValueError("it lacks the table's schema or protocol")
    paths = [commit_path(n) for n in range(snapshot.version + 1, version + 1)]
    for path, (content, etag) in zip(paths, storage.map(storage.read_tagged, paths), strict=True):
        with decoding(storage, path):
            snapshot.apply(decode_commit(content), snapshot.version + 1)
        anchor = path, etag
        sizes.append(len(content))
    return snapshot, anchor, sizes


def _read_commits(
    storage: Storage, snapshot: Snapshot, sizes: deque[int]
) -> tuple[str, str | None] | None:
    """Apply the commits that follow a snapshot, and note their sizes. Return the last's anchor."""
    anchor = None
    while True:
        path = commit_path(snapshot.version + 1)
        try:
            content, etag = storage.read_tagged(path)
        except FileNotFoundError:
            break
        with decoding(storage, path):
            snapshot.apply(decode_commit(content), snapshot.version + 1)
        anchor = path, etag
        sizes.append(len(content))
    return anchor


def decode_stored(storage: Storage, path: str, content: bytes) -> list[Action]:
    with decoding(storage, path):
        return decode_commit(content)
