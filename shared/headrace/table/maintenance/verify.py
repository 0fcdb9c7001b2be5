"""Checking a table's files, vectors, keys, index and fill counts against each other."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from headrace.delta.actions import DataFile
from headrace.delta.data.parquet import check_data_file, read_data_file
from headrace.delta.log.checkpoint import read_checkpoint
from headrace.delta.log.listing import LAST_CHECKPOINT, LogListing
from headrace.delta.log.log import read_commit
from headrace.delta.vectors import read_vector
from headrace.errors import CorruptTable, first_line
from headrace.table.buckets.fill_counts import FillStore
from headrace.table.buckets.refresh import Refresher
from headrace.table.core.definition import PATH
from headrace.table.core.documents import (
    STATE_ROOT,
    check_document,
    read_records,
    read_records_in_slices,
)
from headrace.table.core.keys.hashing import Hashes
from headrace.table.core.subscriptions import FOLDER as SUBSCRIPTIONS
from headrace.table.core.subscriptions import read_subscription, read_subscriptions
from headrace.table.core.view import TableView
from headrace.table.index.index_build import file_entries
from headrace.table.index.index_folder import damaged_runs, discard_index, has_index
from headrace.table.index.index_run import Entries
from headrace.table.index.key_index import KeyIndex
from headrace.table.index.scope import Scope
from headrace.table.journals.erased import unfinished_erasures
from headrace.table.maintenance.vacuum import MARKER
from headrace.table.maintenance.verify_history import history_problems


@dataclass(frozen=True, kw_only=True)
class VerifyResult:
    """It is true if there are no problems."""

    version: int | None
    files: int
    rows: int
    problems: tuple[str, ...]
    repaired: tuple[str, ...] = ()
    """The problems that `repair` mended, by rebuilding the key index and the fill counts."""

    @property
    def ok(self) -> bool:
        """Whether nothing is wrong."""
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok


def verify(
    view: TableView, cache_dirs: Sequence[Path], fills: FillStore | None, *, repair: bool
) -> VerifyResult:
    """Read every file that the latest version needs, and the indexes that these caches hold."""
    found = _check(view, cache_dirs, fills)
    if not repair or (found.version is None and found.problems):
        return found
    for cache_dir in cache_dirs:
        if has_index(cache_dir, view):
            discard_index(cache_dir, view)
    if fills is not None:
        Refresher(view, fills).run_all_now()
    after = _check(view, cache_dirs, fills)
    repaired = tuple(problem for problem in found.problems if problem not in after.problems)
    return replace(after, repaired=repaired)


def _check(view: TableView, cache_dirs: Sequence[Path], fills: FillStore | None) -> VerifyResult:
    try:
        view.catch_up()
    except CorruptTable as error:
        return VerifyResult(version=None, files=0, rows=0, problems=(str(error),))
    problems = [*_log_problems(view), *_state_problems(view), *_feed_problems(view)]
    cache_dirs = [cache_dir for cache_dir in cache_dirs if has_index(cache_dir, view)]
    runs = {cache_dir: list(damaged_runs(cache_dir, view)) for cache_dir in cache_dirs}
    indexes = {cache_dir: KeyIndex(view, cache_dir) for cache_dir in runs if not runs[cache_dir]}
    wrong_indexes: set[Path] = set()
    keys: list[Hashes] = []
    for file in list(view.snapshot.files.values()):
        try:
            entries = _read_checked(view, file)
        except FileNotFoundError:
            problems.append(f"{file.path}, or its deletion vector, is missing; restore it.")
        except CorruptTable as error:
            problems.append(str(error))
        else:
            keys.append(entries.keys)
            wrong_indexes |= {
                cache_dir
                for cache_dir, index in indexes.items()
                if cache_dir not in wrong_indexes and not _index_agrees(index, file, entries)
            }
    ordered, _ = Hashes.concatenate(keys).sort()
    if extra := len(ordered) - int(ordered.firsts().sum()):
        problems.append(f"{extra:,} rows repeat another's key; run 'headrace repair'.")
    if not problems:  # Otherwise no index can be right, and rebuilding one would not help.
        problems += history_problems(view)
        if len(unfinished_erasures(view)[0]):
            problems.append("An erase is under way, or was cut off; in that case, run it again.")
        problems += [
            f"The key index in {cache_dir} disagrees with the table; repair rebuilds it."
            for cache_dir in sorted(wrong_indexes)
        ]
    problems += [
        f"{run}, of the key index, fails its checksum; repair, or the next write, rebuilds it."
        for damaged in runs.values()
        for run in damaged
    ]
    if fills is not None:
        problems += _fill_problems(view, fills)
    files = len(view.snapshot.files)
    return VerifyResult(
        version=view.version, files=files, rows=len(ordered), problems=tuple(problems)
    )


def _read_checked(view: TableView, file: DataFile) -> Entries:
    def wrong(what: str) -> CorruptTable:
        return CorruptTable(f"{file.path} {what}; restore the table from a backup.")

    if (size := view.storage.stat(file.storage_path).size) != file.size:
        raise wrong(f"has {size:,} bytes where the log says {file.size:,}")
    rows = read_data_file(view.storage, file, view.snapshot.schema)
    if file.rows not in (None, len(rows)):
        raise wrong(f"has {len(rows):,} rows where the log says {file.rows:,}")
    mask = read_vector(view.storage, file.vector)
    if len(mask) != file.masked_rows or (mask and mask.max() >= len(rows)):
        raise wrong("has a deletion vector that does not match the log or the file")
    entries = file_entries(view, rows, mask).sorted()
    if len(entries) < len(rows) - len(mask):
        raise CorruptTable(f"{file.path} has rows with a null key; run 'headrace repair'.")
    number, shard = Scope.of(view, file.path)
    shards = view.definition.shardings[number].shards
    if shard is not None and (entries.keys.shards(shards) != shard).any():
        raise wrong("holds keys of another shard")
    return entries


def _index_agrees(index: KeyIndex, file: DataFile, entries: Entries) -> bool:
    try:
        found = index.find(entries.keys)
        numbers = [number for number, other in enumerate(found.files) if other.path == file.path]
        return (
            bool(np.isin(found.file, numbers).all())
            and np.array_equal(found.row, entries.row)
            and all(
                stored.equals(actual.take(probes))
                for probes, sequence in found.sequences
                for stored, actual in zip(sequence, entries.sequence, strict=True)
            )
        )
    except (CorruptTable, FileNotFoundError, IndexError, ValueError):  # It may hold any bytes.
        return False


def _log_problems(view: TableView) -> Iterator[str]:
    storage, listing = view.storage, LogListing.read(view.storage)
    if storage.etag(LAST_CHECKPOINT) is not None and view.log.last_checkpoint() < 0:
        yield "_last_checkpoint names no checkpoint that is there; run 'headrace compact'."
    yield from _failures(
        view,
        [partial(read_commit, storage, version) for version in listing.commits]
        + [partial(read_checkpoint, storage, parts) for parts in listing.checkpoints.values()],
    )


def _state_problems(view: TableView) -> Iterator[str]:
    storage = view.storage
    try:
        segments = [segment for journal in view.state.journals.values() for segment in journal]
        for segment in segments:
            try:
                if (
                    sum(map(len, read_records_in_slices(storage, segment.path, 1 << 16)))
                    != segment.rows
                ):
                    yield f"{segment.path} has lost records; restore it from a backup."
            except CorruptTable as error:
                yield str(error)
    except FileNotFoundError as error:
        name = error.filename or first_line(error)
        yield f"A file of the state under _headrace/ is missing ({name}); restore it from a backup."
    except CorruptTable as error:
        yield str(error)
    # These appear whole or not at all, unlike the files of a commit that is in flight.
    reads: list[Callable[[], object]] = [partial(check_document, storage, PATH)]
    reads.append(partial(check_document, storage, MARKER, "delete it"))
    for source in storage.names(sources := f"{STATE_ROOT}/landing"):
        names = storage.names(f"{sources}/{source}")
        if "folder.json" not in names and any(n.endswith((".json", ".parquet")) for n in names):
            yield f"{sources}/{source}/folder.json is missing; restore it from a backup."
        for name in names:
            if name.endswith((".json", ".parquet")):
                read = check_document if name.endswith(".json") else read_records
                reads.append(partial(read, storage, f"{sources}/{source}/{name}"))
    for name in storage.names(SUBSCRIPTIONS):
        reads.append(partial(read_subscription, storage, name.removesuffix(".json")))
    yield from _failures(view, reads)


def _feed_problems(view: TableView) -> Iterator[str]:
    """Check the files and vectors of earlier versions that named subscriptions have yet to read."""
    storage, snapshot = view.storage, view.snapshot
    removed: dict[object, DataFile] = {}
    with suppress(CorruptTable, FileNotFoundError):  # It is told elsewhere, or has expired.
        bases = (found.position.base_version for found in read_subscriptions(storage).values())
        for version in range(min(bases, default=snapshot.version) + 1, snapshot.version + 1):
            for gone in (a["remove"] for a in read_commit(storage, version) if "remove" in a):
                if gone.get("size"):
                    file = DataFile.from_json(gone | {"modificationTime": 0})
                    removed[file.path, file.vector] = file
    files = {file.path: file for file in removed.values() if file.path not in snapshot.files}
    vectors = {file.vector for file in removed.values()}
    reads: list[Callable[[], object]] = [partial(read_vector, storage, each) for each in vectors]
    reads += [partial(check_data_file, storage, file) for file in files.values()]
    yield from sorted(set(_failures(view, reads)))


def _failures(view: TableView, reads: Sequence[Callable[[], object]]) -> Iterator[str]:
    def failure(read: Callable[[], object]) -> str | None:
        try:
            with suppress(FileNotFoundError):  # It has been cleaned up meanwhile.
                read()
        except CorruptTable as error:
            return str(error)
        return None

    return filter(None, view.storage.map(failure, reads))


def _fill_problems(view: TableView, fills: FillStore) -> Iterator[str]:
    """A count may be too high until a refresh, but too low only if it is of another version."""
    counted = fills.read_all()
    for shard_partition, fill in counted.items():
        for bucket, rows in view.layout.count_rows(shard_partition).items():
            if fill.version == view.snapshot.version and fill.counts.get(bucket, 0) < rows:
                yield (
                    f"Bucket {bucket} of {shard_partition} is counted at "
                    f"{fill.counts.get(bucket, 0):,} keys and has {rows:,}; repair recounts it."
                )
