"""Telling Redis what a table says of itself, for those who have no access to its storage."""

import json
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from itertools import cycle, islice
from typing import Any, cast

from redis import Redis

from headrace.cluster.core import names
from headrace.cluster.core.fills import RedisFillStore
from headrace.cluster.core.leases import redis_time
from headrace.cluster.core.registry import REGISTRATION_SECONDS, Registration
from headrace.cluster.core.routing import Routing, follow_routing, read_routing
from headrace.delta.log.listing import commit_path
from headrace.table.core.fence import standing_of
from headrace.table.core.journal import REJECTS
from headrace.table.core.layout import FOREIGN
from headrace.table.core.subscriptions import subscription_status
from headrace.table.core.view import TableView
from headrace.table.journals.rejects import RejectCounter, latest_rejects
from headrace.table.merge.effects import EFFECTS

_REJECTS_SHOWN, _REASON_LENGTH_MAX = 3, 300
_BUCKETS_SHOWN = 32
_RATE_SECONDS = 30


def stored_routing(table: Registration, view: TableView) -> Routing:
    shards = [standing_of(view, number) for number in range(view.definition.shards)]
    owners = zip(shards, cycle(table.first_owners))
    return Routing(
        [first if shard.owner is None else shard.owner for shard, first in owners],
        [shard.epoch for shard in shards],
    )


def is_placed(table: Registration, view: TableView) -> bool:
    """A reshard that no group has prepared leaves its shards for the registrar to place."""
    shards = range(view.definition.shards)
    is_registered = len(table.first_owners) == len(shards)
    return is_registered or all(standing_of(view, shard).owner is not None for shard in shards)


class RedisMirror:
    """Copies a table's routing, schema and status from its storage to Redis."""

    def __init__(self, redis: Redis, table: Registration, view: TableView) -> None:
        self._redis, self._table, self._view = redis, table, view
        self._rejects = RejectCounter(view.storage)
        self._fills = RedisFillStore(redis, table.name)
        self._recent_rejects: tuple[object, list[str]] = None, []  # With their segments.
        self._records: deque[tuple[float, int]] = deque()  # The sources' total, at recent times.

    def send(self) -> None:
        """Send the routing, the schema and the status of the latest version."""
        # Redis before the table: whatever is then ahead of the table, a restore has undone.
        routing = read_routing(self._redis, self._table.name)
        counted = max((fill.version for fill in self._fills.read_all().values()), default=-1)
        self._view.at_latest(partial(self._send, routing, counted))

    def send_routing(self) -> None:
        routing = read_routing(self._redis, self._table.name)
        self._view.at_latest(partial(self._send_routing, routing))

    def _send_routing(self, seen: Routing) -> None:
        table, view = self._table, self._view
        if is_placed(table, view) or not seen.owners:
            follow_routing(self._redis, table, stored_routing(table, view), seen)

    def _send(self, routing: Routing, counted_version: int) -> None:
        table, view = self._table, self._view
        if counted_version > view.snapshot.version:
            self._fills.clear()
        self._send_routing(routing)
        status: dict[str, object] = {
            "definition": view.definition_number,
            "subscriptions": subscription_status(view),
            "rows": sum(file.live_rows for file in view.snapshot.files.values()),
            "rejects": self._rejects.count(
                view.state, view.expired_ms(view.options.reject_retention)
            ),
            "records_per_second": self._records_per_second(),
            "bucket_fills": _bucket_fills(view),
        }
        status["recent_rejects"] = self._reasons() if status["rejects"] else []
        if view.snapshot.metadata:
            schema = view.snapshot.metadata["schemaString"]
            self._redis.set(names.schema_key(table.name), schema, ex=table.lease_seconds)
            status["version"] = view.snapshot.version
            with suppress(FileNotFoundError):
                commit = view.storage.stat(commit_path(view.snapshot.version))
                status["committed_ms"] = commit.modified_ns // 10**6
        send_status(self._redis, table.name, status)
        if table.landing:  # If no worker ever looks at them, that is overdue from now.
            due = json.dumps(redis_time(self._redis))
            self._redis.hsetnx(names.status_key(table.name), "listing_due", due)

    def _reasons(self) -> list[str]:
        view = self._view
        if (segments := view.state.segments(REJECTS)) != self._recent_rejects[0]:
            latest = latest_rejects(view.storage, segments, _REJECTS_SHOWN, _REJECTS_SHOWN)
            self._recent_rejects = segments, [str(reject)[:_REASON_LENGTH_MAX] for reject in latest]
        return self._recent_rejects[1]

    def _records_per_second(self) -> float:
        now, records, totals = time.monotonic(), self._records, self._view.state.totals
        records.append(
            (now, sum(each.get(name, 0) for each in totals.values() for name in EFFECTS))
        )
        while len(records) > 2 and records[1][0] < now - _RATE_SECONDS:
            records.popleft()
        return round(max(0, records[-1][1] - records[0][1]) / max(now - records[0][0], 1), 1)


def _bucket_fills(view: TableView) -> list[float]:
    """Return the shares of `target_row_num` that the table's first buckets hold."""
    layout = view.layout
    places = dict.fromkeys(each for each, _ in layout.buckets() if each.shard != FOREIGN)
    counts = (rows for each in places for _, rows in sorted(layout.count_rows(each).items()))
    return [round(rows / view.options.target_row_num, 3) for rows in islice(counts, _BUCKETS_SHOWN)]


def stored_status(redis: Redis, table: str) -> dict[str, Any]:
    stored = cast(dict[str, str], redis.hgetall(names.status_key(table)))
    return {name: json.loads(value) for name, value in stored.items()}


def send_status(redis: Redis, table: str, status: Mapping[str, object]) -> None:
    with redis.pipeline() as pipeline:
        pipeline.hset(
            names.status_key(table),
            mapping={name: json.dumps(value) for name, value in status.items()},
        )
        pipeline.expire(names.status_key(table), REGISTRATION_SECONDS)  # The registrar renews it.
        pipeline.execute()
