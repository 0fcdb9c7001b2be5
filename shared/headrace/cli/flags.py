"""The flags that several commands share. This module is light, so that `--help` is quick."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from headrace.cluster.core.settings import (
    DEFAULT_STATE_DIR,
    GROUPS_MAX,
    REDIS_VARIABLE,
    STATE_DIR_VARIABLE,
)
from headrace.declaration import FORMATS, Declaration, remembered_options

Command = Callable[..., int]


def _columns(
    context: click.Context, flag: click.Parameter, given: tuple[str, ...]
) -> list[str] | None:
    names = [name.strip() for listed in given for name in listed.split(",")]
    if not all(names):
        raise click.BadParameter("give column names, separated by commas.")
    return names or None


def _pairs(context: click.Context, flag: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    for pair in given:
        if "=" not in pair:
            raise click.BadParameter(f"{pair!r} is not of the form {flag.metavar}.")
    split = str.rpartition if flag.name == "types" else str.partition
    return {name.strip(): value for name, _, value in (split(pair, "=") for pair in given)}


def columns_flag(name: str, meaning: str) -> Callable[[Command], Command]:
    return click.option(name, metavar="A,B", multiple=True, callback=_columns, help=meaning)


type_flag = click.option(
    "--type",
    "types",
    metavar="COLUMN=TYPE",
    multiple=True,
    callback=_pairs,
    help="Declare a column's type, such as zip=string or 'price=decimal(10,2)'. Repeatable.",
)
set_flag = click.option(
    "--set",
    "options",
    metavar="OPTION=VALUE",
    multiple=True,
    callback=_pairs,
    help="Set an option, such as target_row_num=500000. Repeatable.",
)
vectors_flag = click.option(
    "--deletion-vectors/--no-deletion-vectors",
    default=None,
    help="Without them, a write rewrites the files that hold its keys, and old readers work.",
)

_TABLE_FLAGS = [
    columns_flag("--key", "The columns that identify a row. Needed to create the table."),
    columns_flag(
        "--sequence", "The columns that say which of two rows is newer, such as updated_at."
    ),
    columns_flag("--partition-by", "The columns to partition the table by."),
    click.option("--shards", type=int, metavar="N", help="Fixed slices of the keys.  [default: 1]"),
    vectors_flag,
    type_flag,
    click.option(
        "--format",
        type=click.Choice(FORMATS),
        default="auto",
        help="The files' format.  [default: by name, then by content]",
    ),
    click.option(
        "--delete-when", metavar="COLUMN=VALUE", help="Treat rows with this value as deletes."
    ),
    set_flag,
]


def table_flags(command: Command) -> Command:
    """Add the flags that define a table, and pass them on as one argument, `flags`."""

    @wraps(command)
    def with_flags(**given: Any) -> int:
        given["options"] |= remembered_options(given["format"], given.pop("delete_when"))
        flags = Declaration(**{name: given.pop(name) for name in Declaration.__dataclass_fields__})
        return command(flags=flags, **given)

    decorated: Command = with_flags
    for flag in reversed(_TABLE_FLAGS):
        decorated = flag(decorated)
    return decorated


json_flag = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
redis_flag = click.option(
    "--redis",
    "redis_url",
    metavar="URL",
    envvar=REDIS_VARIABLE,
    show_envvar=True,
    help="The service's Redis, instead of an embedded one.",
)
state_dir_flag = click.option(
    "--state-dir",
    metavar="DIR",
    default=DEFAULT_STATE_DIR,
    envvar=STATE_DIR_VARIABLE,
    show_default=True,
    help="The service's folder: its embedded Redis, key index and logs.",
)


def group_count_flag(meaning: str) -> Callable[[Command], Command]:
    return click.option("--groups", type=click.IntRange(1, GROUPS_MAX), metavar="N", help=meaning)


groups_flag = group_count_flag(
    "Keep N group workers alive. A new table's shards are spread over them.  [default: 1]"
)
