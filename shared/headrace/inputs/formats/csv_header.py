"""Finding a CSV file's header, below any title, and with it the separator."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, islice

from headrace.inputs.fit.shaping.dependencies import key_inputs
from headrace.inputs.formats.csv_quotes import Dialect
from headrace.inputs.formats.dms_files import is_full_load
from headrace.inputs.formats.input_file import HEAD_BYTES, InputFile, Offset
from headrace.inputs.formats.text_stream import TextStream
from headrace.inputs.roles import check_column_count, is_among
from headrace.options import Options

_SEPARATORS = ",\t;|"
_LINES_ABOVE_MAX = 50
# A NUL in the first line. One that is a whole cell is only bcp's spelling of empty text.
_BINARY = re.compile(rb"[^\r\n]{0,4096}?([^,\t;|\r\n]\0|\0[^,\t;|\r\n])")


@dataclass(frozen=True)
class CsvHeader:
    """A file's column names, how its lines are written, and where its rows begin."""

    names: list[str]
    separator: str
    line_end: bytes
    end: Offset
    is_spaced: bool = False  # A space follows each separator, and is no part of the cell.

    def dialect(self, file: InputFile) -> Dialect:
        options, roles = file.settings.options, file.settings.roles
        key, names = key_inputs(roles), map(roles.shaping.renamed, self.names)
        quote, escape = _quote_and_escape(options)
        if self.separator in (quote, escape):
            raise file.unreadable(
                f"has {self.separator} between its cells; --set quote or escape to another mark."
            )
        return Dialect(
            separator=self.separator.encode(),
            line_end=self.line_end,
            width=len(self.names),
            key_positions=tuple(at for at, name in enumerate(names) if is_among(name, key)),
            is_spaced=self.is_spaced,
            quote=quote.encode(),
            escape=escape.encode(),
            is_quote_given=options.quote != "auto",
            is_escape_given=options.escape != "auto",
        )


def read_header(text: TextStream) -> CsvHeader:
    """The header is the first line that names the key. Failing that, the first with any text."""
    file, head = text.file, text.head
    if _BINARY.match(head):
        raise file.unreadable("is not CSV, JSON, Parquet or Arrow; save it as one of them.")
    candidates = _candidates(text)
    first = next(candidates, CsvHeader([], ",", b"\n", Offset(len(head))))
    check_column_count(len(first.names), file.origin)
    roles = file.settings.roles
    constants = [roles.shaping.renamed(name) for name in file.constants]

    def names_the_key(header: CsvHeader) -> bool:
        names = {roles.shaping.renamed(name).lower() for name in header.names}
        names.update(name.lower() for name in constants)
        return any(names.issuperset(map(str.lower, key)) for key in (roles.key, key_inputs(roles)))

    header = first
    if first.names and file.settings.options.csv_columns:
        top = _top_lines(chain([first], candidates), file)
        if (own := _own_header(top[-1], file)) is None:
            names = _columns_without_header(file, first.names)
            return CsvHeader(names, first.separator, first.line_end, text.start)
        header = own
    elif first.names and not names_the_key(first):
        header = next(filter(names_the_key, islice(candidates, _LINES_ABOVE_MAX)), first)
    holds_row = re.compile(rf"[\r\n].*{re.escape(header.separator)}\S")
    if file.settings.options.quote == "auto" and any(map(holds_row.search, header.names)):
        raise doubtful_quote(file, "its header")
    return _with_unnamed_last_column(header, candidates)


def doubtful_quote(file: InputFile, where: str) -> Exception:
    return file.unreadable(
        f"has a quote in {where} that may begin a cell of several lines, or be a stray one before "
        "several rows; say which with --set quote='\"' or --set quote=none."
    )


def _quote_and_escape(options: Options) -> tuple[str, str]:
    quote = {"auto": '"', "none": ""}.get(options.quote, options.quote)
    return quote, "" if options.escape in ("auto", "none", quote) else options.escape


@cache
def _patterns(quote: str, escape: str, separators: str) -> tuple[re.Pattern[bytes], ...]:
    """Return those of a quoted cell and of a record, for any of the separators."""
    q, e, s = map(re.escape, (quote, escape, separators))
    escaped = f"{e}.|" if escape else ""
    quoted = rf"(?<![^{s}\r\n\xbf]){q}(?:{escaped}[^{q}]|{q}{q})*+{q}" if quote else "(?!)"
    record = rf"(?:{quoted}|{escaped}[^\r\n])*+(\r\n|\n|\r|\Z)"
    return re.compile(quoted.encode(), re.DOTALL), re.compile(record.encode(), re.DOTALL)


def _candidates(text: TextStream) -> Iterator[CsvHeader]:
    """Yield each record that is not empty, as the header that it would be."""
    head, at, options = text.head, text.start.at, text.file.settings.options
    quote, escape = _quote_and_escape(options)
    quoted, record = _patterns(quote, escape, options.separator or _SEPARATORS)
    while at < len(head) and (found := record.match(head, at)):
        at = found.end()
        if not found[1] and len(head) == HEAD_BYTES:
            if found.start() <= text.start.at:
                raise text.file.unreadable("has a header of over 1 MiB; is it CSV?")
            return
        line = text.as_utf_8(found[0]).decode().rstrip("\r\n")
        bare = quoted.sub(b"", found[0]).decode("latin-1")
        known = len(options.csv_columns or ())  # DMS's changes have one more.
        fitting = [s for s in _SEPARATORS if known > 1 and 0 <= bare.count(s) + 1 - known <= 1]
        separator = options.separator or (fitting or [max(_SEPARATORS, key=bare.count)])[0]
        try:
            reader = csv.reader(
                io.StringIO(line, newline=""),
                delimiter=separator,
                quotechar=quote or None,
                escapechar=escape or None,
                quoting=csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE,
            )
            cells = next(reader, [])
        except (csv.Error, ValueError):
            continue
        if any(names := [cell.strip() for cell in cells]):
            line_end = found[1][-1:] or b"\n"
            is_spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
            yield CsvHeader(
                names, separator, line_end, Offset(at, head.count(line_end, 0, at)), is_spaced
            )


def _with_unnamed_last_column(header: CsvHeader, records: Iterator[CsvHeader]) -> CsvHeader:
    """Some programs end each row with a separator, but not the header."""
    ends_in_one = (r.names[len(header.names) :] == [""] for r in islice(records, 3))
    if next(ends_in_one, False) and all(ends_in_one):
        return replace(header, names=[*header.names, ""])
    return header


def _top_lines(records: Iterator[CsvHeader], file: InputFile) -> list[CsvHeader]:
    """Return the lines up to the first that cannot be a title above the `csv_columns`."""
    width, top = len(file.settings.options.csv_columns or ()), []
    for record in islice(records, _LINES_ABOVE_MAX):
        top.append(record)
        is_wide = len(record.names) >= width and sum(map(bool, record.names)) >= min(width, 2)
        if is_wide or _own_header(record, file):
            break
    return top


def _own_header(record: CsvHeader, file: InputFile) -> CsvHeader | None:
    """A line is a header if it has most of the `csv_columns`, however it spaces and cases them."""
    given = {bare_name(name): name for name in file.settings.options.csv_columns or ()}
    if 2 * len(given.keys() & set(map(bare_name, record.names))) <= len(given):
        return None
    # A name that differs only in case is the same column, and one of them may be DMS's Op.
    names = [
        name if is_among(name, given.values()) else given.get(bare_name(name), name)
        for name in record.names
    ]
    return replace(record, names=names)


def bare_name(name: str) -> str:
    return re.sub(r"[\s_\"'\ufeff-]", "", name).lower()


def _columns_without_header(file: InputFile, cells: list[str]) -> list[str]:
    """DMS writes no header unless it is asked to, and puts the operation first in its changes."""
    names = list(file.settings.options.csv_columns or ())
    if file.settings.format != "dms":
        return names
    names = names[1:] if names[0] == "Op" else names
    is_wider = len(cells) == len(names) + 1
    if is_full_load(file.path):
        has_operation = is_wider and cells[0] == "I"
    else:  # After a column is dropped, changes are only as wide as the full load was.
        has_operation = is_wider or cells[0] in ("I", "U", "D")
    return ["Op", *names] if has_operation else names
