"""The cluster's status as Prometheus metrics."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any, get_args

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from headrace.cluster.core.leases import ROLES
from headrace.cluster.rebalance.migration import MigrationState
from headrace.cluster.status import Status, StatusReader
from headrace.errors import ServiceError

_OF_TABLES = {
    "version": "The table's latest version.",
    "rows": "Its live rows.",
    "commit_age_seconds": "The time since its last commit.",
    "lag_seconds": "The age of the oldest push, file, change or message that it has yet to commit.",
    "unlisted_seconds": "How long a look at its landing folders is overdue.",
    "records_per_second": "The records that it has lately taken from its sources.",
    "rejected_files": "The files in its landing folders that were rejected whole.",
    "backlog_pushes": "Pushes that are accepted and not committed.",
    "backlog_bytes": "Their size.",
    "backlog_files": "Landed files that are logged and not loaded.",
    "rejects": "The rejects that it keeps.",
    "moves_planned": "Its moves in the running or last migration.",
    "moves_completed": "Those that are done.",
}
_OF_SOURCES: dict[str, tuple[str, Callable[[Status], Any]]] = {
    "up": ("Whether a reader holds its lease.", itemgetter("is_live")),
    "retained_log_bytes": ("The log that its slot retains.", itemgetter("retained_log_bytes")),
    "max_retained_log_bytes": ("The bound on that.", itemgetter("max_retained_log_bytes")),
    "failures": ("Errors that its reader is meeting.", lambda source: len(source["failures"])),
    "tables_left_out": ("Tables that cannot be mirrored.", lambda source: len(source["left_out"])),
    "tables_copying": (
        "Tables that are being copied, or wait for that.",
        lambda source: sum(table["state"] != "following" for table in source["tables"]),
    ),
}
_OF_TOPICS = {
    "lag_seconds": "The age of the oldest message that the table may lack.",
    "tombstone_retention_seconds": "For how long the topic keeps tombstones, if it is compacted.",
}
_OF_SUBSCRIPTIONS = {
    "lag_versions": "The table's versions that it has yet to acknowledge.",
    "lag_seconds": "The age of the oldest of them.",
    "quota_bytes": "Its memory quota, for all its tables.",
    "quota_used_bytes": "The part that is buffered, or delivered and not acknowledged.",
    "window_seconds": "Its scan window's interval.",
}


class ClusterCollector(Collector):
    """A Prometheus collector that reads the cluster's status from Redis at each scrape."""

    def __init__(self, reader: StatusReader) -> None:
        self._reader = reader

    def collect(self) -> Iterator[GaugeMetricFamily]:
        status = None
        with suppress(ServiceError):
            status = self._reader.read()
        yield _gauge("redis_up", "Whether Redis answered.", [], [(status is not None,)])
        if status is not None:
            yield from _gauges(status)


def _gauges(status: Status) -> Iterator[GaugeMetricFamily]:
    tables = status["tables"]
    for name, meaning in _OF_TABLES.items():
        yield _gauge(f"table_{name}", meaning, ["table"], [(t["name"], t[name]) for t in tables])
    for name, meaning in _OF_SUBSCRIPTIONS.items():
        each = [(s["name"], t["name"], s[name]) for t in tables for s in t["subscriptions"]]
        yield _gauge(f"subscription_{name}", meaning, ["subscription", "table"], each)
    yield from _source_gauges(status["sources"])
    yield from _topic_gauges(tables)
    failing = [(table["name"], len(table["failures"])) for table in tables]
    yield _gauge("table_failures", "Errors that its tasks are meeting.", ["table"], failing)
    lacked = [(table["name"], len(table["missing_columns"])) for table in tables]
    yield _gauge(
        "table_missing_columns", "Columns that its files lately lacked.", ["table"], lacked
    )
    yield _gauge("redis_writable", "Whether Redis takes writes.", [], [(status["redis_writable"],)])
    mistakes = [(len(status["mistakes"]),)]
    yield _gauge("config_mistakes", "Mistakes in headrace.toml.", [], mistakes)
    shards = [(t["name"], *pair) for t in tables for pair in Counter(t["routing"]).items()]
    yield _gauge("table_shards", "Its shards in each group.", ["table", "group"], shards)
    live = [(group["group"], group["is_live"]) for group in status["groups"]]
    yield _gauge("group_up", "Whether a worker holds the group's lease.", ["group"], live)
    roles = Counter(part["role"] for part in status["parts"])
    parts = [(role, roles[role]) for role in ROLES]
    yield _gauge("parts", "Live processes of each role.", ["role"], parts)
    states = [(state, state == status["migration"]["state"]) for state in get_args(MigrationState)]
    yield _gauge("migration", "1 for the state of the running or last one.", ["state"], states)


def _source_gauges(sources: list[Status]) -> Iterator[GaugeMetricFamily]:
    for name, (meaning, read) in _OF_SOURCES.items():
        yield _gauge(f"source_{name}", meaning, ["source"], [(s["name"], read(s)) for s in sources])


def _topic_gauges(tables: list[Status]) -> Iterator[GaugeMetricFamily]:
    topics = [(table["name"], topic) for table in tables for topic in table["topics"]]
    for name, meaning in _OF_TOPICS.items():
        each = [(table, topic["topic"], topic[name]) for table, topic in topics]
        yield _gauge(f"topic_{name}", meaning, ["table", "topic"], each)
    lags = [
        (table, topic["topic"], partition["partition"], partition["lag_messages"])
        for table, topic in topics
        for partition in topic["partitions"]
    ]
    meaning = "The offsets of a partition that the table has yet to commit."
    yield _gauge("topic_lag_messages", meaning, ["table", "topic", "partition"], lags)


def _gauge(
    name: str, meaning: str, labels: list[str], samples: Sequence[tuple[Any, ...]]
) -> GaugeMetricFamily:
    """Each sample is its labels' values, and then its own."""
    gauge = GaugeMetricFamily(f"headrace_{name}", meaning, labels=labels)
    for *values, number in samples:
        if number is not None:
            gauge.add_metric(list(map(str, values)), float(number))
    return gauge
