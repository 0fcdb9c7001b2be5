"""`headrace alter`: change a table's columns, shaping and options."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict

from headrace.cli.output import DONE, counted, describe_size, note, say, say_json, show_status
from headrace.cli.summary import unknown_columns
from headrace.cli.tables import open_table
from headrace.declaration import DeclaredShaping
from headrace.delta.schema import type_name
from headrace.errors import InvalidUsage
from headrace.options import parse_options
from headrace.table.admin.altering import alter, parse_types
from headrace.table.admin.columns.checking import parse_column_change
from headrace.table.admin.columns.renaming import AlterResult
from headrace.table.admin.shaping import changed_steps, describe_changes, with_steps


def alter_table(
    table: str,
    types: Mapping[str, str],
    options: Mapping[str, str],
    shaping: DeclaredShaping,
    *,
    rename_column: Mapping[str, str] | None,
    drop_column: Sequence[str],
    dry_run: bool,
    as_json: bool,
) -> int:
    columns = parse_column_change(rename_column, drop_column)
    if not (types or options or columns) and shaping == DeclaredShaping():
        raise InvalidUsage(
            "Say what to change, with --type COLUMN=TYPE or --set OPTION=VALUE, or with a flag "
            "such as --rename-column or --derive."
        )
    if "shards" in options:
        raise InvalidUsage(
            f"shards is not an option; run: headrace reshard TABLE --shards {options['shards']}"
        )
    kinds, parsed = parse_types(types), parse_options(options)
    view = open_table(table)
    view.catch_up()
    before, added = view.definition.shaping, unknown_columns(view, kinds)
    try:
        result = alter(view, kinds, parsed, shaping, columns, dry_run=dry_run, on_progress=_show)
    finally:
        show_status("")
    after = with_steps(before, shaping)
    if as_json:
        say_json(
            {
                "version": view.version,
                "types": {n: type_name(k) for n, k in kinds.items()},
                "options": parsed,
            }
            | {step: getattr(after, step) for step in changed_steps(before, after)}
            | (asdict(result) if columns else {})
            | ({"dry_run": True} if dry_run else {})
        )
        return DONE
    for name, kind in kinds.items():
        if name in added:
            say(f"{'Would add' if dry_run else 'Added'} the column {name}, as {type_name(kind)}.")
        else:
            say(f"Column {name} {'would be' if dry_run else 'is now'} {type_name(kind)}.")
    for change in describe_changes(before, after):
        say(f"{'Would change' if dry_run else 'Changed'} {change}, for later input.")
    if shaping != DeclaredShaping() and not changed_steps(before, after):
        say("The table shapes its input in that way already.")
    if options:
        say(f"{'Would set' if dry_run else 'Set'} {', '.join(options)}.")
    if columns:
        _say_columns(result, dry_run=dry_run)
    for notice in result.notices:
        note(notice)
    return DONE


def _show(done: int, files: int) -> None:
    show_status(f"Rewriting files: {done:,} of {files:,}.")


def _say_columns(result: AlterResult, *, dry_run: bool) -> None:
    if not (result.renamed or result.dropped):
        say("The table has those columns already.")
        return
    for old, new in result.renamed.items():
        say(f"{'Would rename' if dry_run else 'Renamed'} {old} to {new}.")
    for name in result.dropped:
        say(f"{'Would drop' if dry_run else 'Dropped'} {name}, with its values.")
    files = f"{counted(result.files_rewritten, 'file')} ({describe_size(result.bytes_rewritten)})"
    files = files if result.files_rewritten else "no file"
    say(f"{'Would rewrite' if dry_run else 'Rewrote'} {files}.")
