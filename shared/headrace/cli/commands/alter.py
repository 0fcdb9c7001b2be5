"""`headrace alter`: change a table's column types and options."""

from collections.abc import Mapping

from headrace.cli.output import DONE, say, say_json
from headrace.cli.tables import open_table
from headrace.delta.schema import type_name
from headrace.errors import InvalidUsage
from headrace.inputs.fit.inference import parse_type
from headrace.options import parse_options
from headrace.table.admin.altering import set_options
from headrace.table.write.retyping import retype


def alter_table(
    table: str, types: Mapping[str, str], options: Mapping[str, str], *, as_json: bool
) -> int:
    if not types and not options:
        raise InvalidUsage("Say what to change, with --type COLUMN=TYPE or --set OPTION=VALUE.")
    kinds, parsed = {name: parse_type(kind) for name, kind in types.items()}, parse_options(options)
    view = open_table(table)
    view.catch_up()
    view.definition.with_options(parsed)  # A mistake in them must come before any change.
    for name, kind in kinds.items():
        retype(view, name, kind)
    set_options(view, parsed)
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
