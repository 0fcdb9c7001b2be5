"""The tasks. All but the pushes carry names only, so a late or repeated delivery is harmless."""

import json
import os
from functools import cache
from typing import TYPE_CHECKING, Any

from celery import Celery, Task
from celery.signals import worker_process_shutdown

from headrace.cluster.core import names, settings
from headrace.cluster.core.connection import connect
from headrace.cluster.core.logs import log_as
from headrace.cluster.core.settings import HELD_VARIABLE, PART_VARIABLE
from headrace.cluster.core.wakeups import publisher
from headrace.errors import HeadraceError, ServiceError
from headrace.own_process import tune_process

if TYPE_CHECKING:
    from headrace.cluster.worker.group import Group
    from headrace.cluster.worker.maintenance import Maintenance


def _exit_now(exitcode: int, **signal: Any) -> None:
    """A pool's child would sleep for a second first, and its parent would wait for it."""
    os._exit(max(exitcode, 0))  # A negative one means that it was asked to stop.


app = Celery("headrace")
app.conf.update(settings.celery_settings(settings.redis_url()))
if PART_VARIABLE in os.environ:  # This is the child of one of Headrace's own workers.
    tune_process()
    log_as(os.environ[PART_VARIABLE])
    worker_process_shutdown.connect(_exit_now)

# A push is accepted only once it is in the inbox, so its task waits for room, however long.
_PUSH = {"bind": True, "ignore_result": False, "throws": (HeadraceError,), "max_retries": None}
_PUSH |= {"autoretry_for": (ServiceError,), "typing": False}


@cache
def _group() -> "Group":
    # Only the pool's child needs Arrow; the parent stays small and starts quickly.
    from headrace.cluster.worker.group import Group

    number, holder, has_ousted = json.loads(os.environ[HELD_VARIABLE])
    return Group(settings.redis_url(), settings.state_dir(), number, holder, has_ousted=has_ousted)


@cache
def _maintenance() -> "Maintenance":
    from headrace.cluster.worker.maintenance import Maintenance

    url = settings.redis_url()
    return Maintenance(publisher(url), connect(url), settings.state_dir())


@app.task(name=names.UPSERT, **_PUSH)
def upsert(task: Task, table: Any = None, rows: Any = None, **keywords: Any) -> str:
    return _group().accept("upsert", task.request.id, table, rows, **keywords)


@app.task(name=names.PATCH, **_PUSH)
def patch(task: Task, table: Any = None, rows: Any = None, **keywords: Any) -> str:
    return _group().accept("patch", task.request.id, table, rows, **keywords)


@app.task(name=names.DELETE, **_PUSH)
def delete(task: Task, table: Any = None, rows: Any = None, **keywords: Any) -> str:
    return _group().accept("delete", task.request.id, table, rows, **keywords)


# These two are so many that their events would hide all else.
@app.task(name=names.DRAIN, send_events=False)
def drain(table: str) -> str:
    return _group().drain(table)


@app.task(name=names.POLL, send_events=False)
def poll(table: str) -> str:
    return _group().poll(table)


@app.task(name=names.LOAD)
def load(table: str) -> str:
    return _group().load(table)


@app.task(name=names.RECONCILE)
def reconcile(table: str) -> str:
    return _group().reconcile(table)


@app.task(name=names.MOVE)
def move(table: str, shard: int, source: int, target: int, step: str) -> str:
    worker = _group() if HELD_VARIABLE in os.environ else _maintenance()
    return worker.mover.run(table, shard, source, target, step)


@app.task(name=names.REFRESH)
def refresh(table: str, shard: int, partition: dict[str, str | None]) -> str:
    return _maintenance().refresh(table, shard, partition)


@app.task(name=names.COMPACT)
def compact(table: str, shard: int, partition: dict[str, str | None], bucket: int) -> str:
    return _maintenance().compact(table, shard, partition, bucket)


@app.task(name=names.CHECKPOINT)
def checkpoint(table: str) -> str:
    return _maintenance().checkpoint(table)


@app.task(name=names.VACUUM)
def vacuum(table: str) -> str:
    return _maintenance().vacuum(table)


@app.task(name=names.COMPACT_SEEN_LOG)
def compact_seen_log(table: str) -> str:
    return _maintenance().compact_seen_log(table)
