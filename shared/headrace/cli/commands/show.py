"""`headrace cat` and `get`."""

import re
import sys
from collections.abc import Sequence
from itertools import chain, islice

from headrace.cli.keys import key_of
from headrace.cli.output import DONE, FAILED, note, print_columns, printable, say
from headrace.cli.tables import open_table
from headrace.inputs.roles import is_among
from headrace.inputs.values.json_values import to_json, to_records, to_text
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
    found = view.at_latest(lambda: find_row(view, index, key_of(view, arguments, "get")))
    if len(found) == 0:
        key, named = view.definition.key, (a.partition("=")[0] for a in arguments if "=" in a)
        is_misnamed = not all(is_among(name, key) for name in named)
        hint = f" The table is keyed by {', '.join(key)}." * is_misnamed
        note(f"headrace: No row has the key {' '.join(arguments)}.{hint}")
        return FAILED
    row = next(to_records(found))
    if as_json:
        say(to_json(row))
    else:
        print_columns(["column", "value"], ([name, _cell(value)] for name, value in row.items()))
    return DONE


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
