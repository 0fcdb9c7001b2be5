"""A table's fill counts, wherever they are kept, and the refreshes that correct them."""

import copy
import threading
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Protocol, TypeVar

from headrace.errors import ServiceError
from headrace.failpoints import Failpoint
from headrace.table.buckets.fill import Counts, Fill
from headrace.table.core.layout import ShardPartition
from headrace.table.core.view import TableView

Result = TypeVar("Result")

# Passes nothing, between a commit and the counting of its new keys.
BEFORE_COUNTING = Failpoint("before a commit is counted")


class FillStore(Protocol):
    """Where a table's fills are kept. It raises `ServiceError` while it cannot be reached."""

    def update(
        self,
        shard_partitions: Collection[ShardPartition],
        change: Callable[[ShardPartition, Fill], Result],
    ) -> dict[ShardPartition, Result]:
        """Apply a change to the fill of each, atomically. It may be called more than once."""

    def read_all(self) -> dict[ShardPartition, Fill]: ...


class LocalFillStore:
    """The fills of a `Table` that works alone."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._fills: dict[ShardPartition, Fill] = {}

    def update(
        self,
        shard_partitions: Collection[ShardPartition],
        change: Callable[[ShardPartition, Fill], Result],
    ) -> dict[ShardPartition, Result]:
        with self._lock:
            fills = self._fills
            return {each: change(each, fills.setdefault(each, Fill())) for each in shard_partitions}

    def read_all(self) -> dict[ShardPartition, Fill]:
        with self._lock:
            return copy.deepcopy(self._fills)


class FillCounts:
    """The fills as the write path reads them and adds to them.

    The counts only steer new keys, so no write fails for lack of them.
    """

    def __init__(
        self, view: TableView, fills: FillStore, start_refresh: Callable[[ShardPartition], None]
    ) -> None:
        """`start_refresh` has `Refresher.run` called elsewhere, and does not wait for it."""
        self._view, self.fills, self._start_refresh = view, fills, start_refresh
        self._pending: Mapping[ShardPartition, Counts] = {}

    def with_pending(self, pending: Mapping[ShardPartition, Counts]) -> "FillCounts":
        """Return the same counts, but loaded with keys that the commit in hand already adds."""
        counts = copy.copy(self)
        counts._pending = pending
        return counts

    def load(self, shard_partitions: Collection[ShardPartition]) -> Mapping[ShardPartition, Counts]:
        view = self._view
        exact = {each: view.layout.count_rows(each) for each in shard_partitions}

        def raised(shard_partition: ShardPartition, fill: Fill) -> Counts:
            if view.definition.reshards and fill.version <= view.definition.sharding.after_version:
                fill.start_from(exact[shard_partition], view.snapshot.version)  # It was another's.
            fill.raise_to(exact[shard_partition], view.snapshot.version, view.clock())
            return dict(fill.counts)

        loaded: dict[ShardPartition, Counts] = dict(exact)
        with suppress(ServiceError):
            loaded = self.fills.update(shard_partitions, raised)
        for each in loaded.keys() & self._pending.keys():
            counts, pending = loaded[each], self._pending[each]
            loaded[each] = {**counts, **{n: counts.get(n, 0) + keys for n, keys in pending.items()}}
        return loaded

    def add(
        self, added: Mapping[ShardPartition, Counts], nearly_full: Collection[ShardPartition]
    ) -> None:
        """Count the commit that has just been made, and request the refreshes it earns."""
        BEFORE_COUNTING()
        view = self._view

        def counted(shard_partition: ShardPartition, fill: Fill) -> bool:
            fill.add(added[shard_partition], view.snapshot.version, view.clock())
            return shard_partition in nearly_full and fill.request(view.clock(), view.options)

        with suppress(ServiceError):
            self._start(self.fills.update(added, counted))

    def recount(self, shard_partitions: Collection[ShardPartition]) -> None:
        """Take the exact counts now, after a commit that has emptied buckets."""
        view = self._view
        exact = {each: view.layout.count_rows(each) for each in shard_partitions}

        def recounted(shard_partition: ShardPartition, fill: Fill) -> None:
            if fill.version <= view.snapshot.version:
                fill.start_from(exact[shard_partition], view.snapshot.version)

        with suppress(ServiceError):
            self.fills.update(shard_partitions, recounted)

    def refresh_if_long_unchecked(self, shard_partitions: Collection[ShardPartition]) -> None:
        """Stand in for beat. The interval runs from the first count, which was exact."""
        view, options = self._view, self._view.options

        def requested(shard_partition: ShardPartition, fill: Fill) -> bool:
            now, since = view.clock(), fill.first_counted_at
            is_old = since is not None and now >= since + options.min_refresh_interval
            return (
                is_old
                and fill.has_lost_rows(view.layout.count_rows(shard_partition))
                and fill.request(now, options)
            )

        if options.scheduled_refresh:
            self._start(self.fills.update(shard_partitions, requested))

    def _start(self, requested: Mapping[ShardPartition, bool]) -> None:
        for shard_partition, is_requested in requested.items():
            if is_requested:
                self._start_refresh(shard_partition)
