"""The seen log: numbered batches of files, each stored before any of its files is read.

Put-if-absent makes every process agree on the batches, so a position in them means the same to all.
Committed batches are folded into a compaction, which may purge the files that are past retention.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

from headrace.declaration import MODES
from headrace.errors import CorruptTable
from headrace.sources.landing.outcomes import FileStatus, Logged, from_records, to_records
from headrace.storage.backend import FileEntry
from headrace.stored import Members, refuse_unknown
from headrace.table.core.documents import (
    STATE_ROOT,
    document,
    encode_document,
    encode_records,
    read_annotated_records,
    read_records,
)
from headrace.table.core.transaction import leave_format_1
from headrace.table.core.view import TableView

SOURCES = "landing"
FOLDER_RECORD = "folder.json"
_BATCH = re.compile(r"(\d{20})\.json")
_COMPACTION = re.compile(r"compaction-(\d{20})\.parquet")
_ENTRY_MEMBERS = Members("path", "size", "modified_ns", "etag")  # Stored as a list, in this order.
_MODE_MEMBERS = Members("mode", force="is_forced")
_COMPACTED_MEMBERS = Members("through", "floor_ns", "newest_ns")


class FilePosition(NamedTuple):
    """What is to be read next: a batch of the seen log, a file of it, and an offset in that."""

    batch: int = 0
    file: int = 0
    at: int = 0
    lines: int = 0


@dataclass(frozen=True)
class BatchMode:
    """How a batch's files are loaded. In the mode sync, they are exactly one export."""

    mode: str = "upsert"
    is_forced: bool = False

    def to_json(self) -> dict[str, Any]:
        """Earlier releases refuse these members, as they must unless each is the default."""
        usual = _MODE_MEMBERS.dump(BatchMode())
        return {name: v for name, v in _MODE_MEMBERS.dump(self).items() if v != usual[name]}


@dataclass(frozen=True, kw_only=True)
class Compacted:
    """What a compaction of the seen log says besides its files."""

    through: int = 0  # It holds the batches before this one.
    # Files from before this time may have been purged, so none of them may be read.
    floor_ns: int | None = None
    newest_ns: int | None = None  # Of the files that were not dated in the future.


class SeenLog:
    """One process's copy of a folder's seen log, as of its last `catch_up`."""

    def __init__(self, view: TableView, source: str) -> None:
        self._view, self.source = view, source
        self._folder = f"{STATE_ROOT}/{source}"
        self.location = f"{view.storage.location}/{self._folder}"
        self.journal = f"{source}/outcomes"
        self._followed = view.snapshot
        self.position = FilePosition()  # Of the shard that is furthest behind.
        self._applied: set[str] = set()  # The segments of outcomes that have been read.
        self._start_from(0, Compacted(), [])

    @property
    def end(self) -> int:
        return self.compacted.through + len(self.batches)

    def status_of(self, file: Logged) -> FileStatus:
        """A file waits until every shard is past it."""
        if (file.batch, file.number) >= self.position[:2]:
            return FileStatus.WAITING
        # Format 1 could log a file behind the position of a table that had been restored.
        return FileStatus.SKIPPED if file.fate is FileStatus.WAITING else file.fate

    def latest_status(self, entry: FileEntry) -> FileStatus:
        """A file that is not in the log counts as skipped: either way, it is still to be logged."""
        logged = self.latest.get(entry)
        return FileStatus.SKIPPED if logged is None else self.status_of(logged)

    def files(self) -> Iterator[Logged]:
        """Yield the files in the order of their logging. One that was logged again comes twice."""
        return chain(self._compacted_files, *self.batches.values())

    def position_of(self, shard: int) -> FilePosition:
        return FilePosition(*self._view.state.position(shard, self.source))

    @property
    def waiting(self) -> int:
        pending = range(self.position.batch, self.end)
        return sum(len(self.batches[batch]) for batch in pending) - self.position.file

    def catch_up(self) -> None:
        self._view.at_latest(self._catch_up)

    def append(self, files: Sequence[FileEntry], mode: BatchMode) -> bool:
        """Log the next batch. Return False if another process logged it first."""
        leave_format_1(self._view)
        stored = [list(_ENTRY_MEMBERS.dump(file).values()) for file in files]
        content = encode_document(
            {"logged_ms": self._view.now_ms(), "files": stored} | mode.to_json()
        )
        if (
            not self.stands()
            or self._view.storage.create(self._batch_path(self.end), content) is None
        ):
            return False
        # A compaction frees the names of its batches, so this one may have gone to a dead name.
        if self._list()[0] != self._generation:
            return False
        self._remember(list(files), self._view.now_ms(), mode)
        return True

    def is_export(self, batch: int) -> bool:
        return self.modes[batch].mode == "sync"

    def read_folder_mode(self) -> str:
        """Return the mode that the folder was last run with, which its next batch gets."""
        with (
            suppress(FileNotFoundError),
            document(self._view.storage, f"{self._folder}/{FOLDER_RECORD}") as stored,
        ):
            refuse_unknown(
                "mode", [mode := str(stored.get("mode", "upsert"))], MODES, self.location
            )
            return mode
        return "upsert"

    def holds(self, position: FilePosition, entry: FileEntry) -> bool:
        files = self.batches.get(position.batch, [])
        return position.file < len(files) and files[position.file].entry == entry

    def stands(self) -> bool:
        """Say whether the stored log still has what was read. A restored backup has less."""
        storage = self._view.storage
        if self.batches:
            return storage.etag(self._batch_path(self.end - 1)) is not None
        return (
            not self._generation
            or storage.etag(self._compaction_path(self._generation)) is not None
        )

    def is_compaction_due(self) -> bool:
        """It reads no batch, so that beat can ask often."""
        committed = self._stored_position().batch
        return (
            sum(batch < committed for batch in self._list()[1])
            >= self._view.options.log_compact_interval
        )

    def compact(self) -> int:
        """Fold the committed batches into a new compaction. Return how many files it purged."""
        self.catch_up()
        view, through, floor_ns = self._view, self.position.batch, self.compacted.floor_ns
        files = {file.entry: file for file in self._compacted_files}
        for batch in range(self.compacted.through, through):
            files |= {file.entry: file for file in self.batches[batch]}
        kept = list(files.values())
        if (retention := view.options.input_retention) is not None:
            oldest_ns = int((view.clock() - retention) * 1e9)
            kept = [file for file in kept if file.entry.modified_ns >= oldest_ns]
            if len(kept) < len(files):
                above = (
                    max(entry.modified_ns for entry in files if entry.modified_ns < oldest_ns) + 1
                )
                floor_ns = above if floor_ns is None else max(above, floor_ns)
        notes = _COMPACTED_MEMBERS.dump(
            Compacted(
                through=max(through, self.compacted.through),
                floor_ns=floor_ns,
                newest_ns=self.newest_ns,
            )
        )
        path = self._compaction_path(self._generation + 1)
        leave_format_1(view)
        if view.storage.create(path, encode_records(to_records(kept), notes)) is None:
            return 0
        names = view.storage.names(self._folder)
        old = [n for n in names if (m := _BATCH.fullmatch(n)) and int(m[1]) < notes["through"]]
        old += [
            n for n in names if (m := _COMPACTION.fullmatch(n)) and int(m[1]) <= self._generation
        ]
        view.storage.delete([f"{self._folder}/{name}" for name in old])
        return len(files) - len(kept)

    def _catch_up(self) -> None:
        # The table is read before the log, so the log has every batch that the table mentions.
        if self._followed is not self._view.snapshot:
            # The table was loaded afresh, so it may have been replaced by its backup.
            self._followed = self._view.snapshot
            self._start_from(0, Compacted(), [])
        position = self._stored_position()
        while not self._read_log():
            pass
        if position.batch < self.compacted.through:
            self._view.catch_up()  # A compaction has come since the table was read.
            if self._stored_position().batch < self.compacted.through:
                raise self._mismatch("is newer than the table")
            return self._catch_up()
        self._log_lost_batches()
        segments = self._view.state.segments(self.journal)
        for segment in segments:
            if segment.path not in self._applied and segment.newest >= self.compacted.through:
                for outcome in from_records(read_records(self._view.storage, segment.path)):
                    self._apply(outcome)
        self._applied = {segment.path for segment in segments}
        self.position = position
        return None

    def _log_lost_batches(self) -> None:
        """Log again, from their outcomes, the batches that the table is past and the log lacks."""
        view = self._view
        furthest = max(map(self.position_of, range(view.definition.stripes)))
        if furthest <= FilePosition(self.end):
            return
        segments = view.state.segments(self.journal)
        outcomes = (from_records(read_records(view.storage, each.path)) for each in segments)
        entries = {(file.batch, file.number): file.entry for file in chain.from_iterable(outcomes)}
        while furthest > FilePosition(self.end):
            files = [entries[at] for at in sorted(entries) if at[0] == self.end]
            if not files or (self.end == furthest.batch and len(files) <= furthest.file):
                raise self._mismatch("is older than the table")
            if not self.append(files, BatchMode(self.read_folder_mode())):
                self._read_log()

    def _mismatch(self, how: str) -> CorruptTable:
        return CorruptTable(
            f"The seen log in {self.location} {how}. Restore the table's whole folder from one "
            "backup, or delete that seen log and restart, to load every landed file again."
        )

    def _read_log(self) -> bool:
        """Return False if a compaction came between, so that what was read cannot be trusted."""
        storage = self._view.storage
        generation, stored = self._list()
        if generation < self._generation or (
            generation == self._generation and self.batches and self.end - 1 not in stored
        ):
            self._start_from(0, Compacted(), [])
        if generation == self._generation and self.end not in stored:
            return True
        storage.make_found_durable(self._batch_path(self.end))
        with suppress(FileNotFoundError):
            if generation != self._generation:
                records, notes = read_annotated_records(storage, self._compaction_path(generation))
                compacted = Compacted(**_COMPACTED_MEMBERS.load(notes, self.location))
                self._start_from(generation, compacted, list(from_records(records)))
            while self.end in stored:
                self._remember(*self._read_batch(self.end))
        return self._list()[0] == generation

    def _read_batch(self, batch: int) -> tuple[list[FileEntry], int, BatchMode]:
        with document(self._view.storage, self._batch_path(batch)) as stored:
            subject = f"{self._view.storage.location}/{self._batch_path(batch)}"
            others = {name: stored[name] for name in stored.keys() - {"files", "logged_ms"}}
            mode = BatchMode(**_MODE_MEMBERS.load(others, subject))
            refuse_unknown("mode", [mode.mode], MODES, subject)
            files = (dict(zip(_ENTRY_MEMBERS.names, file, strict=True)) for file in stored["files"])
            entries = [FileEntry(**_ENTRY_MEMBERS.load(file, self.location)) for file in files]
            return entries, int(stored["logged_ms"]), mode

    def _start_from(self, generation: int, compacted: Compacted, files: list[Logged]) -> None:
        self._generation, self.compacted, self._compacted_files = generation, compacted, files
        self.newest_ns = compacted.newest_ns
        self.batches: dict[int, list[Logged]] = {}
        self.modes: dict[int, BatchMode] = {}
        self.latest = {file.entry: file for file in files}  # A file may be logged again.
        self._applied = set()

    def _remember(self, entries: list[FileEntry], logged_ms: int, mode: BatchMode) -> None:
        self.modes[self.end] = mode
        files = [Logged(entry, self.end, number) for number, entry in enumerate(entries)]
        self.batches[self.end] = files
        self.latest |= {file.entry: file for file in files}
        times = [entry.modified_ns for entry in entries if entry.modified_ns // 10**6 <= logged_ms]
        self.newest_ns = max(
            times + ([] if self.newest_ns is None else [self.newest_ns]), default=None
        )

    def _apply(self, outcome: Logged) -> None:
        if not self.holds(FilePosition(outcome.batch, outcome.number), outcome.entry):
            if outcome.batch >= self.compacted.through:  # Its batch was lost, and another logged.
                self.latest.setdefault(outcome.entry, outcome)
        elif files := self.batches[outcome.batch]:
            outcome = files[outcome.number].followed_by(outcome)
            if self.latest[outcome.entry] is files[outcome.number]:
                self.latest[outcome.entry] = outcome
            files[outcome.number] = outcome

    def _stored_position(self) -> FilePosition:
        state, shards = self._view.state, range(self._view.definition.stripes)
        return FilePosition(*min(state.position(shard, self.source) for shard in shards))

    def _list(self) -> tuple[int, set[int]]:
        """Return the latest compaction's generation, from 1, and the batches that are stored."""
        names = self._view.storage.names(self._folder)
        generations = [int(match[1]) for name in names if (match := _COMPACTION.fullmatch(name))]
        return max(generations, default=0), {int(m[1]) for n in names if (m := _BATCH.fullmatch(n))}

    def _batch_path(self, batch: int) -> str:
        return f"{self._folder}/{batch:020}.json"

    def _compaction_path(self, generation: int) -> str:
        return f"{self._folder}/compaction-{generation:020}.parquet"


def due_seen_logs(view: TableView) -> list[SeenLog]:
    def due() -> list[SeenLog]:
        sources = [source for source in view.state.totals if source.startswith(f"{SOURCES}/")]
        return [log for source in sources if (log := SeenLog(view, source)).is_compaction_due()]

    return view.at_latest(due)
