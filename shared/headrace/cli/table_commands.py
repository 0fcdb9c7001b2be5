"""The commands that look after a table. Each imports its work only when it runs."""

from typing import Any

import click

from headrace.cli.flags import (
    columns_flag,
    drop_column_flag,
    json_flag,
    redis_flag,
    rename_column_flag,
    set_flag,
    shaping_flags,
    state_dir_flag,
    type_flag,
    vectors_flag,
)


@click.command()
@click.argument("table")
@click.option("--full", is_flag=True, help="Rewrite large files too, until no row is masked.")
@json_flag
def compact(table: str, full: bool, as_json: bool) -> int:
    """Fold the small files of TABLE now, and checkpoint its log.

    Writers do this by themselves when it pays. It is safe while they run.
    """
    from headrace.cli.commands.maintain import compact_table

    return compact_table(table, full=full, as_json=as_json)


@click.command()
@click.argument("table")
@redis_flag
@state_dir_flag
@json_flag
def refresh(table: str, redis_url: str | None, state_dir: str, as_json: bool) -> int:
    """Recount the buckets of TABLE in the running service.

    New keys then reuse the room that deletes have freed. This ignores min_refresh_interval.
    """
    from headrace.cli.commands.maintain import refresh_table

    return refresh_table(table, redis_url, state_dir, as_json=as_json)


@click.command()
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
    from headrace.cli.commands.maintain import vacuum_table

    return vacuum_table(table, retention, dry_run=dry_run, force=force, as_json=as_json)


@click.command()
@click.argument("table")
@click.option("--repair", is_flag=True, help="Rebuild the key index and the fill counts.")
@click.option("--source", is_flag=True, help="Also compare a mirrored table with its source.")
@redis_flag
@state_dir_flag
@json_flag
def verify(table: str, redis_url: str | None, state_dir: str, **keywords: bool) -> int:
    """Check the files, vectors, keys, index and fill counts of TABLE.

    Reads the whole table. Exits with 1 if it finds a problem.
    """
    from headrace.cli.commands.maintain import verify_table

    return verify_table(table, redis_url, state_dir, **keywords)


@click.command()
@click.argument("table")
@type_flag
@rename_column_flag
@drop_column_flag
@set_flag
@click.option("--dry-run", is_flag=True, help="Only say what would change.")
@json_flag
@shaping_flags
def alter(table: str, **keywords: Any) -> int:
    """Add, retype, rename or drop a column, or change an option or the shaping of TABLE.

    A new type rewrites the whole table, and is refused if a value would not fit. A rename or a drop
    rewrites it too, unless it has column_mapping; input may still have the old names. A shaping
    flag replaces that whole step for later input, and an empty value ends it.

    \b
    Example:
      headrace alter lake/orders --type amount=double
      headrace alter lake/orders --rename-column amount=total --drop-column note
      headrace alter lake/orders --drop ssn,phone --where ''
    """
    from headrace.cli.commands.alter import alter_table

    return alter_table(table, **keywords)


@click.command()
@click.argument("table")
@columns_flag("--key", "The columns that identify a row. Required.")
@columns_flag("--sequence", "The columns that say which of two rows is newer.")
@click.option("--shards", type=int, default=1, metavar="N", help="Slices of the keys.")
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
    from headrace.cli.commands.adopt import adopt_table

    return adopt_table(table, **keywords)


@click.command()
@click.argument("table")
@json_flag
def repair(table: str, as_json: bool) -> int:
    """Move the duplicate and null keys that another program has written to the rejects.

    Each key keeps its row with the highest sequence, or else the one in the newest file.
    """
    from headrace.cli.commands.adopt import repair_table

    return repair_table(table, as_json=as_json)


COMMANDS = [compact, refresh, vacuum, verify, alter, adopt, repair]
