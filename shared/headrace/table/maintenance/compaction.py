"""Compaction: some files become fewer, sorted by key, while writes go on."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from traceback import clear_frames

import pyarrow as pa
from pyroaring import BitMap

from headrace.delta.actions import Action, DataFile
from headrace.delta.data.parquet import count_rows
from headrace.delta.vectors import VectorPack, to_bitmap, to_rows
from headrace.errors import HeadraceError
from headrace.failpoints import Failpoint
from headrace.inputs.fit.widening import changed_columns
from headrace.parallel import THREADS_MAX, map_in_threads
from headrace.table.core.layout import SHARED, BucketId
from headrace.table.core.transaction import Transaction
from headrace.table.core.view import TableView
from headrace.table.index.forwarding import Forwarding
from headrace.table.index.index_folder import offer_forwarding
from headrace.table.maintenance import compaction_policy
from headrace.table.maintenance.compaction_policy import (
    Effort,
    choose_files,
    full_bytes,
    live_bytes,
    live_bytes_max,
)
from headrace.table.maintenance.rewriting import Rewrite, rewrite

_BUCKETS_PER_COMMIT_MAX = 256

# As a bucket's files are about to be read. It passes the bucket.
REWRITING = Failpoint("rewriting a bucket")
# Returning True leaves in the output the rows that were replaced during the rewrite.
CARRYING_MASKS = Failpoint("carrying masks")

_Job = tuple[BucketId, list[DataFile]]


@dataclass(frozen=True, kw_only=True)
class CompactionResult:
    """What a compaction did. It changes no row."""

    files_removed: int = 0
    files_added: int = 0
    rows_rewritten: int = 0

    def __add__(self, other: "CompactionResult") -> "CompactionResult":
        return CompactionResult(**{name: n + vars(other)[name] for name, n in vars(self).items()})


def compact_all(view: TableView, effort: Effort, cache_dirs: Sequence[Path]) -> CompactionResult:
    """Compact the files that are there now. Those added meanwhile cannot prolong it."""

    def compact(is_wanted: Callable[[BucketId], bool]) -> CompactionResult:
        view.catch_up()
        original, total = set(view.snapshot.files), CompactionResult()

        def owed() -> list[BucketId]:
            return [
                bucket
                for bucket in filter(is_wanted, view.layout.buckets())
                if any(file.path in original for file in choose_files(view, bucket, effort))
            ]

        while buckets := view.at_latest(owed):
            total += compact_step(view, buckets, effort, cache_dirs)
        return total

    # Shared files go first, so that their rows join the buckets' other files.
    dealt = compact(lambda bucket: bucket.number == SHARED)
    return dealt + compact(lambda bucket: bucket.number != SHARED)


def compact_step(
    view: TableView, buckets: Sequence[BucketId], effort: Effort, cache_dirs: Sequence[Path]
) -> CompactionResult:
    """Compact the first bucket that needs it, and as many more as fit in one step."""
    jobs = view.at_latest(partial(_choose_jobs, view, buckets, effort))
    return _compact(view, jobs, effort, cache_dirs)


def compact_files(view: TableView, paths: Sequence[str], cache_dirs: Sequence[Path]) -> None:
    """Rewrite a step's worth of these files, each by itself, without their masked rows."""

    def choose() -> list[_Job]:
        files = [view.snapshot.files[path] for path in paths if path in view.snapshot.files]
        return [(view.layout.bucket_of(file), [file]) for file in files[:_BUCKETS_PER_COMMIT_MAX]]

    _compact(view, view.at_latest(choose), Effort.ROUTINE, cache_dirs)


def _compact(
    view: TableView, jobs: Sequence[_Job], effort: Effort, cache_dirs: Sequence[Path]
) -> CompactionResult:
    view.check_writable()
    schema = view.snapshot.schema
    view.layout.buckets()  # It follows the snapshot now, and not in the threads.
    try:
        with Transaction(view) as transaction:
            outcomes = _rewrite_all(transaction, jobs, effort)
            rewrites = [outcome for outcome in outcomes if isinstance(outcome, Rewrite)]
            _offer_forwardings(view, rewrites, cache_dirs)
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
    transaction: Transaction, jobs: Sequence[_Job], effort: Effort
) -> list[Rewrite | Exception | None]:
    """Return each job's outcome, which is None if the step was used up before its turn."""
    view = transaction.view
    spent: list[int] = []

    def attempt(job: _Job) -> Rewrite | Exception | None:
        if sum(spent) > full_bytes():
            return None
        try:
            REWRITING(job[0])
            done = rewrite(transaction, *job, effort)
        except MemoryError:
            return _out_of_memory(view)  # The error itself would keep the rows alive.
        except (HeadraceError, FileNotFoundError, pa.ArrowException) as error:
            clear_frames(error.__traceback__)
            return error  # One bucket's trouble must not hold up the others.
        spent.append(sum(live_bytes(view, done.outputs)))
        return done

    largest = max((live_bytes_max(view, files) for _, files in jobs), default=1)
    return map_in_threads(attempt, jobs, min(THREADS_MAX, _times_in_a_step(largest)))


def _times_in_a_step(size: float) -> int:
    return int(compaction_policy.STEP_BYTES / max(size, 1))


def _offer_forwardings(
    view: TableView, rewrites: Sequence[Rewrite], cache_dirs: Sequence[Path]
) -> None:
    """They are stored before the commit, so that a writer never has to read the new files."""

    def joined(some: Sequence[Rewrite]) -> Forwarding:
        moves, outputs, start = [], dict[str, int](), 0
        for each in some:
            moves += [moved._replace(new_rows=moved.new_rows + start) for moved in each.moved]
            outputs |= {file.path: file.live_rows for file in each.outputs}
            start += sum(file.live_rows for file in each.outputs)
        return Forwarding.of(moves, outputs, view.snapshot.version)

    by_shard = defaultdict(list)
    for each in rewrites:
        for shard in {view.layout.shard_of(file.path) for file in each.outputs}:
            by_shard[shard].append(each)
    for shard, own in by_shard.items():
        if shard is not None:
            offer_forwarding(cache_dirs, view, shard, partial(joined, own))


def _attempt_commit(
    rewrites: Sequence[Rewrite], schema: pa.Schema, transaction: Transaction
) -> CompactionResult:
    view = transaction.view
    view.check_writable()
    pack = transaction.new_vectors()
    actions: list[Action] = []
    result = CompactionResult()
    # An output has every column, also one that its inputs lack and that has been retyped since.
    if changed_columns(schema, now := view.snapshot.schema) or {*schema.names} - {*now.names}:
        return result
    for done in rewrites:
        is_held = all(transaction.holds(output.path) for output in done.outputs)
        if is_held and (swap := _swap_actions(view, done, pack)):
            actions += swap
            outputs = {output.path for output in done.outputs}
            added = [action["add"]["path"] for action in swap if "add" in action]
            result += CompactionResult(
                files_removed=sum("remove" in action for action in swap)
                - len(set(added) - outputs),
                files_added=len(outputs.intersection(added)),
                rows_rewritten=sum(output.live_rows for output in done.outputs),
            )
    if actions:
        transaction.stage_vectors(pack)
        transaction.commit("OPTIMIZE", actions)
    return result


def _swap_actions(view: TableView, done: Rewrite, pack: VectorPack) -> list[Action]:
    """Put the output in place of its inputs as they are now, or return nothing if it is no use.

    A row that has left its old file since, for whatever reason, is masked in the new one. So no row
    is revived or doubled, and losing a race never costs a second rewrite.
    """
    snapshot, now_ms = view.snapshot, view.now_ms()
    gone, taken = BitMap(), defaultdict[str, BitMap](BitMap)
    for moved in done.moved:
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
    for output in done.outputs:
        own = (gone & BitMap(range(start, start + output.live_rows))).shift(-start)
        start += output.live_rows
        if len(own) < output.live_rows:
            file = output.masked_by(pack.add(own, None), output.live_rows) if own else output
            actions.append(file.add(data_change=False))
    if done.outputs and not actions:
        return []
    for file, rest, total in remaining:
        actions.append(file.remove(now_ms, data_change=False))
        if rest is not None:
            actions.append(
                file.masked_by(pack.add(rest, file.vector), total).add(data_change=False)
            )
    return actions
