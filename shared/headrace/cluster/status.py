"""The cluster's status, from Redis alone. `headrace status` and the metrics both show it."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import chain
from typing import Any

from redis import Redis

from headrace.cluster.core import names
from headrace.cluster.core.leases import LiveProcess, lease_holders, live_parts, redis_time
from headrace.cluster.core.mirror import stored_status
from headrace.cluster.core.registry import Registration, Registry
from headrace.cluster.core.routing import read_routing
from headrace.cluster.core.sources import announced_sources, read_report
from headrace.cluster.core.topics import topic_status
from headrace.cluster.core.transport.connection import connect, is_writable, reporting_outages
from headrace.cluster.core.transport.settings import STEP_SECONDS
from headrace.cluster.inbox.inbox import Inbox
from headrace.cluster.problems import cluster_problems, table_problems
from headrace.cluster.rebalance.migration import MigrationProgress, read_migration
from headrace.cluster.rebalance.planning import Move
from headrace.sources.kafka.settings import Topic
from headrace.sources.postgres.status import MirrorStatus

Status = dict[str, Any]

# A poll may have to wait for one step of its table's load.
_LISTING_GRACE_SECONDS = STEP_SECONDS + 5
_SILENCE_SECONDS = 2  # A reader that has read nothing for longer than this is behind by as much.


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
    sources = [_source_status(redis, name, tables, now) for name in announced_sources(redis)]
    groups = {group for table in tables for group in table["routing"]}
    groups |= {part.group for part in parts if part.group is not None}
    live = lease_holders(redis, groups)
    status: Status = {
        "tables": tables,
        "sources": sources,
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


def _source_status(redis: Redis, name: str, tables: list[Status], now: float) -> Status:
    """Describe a mirror, and add what its reader knows to the status of its tables."""
    report = read_report(redis, name)
    status, silence = (report.status, max(0.0, now - report.at)) if report else (MirrorStatus(), 0)
    served, failures = {table["name"]: table for table in tables}, []
    mirrored = []
    for each in status.tables:
        lag = round(each.lag_seconds + (silence if silence > _SILENCE_SECONDS else 0), 3)
        copied = {"copied_rows": each.copied_rows, "copied_share": each.copied_share}
        mirrored.append({"name": str(each.name), "state": each.state, "lag_seconds": lag, **copied})
        if table := served.get(f"{name}.{each.name}"):
            table["lag_seconds"] = max(table["lag_seconds"], lag)
            table["failures"] += [each.trouble.message] if each.trouble else []
        elif each.trouble:
            failures.append(f"{each.name}: {each.trouble.message}")
    return {
        "name": name,
        "is_live": bool(redis.get(names.source_lease_key(name))),
        "slot": status.slot,
        "retained_log_bytes": status.retained_bytes if status.slot else None,
        "max_retained_log_bytes": status.retained_bytes_max if status.slot else None,
        "tables": mirrored,
        "left_out": status.left_out,
        "failures": [status.trouble.message] if status.trouble else failures,
    }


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

    topics = [topic_status(status, Topic(**each), routing.owners, now) for each in table.topics]
    waiting_since += [now - topic["lag_seconds"] for topic in topics]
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
        "topics": topics,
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
