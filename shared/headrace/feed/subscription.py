"""`subscribe`: the changes of some tables, as an iterator that a thread keeps filled."""

import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, Literal, Self

from headrace.errors import InvalidUsage, StorageError
from headrace.feed.batch import ChangeBatch
from headrace.feed.broker import Broker
from headrace.feed.clock import SteadyClock
from headrace.feed.commits import ahead_of_table
from headrace.feed.dispatcher import Dispatcher
from headrace.feed.quota import Quota
from headrace.options import duration, parse_argument, size
from headrace.storage.storage import Location, Storage, resolve
from headrace.table.core.subscriptions import (
    FeedPosition,
    Subscribed,
    check_name,
    delete_subscription,
    read_subscription,
)
from headrace.table.core.view import TableView

Start = Literal["snapshot", "latest"] | int
# A mapping's key type is invariant, so `Location` there would refuse a dict of only str or Path.
Since = Start | Mapping[Any, Start]

_IDLE_SECONDS = 0.05
_STARVED_SECONDS_MAX = 60
_SYNCPOINT_SECONDS_MIN = 0.01


def subscribe(
    tables: Location | Sequence[Location],
    *,
    name: str | None = None,
    follow: bool = False,
    since: Since = "snapshot",
    memory_quota: str | int = "256MiB",
    before_images: bool = True,
    syncpoint_interval: str | float | timedelta = "1m",
    storage_options: Mapping[str, object] | None = None,
) -> "Subscription":
    """Get every change to some tables, in order. Call each batch's `ack` when you are done with it.

    Args:
        tables: The path or URL of one table, or a list of them.
        name: Store the position in each table under this name. A stored one overrides `since`.
        follow: Keep waiting for changes. Otherwise it ends at the versions that are the latest now.
        since: "snapshot" begins with all rows, "latest" with the next change, and a version with
            that version's changes. A dict gives one of these for each table.
        memory_quota: The most that batches may take until they are acknowledged.
        before_images: Read the old rows of updates and deletes, and not only their keys.
        syncpoint_interval: How often all the tables are brought to one moment.
        storage_options: The object store's settings and credentials.
    """
    return Subscription(
        open_broker(
            _open_tables(tables, storage_options),
            name=name,
            follow=follow,
            since=since,
            memory_quota=memory_quota,
            before_images=before_images,
            syncpoint_interval=syncpoint_interval,
        )
    )


def unsubscribe(
    tables: Location | Sequence[Location],
    name: str,
    *,
    storage_options: Mapping[str, object] | None = None,
) -> bool:
    """Delete a name's positions, so that vacuum stops sparing them. Return whether it had any."""
    check_name(name)
    views = _open_tables(tables, storage_options).values()
    return sum(delete_subscription(view.storage, name) for view in views) > 0


def open_broker(
    views: Mapping[str, TableView],
    *,
    name: str | None = None,
    follow: bool = False,
    since: Since = "snapshot",
    memory_quota: object = "256MiB",
    before_images: bool = True,
    syncpoint_interval: object = "1m",
    clock: Callable[[], float] = time.time,
) -> Broker:
    steady = SteadyClock(clock)
    if name is not None:
        check_name(name)
    quota = Quota(parse_argument("memory_quota", memory_quota, size))
    seconds = max(
        parse_argument("syncpoint_interval", syncpoint_interval, duration), _SYNCPOINT_SECONDS_MIN
    )
    starts = _starts_by_table(views, since)
    dispatchers = []
    for table, view in views.items():
        view.catch_up()
        position = _first_position(starts[table], view.snapshot.version)
        stored = read_subscription(view.storage, name) if name else None
        if stored and stored.is_ahead_of(view):
            raise ahead_of_table(view.storage.location)
        start = stored or Subscribed(position=position, reached=-1)
        dispatchers.append(
            Dispatcher(table, view, name, start, steady, follow=follow, before_images=before_images)
        )
    broker = Broker(dispatchers, quota, seconds, steady, follow=follow)
    broker.store_positions()
    return broker


class Subscription:
    """An iterator of `ChangeBatch`. Get one from `subscribe`.

    A thread reads ahead until the subscription ends or is closed, which a `with` block does.
    """

    def __init__(self, _broker: Broker) -> None:
        self._broker, self._pump = _broker, _Pump(_broker)
        self._held: weakref.WeakSet[ChangeBatch] = weakref.WeakSet()
        self._finalizer = weakref.finalize(self, self._pump.stop)

    def __repr__(self) -> str:
        state = "" if self._finalizer.alive else ", closed"
        return f"<Subscription to {self._broker.tables}{state}>"

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> ChangeBatch:
        broker, starved_at = self._broker, None
        with broker.changed:
            while (batch := broker.take()) is None and not broker.has_ended:
                if self._pump.failure is not None:
                    break
                owed = broker.starved_by
                starved_at = (starved_at or time.monotonic()) if owed else None
                # Nobody can acknowledge a batch that has been let go of.
                if starved_at and (
                    2 * sum(held.rows.nbytes for held in self._held) < owed
                    or time.monotonic() > starved_at + _STARVED_SECONDS_MAX
                ):
                    raise InvalidUsage(
                        "The subscription's memory_quota is full of batches that are not "
                        "acknowledged; call ack() on each, or raise the quota."
                    )
                broker.changed.wait(_IDLE_SECONDS)
        if batch is None:
            self.close()
            failure, self._pump.failure = self._pump.failure, None
            raise failure or StopIteration
        self._held.add(batch)
        return batch

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop scanning, from any thread. Batches that are delivered can still be acknowledged."""
        self._finalizer()


class _Pump:
    """The thread that steps a broker.

    It must not refer to its subscription, which stops it by being let go of.
    """

    def __init__(self, broker: Broker) -> None:
        self._broker, self._is_stopping = broker, False
        self.failure: BaseException | None = None
        self._thread = threading.Thread(target=self._run, name="headrace-feed", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._is_stopping = True
        if threading.current_thread() is not self._thread:
            with self._broker.changed:
                self._broker.changed.notify_all()
            self._thread.join()

    def _run(self) -> None:
        broker = self._broker
        try:
            while not self._is_stopping:
                if not broker.step():
                    with broker.changed:
                        broker.changed.wait(_IDLE_SECONDS)
        except BaseException as error:
            with broker.changed:  # What is buffered is delivered first.
                self.failure = error
                broker.changed.wait_for(lambda: self._is_stopping)
        finally:
            with suppress(StorageError):  # Then a few batches come again.
                broker.close()


def _open_tables(
    tables: Location | Sequence[Location], storage_options: Mapping[str, object] | None
) -> dict[str, TableView]:
    given = (
        [tables]
        if isinstance(tables, str | os.PathLike) or not isinstance(tables, Iterable)
        else list(tables)
    )
    storages = [Storage(location, storage_options) for location in given]
    if not given or len({storage.location for storage in storages}) < len(given):
        raise InvalidUsage("Name one or more tables, each once.")
    return {
        os.fspath(location): TableView.open(storage)
        for location, storage in zip(given, storages, strict=True)
    }


def _starts_by_table(views: Mapping[str, TableView], since: Since) -> dict[str, object]:
    """A table that a dict leaves out starts from a snapshot."""
    if not isinstance(since, Mapping):
        return dict.fromkeys(views, since)
    tables = {view.storage.location: table for table, view in views.items()}
    starts: dict[str, object] = dict.fromkeys(views, "snapshot")
    for given, start in since.items():
        if (table := given if given in views else tables.get(resolve(given))) is None:
            raise InvalidUsage(f"since names {given}, which is not among the tables.")
        starts[table] = start
    return starts


def _first_position(since: object, latest: int) -> FeedPosition:
    if since == "snapshot":
        return FeedPosition(max(latest, 0), is_snapshot=latest >= 0)
    if since == "latest":
        return FeedPosition(latest + 1)
    if type(since) is not int or since < 0:
        raise InvalidUsage(f'since must be "snapshot", "latest" or a version, not {since!r}.')
    return FeedPosition(since)
