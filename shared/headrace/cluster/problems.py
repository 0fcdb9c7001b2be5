"""What is wrong with a cluster, in sentences. The alert rules fire on the same conditions."""

from collections.abc import Iterator
from typing import Any

from headrace.wording import counted, describe_size

LAG_SECONDS_MAX = 300


def cluster_problems(status: dict[str, Any]) -> Iterator[str]:
    """Yield those that are no one table's."""
    if not status["redis_writable"]:
        yield "Redis refuses writes, so nothing moves; free space on its disk, or see its log."
        return  # No part can say that it is alive.
    roles = {part["role"] for part in status["parts"]}
    if "beat" not in roles:
        yield "No beat is alive, so landing folders and maintenance wait."
    if "maintenance" not in roles:
        yield "No maintenance worker is alive, so the tables are not compacted."
    for group in status["groups"]:
        if group["shards"] and not group["is_live"]:
            yield f"Group {group['group']} has shards but no live worker, so their writes wait."
    if status["migration"]["state"] == "failed":
        yield f"The last migration failed: {status['migration']['error']}"
    for source in status["sources"]:
        yield from _source_problems(source)
    failures = {failure for table in status["tables"] for failure in table["failures"]}
    for mistake in status["mistakes"]:
        if mistake not in failures:
            yield f"Not taken up: {mistake}"


def _source_problems(source: dict[str, Any]) -> Iterator[str]:
    name, retained = source["name"], source["retained_log_bytes"]
    if not source["is_live"]:
        yield f"The source {name} has no live reader, so its slot retains the server's log."
    for failure in source["failures"]:
        yield f"The source {name} is failing: {failure}"
    if retained and retained > source["max_retained_log_bytes"] / 2:
        yield (
            f"The slot of {name} retains {describe_size(retained)} of the server's log, over half "
            "of max_retained_log. A table may be stuck, or a transaction has been open for long."
        )


def table_problems(table: dict[str, Any]) -> Iterator[str]:
    name = table["name"]
    for failure in table["failures"]:
        yield f"{name} is failing: {failure}"
    if count := table["rejected_files"]:
        files = counted(count, "rejected file")
        yield f"{name} has {files} in its folders; 'headrace files' says why."
    if columns := table["missing_columns"]:
        lacked = ", ".join(map(repr, columns))
        yield f"{name} has loaded a file that lacked {lacked}, and left nulls there."
    for topic in table["topics"]:
        if (kept := topic["tombstone_retention_seconds"]) and topic["lag_seconds"] > kept / 2:
            yield (
                f"{name} is {topic['lag_seconds']:,.0f} s behind the compacted topic "
                f"{topic['topic']}, and misses deletes once it is {kept:,.0f} s behind."
            )
    if seconds := table["unlisted_seconds"]:
        yield f"{name} is {seconds:,.0f} s overdue for a look at its folders, so files may wait."
    elif (seconds := table["lag_seconds"]) > LAG_SECONDS_MAX:
        yield f"{name} is {seconds:,.0f} s behind its input."
