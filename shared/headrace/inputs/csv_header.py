"""Finding a CSV file's header, below any title, and with it the separator."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from headrace.inputs.roles import check_column_count, is_among
from headrace.inputs.source import HEAD_BYTES, Offset
from headrace.inputs.text_stream import TextStream

_SEPARATORS = ",\t;|"
_LINES_ABOVE_MAX = 50
_RECORD = re.compile(rb'(?:"[^"]*"|[^"\r\n]+|")*(\r\n|\n|\r|\Z)')
_QUOTED = re.compile(r'"[^"]*"')


@dataclass(frozen=True)
class Header:
    names: list[str]
    separator: str
    line_end: bytes
    end: Offset
    is_spaced: bool = False  # A space follows each separator, and is no part of the cell.


def read_header(text: TextStream) -> Header:
    """The header is the first line that names the key. Failing that, the first with any text."""
    file, head = text.file, text.head
    if b"\0" in head[:4096]:
        raise file.unreadable("is not CSV, JSON, Parquet or Arrow; save it as one of them.")
    candidates = _candidates(text)
    first = next(candidates, Header([], ",", b"\n", Offset(len(head))))
    check_column_count(len(first.names), file.origin)
    wanted = {
        name.lower() for name in file.settings.roles.key if not is_among(name, file.constants)
    }

    def names_the_key(header: Header) -> bool:
        return wanted <= {name.lower() for name in header.names}

    if known := first.names and _columns_without_header(text, first.names):
        return Header(known, first.separator, first.line_end, text.start)
    if names_the_key(first) or not first.names:
        return _with_unnamed_last_column(first, candidates)
    header = next(filter(names_the_key, islice(candidates, _LINES_ABOVE_MAX)), first)
    return _with_unnamed_last_column(header, candidates)


def _candidates(text: TextStream) -> Iterator[Header]:
    """Yield each record that is not empty, as the header that it would be."""
    head, at = text.head, text.start.at
    while at < len(head) and (found := _RECORD.match(head, at)):
        at = found.end()
        if not found[1] and len(head) == HEAD_BYTES:
            if found.start() <= text.start.at:
                raise text.file.unreadable("has a header of over 1 MiB; is it CSV?")
            return
        line = text.as_utf_8(found[0]).decode().rstrip("\r\n")
        bare = _QUOTED.sub("", line)
        options = text.file.settings.options
        known = len(options.csv_columns or ())  # DMS's changes have one more.
        fitting = [s for s in _SEPARATORS if known > 1 and 0 <= bare.count(s) + 1 - known <= 1]
        separator = options.separator or (fitting or [max(_SEPARATORS, key=bare.count)])[0]
        try:
            cells = next(csv.reader(io.StringIO(line, newline=""), delimiter=separator), [])
        except csv.Error:
            continue
        if any(names := [cell.strip() for cell in cells]):
            line_end = found[1][-1:] or b"\n"
            is_spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
            yield Header(
                names, separator, line_end, Offset(at, head.count(line_end, 0, at)), is_spaced
            )


def _with_unnamed_last_column(header: Header, records: Iterator[Header]) -> Header:
    """Some programs end each row with a separator, but not the header."""
    ends_in_one = (r.names[len(header.names) :] == [""] for r in islice(records, 3))
    if next(ends_in_one, False) and all(ends_in_one):
        return replace(header, names=[*header.names, ""])
    return header


def _columns_without_header(text: TextStream, cells: list[str]) -> list[str] | None:
    """DMS writes no header unless it is asked to, and puts the operation first in its changes."""
    settings = text.file.settings
    names = settings.options.csv_columns
    if not names or 2 * sum(is_among(cell, names) for cell in set(cells)) > len(names):
        return None
    has_operation = settings.format == "dms" and len(cells) == len(names) + 1
    return ["Op", *names] if has_operation else list(names)
