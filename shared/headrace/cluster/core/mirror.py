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
from headrace.table.core.subscriptions import subscription_figures
from headrace.table.core.view import TableStore
from headrace.table.journals.rejects import RejectCounter


def stored_routing(table: Registration, store: TableStore) -> Routing:
    shards = [store.state.shard(number) for number in range(len(table.first_owners))]
    owners = zip(shards, table.first_owners, strict=True)
    return Routing(
        [first if shard.owner is None else shard.owner for shard, first in owners],
        [shard.epoch for shard in shards],
    )


class Echo:
    def __init__(self, redis: Redis, table: Registration, store: TableStore) -> None:
        self._redis, self._table, self._store = redis, table, store
        self._rejects = RejectCounter(store.storage)
        self._fills = RedisFillStore(redis, table.name)

    def send(self) -> None:
        """Send the routing, the schema and the figures of the latest version."""
        # Redis before the table: whatever is then ahead of the table, a restore has undone.
        routing = read_routing(self._redis, self._table.name)
        counted = max((fill.version for fill in self._fills.read_all().values()), default=-1)
        self._store.at_latest(partial(self._send, routing, counted))

    def _send(self, routing: Routing, counted_version: int) -> None:
        table, store = self._table, self._store
        if counted_version > store.snapshot.version:
            self._fills.clear()
        follow_routing(self._redis, table, stored_routing(table, store), routing)
        figures: dict[str, object] = {
            "definition": store.definition_number,
            "subscriptions": subscription_figures(store),
            "rows": sum(file.live_rows for file in store.snapshot.files.values()),
            "rejects": self._rejects.count(
                store.state, store.expired_ms(store.options.reject_retention)
            ),
        }
        if store.snapshot.metadata:
            schema = store.snapshot.metadata["schemaString"]
            self._redis.set(names.schema_key(table.name), schema, ex=table.lease_seconds)
            figures["version"] = store.snapshot.version
            with suppress(FileNotFoundError):
                commit = store.storage.stat(commit_path(store.snapshot.version))
                figures["committed_ms"] = commit.modified_ns // 10**6
        send_figures(self._redis, table.name, figures)


def send_figures(redis: Redis, table: str, figures: Mapping[str, object]) -> None:
    with redis.pipeline() as pipeline:
        pipeline.hset(
            names.figures_key(table),
            mapping={name: json.dumps(value) for name, value in figures.items()},
        )
        pipeline.expire(
            names.figures_key(table), REGISTRATION_SECONDS
        )  # The registration renews it.
        pipeline.execute()
