"""Compaction: some files of a bucket become one, sorted by key, while writes go on."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyroaring import BitMap

from headrace.delta.actions import Action, DataFile
from headrace.delta.parquet import count_rows, read_rows
from headrace.delta.vectors import VectorPack, to_bitmap, unmasked
from headrace.errors import HeadraceError
from headrace.inputs.arrays import Integers, groups_of, one_chunk
from headrace.parallel import CORES, map_in_threads
from headrace.table import compaction_policy
from headrace.table.buckets import share_out
from headrace.table.compaction_policy import Effort, choose_files, live_bytes
from headrace.table.definition import stored_names
from headrace.table.index_build import offer_run
from headrace.table.keys import hashes_of
from headrace.table.layout import FOREIGN, BucketId, Place
from headrace.table.store import UNCOMMITTED_SECONDS_MAX, TableStore

_BUCKETS_PER_COMMIT_MAX = 256
_PIECE_ROWS_MIN = 250_000  # A longer file is read by several threads.
_WIDE = {pa.string(): pa.large_string(), pa.binary(): pa.large_binary()}


@dataclass(frozen=True, kw_only=True)
class CompactionResult:
    files_removed: int = 0
    files_added: int = 0
    rows_rewritten: int = 0

    def __add__(self, other: "CompactionResult") -> "CompactionResult":
        return CompactionResult(**{name: n + vars(other)[name] for name, n in vars(self).items()})


@dataclass(frozen=True)
class _Moved:
    """Rows of an old file, and where each is in the new ones."""

    path: str
    old_rows: Integers
    new_rows: Integers


@dataclass(frozen=True)
class _Rewrite:
    outputs: list[DataFile]  # `moved` counts their rows through, one after another.
    moved: list[_Moved]


def compact_all(store: TableStore, effort: Effort, cache_dirs: Sequence[Path]) -> CompactionResult:
    """Compact the files that are there now. Those added meanwhile cannot prolong it."""
    store.catch_up()
    original, total = set(store.snapshot.files), CompactionResult()
    while owed := [
        bucket
        for bucket in store.layout.buckets(with_foreign=True)
        if any(f.path in original for f in choose_files(store, bucket, effort))
    ]:
        total += compact_step(store, owed, effort, cache_dirs)
    return total


def compact_step(
    store: TableStore, buckets: Sequence[BucketId], effort: Effort, cache_dirs: Sequence[Path]
) -> CompactionResult:
    """Compact the first bucket that needs it, and as many more as fit in one step."""
    started = store.clock()
    store.catch_up()
    store.check_writable()
    jobs = _choose_jobs(store, buckets, effort)
    store.layout.buckets()  # It follows the snapshot now, and not in the threads.

    def rewrite(job: tuple[BucketId, list[DataFile]]) -> _Rewrite | Exception:
        try:
            return _rewrite(
                store, job[0], [(file, store.mask(file)) for file in job[1]], cache_dirs
            )
        except (HeadraceError, FileNotFoundError, pa.ArrowException) as error:
            return error  # One bucket's trouble must not hold up the others.

    outcomes = map_in_threads(rewrite, jobs)
    rewrites = [outcome for outcome in outcomes if isinstance(outcome, _Rewrite)]
    result = store.until_committed(partial(_attempt_commit, store, rewrites, started))
    for (_, files), outcome in zip(jobs, outcomes, strict=True):
        if isinstance(outcome, FileNotFoundError):
            # Vacuum may have taken it, but only if the bucket has changed since.
            if all(store.snapshot.files.get(file.path) == file for file in files):
                raise store.lost_file(outcome)
        elif isinstance(outcome, Exception):
            raise outcome
    return result


def _choose_jobs(
    store: TableStore, buckets: Sequence[BucketId], effort: Effort
) -> list[tuple[BucketId, list[DataFile]]]:
    jobs: list[tuple[BucketId, list[DataFile]]] = []
    size = 0
    for bucket in buckets:
        if files := choose_files(store, bucket, effort):
            size += sum(map(live_bytes, files))
            if jobs and (
                size > compaction_policy.STEP_BYTES or len(jobs) >= _BUCKETS_PER_COMMIT_MAX
            ):
                break
            jobs.append((bucket, files))
    return jobs


def _rewrite(
    store: TableStore,
    bucket: BucketId,
    inputs: Sequence[tuple[DataFile, BitMap]],
    cache_dirs: Sequence[Path],
) -> _Rewrite:
    # A bucket's text can pass the 2 GiB that Arrow's plain offsets reach.
    schema = pa.schema([f.with_type(_WIDE.get(f.type, f.type)) for f in store.snapshot.schema])
    positions = []
    for file, mask in inputs:
        live = np.flatnonzero(unmasked(mask, count_rows(store.storage, file)))
        # Of a file too large for one step, move a part and mask it there. The rest stays due.
        steps = live_bytes(file) // compaction_policy.STEP_BYTES + 1 if store.may_mask else 1
        positions.append(live[: -(-len(live) // steps)])
    pieces = [
        (file, piece)
        for (file, _), live in zip(inputs, positions, strict=True)
        for piece in np.array_split(live, min(CORES, len(live) // _PIECE_ROWS_MIN + 1))
    ]
    rows = pa.concat_tables(
        map_in_threads(lambda it: read_rows(store.storage, it[0], schema, it[1]), pieces, CORES)
    )
    keys = rows.select(stored_names(store.definition.key, schema.names)).combine_chunks()
    numbered = [str(number) for number in range(keys.num_columns)]  # A name is no field path.
    order = pc.sort_indices(keys.rename_columns(numbered), [(n, "ascending") for n in numbered])
    shares = list(_share_out(store, bucket, keys, order.to_numpy().astype(np.int64)))
    order = np.concatenate([positions[0][:0], *(members for _, members in shares)])
    columns = rows.columns
    del rows, keys
    rows = pa.table(_reordered(columns, order), schema=schema)
    outputs, start = [], 0
    for target, members in shares:
        part, start = rows.slice(start, len(members)), start + len(members)
        outputs.append(store.write_file(target, part, dict(bucket.place.partition)))
        offer_run(store, cache_dirs, target.place.shard, outputs[-1], part)
    new_rows = np.empty(len(rows), np.uint32)
    new_rows[order] = np.arange(len(rows))
    parts = np.split(new_rows, np.cumsum([len(live) for live in positions])[:-1])
    moved = zip(inputs, positions, parts, strict=True)
    return _Rewrite(outputs, [_Moved(file.path, old, new) for (file, _), old, new in moved])


def _reordered(columns: list[pa.ChunkedArray], order: Integers) -> list[pa.Array]:
    """Empty the list while copying it, so that memory never holds the rows twice."""
    copies = []
    is_large = len(order) > _PIECE_ROWS_MIN
    while columns:
        column = one_chunk(columns.pop(0))
        if is_large:
            pa.default_memory_pool().release_unused()
        copies.append(column.take(order))
    return copies


def _share_out(
    store: TableStore, bucket: BucketId, keys: pa.Table, order: Integers
) -> Iterator[tuple[BucketId, Integers]]:
    """Yield each output's bucket and rows. Other programs' rows join buckets as new keys do."""
    if bucket.place.shard != FOREIGN:
        yield from [(bucket, order)] if len(order) else []
        return
    has_key, hashes = hashes_of(keys.cast(store.columns(store.definition.key)))
    shard = np.zeros(len(keys), np.int64)
    shard[has_key] = hashes.shards(store.definition.shards)
    for number, members in groups_of(shard[order]):
        place, start = Place(number, bucket.place.partition), 0
        for target, count in share_out(
            len(members), store.layout.count_rows(place), store.options
        ).items():
            yield BucketId(place, target), order[members[start : (start := start + count)]]


def _attempt_commit(
    store: TableStore, rewrites: Sequence[_Rewrite], started: float
) -> CompactionResult | None:
    store.check_writable()
    pack = store.new_vectors()
    actions: list[Action] = []
    result = CompactionResult()
    unused: list[str] = []
    is_fresh = store.clock() - started < UNCOMMITTED_SECONDS_MAX
    for rewrite in rewrites:
        if is_fresh and (swap := _swap_actions(store, rewrite, pack)):
            actions += swap
            outputs = {output.path for output in rewrite.outputs}
            added = [action["add"]["path"] for action in swap if "add" in action]
            unused += outputs.difference(added)
            result += CompactionResult(
                files_removed=sum("remove" in action for action in swap)
                - len(set(added) - outputs),
                files_added=len(outputs.intersection(added)),
                rows_rewritten=sum(output.live_rows for output in rewrite.outputs),
            )
        else:
            unused += [output.path for output in rewrite.outputs]
    pack.write(store.storage)
    won = not actions or store.commit("OPTIMIZE", actions)
    with suppress(HeadraceError):  # Vacuum finds what is left.
        store.storage.delete(unused if won else [pack.path] if pack.path else [])
    return result if won else None


def _swap_actions(store: TableStore, rewrite: _Rewrite, pack: VectorPack) -> list[Action]:
    """Put the output in place of its inputs as they are now, or return nothing if it is no use.

    A row that has left its old file since, for whatever reason, is masked in the new one. So no row
    is revived or doubled, and losing a race never costs a second rewrite.
    """
    snapshot, now_ms = store.snapshot, store.now_ms()
    gone, remaining = BitMap(), []
    for moved in rewrite.moved:
        if (file := snapshot.files.get(moved.path)) is None:
            gone |= to_bitmap(moved.new_rows)
            continue
        mask, total = store.mask(file), count_rows(store.storage, file)
        is_live = unmasked(mask, total)[moved.old_rows]
        gone |= to_bitmap(moved.new_rows[~is_live])
        is_emptied = len(mask) + np.count_nonzero(is_live) == total
        remaining.append((file, None if is_emptied else mask | to_bitmap(moved.old_rows), total))
    needs_vectors = bool(gone) or any(mask is not None for _, mask, _ in remaining)
    if needs_vectors and not store.may_mask:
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
