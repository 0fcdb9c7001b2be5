"""The commands and their help. Each imports its work only when it runs."""

import io
import os
import sys
from typing import Any

import click

from headrace.cli import cluster_commands
from headrace.cli.flags import (
    TableFlags,
    columns_flag,
    groups_flag,
    json_flag,
    redis_flag,
    set_flag,
    state_dir_flag,
    table_flags,
    type_flag,
    vectors_flag,
)
from headrace.cli.output import FAILED, WRONG_USAGE, note
from headrace.errors import HeadraceError, InvalidUsage


@click.group(
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Exit status: 0 done, 1 failed, 2 wrong usage, 3 done with rejects.",
)
@click.version_option(package_name="headrace", message="headrace %(version)s")
def headrace() -> None:
    """Keep Delta Lake tables up to date by primary key.

    \b
    Start with:
      headrace run landing lake/orders --key id --once
      headrace cat lake/orders
    """


@headrace.command()
@click.argument("landing", metavar="LANDING...", nargs=-1, required=True)
@click.argument("table")
@table_flags
@click.option(
    "--glob",
    metavar="PATTERN",
    help="Load only matching files, such as '*.csv' or '2026/**/*.csv'.",
)
@click.option("--once", is_flag=True, help="Load what is in the folder now, then stop.")
@groups_flag
@redis_flag
@state_dir_flag
@json_flag
def run(
    landing: tuple[str, ...],
    table: str,
    flags: TableFlags,
    glob: str | None,
    once: bool,
    groups: int | None,
    redis_url: str | None,
    state_dir: str,
    as_json: bool,
) -> int:
    """Keep TABLE up to date from the files dropped in one or more LANDING folders.

    Starts Redis, Celery workers and beat, and loads each CSV, JSON, Parquet or Arrow file exactly
    once, oldest first. Runs until Ctrl-C. The flags that define the table are needed only the
    first time.

    \b
    Example:
      headrace run landing lake/orders --key id --sequence updated_at
    """
    from headrace.cli.stopping import StopRequest

    stop = StopRequest()
    from headrace.cli.run import run_service

    return run_service(
        landing,
        table,
        flags,
        stop,
        glob=glob,
        once=once,
        groups=groups,
        redis_url=redis_url,
        state_dir=state_dir,
        as_json=as_json,
    )


@headrace.command()
@click.argument("table")
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@table_flags
@json_flag
def upsert(table: str, files: tuple[str, ...], flags: TableFlags, as_json: bool) -> int:
    """Write files into TABLE, in the order given, without Redis.

    A row replaces the one that has its key. Bad rows are kept as rejects, and the rest are written.

    \b
    Example:
      headrace upsert lake/orders monday.csv tuesday.parquet --key id
    """
    from headrace.cli.upsert import upsert_files

    return upsert_files(table, files, flags, as_json=as_json)


@headrace.command()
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
    from headrace.cli.show import print_rows

    return print_rows(table, version, "jsonl" if as_json else output, limit)


@headrace.command(context_settings={"ignore_unknown_options": True})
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
    from headrace.cli.show import print_row

    return print_row(table, key, as_json=as_json)


@headrace.command()
@click.argument("table")
@click.argument("path", required=False)
@click.option(
    "--reload",
    is_flag=True,
    help="Load PATH again. Without a sequence, its rows replace newer ones.",
)
@json_flag
def files(table: str, path: str | None, reload: bool, as_json: bool) -> int:
    """Say what happened to the files landed for TABLE, or to the one at PATH.

    Each is waiting, loaded, skipped or rejected. PATH may also be a subfolder.

    \b
    Example:
      headrace files lake/orders landing/monday.csv
    """
    from headrace.cli.files import print_files, reload_files

    return (reload_files if reload else print_files)(table, path, as_json=as_json)


@headrace.command()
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
    from headrace.cli import rejects

    return (rejects.replay if replay else rejects.print_rejects)(table, as_json=as_json)


@headrace.command()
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
@click.option("--memory-quota", default="256MiB", metavar="SIZE", show_default=True)
@click.option("--syncpoint-interval", default="1m", metavar="DURATION", show_default=True)
@click.option("--json", is_flag=True, expose_value=False, help="The output is JSON Lines anyway.")
def changes(tables: tuple[str, ...], drop: bool, **keywords: Any) -> int:
    """Print every change to one or more tables, in order, as JSON Lines.

    \b
    Example:
      headrace changes lake/orders --name search --follow | ./update-search
    """
    from headrace.cli.changes import drop_subscription, print_changes

    return (
        drop_subscription(tables, keywords["name"]) if drop else print_changes(tables, **keywords)
    )


@headrace.command()
@click.argument("table")
@click.option("--full", is_flag=True, help="Rewrite large files too, until no row is masked.")
@json_flag
def compact(table: str, full: bool, as_json: bool) -> int:
    """Fold the small files of TABLE now, and checkpoint its log.

    Writers do this by themselves when it pays. It is safe while they run.
    """
    from headrace.cli.maintain import compact_table

    return compact_table(table, full=full, as_json=as_json)


@headrace.command()
@click.argument("table")
@redis_flag
@state_dir_flag
@json_flag
def refresh(table: str, redis_url: str | None, state_dir: str, as_json: bool) -> int:
    """Recount the buckets of TABLE in the running service.

    New keys then reuse the room that deletes have freed. This ignores min_refresh_interval.
    """
    from headrace.cli.maintain import refresh_table

    return refresh_table(table, redis_url, state_dir, as_json=as_json)


@headrace.command()
@click.argument("table")
@click.option(
    "--retention",
    metavar="DURATION",
    help="Keep the versions of this long, such as 2d.  [default: the table's history_retention]",
)
@click.option("--dry-run", is_flag=True, help="Only list what would be deleted.")
@click.option("--force", is_flag=True, help="Allow a retention of under an hour.")
@json_flag
def vacuum(table: str, retention: str | None, dry_run: bool, force: bool, as_json: bool) -> int:
    """Delete the files that no retained version of TABLE needs.

    Writers do this by themselves every hour. It is safe while they run.
    """
    from headrace.cli.maintain import vacuum_table

    return vacuum_table(table, retention, dry_run=dry_run, force=force, as_json=as_json)


@headrace.command()
@click.argument("table")
@click.option("--repair", is_flag=True, help="Rebuild the key index and the fill counts.")
@redis_flag
@state_dir_flag
@json_flag
def verify(table: str, repair: bool, redis_url: str | None, state_dir: str, as_json: bool) -> int:
    """Check the files, vectors, keys, index and fill counts of TABLE.

    Reads the whole table. Exits with 1 if it finds a problem.
    """
    from headrace.cli.maintain import verify_table

    return verify_table(table, redis_url, state_dir, repair=repair, as_json=as_json)


@headrace.command()
@click.argument("table")
@type_flag
@set_flag
@json_flag
def alter(table: str, types: dict[str, str], options: dict[str, str], as_json: bool) -> int:
    """Change a column's type, add a column, or change an option of TABLE.

    A new type rewrites the whole table, and is refused if a value would not fit.

    \b
    Example:
      headrace alter lake/orders --type amount=double
    """
    from headrace.cli.alter import alter_table

    return alter_table(table, types, options, as_json=as_json)


@headrace.command()
@click.argument("table")
@columns_flag("--key", "The columns that identify a row. Required.")
@columns_flag("--sequence", "The columns that say which of two rows is newer.")
@click.option("--shards", type=int, default=1, metavar="N", help="Fixed slices of the keys.")
@vectors_flag
@click.option("--repair", is_flag=True, help="Move duplicate and null keys to the rejects.")
@set_flag
@json_flag
def adopt(table: str, **keywords: Any) -> int:
    """Take over the existing Delta table TABLE in place, rewriting no data.

    Its protocol is kept, unless you give --deletion-vectors, which make updates far cheaper.

    \b
    Example:
      headrace adopt s3://lake/orders --key id --deletion-vectors
    """
    from headrace.cli.adopt import adopt_table

    return adopt_table(table, **keywords)


@headrace.command()
@click.argument("table")
@json_flag
def repair(table: str, as_json: bool) -> int:
    """Move the duplicate and null keys that another program has written to the rejects.

    Each key keeps its row with the highest sequence, or else the one in the newest file.
    """
    from headrace.cli.adopt import repair_table

    return repair_table(table, as_json=as_json)


for command in cluster_commands.COMMANDS:
    headrace.add_command(command)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Data that is piped on is UTF-8. A terminal gets escapes for what it cannot show.
        sys.stdout.reconfigure(
            encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace"
        )
    try:
        exit_status = headrace.main(prog_name="headrace", standalone_mode=False)
        sys.stdout.flush()
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message(), err=True)
        exit_status = WRONG_USAGE
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "headrace"
        note(f"headrace: {' '.join(error.format_message().split())} (See '{command} --help'.)")
        exit_status = WRONG_USAGE
    except HeadraceError as error:
        note(f"headrace: {error}")
        exit_status = WRONG_USAGE if isinstance(error, InvalidUsage) else FAILED
    except click.Abort:
        note("headrace: Interrupted.")
        exit_status = FAILED
    except OSError as error:
        if not isinstance(error, BrokenPipeError):
            note(f"headrace: {error}")
        # Python flushes standard output again as it exits, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        exit_status = FAILED
    sys.exit(exit_status)
