"""Refreshes: recounting a place's buckets from the log, so that those which lost rows reopen."""

import logging
import threading
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor

from headrace.table.buckets.fill_counts import FillStore
from headrace.table.core.layout import Place
from headrace.table.core.view import TableStore

THREADS_MAX = 12

logger = logging.getLogger(__name__)
# Its queue has no limit, so a request is never refused. It starts threads only when it has work.
_pool = ThreadPoolExecutor(THREADS_MAX, thread_name_prefix="headrace-refresh")


class Refresher:
    """Threads may share it. It needs a store of its own, so that no write waits for it."""

    def __init__(self, store: TableStore, fills: FillStore) -> None:
        self._store, self._fills = store, fills
        self._lock = threading.Lock()

    def run(self, places: Collection[Place]) -> int:
        """Carry out the refreshes that are requested for these places. Return how many counted."""
        clock = self._store.clock
        # The request is read first: the log then holds all that was counted before it.
        requests = self._fills.update(places, lambda _, fill: fill.refresh)
        pending = {place: refresh for place, refresh in requests.items() if refresh is not None}
        if not pending:
            return 0
        try:
            exact, version = self._count(pending)
        except Exception:
            self._fills.update(pending, lambda place, fill: fill.fail(pending[place], clock()))
            raise
        finished = self._fills.update(
            pending, lambda place, fill: fill.finish(pending[place], exact[place], version, clock())
        )
        return sum(finished.values())

    def run_all_now(self) -> int:
        """Refresh every place that has counts, whatever the interval."""
        store, places = self._store, self._fills.read_all()
        self._fills.update(places, lambda _, fill: fill.begin(store.clock(), store.options))
        return self.run(places)

    def start_in_background(self, place: Place) -> None:
        try:
            _pool.submit(self.run, [place]).add_done_callback(_log_failure)
        except RuntimeError:  # The interpreter is exiting, and the counts go with it.
            return

    def request_scheduled(self) -> list[Place]:
        """Request a refresh for each place that lost rows. Return all whose refresh is owed."""
        store = self._store
        fills = self._fills.read_all()
        exact, _ = self._count(fills)
        is_on = store.options.scheduled_refresh
        wanted = [
            p
            for p, fill in fills.items()
            if fill.refresh or (is_on and fill.has_lost_rows(exact[p]))
        ]
        owed = self._fills.update(
            wanted, lambda _, fill: fill.request(store.clock(), store.options) or fill.refresh
        )
        return [place for place, is_owed in owed.items() if is_owed]

    def is_backing_off(self) -> bool:
        """Say whether a failed refresh is waiting for the time of its next try."""
        now = self._store.clock()
        return any(now < fill.retry_at for fill in self._fills.read_all().values())

    def _count(self, places: Collection[Place]) -> tuple[dict[Place, dict[int, int]], int]:
        with self._lock:
            self._store.catch_up()
            layout = self._store.layout
            return {
                place: layout.count_rows(place) for place in places
            }, self._store.snapshot.version


def _log_failure(refresh: Future[int]) -> None:
    if error := refresh.exception():
        logger.warning("A bucket refresh failed, and will be requested again: %s", error)
