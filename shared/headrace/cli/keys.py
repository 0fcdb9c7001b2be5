"""The key that a command's arguments name."""

import base64
from collections.abc import Sequence
from contextlib import suppress

import pyarrow as pa

from headrace.errors import InvalidUsage
from headrace.table.core.view import TableView


def key_of(view: TableView, arguments: Sequence[str], command: str) -> dict[str, object]:
    """Read COLUMN=VALUE for each key column, or only the values, in the key's order."""
    columns = view.definition.key
    named = {
        name.lower(): value
        for name, is_pair, value in (a.partition("=") for a in arguments)
        if is_pair
    }
    is_named = all(column.lower() in named for column in columns)
    # With a misspelt column, an erase would otherwise report success for a key that nobody has.
    may_be_bare = command == "get" and _takes_text(view)
    if len(arguments) != len(columns) or (named and not is_named and not may_be_bare):
        wanted = " ".join(f"{column}=VALUE" for column in columns)
        raise InvalidUsage(f"Give the table's whole key, as in: headrace {command} TABLE {wanted}")
    if command != "get" and (flag := next((a for a in arguments if a.startswith("--")), None)):
        raise InvalidUsage(f"There is no flag {flag}; see 'headrace {command} --help'.")
    values = [named[column.lower()] for column in columns] if is_named else arguments
    key: dict[str, object] = dict(zip(columns, values, strict=True))
    for column, field in zip(
        columns, view.columns(columns) if view.snapshot.schema else [], strict=False
    ):
        if field.type == pa.binary():
            with suppress(ValueError):  # Bytes are given as `cat` prints them.
                key[column] = base64.b64decode(str(key[column]), validate=True)
    return key


def _takes_text(view: TableView) -> bool:
    """Only then can an argument with `=` in it be a bare value."""
    key = view.columns(view.definition.key) if view.snapshot.schema else []
    return any(field.type in (pa.string(), pa.binary()) for field in key)
