"""Rewriting some files as new ones, in the order of their keys. It commits nothing."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyroaring import BitMap

from headrace.delta.actions import DataFile
from headrace.delta.data import decoded_size, encoding
from headrace.delta.data.parquet import count_rows
from headrace.delta.vectors import to_rows
from headrace.inputs.values.arrays import Integers, groups_of
from headrace.parallel import CORES, map_in_threads, one_ahead
from headrace.table.buckets.assignment import share_out
from headrace.table.buckets.packing import pack_buckets
from headrace.table.core.keys.hashing import hashes_of
from headrace.table.core.keys.order import key_order
from headrace.table.core.layout import FOREIGN, SHARED, BucketId, BucketRanges, ShardPartition
from headrace.table.core.transaction import Transaction
from headrace.table.core.view import TableView
from headrace.table.index.forwarding import Moved
from headrace.table.maintenance import compaction_policy
from headrace.table.maintenance.compaction_policy import (
    Effort,
    buckets_to_deal,
    full_bytes,
    live_bytes,
)
from headrace.table.maintenance.key_merge import (
    LARGE_BYTES,
    KeyMerge,
    Selection,
    read_within_a_step,
    some_of,
)


@dataclass(frozen=True)
class Rewrite:
    """New files, and where their rows came from."""

    outputs: list[DataFile] = field(default_factory=list)
    moved: list[Moved] = field(default_factory=list)  # They count the outputs' rows through.


class _Output(NamedTuple):
    """A file to write: its buckets, and its rows in order."""

    ranges: BucketRanges
    rows: Integers


def rewrite(
    transaction: Transaction, bucket: BucketId, files: Sequence[DataFile], effort: Effort
) -> Rewrite:
    """Move a step's worth of rows. The commit masks them in a file of which some rows stay.

    Without vectors every row must move, so each step's worth becomes an output of its own.
    """
    view, done = transaction.view, Rewrite()
    left = {f.path: view.mask(f).flip(0, count_rows(view.storage, f)) for f in files}
    # A file that has no row left is removed too.
    done.moved.extend(
        Moved(path, rows, np.zeros(0, np.uint32)) for path, rows in left.items() if not rows
    )
    while inputs := [Selection(file, left[file.path]) for file in files if left[file.path]]:
        first = len(done.moved)
        _move_a_step(transaction, bucket, inputs, effort, done)
        if sum(live_bytes(view, done.outputs)) > 4 * LARGE_BYTES:
            pa.default_memory_pool().release_unused()
        if view.may_mask:
            break
        for moved in done.moved[first:]:
            left[moved.path] = left[moved.path] - moved.old_rows
    return done


def _move_a_step(
    transaction: Transaction,
    bucket: BucketId,
    inputs: list[Selection],
    effort: Effort,
    done: Rewrite,
) -> None:
    view = transaction.view
    # Rows that are dealt must leave the shared files, or the next step would choose them again.
    dealt = _dealt(view, inputs, effort) if bucket.number == SHARED else []
    may_share = effort is Effort.ROUTINE and not dealt
    inputs, rows_max = (dealt, None) if dealt else _narrowed(view, inputs)
    key_schema = view.columns(view.definition.key)
    inputs, columns = read_within_a_step(view, inputs, key_schema)
    keys = pa.table(columns, schema=key_schema)
    order = key_order(keys)
    if rows_max is not None:
        # The first file is why the others were chosen, so each step must reach its rows. Otherwise
        # steps could rewrite for ever the lower keys that an earlier step has moved.
        start = int(np.argmax(order < len(inputs[0].rows)))
        order = order[0 if 2 * start < rows_max else start :][:rows_max]
    outputs = list(_outputs(view, bucket, inputs, keys, order, may_share=may_share))
    del keys, columns
    order = np.concatenate([output.rows for output in outputs])
    merge = KeyMerge(view, inputs, order)
    if not merge.is_kept.all():
        cuts = np.cumsum([len(output.rows) for output in outputs])
        kept = np.split(merge.is_kept, cuts[:-1])
        outputs = [_only(*pair) for pair in zip(outputs, kept, strict=True) if pair[1].any()]
        order = order[merge.is_kept]

    written = _write(transaction, merge, outputs)
    before, count = (sum(file.live_rows for file in some) for some in (done.outputs, written))
    done.outputs.extend(written)
    new_rows = np.full(sum(len(rows) for _, rows in inputs), -1, np.int64)
    new_rows[order[:count]] = np.arange(before, before + count)
    at = 0
    for file, rows in inputs:
        own = new_rows[at : (at := at + len(rows))]
        if not (is_moved := own >= 0).all():
            rows, own = some_of(rows, is_moved), own.compress(is_moved)
        if rows:
            done.moved.append(Moved(file.path, rows, own.astype(np.uint32)))


def _dealt(view: TableView, inputs: list[Selection], effort: Effort) -> list[Selection]:
    """If shared files hold more than a step, return the rows of some of their buckets."""
    files = [file for file, _ in inputs]
    if not view.may_mask or sum(live_bytes(view, files)) <= full_bytes():
        return []
    numbers = buckets_to_deal(view, files, effort)
    narrowed = [(f, rows & view.layout.ranges_of(f).rows_of(numbers)) for f, rows in inputs]
    return [Selection(file, rows) for file, rows in narrowed if rows]


def _narrowed(view: TableView, inputs: list[Selection]) -> tuple[list[Selection], int | None]:
    """Return the rows whose keys are to be read, and how many of the lowest of those to move."""
    files, step = [file for file, _ in inputs], compaction_policy.STEP_BYTES
    sizes = [
        size * len(rows) / max(file.live_rows, 1)
        for (file, rows), size in zip(inputs, live_bytes(view, files), strict=True)
    ]
    if (total := sum(sizes)) <= full_bytes():
        return inputs, None
    if total <= compaction_policy.SORTED_STEPS_MAX * step:
        return inputs, math.ceil(sum(len(rows) for _, rows in inputs) / math.ceil(total / step))
    # Reading so many keys again for each step would cost more than their order is worth.
    taken, room = [], float(step)
    for (file, rows), size in zip(inputs, sizes, strict=True):
        if room > 0:
            count = min(len(rows), math.ceil(len(rows) * room / size))
            taken.append(Selection(file, rows & BitMap(range(rows[count - 1] + 1))))
        room -= size
    return taken, None


def _outputs(
    view: TableView,
    bucket: BucketId,
    inputs: Sequence[Selection],
    keys: pa.Table,
    order: Integers,
    *,
    may_share: bool,
) -> Iterator[_Output]:
    shard_partition = bucket.shard_partition
    if shard_partition.shard == FOREIGN:
        yield from _joining_buckets(view, shard_partition, keys, order)
    elif bucket.number == SHARED:
        numbers = [view.layout.ranges_of(f).numbers_at(to_rows(rows)) for f, rows in inputs]
        rows_of = {n: order[at] for n, at in groups_of(np.concatenate(numbers)[order])}
        files = [file for file, _ in inputs]
        row_bytes = sum(live_bytes(view, files)) / sum(file.live_rows for file in files)
        counts = {number: len(rows) for number, rows in rows_of.items()}
        for ranges in pack_buckets(view, shard_partition, counts, row_bytes, may_share=may_share):
            yield _Output(ranges, np.concatenate([rows_of[n] for n in ranges.numbers]))
    else:
        yield _Output(BucketRanges.of(bucket, len(order)), order)


def _joining_buckets(
    view: TableView, foreign: ShardPartition, keys: pa.Table, order: Integers
) -> Iterator[_Output]:
    """Other programs' rows join buckets as new keys do."""
    has_key, hashes = hashes_of(keys, view.definition.hash_types)
    shard = np.zeros(len(keys), np.int64)
    shard[has_key] = hashes.shards(view.definition.shards)
    for number, members in groups_of(shard[order]):
        shard_partition, start = ShardPartition(number, foreign.partition), 0
        fills = view.layout.count_rows(shard_partition)
        for target, count in share_out(len(members), fills, view.options).items():
            rows = order[members[start : (start := start + count)]]
            yield _Output(BucketRanges.of(BucketId(shard_partition, target), count), rows)


def _only(output: _Output, is_kept: np.ndarray) -> _Output:
    counts = np.add.reduceat(is_kept.astype(np.int64), output.ranges.starts[:-1])
    return _Output(output.ranges.with_counts(counts.tolist()), output.rows[is_kept])


def _write(transaction: Transaction, merge: KeyMerge, outputs: Sequence[_Output]) -> list[DataFile]:
    """Write the outputs in order. If their rows overfill a step, the last ones are left out."""
    starts = np.cumsum([0, *(len(output.rows) for output in outputs)]).tolist()
    jobs = list(zip(outputs, pairwise(starts), strict=True))
    is_large, spent = starts[-1] > encoding.ROW_GROUP_ROWS, 0

    def stage(output: _Output, pieces: Iterator[pa.Table]) -> DataFile:
        partition = dict(output.ranges.shard_partition.partition)
        return transaction.stage_rows(output.ranges, pieces, partition, waits=True)

    def within_the_step(pieces: Iterator[pa.Table]) -> Iterator[pa.Table]:
        nonlocal spent
        for piece in pieces:
            yield piece
            if (
                merge.is_sequential
                and (spent := spent + decoded_size.of_rows(piece)) > full_bytes()
            ):
                return

    if not merge.is_sequential and (len(jobs) > 1 or not is_large):
        return map_in_threads(
            lambda job: stage(job[0], merge.pieces(*job[1])), jobs, CORES if is_large else 1
        )
    files = []
    for output, span in jobs:
        # One thread reads and gathers the next row group, while this one encodes.
        with closing(one_ahead(within_the_step(merge.pieces(*span)))) as pieces:
            files.append(stage(output, pieces))
        if spent > full_bytes():
            break
    return files
