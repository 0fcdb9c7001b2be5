"""CSV files. Every cell is read as text, and the table's types decide what it means."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

import pyarrow as pa
import pyarrow.csv as arrow_csv

from headrace.delta.arrow_reading import reader_of_copy
from headrace.inputs.arrays import Integers
from headrace.inputs.batch import Batch, Notation, Reject
from headrace.inputs.csv_quotes import find_quoting
from headrace.inputs.source import (
    BYTE_ORDER_MARK,
    HEAD_BYTES,
    Chunk,
    InputFile,
    Offset,
    read_blocks,
)

_SEPARATORS = ",\t;|"
_HEADER = re.compile(rb'([\r\n]*)((?:"[^"]*"|[^"\r\n]|")*)(\r\n|\n|\r|\Z)')
_NOT_UTF_8 = "is not UTF-8 text; save it as UTF-8."


@dataclass(frozen=True)
class _Header:
    names: list[str]
    separator: str
    line_end: bytes
    end: Offset


def read_csv(file: InputFile, start: Offset) -> Iterator[Chunk]:
    header = _read_header(file)
    return read_blocks(file, max(start, header.end), header.line_end, partial(_parse, file, header))


def _read_header(file: InputFile) -> _Header:
    head = file.read(0, HEAD_BYTES)
    found = _HEADER.match(head, len(BYTE_ORDER_MARK) if head.startswith(BYTE_ORDER_MARK) else 0)
    if found is None or (not found[3] and len(head) < file.size):
        raise file.unreadable("has a header of over 1 MiB; is it CSV?")
    if b"\0" in found[2]:
        raise file.unreadable("is not CSV, JSON Lines or Parquet; save it as one, in UTF-8.")
    try:
        text = found[2].decode()
        separator = max(_SEPARATORS, key=re.sub(r'"[^"]*"', "", text).count)
        names = next(csv.reader(io.StringIO(text, newline=""), delimiter=separator), [])
    except UnicodeDecodeError:
        raise file.unreadable(_NOT_UTF_8) from None
    except csv.Error as error:
        raise file.unreadable(f"has no CSV header ({error}); name its columns.") from None
    line_end = found[3][-1:] or b"\n"
    end = Offset(found.end(), found[0].count(line_end))
    return _Header([name.strip() for name in names], separator, line_end, end)


def _parse(
    file: InputFile, header: _Header, block: bytes, lines_before: int, is_last: bool
) -> tuple[Batch, int]:
    quoting = find_quoting(block, header.separator.encode(), header.line_end, is_last=is_last)
    end = len(block) if is_last else quoting.end_of_whole_records()
    cuts = [0, *(cut for line in quoting.broken for cut in line), end]
    sound = b"".join(block[start:stop] for start, stop in zip(cuts[::2], cuts[1::2], strict=True))
    rows, ragged = _parse_cells(file, header, sound, has_quotes=len(quoting.edges) > 0)

    def reject(line: int, reason: str, text: bytes) -> Reject:
        record = text.decode(errors="backslashreplace").rstrip("\r\n")
        return Reject(file.origin, lines_before + line + 1, reason, record, notation=Notation.CSV)

    unparsed, line, counted = [], 0, 0
    for start, stop in quoting.broken:
        line, counted = line + block.count(header.line_end, counted, start), start
        unparsed.append(reject(line, "A quote is not closed at a field's end.", block[start:stop]))
    records = cache(partial(quoting.records, end))
    if ragged:
        unparsed += [
            reject(
                line, f"It has {ragged[text]} fields, not the header's {len(header.names)}.", text
            )
            for line, text in records()
            if text in ragged and text.strip()
        ]

    def lines_of(rows: Integers) -> Sequence[int]:
        lines = [line for line, text in records() if text not in ragged]
        # A lone carriage return ends a row for Arrow, but is no line here.
        return [lines_before + lines[min(row, len(lines) - 1)] + 1 for row in rows.tolist()]

    batch = Batch(
        text_bytes=len(block) + quoting.edges.nbytes,
        rows=rows,
        notation=Notation.CSV,
        origin=file.origin,
        lines_of=lines_of,
        unparsed=unparsed,
    )
    if lost := ragged.keys() - {text for _, text in (records() if ragged else ())}:
        unparsed += [reject(0, "A carriage return splits its line.", text) for text in sorted(lost)]
    return batch, end


def _parse_cells(
    file: InputFile, header: _Header, content: bytes, *, has_quotes: bool
) -> tuple[pa.Table, dict[bytes, int]]:
    """Return the rows, and the field count of each record that does not match the header."""
    ragged: dict[bytes, int] = {}
    numbered = [str(position) for position in range(len(header.names))]
    schema = pa.schema([(name, pa.string()) for name in numbered])
    if not content.strip(b"\r\n"):
        return schema.empty_table().rename_columns(header.names), ragged
    if not content.isascii():
        try:
            content.decode()
        except UnicodeDecodeError:
            raise file.unreadable(_NOT_UTF_8) from None

    def note_ragged(row: arrow_csv.InvalidRow) -> str:
        ragged[row.text.encode()] = row.actual_columns
        return "skip"

    def parse(*, forgiving: bool) -> pa.Table:
        return arrow_csv.read_csv(
            # Arrow would drop a byte order mark that begins the first cell.
            reader_of_copy(b"\n" + content if content.startswith(BYTE_ORDER_MARK) else content),
            arrow_csv.ReadOptions(
                column_names=numbered,
                use_threads=not forgiving and len(content) > HEAD_BYTES,
                block_size=len(content) + 2 if forgiving else 4 << 20,
            ),
            arrow_csv.ParseOptions(
                delimiter=header.separator,
                newlines_in_values=has_quotes,
                invalid_row_handler=note_ragged if forgiving else None,
            ),
            arrow_csv.ConvertOptions(
                column_types=schema,
                null_values=[""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
                check_utf8=False,
            ),
        )

    try:
        rows = parse(forgiving=False)
    except pa.ArrowInvalid:
        try:
            rows = parse(forgiving=True)
        except pa.ArrowInvalid as error:
            raise file.unreadable(f"is not valid CSV ({error}); export it again.") from error
    return rows.rename_columns(header.names), ragged
