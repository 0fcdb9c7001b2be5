"""The commands that look back, undo and take out. Each imports its work only when it runs."""

from typing import Any

import click

from headrace.cli.flags import json_flag, redis_flag, state_dir_flag

# A key's value may be a negative number.
_TAKES_VALUES = {"ignore_unknown_options": True}
_dry_run_flag = click.option("--dry-run", is_flag=True, help="Only say what it would do.")


@click.command(context_settings=_TAKES_VALUES)
@click.argument("table")
@click.argument("key", metavar="[COLUMN=VALUE]...", nargs=-1)
@click.option("--limit", type=click.IntRange(0), metavar="N", help="Print only the newest N.")
@json_flag
def history(table: str, key: tuple[str, ...], limit: int | None, as_json: bool) -> int:
    """List the commits of TABLE with their sources and counts, or the changes of one row.

    \b
    Examples:
      headrace history lake/orders --limit 10
      headrace history lake/orders id=7
    """
    from headrace.cli.commands.history import print_history

    return print_history(table, key, limit, as_json=as_json)


@click.command()
@click.argument("table")
@click.option("--version", type=int, metavar="N", help="The version to go back to.")
@click.option("--timestamp", metavar="TIME", help="Or a time, in UTC unless it has a zone.")
@_dry_run_flag
@json_flag
def restore(table: str, **keywords: Any) -> int:
    """Return the rows of TABLE to an earlier version, in a new commit.

    Sources keep their positions, so no file loads again. The columns stay as they are.

    \b
    Example:
      headrace restore lake/orders --version 41 --dry-run
    """
    from headrace.cli.commands.history import restore_table

    return restore_table(table, **keywords)


@click.command(context_settings=_TAKES_VALUES)
@click.argument("table")
@click.argument("values", metavar="[COLUMN=VALUE]...", nargs=-1)
@click.option("--where", metavar="SQL", help="Delete the rows that meet this condition.")
@_dry_run_flag
@json_flag
def delete(table: str, **keywords: Any) -> int:
    """Delete the row of TABLE that has a key, or the rows that meet a condition.

    Each delete has its row's own sequence, unless you give the sequence's columns too. Earlier
    versions keep the rows; to remove those as well, use erase.

    \b
    Examples:
      headrace delete lake/orders id=7
      headrace delete lake/orders --where "status = 'test'"
    """
    from headrace.cli.commands.deleting import delete_rows

    return delete_rows(table, **keywords)


@click.command(context_settings=_TAKES_VALUES)
@click.argument("table")
@click.argument("key", metavar="[COLUMN=VALUE]...", nargs=-1)
@click.option("--keys", "file", metavar="FILE", help="A file that has the key's columns.")
@click.option("--readmit", is_flag=True, help="Instead, let the keys have rows again.")
@click.option("--yes", is_flag=True, help="Do not ask first, as it does on a terminal.")
@_dry_run_flag
@redis_flag
@state_dir_flag
@json_flag
def erase(table: str, **keywords: Any) -> int:
    """Remove a key's values from every version of TABLE, its rejects, caches and Redis.

    It takes the history that had the row, and cannot be undone. Late records of the key are skipped
    from then on. After a crash, run it again.

    \b
    Example:
      headrace erase lake/customers id=7 --dry-run
    """
    from headrace.cli.commands.deleting import erase_keys

    return erase_keys(table, confirm=lambda: click.confirm("Erase?", err=True), **keywords)


COMMANDS = [history, restore, delete, erase]
