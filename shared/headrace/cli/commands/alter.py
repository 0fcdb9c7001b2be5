"""`headrace alter`: change a table's column types, shaping and options."""

from collections.abc import Mapping

from headrace.cli.output import DONE, say, say_json
from headrace.cli.tables import open_table
from headrace.declaration import DeclaredShaping
from headrace.delta.schema import type_name
from headrace.errors import InvalidUsage
from headrace.options import parse_options
from headrace.table.admin.altering import alter, parse_types
from headrace.table.admin.shaping import changed_steps, describe_changes


def alter_table(
    table: str,
    types: Mapping[str, str],
    options: Mapping[str, str],
    shaping: DeclaredShaping,
    *,
    as_json: bool,
) -> int:
    if not types and not options and shaping == DeclaredShaping():
        raise InvalidUsage(
            "Say what to change, with --type COLUMN=TYPE or --set OPTION=VALUE, or with a flag "
            "such as --derive."
        )
    kinds, parsed = parse_types(types), parse_options(options)
    view = open_table(table)
    view.catch_up()
    before = view.definition.shaping
    alter(view, kinds, parsed, shaping)
    after = view.definition.shaping
    if as_json:
        say_json(
            {
                "version": view.version,
                "types": {n: type_name(k) for n, k in kinds.items()},
                "options": parsed,
            }
            | {step: getattr(after, step) for step in changed_steps(before, after)}
        )
        return DONE
    for name, kind in kinds.items():
        say(f"Column {name} is now {type_name(kind)}.")
    for change in describe_changes(before, after):
        say(f"Changed {change}, for later input.")
    if shaping != DeclaredShaping() and not changed_steps(before, after):
        say("The table shapes its input in that way already.")
    if options:
        say(f"Set {', '.join(options)}.")
    return DONE
