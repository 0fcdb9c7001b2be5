"""A group: the one process that writes its tables, and holds their key indexes."""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from celery import Celery
from kombu.exceptions import OperationalError
from redis import Redis, RedisError

from headrace.cluster import names
from headrace.cluster.fills import RedisFillStore
from headrace.cluster.jobs import Jobs
from headrace.cluster.registry import Registration
from headrace.cluster.settings import STEP_SECONDS, group_cache_dir
from headrace.delta.storage import Storage
from headrace.inputs.source import ReadSettings
from headrace.landing.folder import LandingFolder
from headrace.landing.listing import Folder
from headrace.landing.loader import Loader
from headrace.landing.poller import Poller
from headrace.table.fill_counts import FillCounts
from headrace.table.layout import Place
from headrace.table.store import TableStore
from headrace.table.writer import Writer


@dataclass(frozen=True)
class _Served:
    poller: Poller
    loader: Loader


class Group:
    def __init__(self, app: Celery, redis: Redis, number: int, state_dir: Path) -> None:
        self._queue = names.group_queue(number)
        self._cache_dir = group_cache_dir(state_dir, number)
        self._redis = redis
        self._jobs = Jobs(app, redis, self._serve)

    def poll(self, name: str) -> str:
        def work(table: _Served) -> str:
            started = time.monotonic()
            try:
                logged = table.poller.poll(lambda: time.monotonic() - started > STEP_SECONDS)
            finally:
                # Listing a large folder must leave most of the time for loading.
                if (seconds := time.monotonic() - started) > 0.1:
                    self._jobs.wakeups.hold_back(names.POLL, min(4 * seconds, STEP_SECONDS), name)
                self._wake_loader(name, table)
            return f"{logged} new files"

        return self._jobs.run(names.POLL, name, work)

    def load(self, name: str) -> str:
        deadline = time.monotonic() + STEP_SECONDS

        def work(table: _Served) -> str:
            commits = table.loader.load(lambda: time.monotonic() > deadline)
            self._wake_loader(name, table)
            return f"{commits} commits"

        return self._jobs.run(names.LOAD, name, work)

    def _wake_loader(self, name: str, table: _Served) -> None:
        if table.loader.files_to_load():
            self._jobs.wakeups.send(names.LOAD, self._queue, name)

    def _serve(self, registration: Registration, store: TableStore) -> _Served:
        folders = [
            LandingFolder(store, Folder(Storage(location), glob))
            for location, glob in registration.landing.items()
        ]
        settings = ReadSettings(format=registration.format)

        def start_refresh(place: Place) -> None:
            with suppress(RedisError, OperationalError):  # Beat sends what is still requested.
                arguments = registration.name, place.shard, dict(place.partition)
                self._jobs.wakeups.send(names.REFRESH, names.MAINTENANCE_QUEUE, *arguments)

        fill_counts = FillCounts(
            store, RedisFillStore(self._redis, registration.name), start_refresh
        )
        writer = Writer(store, self._cache_dir, fill_counts)
        return _Served(Poller(folders), Loader(folders, writer, settings, self._cache_dir))
