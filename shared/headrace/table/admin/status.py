"""A table's size, its buckets and its subscribers, from the log alone: no data file is read."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from headrace.delta.partitions import value_from_text
from headrace.table.buckets.fill_counts import FillStore
from headrace.table.core.layout import FOREIGN
from headrace.table.core.subscriptions import subscription_status
from headrace.table.core.view import TableView
from headrace.table.maintenance.upkeep import Upkeep


@dataclass(frozen=True, kw_only=True)
class Bucket:
    """Some of the keys of one shard in one partition, with the files that hold their rows."""

    shard: int
    """The shard's number, from 0."""
    partition: dict[str, Any]
    """The value of each partition column. It is empty if the table has none."""
    bucket: int
    """The bucket's number within its shard and partition."""
    rows: int
    """Its live rows, counted exactly."""
    files: int
    """The data files that hold its rows, which may hold other buckets' too."""


@dataclass(frozen=True, kw_only=True)
class SubscriptionStatus:
    """How far a named subscription is behind its table."""

    name: str
    """The name that was given to `subscribe`."""
    lag_versions: int
    """The versions that it has yet to acknowledge."""
    lag_seconds: float | None
    """The age of the first of those: 0 if there is none, and None if vacuum has taken it."""
    is_ahead: bool
    """It has read commits that the table, restored from a backup, no longer has."""


@dataclass(frozen=True, kw_only=True)
class TableStatus:
    """A table's size at its latest version, and who is following it."""

    path: str
    """The table's absolute path, or its URL."""
    key: tuple[str, ...]
    """The names of its key columns."""
    version: int | None
    """None while the table has no columns."""
    rows: int
    """Its live rows, counted exactly."""
    files: int
    """The data files that this version needs."""
    size: int
    """The size of those files, in bytes."""
    subscriptions: tuple[SubscriptionStatus, ...]
    """Its named subscriptions."""


def count_live_rows(view: TableView) -> int:
    return sum(file.live_rows for file in view.snapshot.files.values())


def list_buckets(view: TableView) -> list[Bucket]:
    """Return each bucket that has files at the view's version."""
    schema = view.snapshot.schema
    return [
        Bucket(
            shard=bucket["shard"],
            partition={
                name: value_from_text(text, schema.field(name).type).as_py()
                for name, text in bucket["partition"].items()
            },
            bucket=bucket["bucket"],
            rows=bucket["rows"],
            files=bucket["files"],
        )
        for bucket in _describe_buckets(view, None)
    ]


def table_status(view: TableView) -> TableStatus:
    """Describe the view's version."""
    size = _describe_size(view)
    return TableStatus(
        path=view.storage.location,
        key=tuple(view.definition.key),
        version=view.version,
        rows=size["rows"],
        files=size["files"],
        size=size["size"],
        subscriptions=tuple(
            SubscriptionStatus(
                name=found["name"],
                lag_versions=found["lag_versions"],
                lag_seconds=found["lag_seconds"],
                is_ahead=found["is_ahead"],
            )
            for found in subscription_status(view)
        ),
    )


def status_report(view: TableView, fills: FillStore | None) -> dict[str, Any]:
    """Describe the latest version in full, for JSON. `fills` is a running service's, if any."""
    owed = Upkeep(view).owed()
    return {
        "table": view.storage.location,
        "version": view.version,
        "key": view.definition.key,
        **_describe_size(view),
        "shards": view.definition.shards,
        "target_row_num": view.options.target_row_num,
        "is_served": fills is not None,
        "due": {
            "compactions": len(owed.compactions),
            "checkpoint": owed.checkpoint,
            "vacuum": owed.vacuum,
        },
        "buckets": _describe_buckets(view, fills),
        "subscriptions": subscription_status(view),
    }


def _describe_size(view: TableView) -> Mapping[str, int]:
    files = view.snapshot.files.values()
    return {"rows": count_live_rows(view), "files": len(files), "size": sum(f.size for f in files)}


def _describe_buckets(view: TableView, fills: FillStore | None) -> list[dict[str, Any]]:
    counted = {} if fills is None else fills.read_all()
    since = view.definition.sharding.after_version
    counted = {each: fill for each, fill in counted.items() if fill.version > since}
    described = []
    for each in dict.fromkeys(bucket.shard_partition for bucket in view.layout.buckets()):
        parts = sorted(view.layout.parts(each)) if each.shard != FOREIGN else []
        fill = counted.get(each)
        for number, alike in groupby(parts, lambda part: part.number):
            own = list(alike)
            rows = sum(part.live_rows for part in own)
            described.append(
                {
                    "shard": each.shard,
                    "partition": dict(each.partition),
                    "bucket": number,
                    "rows": rows,
                    "counted": rows if fill is None else max(rows, fill.counts.get(number, 0)),
                    "masked": sum(part.masked_rows for part in own),
                    "files": len(own),
                }
            )
    return described
