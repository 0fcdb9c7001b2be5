"""What maintenance is due. It is read from the tables, so a second beat is harmless."""

import time
from functools import partial

from redis import Redis

from headrace.cluster.core import names
from headrace.cluster.core.mirror import RedisMirror
from headrace.cluster.core.registry import Registration
from headrace.cluster.core.settings import REMOTE_REST_SECONDS
from headrace.cluster.core.wakeups import Publish
from headrace.cluster.worker.jobs import Jobs
from headrace.cluster.worker.maintenance import Maintained
from headrace.sources.landing.seen_log import due_seen_logs
from headrace.table.core.view import TableView

# Each round sends only the most pressing, so that one table cannot fill the queue.
_TASKS_PER_KIND_MAX = 16


class Survey:
    """Beat's round of the tables, which mirrors each to Redis and sends its due maintenance."""

    def __init__(self, publish: Publish, redis: Redis) -> None:
        def prepare(table: Registration, view: TableView) -> tuple[RedisMirror, Maintained]:
            return RedisMirror(redis, table, view), Maintained.open(redis, table.name, view)

        self._jobs = Jobs(publish, redis, names.BEAT, prepare)
        self._rests: dict[str, float] = {}

    def wake_maintenance(self) -> None:
        for table in self._jobs.registry.tables():
            if time.monotonic() >= self._rests.get(table.name, 0):
                self._jobs.run(names.SURVEY, table.name, partial(self._wake, table.name))
                if "://" in table.location:
                    self._rests[table.name] = time.monotonic() + REMOTE_REST_SECONDS

    def _wake(self, name: str, opened: tuple[RedisMirror, Maintained]) -> str:
        due: set[tuple[str, str]] = set()

        def send(task: str, *arguments: object) -> None:
            due.add((task, names.MAINTENANCE_QUEUE))
            self._jobs.wakeups.send(task, names.MAINTENANCE_QUEUE, name, *arguments)

        mirror, table = opened
        mirror.send()
        for shard, partition in table.refresher.request_scheduled()[:_TASKS_PER_KIND_MAX]:
            send(names.REFRESH, shard, dict(partition))
        owed = table.upkeep.owed()
        if owed.checkpoint:
            send(names.CHECKPOINT)
        if due_seen_logs(table.upkeep.view):
            send(names.COMPACT_SEEN_LOG)
        if owed.vacuum:
            send(names.VACUUM)
        for (shard, partition), bucket in owed.compactions[:_TASKS_PER_KIND_MAX]:
            send(names.COMPACT, shard, dict(partition), bucket)
        if self._jobs.registry.failures(name):
            if table.refresher.is_backing_off():
                due.add((names.REFRESH, names.MAINTENANCE_QUEUE))
            self._jobs.registry.withdraw_failures(name, names.MAINTENANCE_TASKS, due)
        return "surveyed"
