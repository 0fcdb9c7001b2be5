"""The flags that several commands share. This module is light, so that `--help` is quick."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import wraps
from typing import Any

import click

from headrace.cluster.core.transport.settings import (
    DEFAULT_STATE_DIR,
    GROUPS_MAX,
    REDIS_VARIABLE,
    STATE_DIR_VARIABLE,
)
from headrace.declaration import (
    FORMATS,
    MODES,
    Declaration,
    DeclaredMerging,
    DeclaredShaping,
    remembered_options,
)

Command = Callable[..., int]

_ENDING = ("rename", "derive", "hash", "drop")  # For these steps, an empty value means none.


def _columns(
    context: click.Context, flag: click.Parameter, given: tuple[str, ...]
) -> list[str] | None:
    if given == ("",) and flag.name in _ENDING:
        return []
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


def _pairs_if_any(
    context: click.Context, flag: click.Parameter, given: tuple[str, ...]
) -> dict[str, str] | None:
    if given == ("",) and flag.name in _ENDING:
        return {}
    pairs = _pairs(context, flag, given)
    if len(pairs) < len(given):
        raise click.BadParameter("it names a column twice.")
    return {name: value.strip() for name, value in pairs.items()} or None


def _groups(
    context: click.Context, flag: click.Parameter, given: tuple[str, ...]
) -> dict[str, list[str]] | None:
    groups: dict[str, list[str]] = {}
    for pair in given:
        ((name, listed),) = _pairs(context, flag, (pair,)).items()
        groups.setdefault(name, []).extend(_columns(context, flag, (listed,)) or ())
    return groups or None


def _condition(context: click.Context, flag: click.Parameter, given: tuple[str, ...]) -> str | None:
    if given[1:]:
        raise click.BadParameter("give it once, and join the conditions with AND or OR.")
    return given[0] if given else None


def _pairs_flag(name: str, metavar: str, meaning: str) -> Callable[[Command], Command]:
    return click.option(
        name, metavar=metavar, multiple=True, callback=_pairs_if_any, help=f"{meaning} Repeatable."
    )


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
rename_column_flag = _pairs_flag("--rename-column", "OLD=NEW", "Rename a column of the table.")
drop_column_flag = click.option(
    "--drop-column",
    metavar="NAME",
    multiple=True,
    help="Take a column and its values out of the table. Repeatable.",
)
scd2_flag = click.option(
    "--scd2", is_flag=True, default=None, help="Keep every version of each row."
)
shards_flag = click.option(
    "--shards", type=int, metavar="N", help="Slices of the keys.  [default: 1]"
)
vectors_flag = click.option(
    "--deletion-vectors/--no-deletion-vectors",
    default=None,
    help="Without them, a write rewrites the files that hold its keys, and old readers work.",
)

_SHAPING_FLAGS = [
    _pairs_flag("--rename", "OLD=NEW", "Give a column of the input another name."),
    _pairs_flag("--derive", "NAME=SQL", "Compute a column, such as 'day=CAST(at AS DATE)'."),
    click.option(
        "--where",
        metavar="SQL",
        multiple=True,
        callback=_condition,
        help="Keep only the rows for which this holds.",
    ),
    columns_flag("--hash", "Store these columns as hashes, keyed by HEADRACE_HASH_KEY."),
    columns_flag("--drop", "Leave these columns out."),
]
_MERGING_FLAGS = [
    scd2_flag,
    columns_flag("--scd2-ignore", "The columns whose changes start no new version."),
    _pairs_flag(
        "--aggregate", "COLUMN=FUNCTION", "Merge a column by sum, min, max, first or last_non_null."
    ),
    click.option(
        "--sequence-group",
        "sequence_groups",
        metavar="SEQUENCE=A,B",
        multiple=True,
        callback=_groups,
        help="Have some columns follow a sequence of their own. Repeatable.",
    ),
]
_TABLE_FLAGS = [
    columns_flag("--key", "The columns that identify a row. Needed to create the table."),
    columns_flag(
        "--sequence", "The columns that say which of two rows is newer, such as updated_at."
    ),
    columns_flag("--partition-by", "The columns to partition the table by."),
    shards_flag,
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
    click.option(
        "--mode",
        type=click.Choice(MODES),
        help="Whether a file has whole rows, some columns, or the whole table.  [default: upsert]",
    ),
    *_SHAPING_FLAGS,
    *_MERGING_FLAGS,
    set_flag,
]


def _taken(kind: type[Any], given: dict[str, Any]) -> Any:
    return kind(**{each.name: given.pop(each.name) for each in fields(kind)})


def _decorated(command: Command, flags: Sequence[Callable[[Command], Command]]) -> Command:
    for flag in reversed(flags):
        command = flag(command)
    return command


def shaping_flags(command: Command) -> Command:
    """Add the flags that shape a table's input, and pass them on as one argument, `shaping`."""

    @wraps(command)
    def with_flags(**given: Any) -> int:
        return command(shaping=_taken(DeclaredShaping, given), **given)

    return _decorated(with_flags, _SHAPING_FLAGS)


def table_flags(command: Command) -> Command:
    """Add the flags that define a table, and pass them on as one argument, `flags`."""

    @wraps(command)
    def with_flags(**given: Any) -> int:
        given["options"] |= remembered_options(given["format"], given.pop("delete_when"))
        given["shaping"] = _taken(DeclaredShaping, given)
        given["merging"] = _taken(DeclaredMerging, given)
        return command(flags=_taken(Declaration, given), **given)

    return _decorated(with_flags, _TABLE_FLAGS)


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
config_argument = click.argument("config", default="headrace.toml")


def state_dir_if_given(state_dir: str) -> str | None:
    """The flag's default must not hide the file's `state_dir`."""
    source = click.get_current_context().get_parameter_source("state_dir")
    return None if source is click.core.ParameterSource.DEFAULT else state_dir
