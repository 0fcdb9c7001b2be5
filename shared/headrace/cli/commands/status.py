"""`headrace status`: a table's size, and how full each bucket is."""

import sys
from pathlib import Path
from typing import Any

from headrace.cli.commands.cluster.subscriptions import print_subscriptions
from headrace.cli.output import DONE, counted, describe_size, print_columns, say, say_json
from headrace.cli.tables import open_table
from headrace.service.running import fills_at, served_as
from headrace.table.admin.status import status_report

_BAR_WIDTH = 30


def print_status(table: str, redis_url: str | None, state_dir: str, *, as_json: bool) -> int:
    view = open_table(table)
    served = served_as(view, redis_url, Path(state_dir))
    report = status_report(view, fills_at(*served) if served else None)
    report["cluster"] = _cluster_status(*served) if served else None
    if as_json:
        say_json(report)
    else:
        _print_report(report)
        print_subscriptions({table: report["subscriptions"]})
        if report["cluster"]:
            from headrace.cli.commands.cluster.cluster_status import print_tables

            say("")
            print_tables([report["cluster"]])
    return DONE


def _cluster_status(url: str, name: str) -> object:
    from headrace.cluster.status import fetch_status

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
