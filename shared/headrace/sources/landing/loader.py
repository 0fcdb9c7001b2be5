"""Loading logged files into the table, once and in order: the position commits with the rows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pyarrow as pa

from headrace.errors import InvalidInput, StorageError
from headrace.inputs.fit.conform import conform
from headrace.inputs.formats.input_file import ReadSettings, commit_sized
from headrace.options import Options
from headrace.parallel import one_ahead
from headrace.sources.landing.committing import Committer
from headrace.sources.landing.fetchers import Fetched, FetcherPool, FetchTask
from headrace.sources.landing.folder import LandingFolder
from headrace.sources.landing.handover import HandoverQueue
from headrace.sources.landing.listing import arrival_order
from headrace.sources.landing.pieces import FilePiece, read_pieces
from headrace.sources.landing.seen_log import FilePosition
from headrace.table.core.fence import Overtaken, ShardFence
from headrace.table.write.crash_guard import STRIKES_MAX, CrashGuard
from headrace.table.write.preparing import Prepared, prepare_ahead
from headrace.table.write.retyping import Paused
from headrace.table.write.writer import Writer

_QUEUED_BATCHES_MAX = 1024
_BATCHES_AHEAD_MAX = 8  # Of the seen log: fetchers read on while the writer commits.


@dataclass(frozen=True)
class _Turn:
    """The shards that are furthest behind in a folder."""

    folder: LandingFolder
    shards: frozenset[int]
    start: FilePosition
    # Where the next shards are, after a move. From there on they share their commits.
    joins_at: FilePosition | None

    @property
    def arrival(self) -> tuple[int, str]:
        return arrival_order(self.folder.log.batches[self.start.batch][self.start.file].entry)


class Loader:
    def __init__(
        self,
        folders: Sequence[LandingFolder],
        writer: Writer,
        settings: ReadSettings,
        local_dir: Path,
        fence: ShardFence | None = None,
    ) -> None:
        """Without a fence, it loads every shard."""
        self._folders, self._writer, self._settings = folders, writer, settings
        self._fence, view = fence, writer.view
        self._crash_guard = CrashGuard(local_dir / "loading" / f"{view.definition.id}.json")
        self._commits = 0
        self._size_fetchers(view.options)

    def _size_fetchers(self, options: Options) -> None:
        queue: HandoverQueue[Fetched[FilePiece]] = HandoverQueue(
            _QUEUED_BATCHES_MAX, options.fetch_buffer
        )
        self.fetchers, self._sized_by = FetcherPool(options.max_fetchers, queue), options

    def shards_behind(self) -> set[int]:
        """Return the shards, of any group, that have files to load."""
        for folder in self._folders:
            folder.log.catch_up()
        return {
            shard
            for log in (folder.log for folder in self._folders if folder.log.waiting)
            for shard in range(self._writer.view.definition.shards)
            if log.position_of(shard).batch < log.end
        }

    def load(self, should_pause: Callable[[], bool] = lambda: False) -> int:
        """Load until nothing is left, or until asked to pause. Return the number of commits.

        A folder that cannot be reached is raised after the other folders' turn.
        """
        self._commits = 0
        unreachable: dict[LandingFolder, StorageError] = {}
        with self._crash_guard.loading() as is_careful:
            while not (self._commits and should_pause()):
                ready = [turn for turn in self._turns() if turn.folder not in unreachable]
                if not ready:
                    break
                turn = min(ready, key=lambda turn: turn.arrival)
                try:
                    turn.folder.storage.check_reachable()
                except StorageError as error:
                    unreachable[turn.folder] = error
                    continue
                # Another folder's batch may be next, and then reading ahead would pass it.
                files = _unread_files(turn, _BATCHES_AHEAD_MAX if len(ready) == 1 else 1)
                try:
                    self._load_batches(turn, files, should_pause, is_careful)
                except Overtaken as stopped:
                    self._commits += isinstance(stopped, Paused)
        for failure in unreachable.values():
            raise failure
        return self._commits

    def _turns(self) -> Iterator[_Turn]:
        view = self._writer.view
        for folder in self._folders:
            folder.log.catch_up()
        shards = self._fence.shards() if self._fence else range(view.definition.shards)
        for folder in self._folders if shards else ():
            positions = {shard: folder.log.position_of(shard) for shard in shards}
            start, *later = sorted(set(positions.values()))
            if start.batch in folder.log.batches:
                behind = frozenset(shard for shard in shards if positions[shard] == start)
                yield _Turn(folder, behind, start, min(later, default=None))

    def _load_batches(
        self,
        turn: _Turn,
        files: list[FilePiece],
        should_pause: Callable[[], bool],
        is_careful: bool,
    ) -> None:
        view, folder = self._writer.view, turn.folder
        settings = view.read_settings(self._settings)
        if settings.options != self._sized_by:
            self._size_fetchers(settings.options)
        committer = Committer(self._writer, folder.log, turn.shards, self._fence, settings.options)

        def has_joined(piece: FilePiece) -> bool:
            return turn.joins_at is not None and piece.end >= turn.joins_at

        def ends_commit(piece: FilePiece) -> bool:
            # On slow storage, a commit must come before the task's time is up.
            return piece.end.batch != piece.start.batch or has_joined(piece) or should_pause()

        def prepared_groups(
            pieces: Iterator[FilePiece],
        ) -> Iterator[tuple[list[FilePiece], Prepared | None]]:
            for group in commit_sized(pieces, FilePiece.to_write, settings, ends_commit):
                yield group, prepare_ahead(view, [p.to_write() for p in group], turn.shards)

        with ExitStack() as stack:
            if is_careful:
                groups = prepared_groups(self._read_singly(folder, files, settings))
            else:
                tasks = (
                    FetchTask(f.file.path, partial(_fetch, folder, f, settings)) for f in files
                )
                pieces = stack.enter_context(self.fetchers.fetching(tasks))
                groups = stack.enter_context(closing(one_ahead(prepared_groups(pieces))))
            for group, prepared in groups:
                goes_on = committer.commit(group, prepared) and not has_joined(group[-1])
                del prepared
                group.clear()  # Or it would stay in memory beside the next.
                pa.default_memory_pool().release_unused()
                self._commits += 1
                if should_pause() or not goes_on:
                    return

    def _read_singly(
        self, folder: LandingFolder, files: list[FilePiece], settings: ReadSettings
    ) -> Iterator[FilePiece]:
        view = self._writer.view
        for unread in files:
            pieces, start = read_pieces(folder.storage, unread, settings), unread.start
            while start != unread.next_file:
                chunk = f"{folder.log.source} {start.batch} {start.file} {start.at}"
                if self._crash_guard.is_guilty(chunk):
                    reason = f"reading it stopped the worker {STRIKES_MAX} times; check the file."
                    piece = replace(unread, start=start).set_aside(reason)
                else:
                    with self._crash_guard.decoding(chunk):
                        piece = next(pieces)
                        # Casting is part of reading, and can kill too.
                        with suppress(InvalidInput):
                            conform([piece.to_write()], view.snapshot.schema, settings.roles)
                start = piece.end
                yield piece


def _unread_files(turn: _Turn, batches: int) -> list[FilePiece]:
    """Return a blank piece for each file that is left of the next batches."""
    log, position = turn.folder.log, turn.start
    stop = min(position.batch + batches, log.end)
    files = [file for n in range(position.batch, stop) for file in log.batches[n]][position.file :]
    later = [FilePosition(file.batch, file.number) for file in files[1:]]
    starts = [position, *later, FilePosition(stop)]
    return [
        FilePiece(file=file.entry, start=start, next_file=next_file)
        for file, start, next_file in zip(files, starts, starts[1:], strict=False)
    ]


def _fetch(
    folder: LandingFolder, unread: FilePiece, settings: ReadSettings
) -> Iterator[Fetched[FilePiece]]:
    for piece in read_pieces(folder.storage, unread, settings):
        yield Fetched(piece, piece.to_write().size, is_last=piece.next is None)
