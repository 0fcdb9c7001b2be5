"""Committing pieces of files, with the position after them and what became of each file."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa

from headrace.errors import InvalidInput
from headrace.options import Options
from headrace.sources.landing.full_loads import check_not_late
from headrace.sources.landing.outcomes import FileStatus, Logged, to_records
from headrace.sources.landing.pieces import FilePiece
from headrace.sources.landing.seen_log import FilePosition, SeenLog
from headrace.table.core.fence import Overtaken, ShardFence
from headrace.table.write.preparing import Prepared
from headrace.table.write.write import Progress, Report, SourceJournal, Write
from headrace.table.write.writer import Writer


@dataclass(frozen=True)
class Committer:
    """For shards that are at one position in a folder."""

    writer: Writer
    log: SeenLog
    shards: frozenset[int]
    fence: ShardFence | None
    options: Options  # Those that the pieces are read with. After a change they are read again.

    def commit(self, pieces: Sequence[FilePiece], prepared: Prepared | None = None) -> bool:
        """Return False if it set a file aside part-way, so that the later pieces are no use."""
        try:
            self._commit(pieces, prepared)
        except InvalidInput as error:
            if len(pieces) == 1:
                self._commit([pieces[0].set_aside(str(error))], None)
                return pieces[0].next is None
            # Halve the group until the file that the table cannot take stands alone.
            halves = pieces[: len(pieces) // 2], pieces[len(pieces) // 2 :]
            return all(self.commit(half) for half in halves)
        return True

    def _commit(self, pieces: Sequence[FilePiece], prepared: Prepared | None) -> None:
        log, start = self.log, pieces[0].start
        log.catch_up()
        # Another loader may be far ahead, or the table may have been replaced by its backup.
        if not all(log.holds(piece.start, piece.file) for piece in pieces):
            raise Overtaken(f"Batch {start.batch} is no longer in the seen log.")
        view = self.writer.view
        check_not_late(view, log, pieces)
        snapshot = view.snapshot
        pieces = _without_abandoned(pieces, start)
        # Every group reads every file, so the one that has shard 0 keeps the files' accounts.
        counted = pieces if 0 in self.shards else []
        noted = counted or [piece for piece in pieces if piece.batch is None]
        outcomes = partial(_outcomes, log, noted)
        progress = Progress(
            source=log.source,
            start=dict.fromkeys(self.shards, () if start == FilePosition() else start),
            end=dict.fromkeys(self.shards, pieces[-1].end),
            fence=self.fence,
            counts=Counter(f"files_{piece.fate}" for piece in counted if piece.next is None),
            journals=[SourceJournal(log.journal, outcomes, log.compacted.through - 1)],
            is_current=lambda: view.snapshot is snapshot and view.options == self.options,
        )
        batches = [piece.to_write() for piece in pieces]
        self.writer.write(
            Write(batches=batches, shards=self.shards, progress=progress, prepared=prepared)
        )


def _without_abandoned(pieces: Sequence[FilePiece], start: FilePosition) -> list[FilePiece]:
    """Of a file that is set aside, write nothing more, and say so if a part is written already."""
    abandoned = {piece.start.file for piece in pieces if piece.batch is None}
    kept = [piece for piece in pieces if piece.batch is None or piece.start.file not in abandoned]
    if start.at and start.file in abandoned:
        part = f"{start.lines:,} lines" if start.lines else f"{start.at:,} rows"
        kept[0] = replace(kept[0], reason=f"{kept[0].reason} (Its first {part} are loaded.)")
    return kept


def _outcomes(log: SeenLog, pieces: Sequence[FilePiece], report: Report) -> pa.Table:
    rejected = Counter(reject.origin for reject in report.all_rejects if reject.line is not None)
    outcomes: dict[int, Logged] = {}
    for piece in pieces:
        number = piece.start.file
        if number not in outcomes:
            before = log.batches[piece.start.batch][number]
            outcomes[number] = replace(
                before,
                rows=before.rows - rejected[piece.file.path],
                rejected=before.rejected + rejected[piece.file.path],
                version=report.result.version,
            )
        outcome = outcomes[number]
        if piece.batch is not None:
            outcome.rows += len(piece.batch.rows) + len(piece.batch.unparsed)
        outcome.fate = piece.fate if piece.next is None else FileStatus.WAITING
        outcome.reason = piece.reason
    return to_records(list(outcomes.values()))
