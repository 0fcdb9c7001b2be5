"""Full exports: files or rows in the chunks that are compared, and a source of the differences."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa

from headrace.declaration import Rows
from headrace.errors import StorageError, UnreadableFile
from headrace.inputs.batch import Batch, Operation, count_from_one
from headrace.inputs.formats.input_file import InputFile, Offset, ReadSettings
from headrace.inputs.formats.readers import read_chunks
from headrace.inputs.rows import batch_from_rows
from headrace.inputs.streams import CHUNK_BYTES, CHUNK_ROWS, is_stream, read_stream
from headrace.inputs.values.arrays import Integers
from headrace.sources.files import check_outside, named_files
from headrace.sources.landing.exports import find_exports
from headrace.sources.landing.listing import MARKER, Folder
from headrace.sources.landing.parts import input_file
from headrace.storage.storage import Storage
from headrace.table.core.provenance import Provenance
from headrace.table.core.view import TableView
from headrace.table.sync.comparison import Comparison, ExportChunk
from headrace.table.sync.differences import Difference
from headrace.table.write.crash_guard import CrashGuard
from headrace.table.write.source import Piece, Positions, Source

_WORKING_BYTES_A_ROW = 200  # What a write takes for a row, however narrow it is.
# A copy of a finished folder need not bring the marker last.
_MARKER_EARLY_NS_MAX = 60 * 10**9


@dataclass(frozen=True, kw_only=True)
class DifferencePiece(Piece):
    """Some of what a comparison has found."""

    @property
    def size(self) -> int:
        batch = self.batch
        return 0 if batch is None else max(batch.size, _WORKING_BYTES_A_ROW * len(batch.rows))


class Differences(Source[DifferencePiece]):
    """What a comparison has found. It has no position: after a crash, the next finds the rest."""

    name = None

    def __init__(self, differences: Iterable[Difference], provenance: Provenance) -> None:
        self._unread, self._provenance = iter(differences), provenance

    def read(self, at: Positions, guard: CrashGuard) -> Iterable[DifferencePiece]:
        return (DifferencePiece(batch=each.read(), end=at) for each in self._unread)

    def provenance(self, pieces: Sequence[DifferencePiece]) -> Provenance:
        return self._provenance


def go_on_comparing(comparison: Comparison, subject: str, should_pause: Callable[[], bool]) -> bool:
    """Take a worker's turn at a comparison. Return False if it paused before its end."""
    try:
        return not any(should_pause() for _ in comparison.steps)
    except FileNotFoundError as error:
        raise StorageError(
            f"A file of the table went while {subject} was compared with it; if that happens "
            "again, run 'headrace verify'."
        ) from error


def chunks_of_rows(rows: Rows, read_schema: Callable[[], pa.Schema]) -> Iterator[ExportChunk]:
    """A stream is opened at once, in the caller's thread, and then read only once."""
    if is_stream(rows) and not isinstance(rows := read_stream(rows), pa.Table):
        return _numbered(rows)
    batch = batch_from_rows(rows, Operation.UPSERT, read_schema)
    if batch.remake is not None:
        return iter([ExportChunk(batch, lambda: batch)])
    count = len(batch.rows)
    step = max(1, min(CHUNK_ROWS, count * CHUNK_BYTES // max(batch.size, 1)))
    return _numbered(batch.rows.slice(start, step) for start in range(0, count, step))


def _numbered(tables: Iterable[pa.Table]) -> Iterator[ExportChunk]:
    def locate(first: int, rows: Integers) -> Sequence[tuple[int, str | None]]:
        return count_from_one(rows + first)

    first = 0
    for rows in tables:
        yield ExportChunk(Batch(rows=rows, locate=partial(locate, first)))
        first += len(rows)


@contextmanager
def named_export(
    paths: Sequence[str], view: TableView, settings: ReadSettings
) -> Iterator[list[InputFile]]:
    """Yield the files at some paths, of which a folder with `_SUCCESS` stands for all of its."""
    folders = {path: _files_in(path, settings) for path in paths if _is_folder(path)}
    with named_files([path for path in paths if path not in folders], settings) as named:
        single = iter(named)
        files = [file for p in paths for file in (folders[p] if p in folders else [next(single)])]
        check_outside(files, view)
        yield files


def chunks_of_files(files: Iterable[InputFile]) -> Iterator[ExportChunk]:
    """Raise `UnreadableFile` for a file that is cut off, or that changes before all are read."""
    read = []
    # In this mode the readers refuse the cuts that only they can see.
    for file in (replace(each, settings=replace(each.settings, mode="sync")) for each in files):
        start = Offset()
        read.append(file)
        try:
            # Each reader gets a copy, because a file that is read holds on to its first bytes.
            for chunk in read_chunks(replace(file)):
                _check_unchanged(file)
                yield ExportChunk(chunk.batch, partial(_read_again, file, start))
                start = chunk.next or start
            file.check_is_not_empty()
        except Exception:  # A file that changes under its reader can cause any error.
            _check_unchanged(file)
            raise
    for file in read[:-1]:
        _check_unchanged(file)


def _read_again(file: InputFile, start: Offset) -> Batch:
    try:
        return next(read_chunks(replace(file), start)).batch
    finally:
        _check_unchanged(file)


def _check_unchanged(file: InputFile) -> None:
    if not isinstance(file.storage, Storage):  # It is our own copy of a pipe.
        return
    with suppress(FileNotFoundError):
        now = file.storage.stat(file.path)
        if (now.size, now.modified_ns // 1000) == (file.size, file.modified_us):
            return
    file.storage.check_reachable()
    raise file.unreadable("changed or was removed while it was read; sync it once it is whole.")


def _is_folder(path: str) -> bool:
    if "://" not in path:
        return os.path.isdir(path)
    with suppress(StorageError):  # Credentials for one object say nothing of any other name.
        return path.endswith("/") or Storage(path).etag(MARKER) is not None
    return False


def _files_in(path: str, settings: ReadSettings) -> list[InputFile]:
    storage, path = Storage(path), path.rstrip("/")
    try:
        marker = storage.stat(MARKER)
    except FileNotFoundError:
        raise UnreadableFile(
            f"{path} has no {MARKER}, so its export may not be whole; add that file once it is, "
            "or name the files."
        ) from None
    exports = find_exports(Folder(storage).list_files(with_markers=True))
    entries = [entry for export in exports for entry in export.files]
    for export in exports:
        if reason := export.why_part_is_missing(storage):
            raise UnreadableFile(f"{path}/{reason}")
    for entry in entries:
        if entry.modified_ns > marker.modified_ns + _MARKER_EARLY_NS_MAX:
            raise UnreadableFile(
                f"{path}/{entry.path} is newer than {MARKER}, so the export may not be whole; "
                f"touch {path}/{MARKER} once it is."
            )
    files = (input_file(storage, entry, settings) for entry in entries)
    return [replace(file, origin=f"{path}/{file.path}") for file in files]
