"""`headrace status` without a table: how the running cluster is doing."""

import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from headrace.cli.commands.cluster.rebalance import describe_migration
from headrace.cli.commands.cluster.subscriptions import print_subscriptions
from headrace.cli.output import (
    DONE,
    FAILED,
    counted,
    describe_seconds,
    describe_size,
    note,
    print_columns,
    say,
    say_json,
)
from headrace.cluster.problems import cluster_problems, table_problems
from headrace.cluster.status import Status, migration_of
from headrace.cluster.status import fetch_status as fetch_status
from headrace.errors import ServiceError
from headrace.service.running import required_url
from headrace.service.supervision.stopping import StopRequest
from headrace.wording import describe_topic

_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def print_cluster(redis_url: str | None, state_dir: str, *, as_json: bool, checks: bool) -> int:
    status = fetch_status(required_url(redis_url, Path(state_dir)))
    outcome = FAILED if checks and status["problems"] else DONE
    if as_json:
        say_json(status)
        return outcome
    print_tables(status["tables"])
    print_subscriptions({table["name"]: table["subscriptions"] for table in status["tables"]})
    say("")
    for source in status["sources"]:
        _print_source(source)
    groups = (
        f"group {g['group']} is {'live' if g['is_live'] else 'DOWN'}" for g in status["groups"]
    )
    roles = Counter(part["role"] for part in status["parts"])
    others = (f"{roles[role] or 'NO'} {role}" for role in ("maintenance", "beat"))
    say(f"Writers: {', '.join(groups) or 'none'}.")
    more = "".join(
        f", {roles[role]} {role}" for role in ("flower", "feed", "reader") if roles[role]
    )
    say(f"Other parts: {', '.join(others)}, {roles['standby']} standby{more}.")
    if (migration := migration_of(status)).state != "idle":
        say(describe_migration(migration))
    for problem in cluster_problems(status):
        say(problem)
    return outcome


def print_tables(tables: list[Status]) -> None:
    header = ["table", "version", "rows", "last commit", "lag", "pushes", "files", "rejects"]
    print_columns([*header, "shards by group", "moves"], map(_cells, tables))
    for table in tables:
        for topic in table["topics"]:
            say(f"{table['name']}: {describe_topic(topic)}")
        for problem in table_problems(table):
            say(problem)


def _print_source(source: Status) -> None:
    name, retained = source["name"], source["retained_log_bytes"]
    if retained is not None:
        say(f"Source {name}: the slot {source['slot']} retains {describe_size(retained)} of log.")
    for table in (table for table in source["tables"] if table["state"] == "copying"):
        say(f"Copying {name}.{table['name']}: {table['copied_share']:.0%}.")
    if waiting := sum(table["state"] == "waiting" for table in source["tables"]):
        say(f"Waiting for a copy: {counted(waiting, 'table')} of {name}.")
    for table, reason in source["left_out"].items():
        say(f"{name}.{table} is left out. {reason}")


def keep_showing(show: Callable[[], int], *, as_json: bool) -> int:
    stop, has_shown = StopRequest(), False
    while not stop.is_set:
        if not as_json:
            print(_CLEAR_SCREEN if sys.stdout.isatty() else "\n" * has_shown, end="")
        try:
            show()
        except ServiceError as error:
            if not has_shown:
                raise
            note(str(error))
        has_shown = True
        sys.stdout.flush()
        time.sleep(1)
    return DONE


def _cells(table: Status) -> list[str]:
    def number(name: str) -> str:
        return "-" if table[name] is None else f"{table[name]:,}"

    age, size = table["commit_age_seconds"], table["backlog_bytes"]
    return [
        table["name"],
        number("version"),
        number("rows"),
        "-" if age is None else f"{describe_seconds(age)} ago",
        describe_seconds(table["lag_seconds"]),
        number("backlog_pushes") + (f" ({describe_size(size)})" if size else ""),
        number("backlog_files"),
        number("rejects"),
        " ".join(f"{group}:{n}" for group, n in sorted(Counter[int](table["routing"]).items())),
        f"{table['moves_completed']}/{table['moves_planned']}" if table["moves_planned"] else "-",
    ]
