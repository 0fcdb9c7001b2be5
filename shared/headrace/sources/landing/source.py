"""A landing folder as a source: its logged files in order, and what became of each."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa

from headrace.errors import InvalidInput
from headrace.inputs.formats.input_file import Offset, ReadSettings
from headrace.inputs.formats.zip_archive import file_of
from headrace.sources.landing.fetchers import Fetched, FetcherPool, FetchTask
from headrace.sources.landing.folder import LandingFolder
from headrace.sources.landing.full_loads import check_not_late
from headrace.sources.landing.outcomes import FileStatus, Logged, to_records
from headrace.sources.landing.parts import FilePart, read_parts
from headrace.sources.landing.seen_log import FilePosition, SeenLog
from headrace.table.core.fence import PositionMoved
from headrace.table.core.provenance import Provenance
from headrace.table.write.crash_guard import FATAL, CrashGuard
from headrace.table.write.report import Report
from headrace.table.write.source import Piece, Positions, Source, SourceRecords


@dataclass(frozen=True, kw_only=True)
class FilePiece(Piece):
    """A part of a file, for the shards that are at its start."""

    part: FilePart

    @classmethod
    def of(cls, part: FilePart, shards: Sequence[int]) -> "FilePiece":
        return cls(
            batch=part.to_write(),
            end=dict.fromkeys(shards, part.end),
            ends_commit=part.end.batch != part.start.batch,
            part=part,
        )


class FolderSource(Source[FilePiece]):
    """Some batches of one folder's seen log, which fetchers decode side by side."""

    def __init__(
        self,
        folder: LandingFolder,
        batches: range,
        settings: ReadSettings,
        fetchers: FetcherPool[FilePart],
    ) -> None:
        self._folder, self._log, self._view = folder, folder.log, folder.view
        self._batches, self._given, self._fetchers = batches, settings, fetchers
        self._settings = settings  # Those that the pieces in hand were read with.

    @property
    def name(self) -> str:
        return self._log.source

    def read(self, at: Positions, guard: CrashGuard) -> Iterable[FilePiece]:
        positions = {shard: FilePosition(*position) for shard, position in at.items()}
        start, *later = sorted(set(positions.values()))
        if start.batch not in self._batches or start.batch not in self._log.batches:
            return ()
        behind = [shard for shard, position in positions.items() if position == start]
        self._settings = self._view.read_settings(self._given)
        files = _unread_files(self._log, start, self._batches.stop)
        return self._pieces(files, behind, min(later, default=None), guard)

    def refuse(self, piece: FilePiece, error: InvalidInput) -> FilePiece:
        return FilePiece.of(piece.part.set_aside(str(error)), list(piece.end))

    def combine(self, pieces: Sequence[FilePiece]) -> Sequence[FilePiece]:
        """Write nothing more of a file that is set aside, and say if some is written already."""
        start = pieces[0].part.start
        abandoned = {piece.part.start.file for piece in pieces if piece.part.batch is None}
        kept = [p for p in pieces if p.part.batch is None or p.part.start.file not in abandoned]
        if start.at and start.file in abandoned:
            loaded = Offset(start.at, start.lines).passed
            reason = f"{kept[0].part.reason} (Its first {loaded} are loaded.)"
            kept[0] = FilePiece.of(replace(kept[0].part, reason=reason), list(kept[0].end))
        return kept

    def check(self, pieces: Sequence[FilePiece]) -> None:
        log, parts = self._log, [piece.part for piece in pieces]
        log.catch_up()
        # Another loader may be far ahead, or the table may have been replaced by its backup.
        if not all(log.holds(part.start, part.file) for part in parts):
            raise PositionMoved(f"Batch {parts[0].start.batch} is no longer in the seen log.")
        if self._view.options != self._settings.options:
            raise PositionMoved("The options that the files were read with have changed.")
        check_not_late(self._view, log, parts)

    def records(self, pieces: Sequence[FilePiece], report: Report) -> SourceRecords:
        log, parts = self._log, [piece.part for piece in pieces]
        # Every group passes every file, so the one that has shard 0 keeps the files' accounts.
        counted = parts if 0 in pieces[0].end else []
        noted = counted or [part for part in parts if part.batch is None]
        return SourceRecords(
            journals={log.journal: _outcomes(log, noted, report)},
            expired={log.journal: log.compacted.through - 1},
            counts=Counter(f"files_{part.fate}" for part in counted if part.next is None),
        )

    def provenance(self, pieces: Sequence[FilePiece]) -> Provenance:
        paths = (piece.part.file.path for piece in pieces if piece.batch)
        return Provenance.of_batches(self._folder.storage.location, paths)

    def outline(self, pieces: Sequence[FilePiece]) -> Any:
        is_outdated = self._view.options != self._settings.options
        return None if is_outdated else [piece.part.outline() for piece in pieces]

    def from_outline(self, outline: Any, at: Positions) -> Sequence[FilePiece]:
        parts = list(map(FilePart.from_outline, outline))
        self._log.catch_up()
        if not all(
            part.start.batch in self._batches and self._log.holds(part.start, part.file)
            for part in parts
        ):
            return ()
        self._settings = self._view.read_settings(self._given)
        return [FilePiece.of(part, list(at)) for part in parts]

    def _pieces(
        self,
        files: list[FilePart],
        shards: list[int],
        joins_at: FilePosition | None,
        guard: CrashGuard,
    ) -> Iterator[FilePiece]:
        """`joins_at` is where the next shards are, after a move. From there they share commits."""
        tasks = (FetchTask(file.file.path, partial(self._fetch, file)) for file in files)
        with self._fetchers.fetching(() if guard.is_careful else tasks) as fetched:
            for part in self._read_singly(files, guard) if guard.is_careful else fetched:
                yield FilePiece.of(part, shards)
                if joins_at is not None and part.end >= joins_at:
                    return

    def _fetch(self, unread: FilePart) -> Iterator[Fetched[FilePart]]:
        for part in read_parts(self._folder.storage, unread, self._settings):
            yield Fetched(part, part.to_write().size, is_last=part.next is None)

    def _read_singly(self, files: list[FilePart], guard: CrashGuard) -> Iterator[FilePart]:
        reason = (
            f"reading it {FATAL}; check the file and the worker's memory, and load it again with "
            "'headrace files --reload'."
        )
        for unread in files:
            parts, start = read_parts(self._folder.storage, unread, self._settings), unread.start
            while start != unread.next_file:
                label = f"{self.name} {start.batch} {start.file} {start.at}"
                part = guard.decode(label, parts.__next__)
                yield (part := part or replace(unread, start=start).set_aside(reason))
                start = part.end


def _unread_files(log: SeenLog, position: FilePosition, stop: int) -> list[FilePart]:
    """Return a blank part for each file that is left before a batch."""
    stop = min(stop, log.end)
    files = [file for n in range(position.batch, stop) for file in log.batches[n]][position.file :]
    later = [FilePosition(file.batch, file.number) for file in files[1:]]
    starts = [position, *later, FilePosition(stop)]
    return [
        FilePart(file=file.entry, start=start, next_file=next_file)
        for file, start, next_file in zip(files, starts, starts[1:], strict=False)
    ]


def _outcomes(log: SeenLog, parts: Sequence[FilePart], report: Report) -> pa.Table:
    rejected = Counter(file_of(r.origin) for r in report.all_rejects if r.line is not None)
    outcomes: dict[int, Logged] = {}
    for part in parts:
        number = part.start.file
        if number not in outcomes:
            before = log.batches[part.start.batch][number]
            outcomes[number] = replace(
                before,
                rows=before.rows - rejected[part.file.path],
                rejected=before.rejected + rejected[part.file.path],
                version=report.result.version,
            )
        outcome = outcomes[number]
        if part.batch is not None:
            outcome.rows += len(part.batch.rows) + len(part.batch.unparsed)
        outcome.fate = part.fate if part.next is None else FileStatus.WAITING
        outcome.reason = part.reason
    return to_records(list(outcomes.values()))
