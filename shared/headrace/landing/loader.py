"""Loading logged files into the table, once and in order: the position commits with the rows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import pyarrow as pa

from headrace.errors import InvalidInput, StorageError
from headrace.inputs.conform import conform
from headrace.inputs.source import ReadSettings, commit_sized
from headrace.landing.committing import commit_pieces
from headrace.landing.fetchers import Fetched, FetcherPool, FetchTask
from headrace.landing.folder import LandingFolder
from headrace.landing.handover import HandoverQueue
from headrace.landing.listing import arrival_order
from headrace.landing.pieces import Piece, read_pieces
from headrace.landing.seen_log import FilePosition
from headrace.landing.suspects import STRIKES_MAX, Suspects
from headrace.parallel import one_ahead
from headrace.table.preparing import Prepared, prepare_ahead
from headrace.table.write import PositionMoved
from headrace.table.writer import Writer

_QUEUED_BATCHES_MAX = 1024
_BATCHES_AHEAD_MAX = 8  # Of the seen log: fetchers read on while the writer commits.


class Loader:
    def __init__(
        self,
        folders: Sequence[LandingFolder],
        writer: Writer,
        settings: ReadSettings,
        local_dir: Path,
    ) -> None:
        self._folders, self._writer, self._settings = folders, writer, settings
        store = writer.store
        self._suspects = Suspects(local_dir / "loading" / f"{store.definition.id}.json")
        queue: HandoverQueue[Fetched[Piece]]
        queue = HandoverQueue(_QUEUED_BATCHES_MAX, store.options.fetch_buffer)
        self.fetchers = FetcherPool(store.options.max_fetchers, queue)
        self._commits = 0

    def files_to_load(self) -> int:
        for folder in self._folders:
            folder.log.catch_up()
        return sum(folder.log.waiting for folder in self._folders)

    def load(self, should_pause: Callable[[], bool] = lambda: False) -> int:
        """Load until nothing is left, or until asked to pause. Return the number of commits.

        A folder that cannot be reached is raised after the other folders' turn.
        """
        self._commits = 0
        unreachable: dict[LandingFolder, StorageError] = {}
        with self._suspects.loading() as is_careful:
            while not (self._commits and should_pause()) and self.files_to_load():
                ready = [f for f in self._folders if f.log.waiting and f not in unreachable]
                if not ready:
                    break
                folder = min(ready, key=_next_arrival)
                try:
                    folder.storage.check_reachable()
                except StorageError as error:
                    unreachable[folder] = error
                    continue
                # Another folder's batch may be next, and then reading ahead would pass it.
                files = _unread_files(folder, _BATCHES_AHEAD_MAX if len(ready) == 1 else 1)
                with suppress(PositionMoved):
                    self._load_batches(folder, files, should_pause, is_careful)
        for failure in unreachable.values():
            raise failure
        return self._commits

    def _load_batches(
        self,
        folder: LandingFolder,
        files: list[Piece],
        should_pause: Callable[[], bool],
        is_careful: bool,
    ) -> None:
        settings = self._writer.store.read_settings(self._settings)
        reading: AbstractContextManager[Iterator[Piece]]
        if is_careful:
            reading = nullcontext(self._read_singly(folder, files, settings))
        else:
            reading = self.fetchers.fetching(
                FetchTask(unread.file.path, partial(_fetch, folder, unread, settings))
                for unread in files
            )

        def ends_commit(piece: Piece) -> bool:
            # On slow storage, a commit must come before the task's time is up.
            return piece.end.batch != piece.start.batch or should_pause()

        def with_prepared(group: list[Piece]) -> tuple[list[Piece], Prepared | None]:
            return group, prepare_ahead(self._writer.store, [piece.to_write() for piece in group])

        with reading as pieces, ExitStack() as stack:
            groups = map(with_prepared, commit_sized(pieces, Piece.to_write, settings, ends_commit))
            for group, prepared in (
                groups if is_careful else stack.enter_context(closing(one_ahead(groups)))
            ):
                is_in_step = commit_pieces(self._writer, folder.log, group, prepared)
                del prepared
                group.clear()  # Or it would stay in memory beside the next.
                pa.default_memory_pool().release_unused()
                self._commits += 1
                if should_pause() or not is_in_step:
                    return

    def _read_singly(
        self, folder: LandingFolder, files: list[Piece], settings: ReadSettings
    ) -> Iterator[Piece]:
        store = self._writer.store
        for unread in files:
            pieces, start = read_pieces(folder.storage, unread, settings), unread.start
            while start != unread.next_file:
                chunk = f"{folder.log.source} {start.batch} {start.file} {start.at}"
                if self._suspects.is_guilty(chunk):
                    reason = f"reading it stopped the worker {STRIKES_MAX} times; check the file."
                    piece = replace(unread, start=start).set_aside(reason)
                else:
                    with self._suspects.decoding(chunk):
                        piece = next(pieces)
                        # Casting is part of reading, and can kill too.
                        with suppress(InvalidInput):
                            conform([piece.to_write()], store.snapshot.schema, settings.roles)
                start = piece.end
                yield piece


def _next_arrival(folder: LandingFolder) -> tuple[int, str]:
    position = folder.log.position
    return arrival_order(folder.log.batches[position.batch][position.file].entry)


def _unread_files(folder: LandingFolder, batches: int) -> list[Piece]:
    """Return a blank piece for each file that is left of the next batches."""
    log, position = folder.log, folder.log.position
    stop = min(position.batch + batches, log.end)
    files = [file for n in range(position.batch, stop) for file in log.batches[n]][position.file :]
    later = [FilePosition(file.batch, file.number) for file in files[1:]]
    starts = [position, *later, FilePosition(stop)]
    return [
        Piece(file=file.entry, start=start, next_file=next_file)
        for file, start, next_file in zip(files, starts, starts[1:], strict=False)
    ]


def _fetch(
    folder: LandingFolder, unread: Piece, settings: ReadSettings
) -> Iterator[Fetched[Piece]]:
    for piece in read_pieces(folder.storage, unread, settings):
        yield Fetched(piece, piece.to_write().size, is_last=piece.next is None)
