"""`headrace cat` and `get`."""

import base64
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, islice

import pyarrow as pa

from headrace.cli.output import DONE, FAILED, note, print_columns, printable, say
from headrace.cli.tables import open_table
from headrace.errors import InvalidUsage
from headrace.inputs.values.json_values import to_json, to_records, to_text
from headrace.table.core.view import TableView
from headrace.table.index.index_folder import default_cache_dir
from headrace.table.index.key_index import KeyIndex
from headrace.table.reading import find_row, scan, snapshot_to_read

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_NEEDS_QUOTES = re.compile(r'[,;"\t\r\n]|^$')


def print_rows(table: str, version: int | None, output: str, limit: int | None) -> int:
    view = open_table(table)
    snapshot = snapshot_to_read(view, version)
    names = snapshot.schema.names
    rows = islice(chain.from_iterable(map(to_records, scan(view.storage, snapshot))), limit)
    if not names:
        note("The table has no rows yet.")
    elif output == "jsonl":
        for row in rows:
            print(printable(to_json(row)))
    elif output == "csv":
        clean = printable if sys.stdout.isatty() else str
        for cells in chain([names], (row.values() for row in rows)):
            print(clean(",".join(map(_csv_cell, cells))))
    else:
        print_columns(names, ([_cell(value) for value in row.values()] for row in rows))
    return DONE


def print_row(table: str, arguments: Sequence[str], *, as_json: bool) -> int:
    view = open_table(table)
    index = KeyIndex(view, default_cache_dir())
    found = view.at_latest(lambda: find_row(view, index, _parse_key(view, arguments)))
    if len(found) == 0:
        note(f"headrace: No row has the key {' '.join(arguments)}.")
        return FAILED
    row = next(to_records(found))
    if as_json:
        say(to_json(row))
    else:
        print_columns(["column", "value"], ([name, _cell(value)] for name, value in row.items()))
    return DONE


def _parse_key(view: TableView, arguments: Sequence[str]) -> dict[str, object]:
    columns = view.definition.key
    named = {
        name.lower(): value
        for name, is_pair, value in (a.partition("=") for a in arguments)
        if is_pair
    }
    is_named = all(column.lower() in named for column in columns)
    if len(arguments) != len(columns) or (named and not is_named and not _takes_text(view)):
        wanted = " ".join(f"{column}=VALUE" for column in columns)
        raise InvalidUsage(f"Give the table's whole key, as in: headrace get TABLE {wanted}")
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


def _cell(value: object) -> str:
    return "null" if value is None else to_text(value)


def _csv_cell(value: object) -> str:
    """Keep a spreadsheet from running text as a formula. Numbers stay as they are."""
    if value is None:
        return ""
    text = to_text(value)
    if isinstance(value, str | bytes) and text.startswith(_FORMULA_STARTS):
        text = f"'{text}"
    # Empty text is quoted too, which tells it from null.
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text
