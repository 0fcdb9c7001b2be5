"""The work of the maintenance queue. It has a worker of its own, so no write waits behind it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from redis import Redis

from headrace.cluster.core import names
from headrace.cluster.core.fills import RedisFillStore
from headrace.cluster.core.registry import Registration
from headrace.cluster.core.transport.settings import group_cache_dirs
from headrace.cluster.core.transport.wakeups import Publish
from headrace.cluster.rebalance.mover import Mover
from headrace.cluster.worker.jobs import Jobs
from headrace.sources.landing.seen_log import due_seen_logs
from headrace.table.buckets.refresh import Refresher
from headrace.table.core.layout import BucketId, ShardPartition
from headrace.table.core.view import TableView
from headrace.table.maintenance.upkeep import Upkeep

PartitionValues = dict[str, str | None]


@dataclass(frozen=True)
class Maintained:
    """A table that is open for maintenance."""

    upkeep: Upkeep
    refresher: Refresher

    @classmethod
    def open(
        cls,
        redis: Redis,
        name: str,
        view: TableView,
        cache_dirs: Callable[[], Sequence[Path]] = list,
    ) -> "Maintained":
        return cls(Upkeep(view, cache_dirs), Refresher(view, RedisFillStore(redis, name)))


class Maintenance:
    """The maintenance worker, with a method for each task of its queue."""

    def __init__(self, publish: Publish, redis: Redis, state_dir: Path) -> None:
        def prepare(table: Registration, view: TableView) -> Maintained:
            return Maintained.open(redis, table.name, view, partial(group_cache_dirs, state_dir))

        self._jobs = Jobs(publish, redis, names.MAINTENANCE_QUEUE, prepare)
        self.mover = Mover(
            redis,
            self._jobs.wakeups,
            None,
            lambda table: (self._jobs.opened(table).upkeep.view, None),
        )

    @property
    def has_timed_out(self) -> bool:
        return self._jobs.has_timed_out

    def refresh(self, name: str, shard: int, partition: PartitionValues) -> str:
        def work(table: Maintained) -> str:
            done = table.refresher.run([ShardPartition.from_json(shard, partition)])
            return "recounted" if done else "not requested, or too late"

        return self._jobs.run(names.REFRESH, name, work, shard, partition)

    def compact(self, name: str, shard: int, partition: PartitionValues, number: int) -> str:
        bucket = BucketId(ShardPartition.from_json(shard, partition), number)
        return self._jobs.run(
            names.COMPACT,
            name,
            lambda table: table.upkeep.compact(bucket),
            shard,
            partition,
            number,
        )

    def checkpoint(self, name: str) -> str:
        return self._jobs.run(names.CHECKPOINT, name, lambda table: table.upkeep.checkpoint())

    def compact_seen_log(self, name: str) -> str:
        def work(table: Maintained) -> str:
            logs = due_seen_logs(table.upkeep.view)
            return f"{sum(log.compact() for log in logs):,} files purged" if logs else "not due"

        return self._jobs.run(names.COMPACT_SEEN_LOG, name, work)

    def vacuum(self, name: str) -> str:
        return self._jobs.run(names.VACUUM, name, lambda table: table.upkeep.vacuum())
