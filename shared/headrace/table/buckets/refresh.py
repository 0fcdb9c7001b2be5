"""Refreshes: recounting a shard partition's buckets, so that those which lost rows reopen."""

import logging
import threading
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor

from headrace.failpoints import Failpoint
from headrace.table.buckets.fill_counts import FillStore
from headrace.table.core.layout import ShardPartition
from headrace.table.core.view import TableView

# Passes nothing, before a refresh reads the log to count rows.
BEFORE_RECOUNT = Failpoint("before a recount")
# Passes nothing, once it has counted them, and before it stores the counts.
AFTER_RECOUNT = Failpoint("after a recount")

THREADS_MAX = 12

logger = logging.getLogger(__name__)
# Its queue has no limit, so a request is never refused. It starts threads only when it has work.
_pool = ThreadPoolExecutor(THREADS_MAX, thread_name_prefix="headrace-refresh")


class Refresher:
    """Requests and carries out the refreshes of one table.

    Threads may share it. It needs a view of its own, so that no write waits for it.
    """

    def __init__(self, view: TableView, fills: FillStore) -> None:
        self._view, self._fills = view, fills
        self._lock = threading.Lock()

    def run(self, shard_partitions: Collection[ShardPartition]) -> int:
        """Carry out the refreshes that are requested for these. Return how many counted."""
        clock = self._view.clock
        # The request is read first: the log then holds all that was counted before it.
        requests = self._fills.update(shard_partitions, lambda _, fill: fill.refresh)
        pending = {each: refresh for each, refresh in requests.items() if refresh is not None}
        if not pending:
            return 0
        try:
            BEFORE_RECOUNT()
            exact, version = self._count(pending)
            AFTER_RECOUNT()
        except Exception:
            self._fills.update(pending, lambda each, fill: fill.fail(pending[each], clock()))
            raise
        finished = self._fills.update(
            pending, lambda each, fill: fill.finish(pending[each], exact[each], version, clock())
        )
        return sum(finished.values())

    def run_all_now(self) -> int:
        """Refresh every shard partition that has counts, whatever the interval."""
        view, shard_partitions = self._view, self._fills.read_all()
        self._fills.update(shard_partitions, lambda _, fill: fill.begin(view.clock(), view.options))
        return self.run(shard_partitions)

    def start_in_background(self, shard_partition: ShardPartition) -> None:
        try:
            _pool.submit(self.run, [shard_partition]).add_done_callback(_log_failure)
        except RuntimeError:  # The interpreter is exiting, and the counts go with it.
            return

    def request_scheduled(self) -> list[ShardPartition]:
        """Request a refresh wherever rows were lost. Return all whose refresh is owed."""
        view = self._view
        fills = self._fills.read_all()
        exact, _ = self._count(fills)
        is_on = view.options.scheduled_refresh
        wanted = [
            each
            for each, fill in fills.items()
            if fill.refresh or (is_on and fill.has_lost_rows(exact[each]))
        ]
        owed = self._fills.update(
            wanted, lambda _, fill: fill.request(view.clock(), view.options) or fill.refresh
        )
        return [each for each, is_owed in owed.items() if is_owed]

    def is_backing_off(self) -> bool:
        """Say whether a failed refresh is waiting for the time of its next try."""
        now = self._view.clock()
        return any(fill.is_backing_off(now) for fill in self._fills.read_all().values())

    def _count(
        self, shard_partitions: Collection[ShardPartition]
    ) -> tuple[dict[ShardPartition, dict[int, int]], int]:
        view = self._view
        with self._lock:
            exact = view.at_latest(lambda: {p: view.layout.count_rows(p) for p in shard_partitions})
            return exact, view.snapshot.version


def _log_failure(refresh: Future[int]) -> None:
    if error := refresh.exception():
        logger.warning("A bucket refresh failed, and will be requested again: %s", error)
