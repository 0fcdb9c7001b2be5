"""The tasks. All but the pushes carry names only, so a late or repeated delivery is harmless."""

import json
import os
from contextlib import suppress
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from celery import Celery, Task
from celery.signals import task_postrun, worker_process_init, worker_process_shutdown
from redis import RedisError

from headrace.cluster.core import names
from headrace.cluster.core.agenda import Agenda
from headrace.cluster.core.logs import log_as
from headrace.cluster.core.transport import settings
from headrace.cluster.core.transport.connection import connect
from headrace.cluster.core.transport.settings import HELD_VARIABLE, PART_VARIABLE
from headrace.cluster.core.transport.wakeups import publisher
from headrace.errors import HeadraceError, ServiceError
from headrace.own_process import tune_process
from headrace_workers.failures import TaskFailed, ending, report_failure

if TYPE_CHECKING:
    from headrace.cluster.worker.group import Group
    from headrace.cluster.worker.maintenance import Maintenance


def _ask_for_polls(**signal: Any) -> None:
    """The folders that an earlier child of this worker watched are watched no more."""
    _, holder, _ = json.loads(os.environ[HELD_VARIABLE])
    with suppress(RedisError):
        Agenda(connect(settings.redis_url()), names.POLL, holder).make_all_due()


def _exit_now(exitcode: int, **signal: Any) -> None:
    """A pool's child would sleep for a second first, and its parent would wait for it."""
    if _group.cache_info().currsize:
        _group().stop()
    os._exit(max(exitcode, 0))  # A negative one means that it was asked to stop.


def _exit_after_a_timeout(**signal: Any) -> None:
    """The task may have waited for a thread that is stuck, and so would every later one."""
    if _maintenance.cache_info().currsize and _maintenance().has_timed_out:
        os._exit(1)


app = Celery("headrace")
app.conf.update(settings.celery_settings(settings.redis_url()))
if PART_VARIABLE in os.environ:  # This is the child of one of Headrace's own workers.
    tune_process()
    log_as(os.environ[PART_VARIABLE])
    worker_process_shutdown.connect(_exit_now)
    task_postrun.connect(_exit_after_a_timeout)
    if HELD_VARIABLE in os.environ:
        worker_process_init.connect(_ask_for_polls)

# A push is accepted only once it is in the inbox, so its task waits for room, however long.
_PUSH = {"bind": True, "ignore_result": False, "throws": (HeadraceError,), "max_retries": None}
_PUSH |= {"autoretry_for": (ServiceError,), "typing": False}
_WAKE_UP = {"bind": True, "throws": (TaskFailed,)}
# These are so many that their events would hide all else, so only their failures are shown.
_ROUTINE = _WAKE_UP | {"send_events": False}


@cache
def _group() -> "Group":
    # Only the pool's child needs Arrow; the parent stays small and starts quickly.
    from headrace.cluster.worker.group import Group

    number, holder, has_ousted = json.loads(os.environ[HELD_VARIABLE])
    return Group(
        settings.redis_url(),
        settings.state_dir(),
        number,
        holder,
        has_ousted=has_ousted,
        report_failure=partial(report_failure, app),
    )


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


@app.task(name=names.DRAIN, **_ROUTINE)
def drain(task: Task, table: str) -> str:
    return ending(task, _group().drain(table))


@app.task(name=names.CONSUME, **_ROUTINE)
def consume(task: Task, table: str) -> str:
    return ending(task, _group().consume(table))


@app.task(name=names.POLL, **_ROUTINE)
def poll(task: Task, table: str) -> str:
    return ending(task, _group().poll(table))


@app.task(name=names.RECONCILE, **_ROUTINE)
def reconcile(task: Task, table: str) -> str:
    return ending(task, _group().reconcile(table))


@app.task(name=names.LOAD, **_WAKE_UP)
def load(task: Task, table: str) -> str:
    return ending(task, _group().load(table))


@app.task(name=names.MOVE, **_WAKE_UP)
def move(task: Task, table: str, shard: int, source: int, target: int, step: str) -> str:
    run = _group().move if HELD_VARIABLE in os.environ else _maintenance().mover.run
    return ending(task, run(table, shard, source, target, step))


@app.task(name=names.RESHARD, **_ROUTINE)
def reshard(task: Task, table: str) -> str:
    return ending(task, _group().reshard(table))


@app.task(name=names.REFRESH, **_WAKE_UP)
def refresh(task: Task, table: str, shard: int, partition: dict[str, str | None]) -> str:
    return ending(task, _maintenance().refresh(table, shard, partition))


@app.task(name=names.COMPACT, **_WAKE_UP)
def compact(
    task: Task, table: str, shard: int, partition: dict[str, str | None], bucket: int
) -> str:
    return ending(task, _maintenance().compact(table, shard, partition, bucket))


@app.task(name=names.CHECKPOINT, **_WAKE_UP)
def checkpoint(task: Task, table: str) -> str:
    return ending(task, _maintenance().checkpoint(table))


@app.task(name=names.VACUUM, **_WAKE_UP)
def vacuum(task: Task, table: str) -> str:
    return ending(task, _maintenance().vacuum(table))


@app.task(name=names.COMPACT_SEEN_LOG, **_WAKE_UP)
def compact_seen_log(task: Task, table: str) -> str:
    return ending(task, _maintenance().compact_seen_log(table))
