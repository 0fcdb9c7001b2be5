"""The cluster's status, from Redis alone. `headrace status` and the metrics both show it."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import chain
from typing import Any

from redis import Redis

from headrace.cluster.core.connection import connect, is_writable, reporting_outages
from headrace.cluster.core.leases import LiveProcess, lease_holders, live_parts, redis_time
from headrace.cluster.core.mirror import stored_status
from headrace.cluster.core.registry import Registration, Registry
from headrace.cluster.core.routing import read_routing
from headrace.cluster.core.settings import STEP_SECONDS
from headrace.cluster.inbox.inbox import Inbox
from headrace.cluster.problems import cluster_problems, table_problems
from headrace.cluster.rebalance.migration import MigrationProgress, read_migration
from headrace.cluster.rebalance.planning import Move

Status = dict[str, Any]

# A poll may have to wait for one step of its table's load.
_LISTING_GRACE_SECONDS = STEP_SECONDS + 5


class StatusReader:
    """Reads the status of the cluster whose Redis is at a URL. Threads may share it."""

    def __init__(self, url: str) -> None:
        self._redis, self._binary_redis = connect(url), connect(url, as_text=False)

    @reporting_outages()
    def read(self) -> Status:
        return read_status(self._redis, self._binary_redis)


def fetch_status(url: str) -> Status:
    return StatusReader(url).read()


def migration_of(status: Status) -> MigrationProgress:
    moves = tuple(Move(**move) for move in status["migration"]["moves"])
    return MigrationProgress(**status["migration"] | {"moves": moves})


def read_status(redis: Redis, binary_redis: Redis) -> Status:
    progress, now = read_migration(redis).progress, redis_time(redis)
    parts, unopened = live_parts(redis), Registry(redis).unopened()
    registered = {table.name: table for table in Registry(redis).tables()}
    for name in unopened:
        registered.setdefault(name, Registration(name=name, location="", table_id=""))
    tables = [
        _table_status(redis, Inbox(binary_redis, name), table, progress, parts, now)
        for name, table in registered.items()
    ]
    for table in (table for table in tables if table["name"] in unopened):
        table["failures"] = sorted({*table["failures"], unopened[table["name"]]})
    groups = {group for table in tables for group in table["routing"]}
    groups |= {part.group for part in parts if part.group is not None}
    live = lease_holders(redis, groups)
    status: Status = {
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
        "mistakes": Registry(redis).mistakes(),
        "redis_writable": is_writable(redis),
    }
    problems = chain(cluster_problems(status), *map(table_problems, tables))
    return status | {"problems": list(problems)}


def _table_status(
    redis: Redis,
    inbox: Inbox,
    table: Registration,
    progress: MigrationProgress,
    parts: Sequence[LiveProcess],
    now: float,
) -> Status:
    status, backlog = stored_status(redis, table.name), inbox.backlog()
    routing, of_folders = read_routing(redis, table.name), status if table.landing else {}
    waiting_since = [backlog.oldest.microseconds / 1e6] if backlog.oldest else []
    waiting_since += [status["oldest_file_ms"] / 1000] if of_folders.get("files") else []
    waiting_since += [status["unlogged_since"]] if of_folders.get("unlogged_since") else []
    listing_due = of_folders.get("listing_due", now)
    roles, groups = {part.role for part in parts}, {part.group for part in parts}
    if "beat" not in roles or routing.poller not in groups:  # No watcher's call is answered.
        listing_due = of_folders.get("listed", listing_due)
    listing_due += _LISTING_GRACE_SECONDS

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
        "lag_seconds": age(min([*waiting_since, listing_due])),
        "unlisted_seconds": age(listing_due),
        "records_per_second": status.get("records_per_second"),
        "backlog_pushes": backlog.pushes,
        "backlog_bytes": backlog.size,
        "backlog_files": of_folders.get("files", 0),
        "rejects": status.get("rejects"),
        "recent_rejects": status.get("recent_rejects", []),
        "rejected_files": of_folders.get("rejected_files", 0),
        "missing_columns": of_folders.get("missing_columns", []),
        "bucket_fills": status.get("bucket_fills", []),
        "routing": routing.owners,
        "moves_planned": len(own),
        "moves_completed": sum(own),
        "subscriptions": status.get("subscriptions", []),
        "failures": sorted({f.message for f in Registry(redis).failures(table.name).values()}),
    }
