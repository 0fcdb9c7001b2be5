"""Loading a table's landing folders, which take turns by the times of their files."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from headrace.errors import StorageError
from headrace.inputs.formats.input_file import ReadSettings
from headrace.options import Options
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

    def _size_fetchers(self, options: Options) -> None:
        queue: HandoverQueue[Fetched[FilePart]] = HandoverQueue(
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
            ready = {folder: at for folder, at in self._next_files() if folder not in unreachable}
            if not ready:
                break
            folder = min(ready, key=lambda folder: arrival_order(ready[folder].entry))
            try:
                folder.storage.check_reachable()
            except StorageError as error:
                unreachable[folder] = error
                continue
            if view.options != self._sized_by:
                self._size_fetchers(view.options)
            # Another folder's batch may be next, and then reading ahead would pass it.
            first, count = ready[folder].batch, _BATCHES_AHEAD_MAX if len(ready) == 1 else 1
            batches = range(first, min(first + count, folder.log.end))
            source = FolderSource(folder, batches, self._settings, self.fetchers)
            exchange = exchange_for(source.name)
            done = ingest(source, self._writer, self._fence, self._policy, should_pause, exchange)
            commits += done.commits
            if done.is_waiting:
                break
        for failure in unreachable.values():
            raise failure
        return commits

    def _next_files(self) -> Iterator[tuple[LandingFolder, Logged]]:
        """Yield each folder's next file for the shards that are furthest behind in it."""
        for folder in self._folders:
            folder.log.catch_up()
        shards = self._fence.shards() if self._fence else range(self._writer.view.definition.shards)
        for folder in self._folders if shards else ():
            start = min(map(folder.log.position_of, shards))
            if start.batch in folder.log.batches:
                yield folder, folder.log.batches[start.batch][start.file]
