"""Fill counts in Redis: one hash a table, with a field of JSON for each shard partition."""

import json
from collections.abc import Callable, Collection
from typing import cast

from redis import Redis

from headrace.cluster.core import names
from headrace.cluster.core.records import load_members
from headrace.cluster.core.registry import REGISTRATION_SECONDS
from headrace.cluster.core.transport.connection import load_script, reporting_outages
from headrace.stored import Members
from headrace.table.buckets.fill import Fill
from headrace.table.buckets.fill_counts import Result
from headrace.table.core.layout import ShardPartition

_FILL = Members(
    "counts",
    "version",
    "first_counted_at",
    "refreshed_at",
    "failures",
    "retry_at",
    "refresh",
    "deadline",
    "added_since",
)


class RedisFillStore:
    """A table's fills in Redis, where all the workers of a cluster share them.

    The rules stay in `Fill`: a change is made here, and stored unless another came first.
    """

    def __init__(self, redis: Redis, table: str) -> None:
        self._redis, self._key = redis, names.fills_key(table)
        self._swap = load_script(redis, "swap_fields")

    def update(
        self,
        shard_partitions: Collection[ShardPartition],
        change: Callable[[ShardPartition, Fill], Result],
    ) -> dict[ShardPartition, Result]:
        fields = {
            shard_partition: json.dumps([shard_partition.shard, shard_partition.partition])
            for shard_partition in shard_partitions
        }

        with reporting_outages():
            while fields:
                results, changes = {}, []
                found = cast(list[str | None], self._redis.hmget(self._key, fields.values()))
                for (shard_partition, field), stored in zip(fields.items(), found, strict=True):
                    results[shard_partition] = change(shard_partition, fill := _decode(stored))
                    if (encoded := json.dumps(_FILL.dump(fill))) != stored:
                        changes += [field, stored or "", encoded]
                # The table's registration renews the lifetime.
                if not changes or self._swap([self._key], [REGISTRATION_SECONDS, *changes]):
                    return results
        return {}

    def read_all(self) -> dict[ShardPartition, Fill]:
        with reporting_outages():
            stored = cast(dict[str, str], self._redis.hgetall(self._key))
        return {
            ShardPartition.from_json(*json.loads(field)): _decode(fill)
            for field, fill in stored.items()
        }

    def clear(self) -> None:
        """Writers count afresh from the log."""
        self._redis.delete(self._key)


def _decode(stored: str | None) -> Fill:
    fill = Fill(**load_members(_FILL, json.loads(stored or "{}"), "a fill count"))
    fill.counts = {int(bucket): keys for bucket, keys in fill.counts.items()}
    return fill
