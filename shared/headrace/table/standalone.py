"""Writing without a service: the writer also does the maintenance that its writes make due."""

from headrace.table.buckets.fill_counts import FillCounts, LocalFillStore
from headrace.table.buckets.refresh import Refresher
from headrace.table.core.result import WriteResult, counts_of
from headrace.table.core.view import TableView
from headrace.table.index.index_folder import default_cache_dir
from headrace.table.maintenance.upkeep import ROWS_A_FILE, Upkeep
from headrace.table.write.write import Write
from headrace.table.write.writer import Writer

# After a write, compaction goes on to a further step only below these, which keep up with any load.
_REWRITTEN_ROWS_MIN = 200_000
_REWRITTEN_PER_WRITTEN = 3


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
        view, files = self.view, len(self.view.snapshot.files)
        result = self.writer.write(write)
        if (written := sum(counts_of(result).values())) and not result.repeated:
            written += ROWS_A_FILE * max(0, len(view.snapshot.files) - files)
            rows = max(_REWRITTEN_ROWS_MIN, _REWRITTEN_PER_WRITTEN * written)
            changed = {bucket.shard_partition for bucket in view.layout.unsettled()}
            self._fill_counts.refresh_if_long_unchecked(changed)
            self.upkeep.run_after_write(rows)
        return result
