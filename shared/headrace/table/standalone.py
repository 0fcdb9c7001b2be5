"""Writing without a service: the writer also does the maintenance that its writes make due."""

import time

from headrace.table.buckets.fill_counts import FillCounts, LocalFillStore
from headrace.table.buckets.refresh import Refresher
from headrace.table.core.result import WriteResult, counts_of
from headrace.table.core.view import TableView
from headrace.table.index.index_folder import default_cache_dir
from headrace.table.maintenance.upkeep import Upkeep
from headrace.table.write.write import Write
from headrace.table.write.writer import Writer

# Compaction after a write may go on this long, which is enough to keep up with any run of writes.
_UPKEEP_SECONDS_MIN = 2
_UPKEEP_SECONDS_PER_SECOND_OF_WRITING = 4


class StandaloneWriter:
    """A writer with the fill counts, refreshes and maintenance that workers would provide."""

    def __init__(self, view: TableView) -> None:
        self.view = view
        self.cache_dir = default_cache_dir()
        self.fills = LocalFillStore()
        self.refresher = Refresher(view.reopen(), self.fills)
        self._fill_counts = FillCounts(view, self.fills, self.refresher.start_in_background)
        self.writer = Writer(view, self.cache_dir, self._fill_counts)
        self.upkeep = Upkeep(view, lambda: [self.cache_dir])

    def write(self, write: Write) -> WriteResult:
        view, started = self.view, time.monotonic()
        result = self.writer.write(write)
        if any(counts_of(result).values()) and not result.repeated:
            seconds = _UPKEEP_SECONDS_PER_SECOND_OF_WRITING * (time.monotonic() - started)
            changed = {bucket.shard_partition for bucket in view.layout.unsettled()}
            self._fill_counts.refresh_if_long_unchecked(changed)
            self.upkeep.run_after_write(max(_UPKEEP_SECONDS_MIN, seconds))
        return result
