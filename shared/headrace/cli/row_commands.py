"""The commands that write and read rows. Each imports its work only when it runs."""

from typing import Any

import click

from headrace.cli.flags import groups_flag, json_flag, redis_flag, state_dir_flag, table_flags
from headrace.declaration import Declaration
from headrace.errors import InvalidUsage
from headrace.service.supervision.stopping import StopRequest


@click.command()
@click.argument("landing", metavar="LANDING...", nargs=-1, required=True)
@click.argument("table")
@table_flags
@click.option(
    "--glob",
    metavar="PATTERN",
    help="Load only matching files, such as '*.csv' or '2026/**/*.csv'.",
)
@click.option(
    "--once", is_flag=True, help="Load what is in the folder or the topic now, then stop."
)
@groups_flag
@redis_flag
@state_dir_flag
@json_flag
def run(landing: tuple[str, ...], table: str, flags: Declaration, **keywords: Any) -> int:
    """Keep TABLE up to date from the files dropped in LANDING folders, or from Kafka topics.

    Starts Redis, Celery workers and beat, and loads each CSV, JSON, Parquet or Arrow file exactly
    once, oldest first. A topic is kafka://HOST:PORT/TOPIC. Runs until Ctrl-C. The flags that define
    the table are needed only the first time.

    \b
    Examples:
      headrace run landing lake/orders --key id --sequence updated_at
      headrace run kafka://localhost:9092/orders lake/orders --key id
    """
    stop = StopRequest()
    from headrace.cli.commands.cluster.run import run_service

    return run_service(landing, table, flags, stop, **keywords)


@click.command()
@click.argument("table")
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@table_flags
@click.option("--force", is_flag=True, help="Sync even if that deletes over half of the rows.")
@json_flag
def upsert(
    table: str, files: tuple[str, ...], flags: Declaration, force: bool, as_json: bool
) -> int:
    """Write files into TABLE, in the order given, without Redis.

    A row replaces the one that has its key. Bad rows are kept as rejects, and the rest are written.
    With --mode sync, the files together, or a folder with _SUCCESS, are the whole table. A FILE
    of - is standard input.

    \b
    Example:
      headrace upsert lake/orders monday.csv tuesday.parquet --key id
    """
    from headrace.cli.commands.upsert import upsert_files

    return upsert_files(table, files, flags, force=force, as_json=as_json)


@click.command()
@click.argument("table")
@click.option("--version", type=int, metavar="N", help="An earlier version.  [default: the latest]")
@click.option(
    "--output", type=click.Choice(["table", "jsonl", "csv"]), default="table", show_default=True
)
@click.option("--limit", type=click.IntRange(0), metavar="N", help="Print at most N rows.")
@click.option("--json", "as_json", is_flag=True, help="The same as --output jsonl.")
def cat(table: str, version: int | None, output: str, limit: int | None, as_json: bool) -> int:
    """Print the rows of TABLE, in no particular order.

    \b
    Example:
      headrace cat lake/orders --output jsonl > orders.jsonl
    """
    from headrace.cli.commands.show import print_rows

    return print_rows(table, version, "jsonl" if as_json else output, limit)


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("table")
@click.argument("key", metavar="KEY...", nargs=-1, required=True)
@json_flag
def get(table: str, key: tuple[str, ...], as_json: bool) -> int:
    """Print the row of TABLE that has a key.

    Give COLUMN=VALUE for each key column, or only the values, in the key's order. Exits with 1 if
    there is no such row.

    \b
    Example:
      headrace get lake/orders id=7
    """
    from headrace.cli.commands.show import print_row

    return print_row(table, key, as_json=as_json)


@click.command()
@click.argument("table")
@click.argument("path", required=False)
@click.option(
    "--reload",
    is_flag=True,
    help="Load PATH again. Without a sequence, its rows replace newer ones.",
)
@click.option(
    "--force",
    is_flag=True,
    help="Reload even an export that deletes over half of the rows, or rows that are summed.",
)
@json_flag
def files(table: str, path: str | None, reload: bool, force: bool, as_json: bool) -> int:
    """Say what happened to the files landed for TABLE, or to the one at PATH.

    Each is waiting, loaded, skipped or rejected. PATH may also be a subfolder.

    \b
    Example:
      headrace files lake/orders landing/monday.csv
    """
    from headrace.cli.commands.files import print_files, reload_files

    if reload:
        return reload_files(table, path, force=force, as_json=as_json)
    if force:
        raise InvalidUsage("--force goes with --reload; add that, or leave --force out.")
    return print_files(table, path, as_json=as_json)


@click.command()
@click.argument("table")
@click.option("--replay", is_flag=True, help="Write the rejected rows that fit the table now.")
@json_flag
def rejects(table: str, replay: bool, as_json: bool) -> int:
    """List the records and files that TABLE did not take, with the reason for each.

    After a fix to the table, --replay applies them. It never replaces a newer row.

    \b
    Example:
      headrace alter lake/orders --type zip=string
      headrace rejects lake/orders --replay
    """
    from headrace.cli.commands import rejects

    return (rejects.replay if replay else rejects.print_rejects)(table, as_json=as_json)


@click.command()
@click.argument("tables", metavar="TABLE...", nargs=-1, required=True)
@click.option(
    "--since",
    default="snapshot",
    metavar="snapshot|latest|VERSION",
    show_default=True,
    help="Begin with all rows, with the next change, or with a version's changes.",
)
@click.option("--follow", is_flag=True, help="Keep waiting for changes, until Ctrl-C.")
@click.option("--name", help="Store the position under this name, and carry on from it next time.")
@click.option("--drop", is_flag=True, help="Only delete the position that --name has stored.")
@click.option(
    "--output", type=click.Choice(["jsonl", "debezium"]), default="jsonl", show_default=True
)
@click.option(
    "--before-images/--no-before-images",
    default=True,
    help="Read the old rows, or only their keys.",
)
@click.option(
    "--memory-quota",
    default="256MiB",
    metavar="SIZE",
    show_default=True,
    help="The most that unprinted changes may take.",
)
@click.option(
    "--syncpoint-interval",
    default="1m",
    metavar="DURATION",
    show_default=True,
    help="How often all tables are brought to one moment.",
)
@click.option("--json", is_flag=True, expose_value=False, help="The output is JSON Lines anyway.")
def changes(tables: tuple[str, ...], drop: bool, **keywords: Any) -> int:
    """Print every change to one or more tables, in order, as JSON Lines.

    \b
    Example:
      headrace changes lake/orders --name search --follow | ./update-search
    """
    from headrace.cli.commands.changes import drop_subscription, print_changes

    return (
        drop_subscription(tables, keywords["name"]) if drop else print_changes(tables, **keywords)
    )


COMMANDS = [run, upsert, cat, get, files, rejects, changes]
