"""What maintenance is due. It is read from the tables, so a second beat is harmless."""

from functools import partial

from celery import Celery
from redis import Redis

from headrace.cluster import names
from headrace.cluster.jobs import Jobs
from headrace.cluster.maintenance import Maintained
from headrace.landing.seen_log import due_seen_logs

# Each round sends only the most pressing, so that one table cannot fill the queue.
_TASKS_PER_KIND_MAX = 16


class Survey:
    def __init__(self, app: Celery, redis: Redis) -> None:
        self._jobs = Jobs(
            app, redis, lambda table, store: Maintained.open(redis, table.name, store, None)
        )

    def wake_maintenance(self) -> None:
        for table in self._jobs.registry.tables():
            self._jobs.run(names.SURVEY, table.name, partial(self._wake, table.name))

    def _wake(self, name: str, table: Maintained) -> str:
        def send(task: str, *arguments: object) -> None:
            self._jobs.wakeups.send(task, names.MAINTENANCE_QUEUE, name, *arguments)

        for shard, partition in table.refresher.request_scheduled()[:_TASKS_PER_KIND_MAX]:
            send(names.REFRESH, shard, dict(partition))
        owed = table.upkeep.owed()
        if owed.checkpoint:
            send(names.CHECKPOINT)
        if due_seen_logs(table.upkeep.store):
            send(names.COMPACT_SEEN_LOG)
        if owed.vacuum:
            send(names.VACUUM)
        for (shard, partition), bucket in owed.compactions[:_TASKS_PER_KIND_MAX]:
            send(names.COMPACT, shard, dict(partition), bucket)
        return "surveyed"
