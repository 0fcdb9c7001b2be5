"""Committing pieces of files, with the position after them and what became of each file."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import pyarrow as pa

from headrace.errors import InvalidInput
from headrace.landing.outcomes import Fate, Logged, to_records
from headrace.landing.pieces import Piece
from headrace.landing.seen_log import FilePosition, SeenLog
from headrace.table.preparing import Prepared
from headrace.table.result import WriteResult
from headrace.table.write import PositionMoved, Progress, SourceJournal, Write
from headrace.table.writer import Writer


def commit_pieces(
    writer: Writer, log: SeenLog, pieces: Sequence[Piece], prepared: Prepared | None = None
) -> bool:
    """Return False if it had to set a file aside part-way, so that the later pieces are no use."""
    try:
        _commit(writer, log, pieces, prepared)
    except InvalidInput as error:
        if len(pieces) == 1:
            _commit(writer, log, [pieces[0].set_aside(str(error))])
            return pieces[0].next is None
        # Halve the group until the file that the table cannot take stands alone.
        halves = pieces[: len(pieces) // 2], pieces[len(pieces) // 2 :]
        return all(commit_pieces(writer, log, half) for half in halves)
    return True


def _commit(
    writer: Writer, log: SeenLog, pieces: Sequence[Piece], prepared: Prepared | None = None
) -> None:
    log.catch_up()
    start = pieces[0].start
    if start.batch < log.compacted.through:  # Another loader is far ahead.
        raise PositionMoved(f"Batch {start.batch} is loaded already.")
    pieces = _without_abandoned(pieces, start)
    progress = Progress(
        source=log.source,
        start=() if start == FilePosition() else start,
        end=pieces[-1].end,
        counts=Counter(f"files_{piece.fate}" for piece in pieces if piece.next is None),
        journal=SourceJournal(
            log.journal, partial(_outcomes, log, pieces), log.compacted.through - 1
        ),
    )
    batches = [piece.to_write() for piece in pieces]
    writer.write(
        Write(batches=batches, rejects_bad_rows=True, progress=progress, prepared=prepared)
    )


def _without_abandoned(pieces: Sequence[Piece], start: FilePosition) -> list[Piece]:
    """Of a file that is set aside, write nothing more, and say so if a part is written already."""
    abandoned = {piece.start.file for piece in pieces if piece.batch is None}
    kept = [piece for piece in pieces if piece.batch is None or piece.start.file not in abandoned]
    if start.at and start.file in abandoned:
        part = f"{start.lines:,} lines" if start.lines else f"{start.at:,} rows"
        kept[0] = replace(kept[0], reason=f"{kept[0].reason} (Its first {part} are loaded.)")
    return kept


def _outcomes(log: SeenLog, pieces: Sequence[Piece], result: WriteResult) -> pa.Table:
    rejected = Counter(reject.origin for reject in result.rejects if reject.line is not None)
    outcomes: dict[int, Logged] = {}
    for piece in pieces:
        number = piece.start.file
        if number not in outcomes:
            before = log.batches[piece.start.batch][number]
            outcomes[number] = replace(
                before,
                rows=before.rows - rejected[piece.file.path],
                rejected=before.rejected + rejected[piece.file.path],
                version=result.version,
            )
        outcome = outcomes[number]
        if piece.batch is not None:
            outcome.rows += len(piece.batch.rows) + len(piece.batch.unparsed)
        outcome.fate, outcome.reason = (
            piece.fate if piece.next is None else Fate.WAITING,
            piece.reason,
        )
    return to_records(list(outcomes.values()))
