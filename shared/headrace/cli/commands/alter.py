"""`headrace alter`: change a table's column types and options."""

from collections.abc import Mapping

from headrace.cli.output import DONE, say, say_json
from headrace.cli.tables import open_table
from headrace.delta.schema import type_name
from headrace.errors import InvalidUsage
from headrace.options import parse_options
from headrace.table.admin.altering import alter, parse_types


def alter_table(
    table: str, types: Mapping[str, str], options: Mapping[str, str], *, as_json: bool
) -> int:
    if not types and not options:
        raise InvalidUsage("Say what to change, with --type COLUMN=TYPE or --set OPTION=VALUE.")
    kinds, parsed = parse_types(types), parse_options(options)
    view = open_table(table)
    alter(view, kinds, parsed)
    if as_json:
        say_json(
            {
                "version": view.version,
                "types": {n: type_name(k) for n, k in kinds.items()},
                "options": parsed,
            }
        )
        return DONE
    for name, kind in kinds.items():
        say(f"Column {name} is now {type_name(kind)}.")
    if options:
        say(f"Set {', '.join(options)}.")
    return DONE
