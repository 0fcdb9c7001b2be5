"""The cluster's status, from Redis alone. `headrace status` and the metrics both show it."""

import json
from dataclasses import asdict
from typing import Any, cast

from redis import Redis

from headrace.cluster.core import names
from headrace.cluster.core.connection import connect, reporting_outages
from headrace.cluster.core.leases import lease_holders, live_parts, redis_time
from headrace.cluster.core.registry import Registration, Registry
from headrace.cluster.core.routing import read_routing
from headrace.cluster.inbox.inbox import Inbox
from headrace.cluster.rebalance.migration import MigrationProgress, read_migration
from headrace.cluster.rebalance.planning import Move

Status = dict[str, Any]


def fetch_status(url: str) -> Status:
    with reporting_outages():
        return read_status(connect(url), connect(url, as_text=False))


def migration_of(status: Status) -> MigrationProgress:
    moves = tuple(Move(**move) for move in status["migration"]["moves"])
    return MigrationProgress(**status["migration"] | {"moves": moves})


def read_status(redis: Redis, binary_redis: Redis) -> Status:
    progress, now = read_migration(redis).progress, redis_time(redis)
    tables = [
        _table_status(redis, Inbox(binary_redis, table.name), table, progress, now)
        for table in Registry(redis).tables()
    ]
    for name, reason in Registry(redis).unopened().items():
        if name not in (table["name"] for table in tables):
            blank = Registration(name=name, location="", table_id="")
            tables.append(
                _table_status(redis, Inbox(binary_redis, name), blank, progress, now)
                | {"failures": [reason]}
            )
    parts = live_parts(redis)
    groups = {group for table in tables for group in table["routing"]}
    groups |= {part.group for part in parts if part.group is not None}
    live = lease_holders(redis, groups)
    return {
        "tables": tables,
        "groups": [
            {
                "group": group,
                "is_live": group in live,
                "shards": sum(table["routing"].count(group) for table in tables),
            }
            for group in sorted(groups)
        ],
        "parts": [part._asdict() for part in parts],
        "migration": asdict(progress),
    }


def _table_status(
    redis: Redis, inbox: Inbox, table: Registration, progress: MigrationProgress, now: float
) -> Status:
    stored = cast(dict[str, str], redis.hgetall(names.status_key(table.name)))
    status, backlog = {name: json.loads(value) for name, value in stored.items()}, inbox.backlog()
    waiting_since = [backlog.oldest.microseconds / 1e6] if backlog.oldest else []
    waiting_since += [status["oldest_file_ms"] / 1000] if status.get("files") else []

    def age(seconds: float) -> float:
        return round(max(0.0, now - seconds), 3)

    own = [
        n < progress.completed for n, move in enumerate(progress.moves) if move.table == table.name
    ]
    return {
        "name": table.name,
        "table": table.location,
        "version": status.get("version"),
        "rows": status.get("rows"),
        "commit_age_seconds": age(status["committed_ms"] / 1000)
        if "committed_ms" in status
        else None,
        "lag_seconds": age(min(waiting_since, default=now)),
        "backlog_pushes": backlog.pushes,
        "backlog_bytes": backlog.size,
        "backlog_files": status.get("files", 0),
        "rejects": status.get("rejects"),
        "routing": read_routing(redis, table.name).owners,
        "moves_planned": len(own),
        "moves_completed": sum(own),
        "subscriptions": status.get("subscriptions", []),
        "failures": sorted({f.message for f in Registry(redis).failures(table.name).values()}),
    }
