"""Pushes that are the whole table. One group compares each, and writes it for every shard.

No group reads past such a push, and it is compared only once all shards have come to it. So there
is one verdict, on the table as the earlier pushes have left it, whichever group was last.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path

from headrace.cluster.inbox.inbox import SOURCE, InboxEntry
from headrace.cluster.inbox.pushes import Push
from headrace.cluster.inbox.source import COMMIT_BYTES, InboxSource, PushPiece
from headrace.errors import InvalidInput, InvalidUsage
from headrace.inputs.batch import Batch
from headrace.sources.exports import DifferencePiece, go_on_comparing
from headrace.table.core.fence import PositionMoved, ShardFence
from headrace.table.core.journal import IDEMPOTENCY, RECEIPTS
from headrace.table.core.provenance import Provenance
from headrace.table.core.result import combined
from headrace.table.journals.idempotency import RecordedWrite, write_records
from headrace.table.sync.comparison import Comparison, ExportChunk
from headrace.table.sync.verdict import Terms, check_syncable
from headrace.table.write.crash_guard import CrashGuard, crash_marker
from headrace.table.write.ingest import IngestPolicy, ingest
from headrace.table.write.report import Report
from headrace.table.write.source import Piece, Positions, Source, SourceRecords
from headrace.table.write.writer import Writer

SYNCING = "syncing"  # The folder of the crash guard's markers.


class SyncOutcome(Enum):
    """How a group's turn at a pushed sync has ended."""

    NOT_DUE = auto()  # There is none, or some shard has earlier pushes to commit.
    NOT_OURS = auto()  # It waits for the group of shard 0.
    PAUSED = auto()
    DONE = auto()  # It is committed or refused, and the later pushes are open to all groups.


class Syncer:
    """The part of a group that compares and writes the syncs in a table's inbox."""

    def __init__(
        self, inbox: InboxSource, writer: Writer, fence: ShardFence, local_dir: Path
    ) -> None:
        self._inbox, self._writer, self._fence, self._local_dir = inbox, writer, fence, local_dir
        self._sync: _SyncSource | None = None
        self.has_synced = False  # Then the key index of every shard is worth keeping.

    def take_turn(self, should_pause: Callable[[], bool]) -> SyncOutcome:
        """Go on with the sync that the inbox has stopped at, if this group is to."""
        if self._sync is None and not self._inbox.is_at_sync:
            return SyncOutcome.NOT_DUE
        outcome = SyncOutcome.NOT_DUE
        try:
            outcome = self._go_on(should_pause)
        finally:
            if outcome is not SyncOutcome.PAUSED:
                self._end()
        return outcome

    def _go_on(self, should_pause: Callable[[], bool]) -> SyncOutcome:
        view = self._writer.view
        if (due := view.at_latest(self._inbox.due_sync)) is None:
            return SyncOutcome.NOT_DUE
        sharding = view.definition.sharding
        if 0 not in view.at_latest(self._fence.shards):
            return SyncOutcome.NOT_OURS
        (start, entry), self.has_synced = due, True
        if self._sync and not (self._sync.entry == entry and view.at_latest(self._sync.is_next)):
            self._end()
        guard = CrashGuard(view, crash_marker(self._local_dir, SYNCING, view.definition.id))
        with guard.loading():
            if self._sync is None:
                piece = view.at_latest(lambda: self._inbox.read_sync(start, entry, guard))
                if piece is None or view.definition.sharding != sharding:
                    return SyncOutcome.NOT_DUE
                self._sync = _SyncSource(self._inbox, self._writer, start, piece, self._local_dir)
            if not self._sync.compare(should_pause):
                return SyncOutcome.PAUSED
            # Most of the shards may be other groups', so only the positions fence it.
            ingest(self._sync, self._writer, None, IngestPolicy(), should_pause)
        return SyncOutcome.DONE if self._sync.is_done else SyncOutcome.PAUSED

    def _end(self) -> None:
        sync, self._sync = self._sync, None
        if sync is not None:
            sync.close()


@dataclass(frozen=True, kw_only=True)
class _SyncPiece(Piece):
    """One commit of a sync. Its batches make one piece, so that a refusal takes them all."""

    push: Push
    batches: Sequence[Batch] = ()
    unchanged: int = 0
    is_last: bool = True


class _SyncSource(Source[_SyncPiece]):
    """One push's differences from the table. It lives from turn to turn, until it is closed.

    The first commit has all the records, and deletes that do not fit beside them follow. Only the
    last moves the positions. Each earlier one leaves its counts in a receipt for no shard, which
    also tells whoever goes on after a crash that the push is judged and its records are written.
    """

    name = SOURCE

    def __init__(
        self, inbox: InboxSource, writer: Writer, start: Positions, read: PushPiece, local_dir: Path
    ) -> None:
        self._inbox, self._writer, self._view = inbox, writer, writer.view
        self._start, self._end, self._push = start, read.end, read.push
        self.entry: InboxEntry = read.push.entry
        self.is_done, self._sharding = False, self._view.definition.sharding
        self._receipts = list(read.push.verdicts)
        self._next = 0  # Of the differences.
        self._attempted: tuple[_SyncPiece, RecordedWrite] | None = None
        self._comparison: Comparison | None = None
        if (batch := self._push.batch) is not None and self._push.error is None:
            is_begun = bool(self._receipts)
            terms = Terms(
                subject="The sync",
                is_forced=self.entry.header.sync == "forced" or is_begun,
                is_strict=batch.is_strict,
            )
            self._comparison = Comparison(
                self._view,
                local_dir,
                [ExportChunk(replace(batch, is_strict=False))],
                terms,
                written=len(batch.rows) if is_begun else 0,
                reads_ahead=False,
            )

    def close(self) -> None:
        if self._comparison is not None:
            self._comparison.close()

    def is_next(self) -> bool:
        """It is not once it is done, or if another writer has gone on with it or used its key."""
        state, push, key = self._view.state, self._push, self.entry.header.key
        if self._view.definition.sharding != self._sharding:
            return False
        if any(state.position(shard, SOURCE) != at for shard, at in self._start.items()):
            return False
        if key and push.content and self._writer.recorded_writes([key])[key] != list(push.earlier):
            return False
        return len(self._inbox.answered([self.entry])[push.id]) == len(self._receipts)

    def compare(self, should_pause: Callable[[], bool]) -> bool:
        """Go on with the comparison. Return False if it paused first."""
        if self._comparison is None or self._push.error is not None:
            return True
        try:
            self._check_applies()
            return go_on_comparing(self._comparison, f"push {self._push.id}", should_pause)
        except InvalidInput as error:
            self._push = self._push.refused(error)
            return True

    def read(self, at: Positions, guard: CrashGuard) -> Iterable[_SyncPiece]:
        self._attempted = None  # If one is left, it has failed.
        if not self.is_next():
            return ()
        if self._comparison is None or self._push.error is not None:
            return [self._without_records(self._push)]
        left, batches, size = self._comparison.differences[self._next :], [], 0
        for difference in left:
            batches.append(difference.read())
            if (size := size + DifferencePiece(batch=batches[-1], end=at).size) >= COMMIT_BYTES:
                break
        is_last = len(batches) == len(left)
        piece = _SyncPiece(
            batch=None,
            end=self._end if is_last else self._start,
            push=self._push,
            batches=batches,
            unchanged=sum(difference.unchanged for difference in left[: len(batches)]),
            is_last=is_last,
        )
        return [piece]

    def combine(self, pieces: Sequence[_SyncPiece]) -> Sequence[_SyncPiece]:
        (piece,) = pieces
        return [replace(piece, batch=batch) for batch in piece.batches] or pieces

    def refuse(self, piece: _SyncPiece, error: InvalidInput) -> _SyncPiece:
        return self._without_records(piece.push.refused(error))

    def check(self, pieces: Sequence[_SyncPiece]) -> None:
        if not self.is_next():
            raise PositionMoved("Another writer has dealt with a push meanwhile.")

    def records(self, pieces: Sequence[_SyncPiece], report: Report) -> SourceRecords:
        piece, push = pieces[0], pieces[0].push
        result = replace(report.result, unchanged=piece.unchanged)
        receipt = push.answer(None if push.batch is None else result)
        if not piece.is_last:
            receipt = replace(receipt, shards=frozenset())
        self._attempted, keys = (piece, receipt), {}
        if piece.is_last and push.content and (key := self.entry.header.key):
            whole = combined([each.result for each in (*self._receipts, receipt)])
            keys[key] = RecordedWrite(shards=push.owed, result=whole, content=push.content)
        return SourceRecords(
            journals={
                RECEIPTS: write_records(self._view, {push.id: receipt} if push.owed else {}),
                IDEMPOTENCY: write_records(self._view, keys),
            },
            counts={"unchanged": piece.unchanged} if piece.unchanged else {},
        )

    def provenance(self, pieces: Sequence[_SyncPiece]) -> Provenance:
        return Provenance("pushes", (self._push.id,))

    def acknowledge(self, at: Positions) -> None:
        if self._attempted is not None:
            (piece, receipt), self._attempted = self._attempted, None
            self._receipts.append(receipt)
            self._next, self.is_done = self._next + len(piece.batches), piece.is_last
        self._inbox.acknowledge(at)

    def _without_records(self, push: Push) -> _SyncPiece:
        """The push is refused, or is a repeat."""
        return _SyncPiece(batch=push.batch, end=self._end, push=push)

    def _check_applies(self) -> None:
        try:
            check_syncable(self._view.definition)
        except InvalidUsage as error:  # A receipt knows only the errors of input.
            raise InvalidInput(str(error)) from error
        if len(self._push.shards_to_write) < self._sharding.stripes:
            raise InvalidInput(
                "Some shards are past the sync, as Redis had lost it; send it again."
            )
