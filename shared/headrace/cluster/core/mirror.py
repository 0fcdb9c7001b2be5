"""Telling Redis what a table says of itself, for those who have no access to its storage."""

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from redis import Redis

from headrace.cluster.core import names
from headrace.cluster.core.fills import RedisFillStore
from headrace.cluster.core.registry import REGISTRATION_SECONDS, Registration
from headrace.cluster.core.routing import Routing, follow_routing, read_routing
from headrace.delta.log_listing import commit_path
from headrace.table.core.subscriptions import subscription_status
from headrace.table.core.view import TableView
from headrace.table.journals.rejects import RejectCounter


def stored_routing(table: Registration, view: TableView) -> Routing:
    shards = [view.state.shard(number) for number in range(len(table.first_owners))]
    owners = zip(shards, table.first_owners, strict=True)
    return Routing(
        [first if shard.owner is None else shard.owner for shard, first in owners],
        [shard.epoch for shard in shards],
    )


class RedisMirror:
    """Copies a table's routing, schema and status from its storage to Redis."""

    def __init__(self, redis: Redis, table: Registration, view: TableView) -> None:
        self._redis, self._table, self._view = redis, table, view
        self._rejects = RejectCounter(view.storage)
        self._fills = RedisFillStore(redis, table.name)

    def send(self) -> None:
        """Send the routing, the schema and the status of the latest version."""
        # Redis before the table: whatever is then ahead of the table, a restore has undone.
        routing = read_routing(self._redis, self._table.name)
        counted = max((fill.version for fill in self._fills.read_all().values()), default=-1)
        self._view.at_latest(partial(self._send, routing, counted))

    def _send(self, routing: Routing, counted_version: int) -> None:
        table, view = self._table, self._view
        if counted_version > view.snapshot.version:
            self._fills.clear()
        follow_routing(self._redis, table, stored_routing(table, view), routing)
        status: dict[str, object] = {
            "definition": view.definition_number,
            "subscriptions": subscription_status(view),
            "rows": sum(file.live_rows for file in view.snapshot.files.values()),
            "rejects": self._rejects.count(
                view.state, view.expired_ms(view.options.reject_retention)
            ),
        }
        if view.snapshot.metadata:
            schema = view.snapshot.metadata["schemaString"]
            self._redis.set(names.schema_key(table.name), schema, ex=table.lease_seconds)
            status["version"] = view.snapshot.version
            with suppress(FileNotFoundError):
                commit = view.storage.stat(commit_path(view.snapshot.version))
                status["committed_ms"] = commit.modified_ns // 10**6
        send_status(self._redis, table.name, status)


def send_status(redis: Redis, table: str, status: Mapping[str, object]) -> None:
    with redis.pipeline() as pipeline:
        pipeline.hset(
            names.status_key(table),
            mapping={name: json.dumps(value) for name, value in status.items()},
        )
        pipeline.expire(
            names.status_key(table), REGISTRATION_SECONDS
        )  # The registration renews it.
        pipeline.execute()
