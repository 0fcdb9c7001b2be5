"""The one loop that feeds a table from a source.

It sizes the commits, prepares the next one while this one is written, finds the input that the
table cannot take or that kills the process, and starts again from the table when it is preempted.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Generic, Protocol

import pyarrow as pa

from headrace.errors import InvalidInput
from headrace.inputs.batch import Batch
from headrace.parallel import gather, one_ahead
from headrace.table.core.fence import Claim, Preempted, ShardFence
from headrace.table.core.result import WriteResult
from headrace.table.core.state import Position
from headrace.table.core.view import TableView
from headrace.table.write.columns.rewriting import Paused
from headrace.table.write.crash_guard import CrashGuard
from headrace.table.write.preparing import Prepared, Stripes, prepare_ahead
from headrace.table.write.sharing.relay import Exchange, Relay, Role
from headrace.table.write.source import OwnPiece, Piece, Source
from headrace.table.write.write import Progress, Write

_LARGE_BYTES = 4 << 20  # After a commit of this size, freed memory is given back at once.


class Writes(Protocol):
    """A `Writer`, alone or with the maintenance that follows its writes."""

    view: TableView

    def write(self, write: Write) -> WriteResult: ...


@dataclass(frozen=True, kw_only=True)
class IngestPolicy:
    """How one source's pieces become commits."""

    commit_bytes: int = 96 << 20  # Pieces share a commit until they pass this.
    crash_marker: Path | None = None  # A local file for the crash guard.
    # Otherwise input that the table cannot take ends the load, and its commit writes nothing.
    refuses_pieces: bool = True
    # For a source that pauses often: a pause neither cuts a commit short nor drops what is read.
    keeps_read_ahead: bool = False


@dataclass
class Ingested:
    """What one call of `ingest` did."""

    commits: int = 0
    pieces: int = 0
    has_paused: bool = False  # The source may have more.
    is_waiting: bool = False  # Another group is reading it, and wakes this one.


def ingest(
    source: Source[OwnPiece],
    writer: Writes,
    fence: ShardFence | None,
    policy: IngestPolicy,
    should_pause: Callable[[], bool] = lambda: False,
    exchange: Exchange | None = None,
) -> Ingested:
    """Commit a source's pieces until it has no more, or until asked to pause after a commit.

    Without a fence it writes every shard. `should_pause` is called from two threads. With an
    `exchange`, the groups of the table decode each piece once between them.
    """
    if fence is not None and source.name is None:
        raise ValueError("A source without a name stores no position, so it cannot be fenced.")
    return _Ingest(source, writer, fence, policy, should_pause, exchange).run()


class _Ingest(Generic[OwnPiece]):
    """One call of `ingest`, with the positions and the claim that its commits move on."""

    def __init__(
        self,
        source: Source[OwnPiece],
        writer: Writes,
        fence: ShardFence | None,
        policy: IngestPolicy,
        should_pause: Callable[[], bool],
        exchange: Exchange | None,
    ) -> None:
        self._source, self._writer, self._view, self._fence = source, writer, writer.view, fence
        self._policy, self._should_pause = policy, should_pause
        self._guard = CrashGuard(self._view, policy.crash_marker)
        self._relay = None if exchange is None else Relay(self._view, source, exchange)
        self._at: dict[int, Position] = {}
        self._acknowledged: dict[int, Position] | None = None
        self._claim: Claim | None = None
        self._sharding = self._view.definition.sharding  # Whose stripes these count.
        self._done = Ingested()
        self._has_read_for_all = False

    def run(self) -> Ingested:
        with self._guard.loading(), self._ending_relay():
            while self._commit_next():
                if self._should_pause():
                    self._done.has_paused = True
                    return self._done
            # A process may have died between its commit and its acknowledgement.
            if self._at != self._acknowledged:
                self._view.at_latest(lambda: self._source.acknowledge(self._at))
        return self._done

    @contextmanager
    def _ending_relay(self) -> Iterator[None]:
        try:
            yield
        finally:
            if self._relay:
                self._relay.exchange.end_reading()
        if self._relay and self._has_read_for_all:  # They may have waited, and got no handoff.
            self._relay.exchange.wake_others()

    def _commit_next(self) -> bool:
        """Commit what one read or one handoff gives. Return whether there was anything."""
        pieces, handed_over = self._view.at_latest(self._read)
        if handed_over is None or self._relay is None:
            return self._commit_all(pieces)
        try:
            with suppress(Preempted):
                self._write(list(pieces), handed_over, is_handed_over=True)
        except InvalidInput:  # Only the records themselves can be halved and refused.
            self._relay.refuse(self._at)
        if self._at == self._acknowledged:
            self._source.acknowledge(self._at)
        return True

    def _read(self) -> tuple[Iterable[OwnPiece], Prepared | None]:
        view, name = self._view, self._source.name
        if self._sharding != view.definition.sharding:
            self._sharding, self._done.is_waiting = view.definition.sharding, False
            if self._relay:  # It knows the other groups by their old shards.
                self._relay.exchange.end_reading()
                self._relay = None
        self._claim = self._fence.claim() if self._fence else None
        stripes = self._claim.epochs if self._claim else range(view.definition.stripes)
        state = view.state
        self._at = {stripe: state.position(stripe, name) if name else () for stripe in stripes}
        if self._relay and self._at:
            if received := self._relay.receive(dict(self._at)):
                return received
            self._done.is_waiting = self._relay.role is Role.WAITS
        is_reading = self._at and not self._done.is_waiting
        return self._source.read(dict(self._at), self._guard) if is_reading else (), None

    def _commit_all(self, pieces: Iterable[OwnPiece]) -> bool:
        """Commit what one read gives. Return whether it gave anything."""
        if isinstance(pieces, Sequence) and not pieces:
            return False
        has_read = False
        with ExitStack() as stack:
            if isinstance(pieces, Generator):
                stack.enter_context(closing(pieces))
            groups = self._prepared(pieces)
            if not self._guard.is_careful:
                groups = stack.enter_context(closing(one_ahead(groups)))
            for group, prepared in groups:
                has_read, size = True, sum(piece.size for piece in group)
                if self._relay and self._relay.others:
                    if not group[0].is_truncate:  # Each group reads that for itself.
                        records = self._records_of(self._source.combine(group))
                        prepared = self._relay.hand_out(self._at, group, records, prepared)
                        del records
                    self._has_read_for_all = True
                try:
                    goes_on = self._commit(group, prepared)
                except Preempted as stopped:
                    self._done.commits += isinstance(stopped, Paused)
                    break
                del prepared
                group.clear()  # Or it would stay in memory beside the next.
                if size > _LARGE_BYTES:
                    pa.default_memory_pool().release_unused()
                if not goes_on or self._must_stop():
                    break
        return has_read

    def _must_stop(self) -> bool:
        return not self._policy.keeps_read_ahead and self._should_pause()

    def _prepared(
        self, pieces: Iterable[OwnPiece]
    ) -> Iterator[tuple[list[OwnPiece], Prepared | None]]:
        relay = self._relay

        def rejoins(piece: OwnPiece) -> bool:
            return relay is not None and relay.rejoins_after(piece)

        def ends_commit(piece: OwnPiece) -> bool:
            # On slow storage, a commit must come before the task's time is up.
            return piece.ends_commit or piece.is_truncate or rejoins(piece) or self._must_stop()

        for _, alike in groupby(pieces, _likeness):
            for group in gather(alike, lambda p: p.size, self._policy.commit_bytes, ends_commit):
                is_last, others = rejoins(group[-1]), relay.others if relay else ()
                records = self._records_of(self._source.combine(group))
                is_event = group[0].is_truncate
                yield group, None if is_event else prepare_ahead(self._view, *records, others)
                del records  # Or they would stay in memory beside the next.
                if is_last or self._should_pause():
                    return

    def _commit(self, pieces: Sequence[OwnPiece], prepared: Prepared | None = None) -> bool:
        """Return False if a refusal has passed over more, so that the later pieces are no use."""
        goes_on = True
        try:
            self._write(pieces, prepared)
        except InvalidInput as error:
            if not self._policy.refuses_pieces:
                raise
            if len(pieces) > 1:
                # Halve them until the piece that the table cannot take stands alone.
                halves = pieces[: len(pieces) // 2], pieces[len(pieces) // 2 :]
                return all(self._commit(half) for half in halves)
            self._write([refused := self._source.refuse(pieces[0], error)], None)
            goes_on = refused.end == pieces[0].end
        # Outside the `try`, so that no error of the source's has committed pieces written again.
        self._source.acknowledge(self._at)
        return goes_on

    def _write(
        self, read: Sequence[OwnPiece], prepared: Prepared | None, *, is_handed_over: bool = False
    ) -> None:
        source, pieces, end = self._source, self._source.combine(read), read[-1].end
        progress = None
        if (name := source.name) is not None:
            start = {stripe: self._at[stripe] for stripe in end}
            progress = Progress(
                source=source, name=name, pieces=pieces, start=start, end=end, claim=self._claim
            )
        batches, stripes = self._records_of(pieces)
        write = Write(
            batches=batches,
            stripes=stripes,
            sharding=self._sharding if progress else None,
            progress=progress,
            provenance=source.provenance(pieces),
            prepared=prepared,
            is_handed_over=is_handed_over,
            commit_lock=self._relay.exchange.committing if self._relay else None,
        )
        self._writer.write(write)
        if self._fence and self._claim and progress:
            self._claim = self._fence.note_committed(self._claim, end)
        self._done.commits += 1
        self._done.pieces += len(read)
        self._acknowledged = self._at = {**self._at, **end}

    def _records_of(self, pieces: Sequence[OwnPiece]) -> tuple[list[Batch], Stripes]:
        """A source without a name cannot be read again, so it is for all keys, however divided."""
        batches = [piece.batch for piece in pieces if piece.batch is not None]
        if not batches or self._source.name is None:
            return batches, None
        return batches, frozenset(pieces[0].end) if pieces[0].shards is None else pieces[0].shards


def _likeness(piece: Piece) -> object:
    """Only pieces that are alike share a commit."""
    return piece.end.keys(), piece.shards, piece.is_truncate
