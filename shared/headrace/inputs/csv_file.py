"""CSV files. Every cell is read as text, and the table's types decide what it means."""

import re
from collections.abc import Iterator
from functools import cache, lru_cache, partial, reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from headrace.delta.arrow_reading import reader_of_copy
from headrace.inputs.arrays import Integers, one_chunk, to_mask
from headrace.inputs.batch import Batch, Located, Notation, Reject
from headrace.inputs.csv_header import Header, read_header
from headrace.inputs.csv_quotes import find_quoting
from headrace.inputs.roles import is_among
from headrace.inputs.source import HEAD_BYTES, Chunk, InputFile, Offset
from headrace.inputs.spellings import Locale
from headrace.inputs.subsets import only_rows
from headrace.inputs.text_stream import BYTE_ORDER_MARK, TextStream

_NOT_SPACE = re.compile(rb"\S")


def read_csv(text: TextStream, start: Offset) -> Iterator[Chunk]:
    header, options = read_header(text), text.file.settings.options
    locale = Locale.from_options(options)
    if locale.is_open_to(sample := text.head[header.end.at :], header.separator):
        settings = text.file.settings
        first, _ = _parse(text, header, locale, sample, 0, len(text.head) < HEAD_BYTES)
        types = {
            **dict(zip(settings.schema.names, settings.schema.types, strict=True)),
            **settings.roles.types,
        }
        texts = [name for name, kind in types.items() if kind == pa.string()]
        columns = zip(first.rows.column_names, first.rows.columns, strict=True)
        cells = (one_chunk(column) for name, column in columns if not is_among(name, texts))
        locale = locale.completed_from(cells, header.separator)
    return text.chunks(
        max(start, header.end), header.line_end, partial(_parse, text, header, locale)
    )


def _parse(
    stream: TextStream,
    header: Header,
    locale: Locale,
    block: bytes,
    lines_before: int,
    is_last: bool,
) -> tuple[Batch, int]:
    file = stream.file
    quoting = find_quoting(block, header.separator.encode(), header.line_end, is_last=is_last)
    end = len(block) if is_last else quoting.end_of_whole_records()
    cuts = [0, *(cut for line in quoting.broken for cut in line), end]
    sound: bytes | memoryview
    if quoting.broken or not block.isascii():
        sound = b"".join(block[a:b] for a, b in zip(cuts[::2], cuts[1::2], strict=True))
        content: bytes | memoryview = stream.as_utf_8(sound)
    else:
        content = sound = memoryview(block)[:end]
    rows, ragged = _parse_cells(file, header, content, has_quotes=len(quoting.edges) > 0)
    if content is not sound:
        ragged = {text.decode().encode("cp1252"): fields for text, fields in ragged.items()}

    def as_text(record: bytes) -> str:
        encoding = "utf-8" if content is sound else "cp1252"
        return record.decode(encoding, errors="backslashreplace").rstrip("\r\n")

    def reject(line: int, reason: str, text: bytes) -> Reject:
        return Reject(file.origin, lines_before + line + 1, reason, as_text(text))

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
            if text in ragged and text.strip(b" " + header.separator.encode())
        ]

    def locate(rows: Integers) -> Located:
        lines = [record for record in records() if record[1] not in ragged]
        # A lone carriage return ends a row for Arrow, but is no line here.
        found = (lines[min(row, len(lines) - 1)] for row in rows.tolist())
        return [(lines_before + line + 1, as_text(text)) for line, text in found]

    batch = Batch(
        rows=rows,
        notation=Notation.CSV,
        locale=locale,
        text_bytes=len(block) + quoting.edges.nbytes,
        origin=file.origin,
        locate=locate,
        unparsed=unparsed,
    )
    if lost := ragged.keys() - {text for _, text in (records() if ragged else ())}:
        unparsed += [reject(0, "A carriage return splits its line.", text) for text in sorted(lost)]
    return _without_empty_rows(batch), end


def _without_empty_rows(batch: Batch) -> Batch:
    """Spreadsheets write an empty row as its separators alone."""
    if not batch.rows.num_columns or not all(c.null_count for c in batch.rows.itercolumns()):
        return batch
    columns = batch.rows.columns
    filled = to_mask(reduce(pc.or_, (column.is_valid() for column in columns)))
    return batch if filled.all() else only_rows(batch, np.flatnonzero(filled))


def _parse_cells(
    file: InputFile, header: Header, content: bytes | memoryview, *, has_quotes: bool
) -> tuple[pa.Table, dict[bytes, int]]:
    """Return the rows, and the field count of each record that does not match the header."""
    ragged: dict[bytes, int] = {}
    numbered, as_text = _text_columns(len(header.names), file.settings.format == "dms")
    if not _NOT_SPACE.search(content) or not header.names:
        return pa.table([pa.array([], pa.string())] * len(numbered), names=header.names), ragged

    def note_ragged(row: arrow_csv.InvalidRow) -> str:
        ragged[row.text.encode()] = row.actual_columns
        return "skip"

    def parse(*, forgiving: bool) -> pa.Table:
        return arrow_csv.read_csv(
            # Arrow would drop a byte order mark that begins the first cell.
            reader_of_copy(b"\n" + content if content[:3] == BYTE_ORDER_MARK else content),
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
            as_text,
        )

    try:
        rows = parse(forgiving=False)
    except pa.ArrowInvalid:
        try:
            rows = parse(forgiving=True)
        except pa.ArrowInvalid as error:
            raise file.unreadable(f"is not valid CSV ({error}); export it again.") from error
    if all(header.names) and not header.is_spaced:
        return rows.rename_columns(header.names), ragged
    columns = [
        pc.utf8_ltrim(c, " ") if header.is_spaced and n else c for n, c in enumerate(rows.columns)
    ]
    # A column with values needs a name, as pandas' index does.
    names = [
        name or (f"column_{number}" if column.null_count < len(column) else "")
        for number, (name, column) in enumerate(zip(header.names, columns, strict=True), 1)
    ]
    return pa.table(columns, names=names), ragged


@lru_cache(maxsize=16)
def _text_columns(count: int, is_dms: bool) -> tuple[list[str], arrow_csv.ConvertOptions]:
    """Columns go by number, because a header may repeat a name."""
    numbered = [str(position) for position in range(count)]
    return numbered, arrow_csv.ConvertOptions(
        column_types=dict.fromkeys(numbered, pa.string()),
        null_values=["", "NULL"] if is_dms else [""],  # DMS's CsvNullValue, unless it is set.
        strings_can_be_null=True,
        quoted_strings_can_be_null=False,
        check_utf8=False,
    )
