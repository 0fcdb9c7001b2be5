"""The tasks. Each carries names only, so a late or repeated delivery is harmless."""

import os
from functools import cache
from typing import TYPE_CHECKING

from celery import Celery

from headrace.cluster import names, settings
from headrace.cluster.connection import connect

if TYPE_CHECKING:
    from headrace.cluster.group import Group
    from headrace.cluster.maintenance import Maintenance

GROUP_VARIABLE = "HEADRACE_GROUP"

app = Celery("headrace")
app.conf.update(settings.celery_settings(settings.redis_url()))


@cache
def _group() -> "Group":
    # Only the pool's child needs Arrow; the parent stays small and starts quickly.
    from headrace.cluster.group import Group

    number = int(os.environ.get(GROUP_VARIABLE, 0))
    return Group(app, connect(settings.redis_url()), number, settings.state_dir())


@cache
def _maintenance() -> "Maintenance":
    from headrace.cluster.maintenance import Maintenance

    return Maintenance(app, connect(settings.redis_url()), settings.state_dir())


@app.task(name=names.POLL)
def poll(table: str) -> str:
    return _group().poll(table)


@app.task(name=names.LOAD)
def load(table: str) -> str:
    return _group().load(table)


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
