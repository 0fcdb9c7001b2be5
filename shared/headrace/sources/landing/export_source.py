"""A logged export as a source: it is compared with the table, and then its differences are read.

Its position counts the records that are dealt with, and stays at the batch's first file. So all its
files wait until the last delete is committed, and none is cleaned away while it may still be read.
"""

import posixpath
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from pathlib import Path

import pyarrow as pa

from headrace.errors import InvalidInput, InvalidUsage
from headrace.inputs.batch import Batch, Reject
from headrace.inputs.formats.input_file import ReadSettings
from headrace.sources.exports import DifferencePiece, chunks_of_files, go_on_comparing
from headrace.sources.landing.folder import LandingFolder
from headrace.sources.landing.outcomes import FileStatus, Logged, to_records
from headrace.sources.landing.parts import input_file, what_changed
from headrace.sources.landing.seen_log import FilePosition
from headrace.table.core.fence import PositionMoved
from headrace.table.core.provenance import Provenance
from headrace.table.sync.comparison import Comparison, ExportChunk
from headrace.table.sync.verdict import Terms, check_syncable
from headrace.table.write.crash_guard import FATAL, CrashGuard, crash_marker
from headrace.table.write.report import Report
from headrace.table.write.source import Positions, Source, SourceRecords

COMPARING = "comparing"  # The folder of the crash guard's markers.
_END = ExportChunk(Batch(rows=pa.table({})))


@dataclass(frozen=True, kw_only=True)
class ExportPiece(DifferencePiece):
    """One of the differences, or the export's end."""

    number: int
    unchanged: int = 0
    outcomes: Sequence[Logged] = ()  # Only at the end.


class ExportSource(Source[ExportPiece]):
    """One batch of a seen log, for all shards. It lives from turn to turn, until it is closed."""

    def __init__(
        self, folder: LandingFolder, batch: int, settings: ReadSettings, local_dir: Path
    ) -> None:
        self.folder, self._log, self._view, self._batch = folder, folder.log, folder.view, batch
        self._files = list(self._log.batches[batch])
        self._is_forced = self._log.modes[batch].is_forced
        self._settings = self._view.read_settings(settings)
        self._position = self._log.position_of(0)  # As this object last knew it.
        self._next = self._attempted = 0  # Of the differences.
        self._refusal: str | None = None
        self._guard = CrashGuard(
            self._view, crash_marker(local_dir, COMPARING, self._view.definition.id)
        )
        self._guarding = ExitStack()
        self._guarding.enter_context(self._guard.loading())
        self._comparison = Comparison(
            self._view,
            local_dir,
            self._chunks(),
            self._terms,
            written=self._position.at,
            reads_ahead=not self._guard.is_careful,
        )

    @property
    def name(self) -> str:
        return self._log.source

    @property
    def is_next(self) -> bool:
        """It is not once it is done, or if another process has gone on with it."""
        is_logged = self._log.holds(FilePosition(self._batch), self._files[0].entry)
        is_here = self._log.position_of(0) == self._position
        return is_logged and is_here and self._position.batch == self._batch

    def close(self) -> None:
        self._comparison.close()
        self._guarding.close()

    def compare(self, should_pause: Callable[[], bool]) -> bool:
        """Go on with the comparison. Return False if it paused first."""
        try:
            if not go_on_comparing(self._comparison, self._terms.subject, should_pause):
                return False
        except (InvalidInput, InvalidUsage) as error:
            self._refusal = str(error)
        self._guarding.close()
        return True

    def read(self, at: Positions, guard: CrashGuard) -> Iterable[ExportPiece]:
        if not self.is_next:
            return ()
        if self._refusal is not None:
            return [self._refused(list(at), self._refusal)]
        return self._pieces(list(at), self._next)

    def refuse(self, piece: ExportPiece, error: InvalidInput) -> ExportPiece:
        return self._refused(list(piece.end), str(error))

    def check(self, pieces: Sequence[ExportPiece]) -> None:
        self._log.catch_up()
        if not self.is_next:
            raise PositionMoved(f"Batch {self._batch} is no longer next in the seen log.")

    def records(self, pieces: Sequence[ExportPiece], report: Report) -> SourceRecords:
        self._attempted = pieces[-1].number + 1
        outcomes = [replace(file, version=report.result.version) for file in pieces[-1].outcomes]
        counts = Counter(f"files_{file.fate}" for file in outcomes)
        return SourceRecords(
            journals={self._log.journal: to_records(outcomes)},
            expired={self._log.journal: self._log.compacted.through - 1},
            counts=counts + Counter(unchanged=sum(piece.unchanged for piece in pieces)),
        )

    def provenance(self, pieces: Sequence[ExportPiece]) -> Provenance:
        paths = (file.entry.path for file in self._files)
        return Provenance.of(self.folder.storage.location, paths)

    def acknowledge(self, at: Positions) -> None:
        """Deletes move no position, so the piece to go on with is known only here."""
        if self._attempted > self._next:
            self._next, self._position = self._attempted, FilePosition(*at[0])

    def _pieces(self, shards: list[int], first: int) -> Iterator[ExportPiece]:
        found = self._comparison
        for number, difference in enumerate(found.differences[first:], first):
            yield ExportPiece(
                batch=difference.read(),
                end=dict.fromkeys(shards, FilePosition(self._batch, 0, difference.records)),
                number=number,
                unchanged=difference.unchanged,
            )
        outcomes = [
            replace(
                file,
                fate=FileStatus.LOADED,
                rows=found.records[file.entry.path] - found.rejected[file.entry.path],
                rejected=found.rejected[file.entry.path],
            )
            for file in self._files
        ]
        yield self._last_piece(shards, None, outcomes)

    def _refused(self, shards: list[int], reason: str) -> ExportPiece:
        """A skipped file is logged again, so those that are left must not be: they are a part."""
        if self._position.at:
            reason += f" (Its first {self._position.at:,} records are loaded.)"
        outcomes, rejects = [], []
        for file in self._files:
            path, change = file.entry.path, what_changed(self.folder.storage, file.entry)
            is_skipped = change and not self.folder.storage.is_listed(file.entry)
            named = reason if path in reason else f"{path}: {reason}"
            why = f"{path} {change}" if is_skipped else named
            fate = FileStatus.SKIPPED if is_skipped else FileStatus.REJECTED
            outcomes.append(replace(file, fate=fate, reason=why))
            rejects.append(Reject(path, None, why, ""))
        return self._last_piece(shards, Batch(rows=pa.table({}), unparsed=rejects), outcomes)

    def _last_piece(
        self, shards: list[int], batch: Batch | None, outcomes: Sequence[Logged]
    ) -> ExportPiece:
        end, number = FilePosition(self._batch + 1), len(self._comparison.differences)
        return ExportPiece(
            batch=batch, end=dict.fromkeys(shards, end), number=number, outcomes=outcomes
        )

    @cached_property
    def _terms(self) -> Terms:
        paths = [file.entry.path for file in self._files]
        shared = posixpath.commonpath([path.lstrip("/") for path in paths])
        return Terms(
            subject=shared or Terms.subject,
            is_forced=self._is_forced,
            how_to_force="run 'headrace files TABLE PATH --reload --force'",
        )

    def _chunks(self) -> Iterator[ExportChunk]:
        storage, settings = self.folder.storage, self._settings
        check_syncable(self._view.definition, settings.format)
        chunks = chunks_of_files(input_file(storage, file.entry, settings) for file in self._files)
        for number in count():
            label = f"{self.name} {self._batch} {number}"
            if (chunk := self._guard.decode(label, lambda: next(chunks, _END))) is None:
                raise InvalidInput(
                    f"Reading the export {FATAL}; check its files, and the worker's memory."
                )
            if chunk is _END:
                return
            yield chunk
