"""A table's fill counts, wherever they are kept, and the refreshes that correct them."""

import copy
import threading
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Protocol, TypeVar

from headrace.errors import ServiceError
from headrace.table.buckets.fill import Counts, Fill
from headrace.table.core.layout import Place
from headrace.table.core.view import TableStore

Result = TypeVar("Result")


class FillStore(Protocol):
    """Raises `ServiceError` while it cannot be reached."""

    def update(
        self, places: Collection[Place], change: Callable[[Place, Fill], Result]
    ) -> dict[Place, Result]:
        """Apply a change to each place's fill, atomically. It may be called more than once."""

    def read_all(self) -> dict[Place, Fill]: ...


class LocalFillStore:
    """The fills of a `Table` that works alone."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._fills: dict[Place, Fill] = {}

    def update(
        self, places: Collection[Place], change: Callable[[Place, Fill], Result]
    ) -> dict[Place, Result]:
        with self._lock:
            return {place: change(place, self._fills.setdefault(place, Fill())) for place in places}

    def read_all(self) -> dict[Place, Fill]:
        with self._lock:
            return copy.deepcopy(self._fills)


class FillCounts:
    """The write path's side. The counts only steer new keys, so no write fails for lack of them."""

    def __init__(
        self, store: TableStore, fills: FillStore, start_refresh: Callable[[Place], None]
    ) -> None:
        """`start_refresh` has `Refresher.run` called elsewhere, and does not wait for it."""
        self._store, self.fills, self._start_refresh = store, fills, start_refresh

    def load(self, places: Collection[Place]) -> Mapping[Place, Counts]:
        store = self._store
        exact = {place: store.layout.count_rows(place) for place in places}

        def raised(place: Place, fill: Fill) -> Counts:
            fill.raise_to(exact[place], store.snapshot.version, store.clock())
            return dict(fill.counts)

        with suppress(ServiceError):
            return self.fills.update(places, raised)
        return exact

    def add(self, added: Mapping[Place, Counts], nearly_full: Collection[Place]) -> None:
        """Count the commit that the store has just made, and request the refreshes it earns."""
        store = self._store

        def counted(place: Place, fill: Fill) -> bool:
            fill.add(added[place], store.snapshot.version, store.clock())
            return place in nearly_full and fill.request(store.clock(), store.options)

        with suppress(ServiceError):
            self._start(self.fills.update(added, counted))

    def refresh_if_long_unchecked(self, places: Collection[Place]) -> None:
        """Stand in for beat. The interval runs from the first count, which was exact."""
        store, options = self._store, self._store.options

        def requested(place: Place, fill: Fill) -> bool:
            now, since = store.clock(), fill.first_counted_at
            is_old = since is not None and now >= since + options.min_refresh_interval
            return (
                is_old
                and fill.has_lost_rows(store.layout.count_rows(place))
                and fill.request(now, options)
            )

        if options.scheduled_refresh:
            self._start(self.fills.update(places, requested))

    def _start(self, requested: Mapping[Place, bool]) -> None:
        for place, is_requested in requested.items():
            if is_requested:
                self._start_refresh(place)
