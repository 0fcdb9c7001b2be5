"""Committing a spooled stream: every slice is planned against one version, and all land together.

The key index is not told of the new files, as that would take their keys in memory. It reads them.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from pyroaring import BitMap

from headrace.errors import StorageError
from headrace.table.buckets.fill_counts import FillCounts
from headrace.table.core.journal import TOMBSTONES, Segment
from headrace.table.core.layout import ShardPartition
from headrace.table.core.provenance import Provenance
from headrace.table.core.result import WriteResult
from headrace.table.core.transaction import Transaction
from headrace.table.core.view import TableView
from headrace.table.write.bookkeeping import Bookkeeper
from headrace.table.write.planning.lookup import Lookup
from headrace.table.write.retyping import widen_until_fitted
from headrace.table.write.staged_files import StagedFiles
from headrace.table.write.streams.interference import Baseline, interference_since
from headrace.table.write.streams.slicing import Slice, slice_by_key
from headrace.table.write.streams.spool import Spool
from headrace.table.write.streams.spooled_rows import SpooledRows
from headrace.table.write.streams.staged_rejects import StagedRejects, stage_rejects
from headrace.table.write.streams.staged_slice import SliceStager, StagedSlice, get_bitmaps
from headrace.table.write.streams.survey import Survey, survey

# After so many, a slice is no longer planned again only because its bucket has filled meanwhile.
# Otherwise a writer that keeps adding keys would win every race.
_EXACT_ATTEMPTS_MAX = 3
_SURVEYS_MAX = 20  # Another is needed whenever the table's schema or definition changes.


@dataclass
class _Work:
    """What an attempt leaves for the next."""

    spool: Spool
    survey: Survey
    slices: Sequence[Slice]
    attempts: int = 0
    baseline: Baseline | None = None
    rejects: StagedRejects | None = None
    staged: dict[Slice, StagedSlice] = field(default_factory=dict)


class _NewKeys:
    """The keys that some slices add to each bucket."""

    def __init__(self, slices: Iterable[StagedSlice] = ()) -> None:
        self.counts: dict[ShardPartition, Counter[int]] = defaultdict(Counter)
        for staged in slices:
            self.add(staged)

    def add(self, staged: StagedSlice) -> None:
        for shard_partition, added in staged.added.items():
            self.counts[shard_partition].update(added)


@dataclass(frozen=True, kw_only=True)
class StreamWriter:
    """The write of one stream, with the parts of a `Writer` that it needs."""

    stream: SpooledRows
    idempotency_key: str | None
    view: TableView
    lookup: Lookup
    fill_counts: FillCounts
    bookkeeper: Bookkeeper
    is_recorded: Callable[[], bool]  # Whether the view's version has the idempotency key.

    def write(self) -> WriteResult | None:
        """Commit the stream. Return None instead if its idempotency key has been used."""
        view, stream = self.view, self.stream
        for _ in range(_SURVEYS_MAX):
            if view.at_latest(self.is_recorded):
                return None
            view.check_writable()
            with Spool(stream.folder) as spool, Transaction(view) as transaction:
                fit = partial(survey, view, stream, spool)
                found = view.at_latest(partial(widen_until_fitted, view, fit, may_pause=False))
                work = _Work(spool, found, slice_by_key(stream, found, spool))
                if result := transaction.run(partial(self._attempt, work)):
                    return result
        raise StorageError(
            f"The columns or options of {view.storage.location} keep changing, so nothing was "
            "written; try again."
        )

    def _attempt(self, work: _Work, transaction: Transaction) -> WriteResult | None:
        """Return None if the write must begin again."""
        view = self.view
        view.check_writable()
        if self.is_recorded() or not work.survey.is_for(view):
            return None
        work.attempts += 1
        rejects = work.rejects
        is_numbered = rejects is not None and rejects.first == view.state.misfits
        if rejects is None or not is_numbered or not all(map(transaction.holds, rejects.paths)):
            work.staged = {}  # A slice says which rejects it overtakes, by their numbers.
            rejects = work.rejects = stage_rejects(transaction, self.stream, work.survey)
        work.staged = self._still_valid(work, transaction)
        work.baseline = Baseline.of(view)
        stager = SliceStager(
            transaction=transaction,
            stream=self.stream,
            survey=work.survey,
            rejects=rejects,
            spool=work.spool,
            lookup=self.lookup,
            bookkeeper=self.bookkeeper,
        )
        new_keys, refused = _NewKeys(work.staged.values()), len(self.stream.refused)
        for part in (part for part in work.slices if part not in work.staged):
            work.staged[part] = stager.stage(part, self.fill_counts.with_pending(new_keys.counts))
            new_keys.add(work.staged[part])
        if len(self.stream.refused) > refused:  # The next survey finds them among the bad rows.
            return None
        return self._commit(work, rejects, new_keys, transaction)

    def _still_valid(self, work: _Work, transaction: Transaction) -> dict[Slice, StagedSlice]:
        """Return the slices of earlier attempts that this one would plan in the same way."""
        if not (work.staged and work.baseline):
            return {}
        if (since := interference_since(work.baseline, self.view)) is None:
            return {}
        valid, new_keys, spool = {}, _NewKeys(), work.spool
        for part, staged in work.staged.items():
            if (
                all(map(transaction.holds, staged.paths))
                and not since.meets(spool.get_words(staged.keys), get_bitmaps(spool, staged.found))
                and (work.attempts > _EXACT_ATTEMPTS_MAX or self._has_room(staged, new_keys))
            ):
                valid[part] = staged
                new_keys.add(staged)
        return valid

    def _has_room(self, staged: StagedSlice, before: _NewKeys) -> bool:
        fills = self.fill_counts.with_pending(before.counts).load(staged.added)
        return all(
            fills[shard_partition].get(bucket, 0) + keys <= self.view.options.target_row_num
            for shard_partition, added in staged.added.items()
            for bucket, keys in added.items()
        )

    def _commit(
        self, work: _Work, rejects: StagedRejects, new_keys: _NewKeys, transaction: Transaction
    ) -> WriteResult:
        view, types, key = self.view, work.survey.types, self.idempotency_key
        slices = [work.staged[part] for part in work.slices]
        actions = [action for staged in slices for action in staged.actions]
        replaced: dict[str, BitMap] = defaultdict(BitMap)
        segments: dict[str, list[Segment]] = defaultdict(list)
        for staged in slices:
            for path, rows in get_bitmaps(work.spool, staged.replaced).items():
                replaced[path] |= rows
            for name, own in staged.segments.items():
                segments[name] += own
        changes_rows = bool(actions or replaced or segments[TOMBSTONES])
        if not (changes_rows or any(segments.values()) or rejects.paths or key):
            return _result(work, rejects, view.version)

        schema = types.schema if changes_rows else view.snapshot.schema
        result = _result(work, rejects, view.snapshot.version + 1 if schema else None)
        written = StagedFiles(transaction).stage(
            [], [(view.snapshot.files[path], rows) for path, rows in replaced.items()]
        )
        state = self.bookkeeper.with_records(
            replace(view.state, misfits=rejects.first + len(rejects.arrival)),
            self.bookkeeper.recorded(key, result, self.stream.fingerprint(view.roles))
            if key
            else {},
            transaction.uploads,
            staged=segments | rejects.segments,
        )
        definition = view.definition
        if schema and types.roles.learned != definition.learned:
            definition = replace(definition, learned=types.roles.learned)
        transaction.commit(
            "MERGE",
            [*written.actions, *actions],
            schema=schema,
            state=state,
            definition=definition,
            details=Provenance().details(result),
        )
        if slices and result.version == view.version:
            for file, mask in written.masks:
                view.remember_mask(file, mask)
            nearly_full = {each for staged in slices for each in staged.nearly_full}
            self.fill_counts.add(new_keys.counts, nearly_full)
        return result


def _result(work: _Work, rejects: StagedRejects, version: int | None) -> WriteResult:
    counts = Counter(filtered=sum(map(len, work.survey.keyless.values())))
    notices = dict.fromkeys(work.survey.notices)
    for staged in work.staged.values():
        counts.update(staged.counts)
        notices |= dict.fromkeys(staged.notices)
    has_written = counts["inserted"] or counts["updated"]
    return WriteResult(
        version=version,
        rejected=len(rejects.arrival),
        rejects=tuple(rejects.reported),
        nulled_columns=tuple(work.survey.nulled_columns) if has_written else (),
        notices=tuple(notices),
        **counts,  # type: ignore[arg-type]
    )
