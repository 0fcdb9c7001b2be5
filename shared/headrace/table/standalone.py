"""Writing without a service: the writer also does the maintenance that its writes make due."""

import time

from headrace.table.buckets.fill_counts import FillCounts, LocalFillStore
from headrace.table.buckets.refresh import Refresher
from headrace.table.core.result import WriteResult, counts_of
from headrace.table.core.view import TableStore
from headrace.table.index.index_folder import default_cache_dir
from headrace.table.maintenance.upkeep import Upkeep
from headrace.table.write.write import Write
from headrace.table.write.writer import Writer

# Compaction after a write may go on this long, which is enough to keep up with any run of writes.
_UPKEEP_SECONDS_MIN = 2
_UPKEEP_SECONDS_PER_SECOND_OF_WRITING = 4


class LoneWriter:
    def __init__(self, store: TableStore) -> None:
        self.cache_dir = default_cache_dir()
        self.fills = LocalFillStore()
        self.refresher = Refresher(store.reopen(), self.fills)
        self._fill_counts = FillCounts(store, self.fills, self.refresher.start_in_background)
        self.writer = Writer(store, self.cache_dir, self._fill_counts)
        self.upkeep = Upkeep(store, lambda: [self.cache_dir])

    def write(self, write: Write) -> WriteResult:
        store, started = self.writer.store, time.monotonic()
        result = self.writer.write(write)
        if any(counts_of(result).values()) and not result.repeated:
            seconds = _UPKEEP_SECONDS_PER_SECOND_OF_WRITING * (time.monotonic() - started)
            changed = {bucket.place for bucket in store.layout.unsettled()}
            self._fill_counts.refresh_if_long_unchecked(changed)
            self.upkeep.run_after_write(max(_UPKEEP_SECONDS_MIN, seconds))
        return result
