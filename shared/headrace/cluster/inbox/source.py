"""A table's inbox as a source: from pushes to shared commits, and from those to receipts."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, takewhile
from typing import Any

import pyarrow as pa

from headrace.cluster.inbox.inbox import ENTRIES_AT_ONCE, SOURCE, Bookmark, Inbox, InboxEntry
from headrace.cluster.inbox.pushes import Push, outcome_of, read_push
from headrace.errors import InvalidInput
from headrace.inputs.batch import Batch
from headrace.inputs.truncates import with_truncation
from headrace.parallel import gather
from headrace.table.core.fence import PositionMoved
from headrace.table.core.journal import IDEMPOTENCY, RECEIPTS
from headrace.table.core.provenance import Provenance
from headrace.table.core.state import Position
from headrace.table.journals.idempotency import RecordedWrite, WriteJournal, not_done, write_records
from headrace.table.write.crash_guard import FATAL, CrashGuard
from headrace.table.write.report import Report
from headrace.table.write.source import Piece, Positions, Source, SourceRecords
from headrace.table.write.writer import Writer

COMMIT_BYTES = 64 << 20
_FETCHED_BYTES = 8 << 20  # Of rows, in one reply from Redis.
_PAGES_MAX = 2  # Of entries in one read. Each is a commit at least, so the second is read ahead.
_STAND_IN = Batch(rows=pa.table({}))

Recorded = Mapping[str, Sequence[RecordedWrite]]


@dataclass(frozen=True, kw_only=True)
class PushPiece(Piece):
    """A push, for the shards that are just before it."""

    push: Push

    @classmethod
    def of(cls, push: Push, end: Positions, *, ends_commit: bool = False) -> "PushPiece":
        # After a loss, only some shards may need a push that is sent again.
        is_partial = push.batch is not None and push.shards_to_write != end.keys()
        return cls(
            batch=push.batch and with_truncation(push.batch),
            end=end,
            shards=push.shards_to_write if is_partial else None,
            ends_commit=ends_commit or is_partial,
            push=push,
        )


class InboxSource(Source[PushPiece]):
    """The pushes that wait in Redis. Each commit records their receipts and idempotency keys."""

    name = SOURCE

    def __init__(self, inbox: Inbox, writer: Writer) -> None:
        self._inbox, self._writer, self._view = inbox, writer, writer.view
        self._receipts = WriteJournal(self._view)
        self.is_at_sync = False  # The last read stopped at one, which is a `Syncer`'s to write.

    def read(self, at: Positions, guard: CrashGuard) -> Iterable[PushPiece]:
        behind, entries = self._next_entries(at)
        self.is_at_sync = bool(entries and entries[0].header.sync)
        entries = list(takewhile(lambda entry: not entry.header.sync, entries))
        if not (entries := _before_any_repeat(entries)):
            return ()
        return self._read(behind, entries, guard)

    def due_sync(self) -> tuple[Positions, InboxEntry] | None:
        """Return the sync that every shard of the table has come to, with their positions."""
        state, shards = self._view.state, range(self._view.definition.stripes)
        positions = {shard: state.position(shard, SOURCE) for shard in shards}
        behind, entries = self._next_entries(positions)
        if not (entries and entries[0].header.sync):
            return None
        # The inbox may have changed between the looks for one position and for another.
        others = (Bookmark.from_position(positions[n]) for n in shards if n not in behind)
        is_due = all(bookmark.has_passed(entries[0].id) for bookmark in others)
        return (behind, entries[0]) if is_due else None

    def read_sync(self, at: Positions, entry: InboxEntry, guard: CrashGuard) -> PushPiece | None:
        """Return None if Redis has just lost it."""
        return next(self._read(at, [entry], guard), None)

    def answered(self, entries: Sequence[InboxEntry]) -> dict[str, list[RecordedWrite]]:
        """Return the receipts that the table has for some entries, by their pushes' ids."""
        segments = self._view.state.segments(RECEIPTS)
        return self._receipts.find(segments, [entry.header.push for entry in entries], 0)

    def _read(
        self, behind: Positions, entries: Sequence[InboxEntry], guard: CrashGuard
    ) -> Iterator[PushPiece]:
        keyed = self._writer.recorded_writes([e.header.key for e in entries if e.header.key])
        return self._pieces(behind, entries, self.answered(entries), keyed, guard)

    def refuse(self, piece: PushPiece, error: InvalidInput) -> PushPiece:
        return PushPiece.of(piece.push.refused(error), piece.end)

    def check(self, pieces: Sequence[PushPiece]) -> None:
        """A library call may have used a push's key meanwhile, or another group refused it."""
        pushes = [piece.push for piece in pieces]
        keyed = _keyed(pushes)
        earlier = self._writer.recorded_writes(list(keyed))
        is_shared = len(pieces[0].end) < self._view.definition.stripes
        answered = self.answered([push.entry for push in pushes]) if is_shared else {}
        if any(
            not_done(push.shards_to_write, earlier[key]) != push.shards_to_write
            for key, push in keyed.items()
        ) or not all(push.stands_beside(answered.get(push.id, push.verdicts)) for push in pushes):
            raise PositionMoved("Another writer has dealt with a push meanwhile.")

    def records(self, pieces: Sequence[PushPiece], report: Report) -> SourceRecords:
        pushes = [piece.push for piece in pieces]
        writing = (push.id for push in pushes if push.batch is not None)
        results = dict(zip(writing, report.by_batch, strict=True))
        answers = {push.id: push.answer(results.get(push.id)) for push in pushes if push.owed}
        keys = {
            key: RecordedWrite(
                shards=push.shards_to_write, result=results[push.id], content=push.content
            )
            for key, push in _keyed(pushes).items()
        }
        return SourceRecords(
            journals={
                RECEIPTS: write_records(self._view, answers),
                IDEMPOTENCY: write_records(self._view, keys),
            }
        )

    def provenance(self, pieces: Sequence[PushPiece]) -> Provenance:
        return Provenance.of_batches("pushes", (each.push.id for each in pieces if each.batch))

    def acknowledge(self, at: Positions) -> None:
        """Whichever group commits a push last sees that all have, and posts its outcome."""
        state, count = self._view.state, self._view.definition.stripes
        positions = {state.position(shard, SOURCE) for shard in range(count)}
        bookmarks = list(map(Bookmark.from_position, positions))
        while entries := self._inbox.passed_by_all(bookmarks):
            answered = self.answered(entries)
            self._inbox.settle([(e, outcome_of(answered[e.header.push], count)) for e in entries])
            if len(entries) < ENTRIES_AT_ONCE:
                break

    def outline(self, pieces: Sequence[PushPiece]) -> Any:
        """A push that is refused, repeated or asked after is left to each group."""
        if not all(_is_plain(piece.push, piece.end) for piece in pieces):
            return None
        return [(piece.push.id, piece.push.entry.id, piece.push.content) for piece in pieces]

    def from_outline(self, outline: Any, at: Positions) -> Sequence[PushPiece]:
        behind, entries = self._next_entries(at)
        entries = _before_any_repeat(entries)[: len(outline)]
        found = [[entry.header.push, list(entry.id)] for entry in entries]
        if behind != at or found != [each[:2] for each in outline]:
            return ()
        keyed = self._writer.recorded_writes([e.header.key for e in entries if e.header.key])
        answered, pieces = self.answered(entries), []
        for entry, (*_, content), end in zip(entries, outline, _ends(at, entries), strict=True):
            verdicts, earlier = answered[entry.header.push], keyed.get(entry.header.key or "", [])
            push = Push(entry, not_done(at, verdicts), _STAND_IN, earlier, content, None, verdicts)
            if not (_is_plain(push, at) and all(done.content == content for done in earlier)):
                return ()
            pieces.append(PushPiece.of(push, end))
        return pieces

    def rank(self, position: Position) -> Position:
        """Shards differ in how much they had read of an era that Redis lost."""
        return position[-2:]

    def _next_entries(self, positions: Positions) -> tuple[Positions, list[InboxEntry]]:
        """Take the shards that are furthest behind, as far as where the next ones are."""
        ahead = {at: self._pages_after(at) for at in {*positions.values()}}
        starts = sorted({entries[0].id for entries in ahead.values() if entries})
        behind = {at: found for at, found in ahead.items() if found and found[0].id == starts[0]}
        entries = min(behind.values(), key=len, default=[])
        entries = [entry for entry in entries if not starts[1:] or entry.id < starts[1]]
        return {shard: at for shard, at in positions.items() if at in behind}, entries

    def _pages_after(self, at: Sequence[int]) -> list[InboxEntry]:
        pages = [self._inbox.after(Bookmark.from_position(at))]
        while len(pages[-1]) == ENTRIES_AT_ONCE and len(pages) < _PAGES_MAX:
            at = Bookmark.from_position(at).position_after(pages[-1])
            pages.append(self._inbox.after(Bookmark.from_position(at)))
        return list(chain.from_iterable(pages))

    def _pieces(
        self,
        start: Positions,
        entries: Sequence[InboxEntry],
        answered: Recorded,
        keyed: Recorded,
        guard: CrashGuard,
    ) -> Iterator[PushPiece]:
        view, ends = self._view, _ends(start, entries)
        for count, (entry, rows) in enumerate(self._with_rows(entries), 1):
            verdicts, earlier = answered[entry.header.push], keyed.get(entry.header.key or "", [])
            owed = {shard: start[shard] for shard in not_done(start, verdicts)}
            read = partial(
                read_push,
                entry,
                rows,
                owed,
                verdicts,
                earlier,
                view.roles,
                view.options.push_max_bytes,
            )
            if (push := guard.decode(entry.header.push, read)) is None:
                reason = f"Reading the push {FATAL}; check its rows, and the worker's memory."
                push = Push(entry, frozenset(owed), verdicts=verdicts).refused(InvalidInput(reason))
            yield PushPiece.of(push, next(ends), ends_commit=count % ENTRIES_AT_ONCE == 0)

    def _with_rows(self, entries: Sequence[InboxEntry]) -> Iterator[tuple[InboxEntry, bytes]]:
        for some in gather(entries, lambda entry: entry.cost, _FETCHED_BYTES):
            for entry, rows in zip(some, self._inbox.rows_of(some), strict=True):
                if rows is None and not self._inbox.look_up(entry.header.push, entry.id)[1]:
                    return  # Redis has lost it just now.
                yield entry, rows or b""


def _ends(start: Positions, entries: Sequence[InboxEntry]) -> Iterator[Positions]:
    """Yield the shards' positions after each entry."""
    ends = {at: at for at in start.values()}
    for entry in entries:
        ends = {at: Bookmark.from_position(end).position_after([entry]) for at, end in ends.items()}
        yield {shard: ends[at] for shard, at in start.items()}


def _is_plain(push: Push, shards: Positions) -> bool:
    is_sound = push.error is None and not any(verdict.error for verdict in push.verdicts)
    return is_sound and push.batch is not None and push.shards_to_write == shards.keys()


def _keyed(pushes: Sequence[Push]) -> dict[str, Push]:
    """Return the pushes whose idempotency keys are to be recorded, by those keys."""
    return {p.entry.header.key or "": p for p in pushes if p.batch is not None and p.content}


def _before_any_repeat(entries: list[InboxEntry]) -> list[InboxEntry]:
    """A repeat must find the record of the first, which only a commit makes."""
    names: set[str | None] = set()
    for count, entry in enumerate(entries):
        if entry.header.push in names or (entry.header.key and entry.header.key in names):
            return entries[:count]
        names |= {entry.header.push, entry.header.key}
    return entries
