"""`headrace status`: a table's size, and how full each bucket is."""

import sys
from pathlib import Path
from typing import Any

from headrace.cli.commands.subscriptions import print_subscriptions
from headrace.cli.output import DONE, counted, describe_size, print_columns, say, say_json
from headrace.cli.tables import open_table
from headrace.service.running import fills_at, served_as
from headrace.table.core.subscriptions import subscription_status
from headrace.table.maintenance.upkeep import Upkeep

_BAR_WIDTH = 30


def print_status(table: str, redis_url: str | None, state_dir: str, *, as_json: bool) -> int:
    view = open_table(table)
    owed = Upkeep(view).owed()
    served = served_as(view, redis_url, Path(state_dir))
    fills = fills_at(*served).read_all() if served else {}
    buckets = []
    for bucket in view.layout.buckets():
        files = view.layout.files_of(bucket)
        rows = sum(file.live_rows for file in files)
        taken = (
            fills[bucket.shard_partition].counts.get(bucket.number, 0)
            if bucket.shard_partition in fills
            else 0
        )
        buckets.append(
            {
                "shard": bucket.shard_partition.shard,
                "partition": dict(bucket.shard_partition.partition),
                "bucket": bucket.number,
                "rows": rows,
                "counted": max(rows, taken),
                "masked": sum(file.masked_rows for file in files),
                "files": len(files),
            }
        )
    files = list(view.snapshot.files.values())
    report: dict[str, Any] = {
        "table": view.storage.location,
        "version": view.version,
        "key": view.definition.key,
        "rows": sum(file.live_rows for file in files),
        "files": len(files),
        "size": sum(file.size for file in files),
        "target_row_num": view.options.target_row_num,
        "is_served": served is not None,
        "due": {
            "compactions": len(owed.compactions),
            "checkpoint": owed.checkpoint,
            "vacuum": owed.vacuum,
        },
        "buckets": buckets,
        "subscriptions": subscription_status(view),
        "cluster": _cluster_status(*served) if served else None,
    }
    if as_json:
        say_json(report)
    else:
        _print_report(report)
        print_subscriptions({table: report["subscriptions"]})
        if report["cluster"]:
            from headrace.cli.commands.cluster_status import print_tables

            say("")
            print_tables([report["cluster"]])
    return DONE


def _cluster_status(url: str, name: str) -> object:
    from headrace.cli.commands.cluster_status import fetch_status

    return next((table for table in fetch_status(url)["tables"] if table["name"] == name), None)


def _print_report(report: dict[str, Any]) -> None:
    if report["version"] is None:
        say(f"{report['table']} has no rows yet.")
        return
    say(
        f"{report['table']}, version {report['version']}, keyed by {', '.join(report['key'])}: "
        f"{counted(report['rows'], 'row')} in {counted(report['files'], 'file')}, "
        f"{describe_size(report['size'])}."
    )
    marks = "█▒·" if (sys.stdout.encoding or "").lower().startswith("utf") else "#+."
    target = report["target_row_num"]

    def cells(bucket: dict[str, Any]) -> list[str]:
        live, taken = (
            min(_BAR_WIDTH, -(-bucket[n] * _BAR_WIDTH // target)) for n in ("rows", "counted")
        )
        return [
            ", ".join(
                f"{name}={'null' if text is None else text}"
                for name, text in bucket["partition"].items()
            )
            or "-",
            str(bucket["shard"]),
            str(bucket["bucket"]),
            marks[0] * live + marks[1] * (taken - live) + marks[2] * (_BAR_WIDTH - taken),
            f"{bucket['rows'] / target:.0%}",
            *(f"{bucket[name]:,}" for name in ("rows", "masked", "files")),
        ]

    header = ["partition", "shard", "bucket", f"fill, of {target:,}", "", "rows", "masked", "files"]
    say("")
    print_columns(header, map(cells, report["buckets"]))
    if any(bucket["counted"] > bucket["rows"] for bucket in report["buckets"]):
        say("")
        say(f"{marks[1]} is room that deletes have freed. The next refresh gives it to new keys.")
