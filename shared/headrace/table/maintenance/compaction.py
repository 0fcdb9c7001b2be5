"""Compaction: some files of a bucket become one, sorted by key, while writes go on."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from threading import Lock
from traceback import clear_frames

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyroaring import BitMap

from headrace.delta.actions import Action, DataFile
from headrace.delta.parquet import count_rows, stream_rows
from headrace.delta.vectors import VectorPack, to_bitmap, to_rows
from headrace.errors import HeadraceError
from headrace.failpoints import Failpoint
from headrace.inputs.fit.widening import changed_columns
from headrace.inputs.values.arrays import Integers, groups_of, one_chunk
from headrace.parallel import CORES, THREADS_MAX, map_in_threads
from headrace.table.buckets.assignment import share_out
from headrace.table.core.definition import stored_names
from headrace.table.core.keys import hashes_of
from headrace.table.core.layout import FOREIGN, BucketId, ShardPartition
from headrace.table.core.transaction import Transaction
from headrace.table.core.view import TableView
from headrace.table.index.index_build import offer_run
from headrace.table.maintenance import compaction_policy
from headrace.table.maintenance.compaction_policy import (
    Effort,
    choose_files,
    counted_bytes,
    full_bytes,
    live_bytes,
    live_bytes_max,
)

_BUCKETS_PER_COMMIT_MAX = 256
_PIECE_ROWS_MIN = 250_000  # A longer file is read by several threads.
_LARGE_BYTES = 32 << 20  # From here on, freed memory is given back at once.

# As a bucket's files are about to be read. It passes the bucket.
REWRITING = Failpoint("rewriting a bucket")
# Returning True leaves in the output the rows that were replaced during the rewrite.
CARRYING_MASKS = Failpoint("carrying masks")

_Job = tuple[BucketId, list[DataFile]]
_Piece = tuple[str, BitMap, pa.Table]  # Rows of an old file, after its path and their positions.


@dataclass(frozen=True, kw_only=True)
class CompactionResult:
    """What a compaction did. It changes no row."""

    files_removed: int = 0
    files_added: int = 0
    rows_rewritten: int = 0

    def __add__(self, other: "CompactionResult") -> "CompactionResult":
        return CompactionResult(**{name: n + vars(other)[name] for name, n in vars(self).items()})


@dataclass(frozen=True)
class _Moved:
    """Rows of an old file, and where each is in the new ones."""

    path: str
    old_rows: BitMap
    new_rows: Integers


@dataclass(frozen=True)
class _Rewrite:
    """The new files of one bucket, and where their rows came from."""

    outputs: list[DataFile]  # `moved` counts their rows through, one after another.
    moved: list[_Moved]


def compact_all(view: TableView, effort: Effort, cache_dirs: Sequence[Path]) -> CompactionResult:
    """Compact the files that are there now. Those added meanwhile cannot prolong it."""
    view.catch_up()
    original, total = set(view.snapshot.files), CompactionResult()
    while owed := [
        bucket
        for bucket in view.layout.buckets(with_foreign=True)
        if any(f.path in original for f in choose_files(view, bucket, effort))
    ]:
        total += compact_step(view, owed, effort, cache_dirs)
    return total


def compact_step(
    view: TableView, buckets: Sequence[BucketId], effort: Effort, cache_dirs: Sequence[Path]
) -> CompactionResult:
    """Compact the first bucket that needs it, and as many more as fit in one step."""
    view.catch_up()
    view.check_writable()
    jobs, schema = _choose_jobs(view, buckets, effort), view.snapshot.schema
    view.layout.buckets()  # It follows the snapshot now, and not in the threads.
    try:
        with Transaction(view) as transaction:
            outcomes = _rewrite_all(transaction, jobs, cache_dirs)
            rewrites = [outcome for outcome in outcomes if isinstance(outcome, _Rewrite)]
            result = transaction.run(partial(_attempt_commit, rewrites, schema))
    except MemoryError as error:
        raise _out_of_memory(view) from error
    for (_, files), outcome in zip(jobs, outcomes, strict=True):
        if isinstance(outcome, FileNotFoundError):
            # Vacuum may have taken it, but only if the bucket has changed since.
            if all(view.snapshot.files.get(file.path) == file for file in files):
                raise view.lost_file(outcome)
        elif isinstance(outcome, Exception):
            raise outcome
    return result


def _out_of_memory(view: TableView) -> HeadraceError:
    return HeadraceError(
        f"Compaction of {view.storage.location} ran out of memory, and no row has changed; "
        "it needs up to 1 GB, so free that much and run it again."
    )


def _choose_jobs(view: TableView, buckets: Sequence[BucketId], effort: Effort) -> list[_Job]:
    jobs: list[_Job] = []
    size = 0
    for bucket in buckets:
        if files := choose_files(view, bucket, effort):
            size += sum(live_bytes(view, files))
            if jobs and (
                size > compaction_policy.STEP_BYTES or len(jobs) >= _BUCKETS_PER_COMMIT_MAX
            ):
                break
            jobs.append((bucket, files))
    return jobs


def _rewrite_all(
    transaction: Transaction, jobs: Sequence[_Job], cache_dirs: Sequence[Path]
) -> list[_Rewrite | Exception | None]:
    """Return each job's outcome, which is None if the step was used up before its turn."""
    view = transaction.view
    spent: list[int] = []

    def rewrite(job: _Job) -> _Rewrite | Exception | None:
        if sum(spent) > full_bytes():
            return None
        try:
            done = _rewrite(transaction, *job, cache_dirs)
        except MemoryError:
            return _out_of_memory(view)  # The error itself would keep the rows alive.
        except (HeadraceError, FileNotFoundError, pa.ArrowException) as error:
            clear_frames(error.__traceback__)
            return error  # One bucket's trouble must not hold up the others.
        spent.append(sum(live_bytes(view, done.outputs)))
        return done

    largest = max((live_bytes_max(view, files) for _, files in jobs), default=1)
    return map_in_threads(rewrite, jobs, min(THREADS_MAX, _times_in_a_step(largest)))


def _times_in_a_step(size: float) -> int:
    return int(compaction_policy.STEP_BYTES / max(size, 1))


def _rewrite(
    transaction: Transaction,
    bucket: BucketId,
    files: Sequence[DataFile],
    cache_dirs: Sequence[Path],
) -> _Rewrite:
    """Move a step's worth of rows. The commit masks them in a file of which some rows stay.

    Without vectors every row must move, so each step's worth becomes an output of its own.
    """
    REWRITING(bucket)
    view, done = transaction.view, _Rewrite([], [])
    streams, partition = list(_streams(view, files)), dict(bucket.shard_partition.partition)
    # Each reader holds a batch and a page of every column, beside the rows that are counted.
    threads = min(CORES, max(2, _times_in_a_step(live_bytes_max(view, files))))
    while pieces := _read_step(streams, threads):
        origins = [(path, positions) for path, positions, _ in pieces]
        start = sum(output.live_rows for output in done.outputs)
        rows, shares = _sorted_rows(view, bucket, pieces)
        order, at = np.concatenate([members for _, members in shares]), 0
        new_rows = np.empty(len(order), np.uint32)
        new_rows[order] = np.arange(start, start + len(order))
        for path, positions in origins:
            done.moved.append(_Moved(path, positions, new_rows[at : (at := at + len(positions))]))
        for target, members in shares:
            part, rows = rows.slice(0, len(members)), rows.slice(len(members))
            output = transaction.stage_rows(target, part, partition, waits=True)
            done.outputs.append(output)
            offer_run(view, cache_dirs, target.shard_partition.shard, output, part)
        del rows, part
        if sum(live_bytes(view, done.outputs)) > _LARGE_BYTES:
            pa.default_memory_pool().release_unused()
        if view.may_mask:
            break
    # A file that has no row left is removed too.
    empty = [file for file in files if len(view.mask(file)) == count_rows(view.storage, file)]
    done.moved.extend(_Moved(file.path, BitMap(), np.empty(0, np.uint32)) for file in empty)
    return done


def _streams(view: TableView, files: Sequence[DataFile]) -> Iterator[Iterator[_Piece]]:
    def stream(file: DataFile, wanted: BitMap) -> Iterator[_Piece]:
        for positions, rows in stream_rows(view.storage, file, view.snapshot.schema, wanted):
            yield file.path, positions, rows

    for file, size in zip(files, live_bytes(view, files), strict=True):
        live = view.mask(file).flip(0, count_rows(view.storage, file))
        # A file that is moved in parts is read from its start, so that their keys do not overlap.
        parts = min(CORES, len(live) // _PIECE_ROWS_MIN + 1) if size <= full_bytes() else 1
        cuts = [live[len(live) * part // parts] for part in range(parts)] if live else []
        for start, stop in pairwise([*cuts, count_rows(view.storage, file)]):
            yield stream(file, live & BitMap(range(start, stop)))


def _read_step(streams: Sequence[Iterator[_Piece]], threads: int) -> list[_Piece]:
    """Read on until the rows fill a step. They are measured, as an estimate can be far out."""
    lock, size, count = Lock(), 0, 0

    def read(stream: Iterator[_Piece]) -> list[_Piece]:
        nonlocal size, count
        pieces = []
        while counted_bytes(size, count) < full_bytes() and (piece := next(stream, None)):
            pieces.append(piece)
            with lock:
                size, count = size + piece[2].nbytes, count + len(piece[2])
        return pieces

    return list(chain.from_iterable(map_in_threads(read, streams, threads)))


def _sorted_rows(
    view: TableView, bucket: BucketId, pieces: list[_Piece]
) -> tuple[pa.Table, list[tuple[BucketId, Integers]]]:
    """Return the rows in the order of the outputs, and which of the pieces' rows each output has.

    It empties the list, and copies a column at a time, so that memory never holds the rows twice.
    """
    rows = pa.concat_tables(rows for _, _, rows in pieces)
    pieces.clear()
    schema, is_large = rows.schema, rows.get_total_buffer_size() > _LARGE_BYTES
    columns = rows.columns
    del rows

    def replace_each(copy: Callable[[pa.Array], pa.Array]) -> pa.Table:
        for number in range(len(columns)):
            columns[number] = copy(columns[number])
            if is_large:
                pa.default_memory_pool().release_unused()
        return pa.table(columns, schema=schema)

    keys = replace_each(one_chunk).select(stored_names(view.definition.key, schema.names))
    numbered = [str(number) for number in range(keys.num_columns)]  # A name is no field path.
    order = pc.sort_indices(keys.rename_columns(numbered), [(n, "ascending") for n in numbered])
    shares = list(_share_out(view, bucket, keys, order.to_numpy().astype(np.int64)))
    del keys
    order = np.concatenate([members for _, members in shares])
    return replace_each(lambda column: column.take(order)), shares


def _share_out(
    view: TableView, bucket: BucketId, keys: pa.Table, order: Integers
) -> Iterator[tuple[BucketId, Integers]]:
    """Yield each output's bucket and rows. Other programs' rows join buckets as new keys do."""
    if bucket.shard_partition.shard != FOREIGN:
        yield bucket, order
        return
    has_key, hashes = hashes_of(
        keys.cast(view.columns(view.definition.key)), view.definition.hash_types
    )
    shard = np.zeros(len(keys), np.int64)
    shard[has_key] = hashes.shards(view.definition.shards)
    for number, members in groups_of(shard[order]):
        shard_partition, start = ShardPartition(number, bucket.shard_partition.partition), 0
        for target, count in share_out(
            len(members), view.layout.count_rows(shard_partition), view.options
        ).items():
            yield (
                BucketId(shard_partition, target),
                order[members[start : (start := start + count)]],
            )


def _attempt_commit(
    rewrites: Sequence[_Rewrite], schema: pa.Schema, transaction: Transaction
) -> CompactionResult:
    view = transaction.view
    view.check_writable()
    pack = transaction.new_vectors()
    actions: list[Action] = []
    result = CompactionResult()
    # An output has every column, also one that its inputs lack and that has been retyped since.
    if changed_columns(schema, view.snapshot.schema):
        return result
    for rewrite in rewrites:
        is_held = all(transaction.holds(output.path) for output in rewrite.outputs)
        if is_held and (swap := _swap_actions(view, rewrite, pack)):
            actions += swap
            outputs = {output.path for output in rewrite.outputs}
            added = [action["add"]["path"] for action in swap if "add" in action]
            result += CompactionResult(
                files_removed=sum("remove" in action for action in swap)
                - len(set(added) - outputs),
                files_added=len(outputs.intersection(added)),
                rows_rewritten=sum(output.live_rows for output in rewrite.outputs),
            )
    if actions:
        transaction.stage_vectors(pack)
        transaction.commit("OPTIMIZE", actions)
    return result


def _swap_actions(view: TableView, rewrite: _Rewrite, pack: VectorPack) -> list[Action]:
    """Put the output in place of its inputs as they are now, or return nothing if it is no use.

    A row that has left its old file since, for whatever reason, is masked in the new one. So no row
    is revived or doubled, and losing a race never costs a second rewrite.
    """
    snapshot, now_ms = view.snapshot, view.now_ms()
    gone, taken = BitMap(), defaultdict[str, BitMap](BitMap)
    for moved in rewrite.moved:
        if (file := snapshot.files.get(moved.path)) is None:
            gone |= to_bitmap(moved.new_rows)
            continue
        taken[moved.path] |= moved.old_rows
        if left := moved.old_rows & view.mask(file):
            gone |= to_bitmap(moved.new_rows[to_rows(moved.old_rows).searchsorted(to_rows(left))])
    if CARRYING_MASKS():
        gone = BitMap()
    remaining = []
    for path, old_rows in taken.items():
        file = snapshot.files[path]
        mask, total = view.mask(file) | old_rows, count_rows(view.storage, file)
        remaining.append((file, None if len(mask) == total else mask, total))
    needs_vectors = bool(gone) or any(mask is not None for _, mask, _ in remaining)
    if needs_vectors and not view.may_mask:
        return []
    actions, start = [], 0
    for output in rewrite.outputs:
        own = (gone & BitMap(range(start, start + output.live_rows))).shift(-start)
        start += output.live_rows
        if len(own) < output.live_rows:
            file = output.masked_by(pack.add(own, None), output.live_rows) if own else output
            actions.append(file.add(data_change=False))
    if rewrite.outputs and not actions:
        return []
    for file, rest, total in remaining:
        actions.append(file.remove(now_ms, data_change=False))
        if rest is not None:
            actions.append(
                file.masked_by(pack.add(rest, file.vector), total).add(data_change=False)
            )
    return actions
