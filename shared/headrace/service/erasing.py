"""`erase`: a table's own erase, and then that of what the service on this machine keeps."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from headrace.cluster import erasing
from headrace.cluster.core.leases import live_parts
from headrace.cluster.core.registry import Registry
from headrace.cluster.core.transport.connection import connect, reporting_outages
from headrace.cluster.core.transport.settings import (
    DEFAULT_STATE_DIR,
    embedded_url,
    group_cache_dirs,
)
from headrace.cluster.inbox.inbox import Inbox
from headrace.declaration import Rows
from headrace.service.configuration.config import nearby_config
from headrace.service.running import running_url
from headrace.service.supervision import embedded_redis
from headrace.service.supervision.supervisor import Supervisor
from headrace.storage.storage import Location, Storage
from headrace.table.admin.erasure.erasing import EraseResult, Erasure
from headrace.table.core.view import TableView
from headrace.table.index.index_folder import default_cache_dir
from headrace.table.reading import stored_keys

_OTHER_SERVICES = (
    "The caches and embedded Redis of a service elsewhere, until it has run for a few minutes."
)
_OWN_REDIS = "The files and replicas of your own Redis, which has had pushes; run BGREWRITEAOF."
_WAITING = "Pushes that still wait in Redis; erase again once the service has written them."


def erase(
    table: Location,
    keys: Rows,
    *,
    dry_run: bool = False,
    state_dir: Location = DEFAULT_STATE_DIR,
    redis: str | None = None,
    storage_options: Mapping[str, object] | None = None,
) -> EraseResult:
    """Do as `Table.erase` does, and clear a service's caches and its Redis before returning.

    Args:
        table: The table's path or URL.
        keys, dry_run: As for `Table.erase`.
        state_dir: The service's state folder. The service may be running or stopped.
        redis: The URL of the service's Redis, unless that is the embedded one.
        storage_options: The object store's settings and credentials.
    """
    view = TableView.open(Storage(table, storage_options))
    work = ServiceErasure(view, stored_keys(view, keys), redis, Path(state_dir))
    return work.preview() if dry_run else work.run()


class ServiceErasure:
    """An `Erasure` that also reaches one state folder, and the Redis that goes with it."""

    def __init__(
        self,
        view: TableView,
        keys: pa.Table,
        redis_url: str | None,
        state_dir: Path,
        on_progress: Callable[[str], None] = lambda line: None,
    ) -> None:
        if state_dir == Path(DEFAULT_STATE_DIR) and (config := nearby_config()):
            redis_url, state_dir = redis_url or config.redis, Path(config.state_dir or state_dir)
        self._state_dir, self._location = state_dir.absolute(), view.storage.location
        self._on_progress = on_progress
        self._own_url = None if redis_url == embedded_url(state_dir) else redis_url
        running_url(self._own_url, state_dir)  # One that is named must answer, before any change.
        caches = [default_cache_dir(), *group_cache_dirs(state_dir)]
        self._erasure = Erasure(view, keys, caches, on_progress, _OTHER_SERVICES)

    @property
    def damaged(self) -> list[Path]:
        """The folders into which damaged files of the embedded Redis were set aside."""
        return sorted(self._state_dir.glob("redis/damaged-*"))

    def preview(self) -> EraseResult:
        result = self._erasure.preview()
        return replace(result, unreached=(*result.unreached, *[_OWN_REDIS] * bool(self._own_url)))

    def run(self) -> EraseResult:
        """The pushes that are accepted come first, or a newer one would bring its row back."""
        if url := running_url(self._own_url, self._state_dir):
            with reporting_outages():
                for name in self._served(url):
                    erasing.await_pushes(connect(url, as_text=False), name, self._on_progress)
        return self._erasure.run(self._clear_service)

    def _clear_service(self) -> list[str]:
        unreached = []
        if self._own_url:
            unreached += [_OWN_REDIS, *self._clear(self._own_url, is_embedded=False)]
        if (self._state_dir / "redis" / "appendonlydir").exists():
            with self._embedded() as url:
                unreached += self._clear(url, is_embedded=True)
        for folder in self.damaged:
            shutil.rmtree(folder)
        return unreached

    def _served(self, url: str) -> list[str]:
        """Return the names under which a service that is running has the table."""
        return self._registered(url) if live_parts(connect(url)) else []

    def _registered(self, url: str) -> list[str]:
        tables = Registry(connect(url)).tables()
        return [each.name for each in tables if each.location == self._location]

    @contextmanager
    def _embedded(self) -> Iterator[str]:
        """Only the server can rewrite its files, so one that is stopped runs for a moment."""
        if url := running_url(None, self._state_dir):
            yield url
            return
        with Supervisor(self._state_dir, self._on_progress) as supervisor:
            yield embedded_redis.start(supervisor, self._state_dir, self._on_progress)

    def _clear(self, url: str, *, is_embedded: bool) -> list[str]:
        with reporting_outages():
            redis, served = connect(url, as_text=False), self._served(url)
            stopped = set(erasing.tables_at(redis, self._location)).difference(served)
            has_waiting = any(Inbox(redis, name).backlog().pushes for name in stopped)
            for name in served:
                has_waiting |= not erasing.await_pushes(redis, name, self._on_progress)
            erasing.drop_chunks(redis, served)
            erasing.forget_quotes(redis, {*stopped, *self._registered(url)})
            if is_embedded:
                self._on_progress("Rewriting Redis's files...")
                erasing.rewrite_files(redis)
        return [_WAITING] * has_waiting
