"""The commands and their help. Each imports its work only when it runs."""

import os
import sys

import click

from headrace.cli.flags import TableFlags, json_flag, redis_flag, state_dir_flag, table_flags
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
@click.argument("landing")
@click.argument("table")
@table_flags
@click.option("--once", is_flag=True, help="Load what is in the folder now, then stop.")
@redis_flag
@state_dir_flag
@json_flag
def run(
    landing: str,
    table: str,
    flags: TableFlags,
    once: bool,
    redis_url: str | None,
    state_dir: str,
    as_json: bool,
) -> int:
    """Keep TABLE up to date from the files dropped in the folder LANDING.

    Starts Redis, Celery workers and beat, and loads each CSV, JSON Lines or Parquet file exactly
    once, oldest first. Runs until Ctrl-C. The flags that define the table are needed only the
    first time.

    \b
    Example:
      headrace run landing lake/orders --key id --sequence updated_at
    """
    from headrace.cli.service import StopRequest

    stop = StopRequest()
    from headrace.cli.run import run_service

    return run_service(
        landing,
        table,
        flags,
        stop,
        once=once,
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
      headrace cat lake/orders --output csv > orders.csv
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
@json_flag
def rejects(table: str, as_json: bool) -> int:
    """List the records and files that TABLE did not take, with the reason for each."""
    from headrace.cli.show import print_rejects

    return print_rejects(table, as_json=as_json)


def main() -> None:
    try:
        status = headrace.main(prog_name="headrace", standalone_mode=False)
        sys.stdout.flush()
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message(), err=True)
        status = WRONG_USAGE
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "headrace"
        note(f"headrace: {' '.join(error.format_message().split())} (See '{command} --help'.)")
        status = WRONG_USAGE
    except HeadraceError as error:
        note(f"headrace: {error}")
        status = WRONG_USAGE if isinstance(error, InvalidUsage) else FAILED
    except click.Abort:
        note("headrace: Interrupted.")
        status = FAILED
    except OSError as error:
        if not isinstance(error, BrokenPipeError):
            note(f"headrace: {error}")
        # Python flushes standard output again as it exits, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = FAILED
    sys.exit(status)
