"""From a table's inbox into shared commits, and from those to receipts."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from pathlib import Path

import pyarrow as pa

from headrace.cluster.inbox.inbox import ENTRIES_AT_ONCE, SOURCE, Bookmark, Inbox, InboxEntry
from headrace.cluster.inbox.pushes import Push, outcome_of, read_push
from headrace.errors import InvalidInput
from headrace.inputs.fit.conform import conform
from headrace.table.core.fence import Overtaken, ShardFence
from headrace.table.core.journal import IDEMPOTENCY, RECEIPTS
from headrace.table.core.result import WriteResult
from headrace.table.core.state import Position
from headrace.table.journals.idempotency import RecordedWrite, WriteJournal, not_done, write_records
from headrace.table.write.crash_guard import STRIKES_MAX, CrashGuard
from headrace.table.write.write import Progress, Report, SourceJournal, Write
from headrace.table.write.writer import Writer

_COMMIT_BYTES = 64 << 20


class Drainer:
    def __init__(self, inbox: Inbox, writer: Writer, fence: ShardFence, local_dir: Path) -> None:
        self._inbox, self._writer, self._fence = inbox, writer, fence
        self._view = writer.view
        self._receipts = WriteJournal(self._view.storage)
        self._crash_guard = CrashGuard(local_dir / "draining" / f"{self._view.definition.id}.json")

    def drain(self, should_pause: Callable[[], bool]) -> tuple[int, bool]:
        """Return the number of pushes that it took, and whether it paused."""
        taken = 0
        with self._crash_guard.loading() as is_careful:
            while True:
                shards, pushes = self._view.at_latest(partial(self._gather, is_careful))
                if pushes:
                    with suppress(Overtaken):
                        self._commit(shards, pushes)
                        taken += len(pushes)
                    self._settle()
                elif not taken:  # A worker may have died between its commit and this.
                    self._view.at_latest(self._settle)
                if not pushes or should_pause():
                    return taken, bool(pushes)

    def _next_entries(self) -> tuple[dict[int, Position], list[InboxEntry]]:
        """Take the shards that are furthest behind, as far as where the next ones are."""
        state = self._view.state
        positions = {shard: state.position(shard, SOURCE) for shard in self._fence.shards()}
        ahead = {at: self._inbox.after(Bookmark.from_position(at)) for at in {*positions.values()}}
        starts = sorted({entries[0].id for entries in ahead.values() if entries})
        behind = {at: found for at, found in ahead.items() if found and found[0].id == starts[0]}
        entries = min(behind.values(), key=len, default=[])
        entries = [entry for entry in entries if not starts[1:] or entry.id < starts[1]]
        sizes = accumulate(entry.cost for entry in entries)
        count = max(1, sum(size <= _COMMIT_BYTES for size in sizes))
        return {n: at for n, at in positions.items() if at in behind}, entries[:count]

    def _gather(self, is_careful: bool) -> tuple[dict[int, Position], list[Push]]:
        positions, entries = self._next_entries()
        pushes: list[Push] = []
        names: set[str | None] = set()
        for push in self._read(positions, entries, is_careful) if entries else ():
            header = push.entry.header
            # After a loss, only some shards may need a push that is sent again.
            stands_alone = push.batch is not None and push.shards_to_write != positions.keys()
            # A repeat must find the record of the first, which the commit makes.
            is_repeat = header.push in names or (header.key and header.key in names)
            if pushes and (stands_alone or is_repeat):
                break
            pushes.append(push)
            names |= {header.push, header.key}
            if stands_alone:
                break
        return positions, pushes

    def _read(
        self, positions: dict[int, Position], entries: Sequence[InboxEntry], is_careful: bool
    ) -> Iterator[Push]:
        answered = self._answered(entries)
        keyed = self._writer.recorded_writes([e.header.key for e in entries if e.header.key])
        for entry, rows in zip(entries, self._inbox.rows_of(entries), strict=True):
            if rows is None and not self._inbox.look_up(entry.header.push, entry.id)[1]:
                return  # Redis has lost it just now.
            owed = {n: positions[n] for n in not_done(positions, answered[entry.header.push])}
            verdicts, earlier = answered[entry.header.push], keyed.get(entry.header.key or "", [])
            read = partial(read_push, entry, rows or b"", owed, verdicts, earlier)
            if is_careful and self._crash_guard.is_guilty(entry.header.push):
                reason = f"Reading the push stopped the worker {STRIKES_MAX} times; check its rows."
                yield Push(entry, frozenset(owed), verdicts=verdicts).refused(InvalidInput(reason))
            elif is_careful:
                with self._crash_guard.decoding(entry.header.push):
                    push = read()
                    with suppress(InvalidInput):  # Casting is part of reading, and can kill too.
                        batches = [push.batch] if push.batch else []
                        conform(batches, self._view.snapshot.schema, self._view.roles)
                yield push
            else:
                yield read()

    def _commit(self, start: dict[int, Position], pushes: Sequence[Push]) -> dict[int, Position]:
        """Return the positions after the pushes."""
        try:
            return self._write(start, pushes)
        except InvalidInput as error:
            if len(pushes) == 1:
                return self._write(start, [pushes[0].refused(error)])
            # Halve them until the push that the table cannot take stands alone.
            middle = len(pushes) // 2
            return self._commit(self._commit(start, pushes[:middle]), pushes[middle:])

    def _write(self, start: dict[int, Position], pushes: Sequence[Push]) -> dict[int, Position]:
        view, entries = self._view, [push.entry for push in pushes]
        ends = {at: Bookmark.from_position(at).position_after(entries) for at in {*start.values()}}
        writing = [push for push in pushes if push.batch is not None]
        keyed = {push.entry.header.key or "": push for push in writing if push.content}

        def results(report: Report) -> dict[str, WriteResult]:
            return dict(zip((p.entry.header.push for p in writing), report.by_batch(), strict=True))

        def receipts(report: Report) -> pa.Table:
            found = results(report)
            answers = {
                p.entry.header.push: p.answer(found.get(p.entry.header.push))
                for p in pushes
                if p.owed
            }
            return write_records(answers, view.stamp_ms())

        def keys(report: Report) -> pa.Table:
            found = results(report) if keyed else {}
            done = {
                key: RecordedWrite(
                    shards=p.shards_to_write, result=found[p.entry.header.push], content=p.content
                )
                for key, p in keyed.items()
            }
            return write_records(done, view.stamp_ms())

        def is_current() -> bool:
            earlier = self._writer.recorded_writes(list(keyed))
            is_shared = len(start) < view.definition.shards
            answered = self._answered(entries) if is_shared else {}
            return all(
                not_done(p.shards_to_write, earlier[k]) == p.shards_to_write
                for k, p in keyed.items()
            ) and all(
                p.stands_beside(answered.get(p.entry.header.push, p.verdicts)) for p in pushes
            )

        progress = Progress(
            source=SOURCE,
            start=start,
            end={shard: ends[at] for shard, at in start.items()},
            fence=self._fence,
            journals=[
                SourceJournal(name, records, view.surely_expired_ms(view.journal_retention(name)))
                for name, records in [(RECEIPTS, receipts), (IDEMPOTENCY, keys)]
            ],
            is_current=is_current,
        )
        batches = [push.batch for push in writing if push.batch is not None]
        shards = writing[0].shards_to_write if writing else None
        self._writer.write(Write(batches=batches, shards=shards, progress=progress))
        return dict(progress.end)

    def _settle(self) -> None:
        """Whichever group commits a push last sees that all have, and posts its outcome."""
        state, count = self._view.state, self._view.definition.shards
        positions = {state.position(shard, SOURCE) for shard in range(count)}
        bookmarks = list(map(Bookmark.from_position, positions))
        while entries := self._inbox.passed_by_all(bookmarks):
            answered = self._answered(entries)
            self._inbox.settle([(e, outcome_of(answered[e.header.push], count)) for e in entries])
            if len(entries) < ENTRIES_AT_ONCE:
                break

    def _answered(self, entries: Sequence[InboxEntry]) -> dict[str, list[RecordedWrite]]:
        segments = self._view.state.segments(RECEIPTS)
        return self._receipts.find(segments, [entry.header.push for entry in entries], 0)
