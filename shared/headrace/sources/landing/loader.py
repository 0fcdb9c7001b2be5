"""Loading a table's landing folders, which take turns by the times of their files."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from headrace.errors import StorageError
from headrace.inputs.formats.input_file import ReadSettings
from headrace.options import Options
from headrace.sources.landing.export_source import ExportSource
from headrace.sources.landing.fetchers import Fetched, FetcherPool
from headrace.sources.landing.folder import LandingFolder
from headrace.sources.landing.handover import HandoverQueue
from headrace.sources.landing.listing import arrival_order
from headrace.sources.landing.outcomes import Logged
from headrace.sources.landing.parts import FilePart
from headrace.sources.landing.source import FolderSource
from headrace.table.core.fence import ShardFence
from headrace.table.write.crash_guard import LOADING, crash_marker
from headrace.table.write.ingest import IngestPolicy, ingest
from headrace.table.write.sharing.relay import Exchange
from headrace.table.write.writer import Writer

_QUEUED_BATCHES_MAX = 1024
_BATCHES_AHEAD_MAX = 8  # Of the seen log: fetchers read on while the writer commits.

_NextFiles = dict[LandingFolder, Logged]


class _Turn(NamedTuple):
    """The batch to load next."""

    folder: LandingFolder
    batch: int
    is_alone: bool = False  # No other folder has files to load.


class Loader:
    """Gives the ingest loop the folder whose turn it is, and owns the fetchers."""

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
        marker = crash_marker(local_dir, LOADING, view.definition.id)
        self._policy = IngestPolicy(commit_bytes=settings.commit_bytes, crash_marker=marker)
        self._size_fetchers(view.options)
        self._local_dir = local_dir
        self._export: ExportSource | None = None

    @property
    def is_syncing(self) -> bool:
        """It has paused in an export, perhaps without a commit to show for its turn."""
        return self._export is not None

    def _size_fetchers(self, options: Options) -> None:
        queue: HandoverQueue[Fetched[FilePart]] = HandoverQueue(
            _QUEUED_BATCHES_MAX, options.fetch_buffer
        )
        self.fetchers, self._sized_by = FetcherPool(options.max_fetchers, queue), options

    def shards_behind(self) -> set[int]:
        """Return the shards, of any group, that have files to load."""
        for folder in self._folders:
            folder.log.catch_up()
        sharding = self._writer.view.definition.sharding
        return {
            sharding.shard_of(stripe)
            for log in (folder.log for folder in self._folders if folder.log.waiting)
            for stripe in range(sharding.stripes)
            if log.position_of(stripe).batch < log.end
        }

    def load(
        self,
        should_pause: Callable[[], bool] = lambda: False,
        exchange_for: Callable[[str], Exchange | None] = lambda source: None,
    ) -> int:
        """Load until nothing is left, or until asked to pause. Return the number of commits.

        A folder that cannot be reached is raised after the other folders' turn.
        """
        commits, view = 0, self._writer.view
        unreachable: dict[LandingFolder, StorageError] = {}
        while not (commits and should_pause()):
            if (turn := self._next_turn(unreachable)) is None:
                break
            folder, first = turn.folder, turn.batch
            try:
                folder.storage.check_reachable()
            except StorageError as error:
                unreachable[folder] = error
                continue
            if (log := folder.log).is_export(first):
                commits += self._sync(folder, first, should_pause)
                if self.is_syncing and should_pause():
                    break
                continue
            if view.options != self._sized_by:
                self._size_fetchers(view.options)
            # Another folder's batch may be next, and then reading ahead would pass it.
            count = _BATCHES_AHEAD_MAX if turn.is_alone else 1
            stop = min(first + count, log.end)
            stop = next((n for n in range(first, stop) if log.modes[n] != log.modes[first]), stop)
            settings = replace(self._settings, mode=log.modes[first].mode)
            source = FolderSource(folder, range(first, stop), settings, self.fetchers)
            exchange = exchange_for(source.name)
            done = ingest(source, self._writer, self._fence, self._policy, should_pause, exchange)
            commits += done.commits
            if done.is_waiting:
                break
        for failure in unreachable.values():
            raise failure
        return commits

    def _sync(self, folder: LandingFolder, batch: int, should_pause: Callable[[], bool]) -> int:
        """Go on with an export, for every shard. Only the positions fence it."""
        export = self._export or ExportSource(folder, batch, self._settings, self._local_dir)
        self._export = export
        try:
            if not export.compare(should_pause):
                return 0
            commits = ingest(export, self._writer, None, self._policy, should_pause).commits
        except BaseException:
            self._end_export()
            raise
        if not export.is_next:
            self._end_export()
        return commits

    def _end_export(self) -> None:
        export, self._export = self._export, None
        if export is not None:
            export.close()

    def _next_turn(self, unreachable: Collection[LandingFolder]) -> _Turn | None:
        """Return None if nothing is left, or if this loader must wait for another.

        An export is judged as a whole, so one group syncs all the shards: that of shard 0, once all
        have come to it. No group passes it, and the earliest file of all is always open to some
        group, so they never wait for each other in a ring.
        """
        for folder in self._folders:
            folder.log.catch_up()
        everyone = range(self._writer.view.definition.stripes)
        shards = self._fence.stripes() if self._fence else everyone
        ours = self._next_files(shards, unreachable)
        if (export := self._export) and export.is_next and 0 in shards and export.folder in ours:
            return _Turn(export.folder, ours[export.folder].batch)
        self._end_export()
        if not ours:
            return None
        if not (folder := _first(ours)).log.is_export(ours[folder].batch):
            return _Turn(folder, ours[folder].batch, is_alone=len(ours) == 1)
        folder = _first(of_all := self._next_files(everyone, unreachable))
        file = of_all[folder]
        is_ours = 0 in shards if folder.log.is_export(file.batch) else ours.get(folder) is file
        return _Turn(folder, file.batch) if is_ours else None

    def _next_files(
        self, shards: Sequence[int], unreachable: Collection[LandingFolder]
    ) -> _NextFiles:
        """Return each folder's next file for those of the shards that are furthest behind in it."""
        found = {}
        for folder in self._folders if shards else ():
            start = min(map(folder.log.position_of, shards))
            if start.batch in folder.log.batches and folder not in unreachable:
                found[folder] = folder.log.batches[start.batch][start.file]
        return found


def _first(files: _NextFiles) -> LandingFolder:
    def order(folder: LandingFolder) -> tuple[int, str]:
        file = files[folder]
        whole = folder.log.batches[file.batch] if folder.log.is_export(file.batch) else [file]
        return max(arrival_order(each.entry) for each in whole)

    return min(files, key=order)
