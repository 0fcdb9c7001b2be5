"""Keeping the log short: writing checkpoints, and deleting what they make needless."""

import json
import re
from functools import partial

from headrace.delta.arrow_reading import open_parquet
from headrace.delta.checkpoint import encode_checkpoint, gather_removes
from headrace.delta.log import Log, read_commit
from headrace.delta.log_listing import (
    LAST_CHECKPOINT,
    LOG,
    LogListing,
    checkpoint_path,
    commit_path,
)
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
    if log.last_checkpoint() < snapshot.version:
        _point_to(storage, snapshot.version, content, actions)
    elif storage.etag(commit_path(snapshot.version)) is None:  # An erase has overtaken it.
        storage.delete([checkpoint_path(snapshot.version)])


def begin_log_at(log: Log, version: int) -> None:
    """Leave nothing in the log of earlier versions, which a checkpoint's removes would name."""
    storage, latest = log.storage, log.snapshot.version
    listing, sidecars = LogListing.read(storage), storage.names(_SIDECARS)
    if listing.oldest > version:  # Vacuum has gone further meanwhile.
        version = listing.oldest
    kept = sorted({version, latest})
    for each in kept:
        commits = storage.map(partial(read_commit, storage), range(version + 1, each + 1))
        removes = gather_removes(storage, [], commits)
        content, actions = encode_checkpoint(log.snapshot_at(each), removes, 0)
        storage.replace(checkpoint_path(each), content)
    if log.last_checkpoint() <= latest:
        _point_to(storage, latest, content, actions)
    for path in entries_before(storage, version):
        storage.delete([path])
    others = (
        p for n, parts in listing.checkpoints.items() if version <= n <= latest for p in parts
    )
    storage.delete(sorted(set(others).difference(map(checkpoint_path, kept))))
    if max(listing.checkpoints, default=0) <= latest:
        storage.delete([f"{_SIDECARS}/{name}" for name in sidecars])


def _point_to(storage: Storage, version: int, content: bytes, actions: int) -> None:
    pointer = {"version": version, "size": actions, "sizeInBytes": len(content)}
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
