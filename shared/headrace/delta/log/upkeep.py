"""Keeping the log short: writing checkpoints, and deleting what they make needless."""

import json
import re
from functools import partial

from headrace.delta.arrow_reading import open_parquet
from headrace.delta.log.checkpoint import encode_checkpoint, gather_removes
from headrace.delta.log.listing import (
    LAST_CHECKPOINT,
    LOG,
    LogListing,
    checkpoint_path,
    commit_path,
)
from headrace.delta.log.log import Log, read_commit
from headrace.delta.snapshot import Snapshot
from headrace.errors import VersionNotFound
from headrace.storage.storage import Storage

_CLOCK_SLACK_MS = 1000
_SIDECARS = f"{LOG}/_sidecars"
_VERSIONED = re.compile(r"\.?(\d{20})\.")


def write_checkpoint(log: Log, expired_ms: int, vacuumed_version: int) -> None:
    """Checkpoint the log's snapshot. Two processes may do so at once."""
    storage, snapshot = log.storage, log.snapshot
    if log.last_checkpoint() >= snapshot.version:
        return
    listing = LogListing.read(storage)
    earlier = listing.checkpoint_for(snapshot.version)
    first = 0 if earlier is None else earlier + 1
    basis = _tagged(storage, commit_path(0) if earlier is None else listing.checkpoints[earlier][0])
    commits = storage.map(partial(read_commit, storage), range(first, snapshot.version + 1))
    removes = gather_removes(
        storage, [] if earlier is None else listing.checkpoints[earlier], commits
    )
    if 0 < listing.oldest <= vacuumed_version and listing.oldest in listing.commits:
        # Vacuum has taken the files that were removed before the log begins.
        cleaned_ms = storage.stat(commit_path(listing.oldest)).modified_ns // 1_000_000
        expired_ms = max(expired_ms, cleaned_ms - _CLOCK_SLACK_MS)
    content, actions = encode_checkpoint(snapshot, removes, expired_ms)
    if storage.create(checkpoint_path(snapshot.version), content) is None:
        content = storage.read(checkpoint_path(snapshot.version))
        actions = open_parquet(content).metadata.num_rows
    _publish(log, snapshot, (content, actions), basis)


def begin_log_at(log: Log, version: int) -> None:
    """Leave nothing in the log of earlier versions, which a checkpoint's removes would name."""
    storage = log.storage
    # A checkpoint may land during the first round. A later one finds that its basis has gone.
    for _ in range(2):
        kept = _replace_checkpoints(log, version)
        for path in entries_before(storage, version):
            storage.delete([path])
        if LogListing.read(storage).checkpoints.keys() <= kept:
            break
        log.catch_up()


def _replace_checkpoints(log: Log, version: int) -> set[int]:
    """Checkpoint a version and the latest afresh, delete the others from there, and return both."""
    storage, latest = log.storage, log.snapshot.version
    listing, sidecars = LogListing.read(storage), storage.names(_SIDECARS)
    if (version := max(version, listing.oldest)) > latest:  # Another erase has gone further.
        return set()
    basis, kept = _tagged(storage, commit_path(version)), sorted({version, latest})
    for each in kept:
        commits = storage.map(partial(read_commit, storage), range(version + 1, each + 1))
        removes = gather_removes(storage, [], commits)
        try:
            snapshot = log.snapshot_at(each)
        except VersionNotFound as error:
            raise FileNotFoundError(str(error)) from error
        encoded = encode_checkpoint(snapshot, removes, 0)
        storage.replace(checkpoint_path(each), encoded[0])
        _publish(log, snapshot, encoded, basis)
    found = listing.checkpoints.items()
    others = {path for n, parts in found if version <= n <= latest for path in parts}
    storage.delete(sorted(others.difference(map(checkpoint_path, kept))))
    if max(listing.checkpoints, default=0) <= latest:
        storage.delete([f"{_SIDECARS}/{name}" for name in sidecars])
    return set(kept)


def _tagged(storage: Storage, path: str) -> tuple[str, str | None]:
    return path, storage.etag(path)


def _publish(
    log: Log, snapshot: Snapshot, encoded: tuple[bytes, int], basis: tuple[str, str | None]
) -> None:
    """Point readers to a checkpoint that was built on a file of the log, and has just been stored.

    If that file has changed, an erase may have come between, and the checkpoint must not undo it.
    """
    storage, version = log.storage, snapshot.version
    if _tagged(storage, basis[0]) != basis:
        if storage.etag(commit_path(version)) is None:
            storage.delete([checkpoint_path(version)])
            return
        encoded = encode_checkpoint(snapshot, gather_removes(storage, [], []), 0)
        storage.replace(checkpoint_path(version), encoded[0])
    if log.last_checkpoint() <= version:
        pointer = {"version": version, "size": encoded[1], "sizeInBytes": len(encoded[0])}
        storage.replace(LAST_CHECKPOINT, json.dumps(pointer).encode())


def entries_before(storage: Storage, version: int) -> list[str]:
    """Return the log's files of earlier versions, in the order in which they must be deleted."""
    found = ((_VERSIONED.match(name), name) for name in storage.names(LOG))
    earlier = sorted(
        (int(match[1]), name)
        for match, name in found
        if match and int(match[1]) < version + name.endswith(".compacted.json")
    )
    return [f"{LOG}/{name}" for _, name in earlier]
