"""CSV files. Every cell is read as text, and the table's types decide what it means."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache, partial, reduce
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from headrace.delta.arrow_reading import reader_of_copy
from headrace.errors import InvalidInput
from headrace.inputs.batch import Batch, Located, Notation, Reject
from headrace.inputs.fit.subsets import only_rows
from headrace.inputs.formats.csv_header import CsvHeader, bare_name, doubtful_quote, read_header
from headrace.inputs.formats.csv_locale import Shown, may_hold
from headrace.inputs.formats.csv_quotes import Dialect, Quoting, find_quoting
from headrace.inputs.formats.input_file import HEAD_BYTES, Chunk, InputFile, Offset
from headrace.inputs.formats.text_stream import BYTE_ORDER_MARK, TextStream
from headrace.inputs.values.arrays import Integers, to_mask
from headrace.inputs.values.spellings import Locale

_NOT_SPACE = re.compile(rb"\S")
_CHUNKS_SURVEYED_MAX = 16  # A task that resumes a file may have to survey it again.


def read_csv(text: TextStream, start: Offset) -> Iterator[Chunk]:
    header, file = read_header(text), text.file
    dialect, head = header.dialect(file), text.head[header.end.at :]
    is_short = len(text.head) < HEAD_BYTES
    # It would pass for a part without rows, and a sync would delete the rows that it had.
    if file.settings.mode == "sync" and is_short and not head and text.head[-1:] not in b"\r\n":
        raise file.unreadable(
            "seems cut off, because it has only a header without a line end; export it again, or "
            "end that line if the file is whole."
        )
    if b"\\" in head:
        dialect = find_quoting(head, dialect, is_last=is_short).dialect

    def chunks(stream: TextStream, start: Offset) -> Iterator[Chunk]:
        return stream.chunks(start, header.line_end, partial(_parse, stream, header, dialect))

    shown, has_surveyed = Shown(file.settings, header.separator), False
    if not is_short or start > header.end:  # Wherever reading resumes, the first lines count most.
        sample, _ = _parse(text, header, dialect, head, header.end.lines, is_short)
        shown = shown.after(sample.rows)
    for chunk in chunks(text, max(start, header.end)):
        shown = shown.after(chunk.batch.rows)
        if shown.is_in_doubt and not has_surveyed and (chunk.next or start > header.end):
            has_surveyed = True
            with suppress(InvalidInput):  # It is raised again when that chunk's turn comes.
                for other in islice(chunks(TextStream(file), header.end), _CHUNKS_SURVEYED_MAX):
                    if not (shown := shown.after(other.batch.rows)).is_in_doubt:
                        break
        yield Chunk(replace(chunk.batch, settle=shown.settle), chunk.next)


def _parse(
    stream: TextStream,
    header: CsvHeader,
    dialect: Dialect,
    block: bytes,
    lines_before: int,
    is_last: bool,
) -> tuple[Batch, int]:
    file = stream.file
    quoting = find_quoting(block, dialect, is_last=is_last)
    if quoting.doubts:
        line = lines_before + block.count(header.line_end, 0, quoting.doubts[0]) + 1
        raise doubtful_quote(file, f"line {line}")
    end = len(block) if is_last else quoting.end_of_whole_records()
    cuts = [0, *(cut for line in quoting.broken for cut in line), end]
    sound: bytes | memoryview
    if quoting.broken or quoting.dialect.escape or not block.isascii():
        sound = b"".join(map(quoting.for_arrow, cuts[::2], cuts[1::2]))
        content: bytes | memoryview = stream.as_utf_8(sound)
    else:
        content = sound = memoryview(block)[:end]
    rows, ragged = _parse_cells(file, header, content, quoting)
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
        marks = (b"\\" + mark for mark in (header.line_end, header.separator.encode()))
        is_escaped = not quoting.dialect.escape and any(mark in block for mark in marks)
        fix = "; if its backslashes are escapes, say so with --set escape='\\'" * is_escaped
        unparsed += [
            reject(
                line,
                f"It has {ragged[seen]} fields, not the header's {len(header.names)}{fix}.",
                text,
            )
            for line, text, seen in records()
            if seen in ragged and text.strip(b" " + header.separator.encode())
        ]

    def locate(rows: Integers) -> Located:
        lines = [record for record in records() if record[2] not in ragged]
        # A lone carriage return ends a row for Arrow, but is no line here.
        found = (lines[min(row, len(lines) - 1)] for row in rows.tolist())
        return [(lines_before + line + 1, as_text(text)) for line, text, _ in found]

    batch = Batch(
        rows=rows,
        notation=Notation.CSV,
        locale=Locale.from_options(file.settings.options),
        text_bytes=len(block) + quoting.edges.nbytes,
        origin=file.origin,
        locate=locate,
        unparsed=unparsed,
        notices=stream.notices,
    )
    if lost := ragged.keys() - {seen for _, _, seen in (records() if ragged else ())}:
        unparsed += [reject(0, "A carriage return splits its line.", text) for text in sorted(lost)]
    return _without_empty_rows(_without_headers(batch, header)), end


def _without_headers(batch: Batch, header: CsvHeader) -> Batch:
    """Files that are joined with `cat` repeat their header, which must steer no type."""
    named = [position for position, name in enumerate(header.names) if name]
    if not named or not len(batch.rows):
        return batch
    initial, first = header.names[named[0]][0], batch.rows.column(named[0])
    if not any(may_hold(first, each.encode()[:1]) for each in (initial.lower(), initial.upper())):
        return batch
    # The last column is searched, since the first may begin with a byte order mark.
    suspects = pc.is_in(batch.rows.column(named[-1]), _spellings_of(header.names[named[-1]]))
    if not pc.any(suspects).as_py():
        return batch
    rows = np.flatnonzero(to_mask(suspects))
    for position in named:
        cells = batch.rows.column(position).take(rows)
        name = bare_name(header.names[position])
        alike = [cell for cell in cells.unique().drop_null().to_pylist() if bare_name(cell) == name]
        rows = rows[to_mask(pc.is_in(cells, pa.array(alike, pa.string())))]
    if not len(rows):
        return batch
    rejects = [
        Reject(batch.origin, line, "It repeats the header.", text or "")
        for line, text in batch.locate(rows)
    ]
    kept = only_rows(batch, np.delete(np.arange(len(batch.rows)), rows))
    return replace(kept, unparsed=[*batch.unparsed, *rejects])


@lru_cache(maxsize=16)
def _spellings_of(name: str) -> pa.Array:
    cased = {name, name.lower(), name.upper(), name.title()}
    forms = ("{}", " {}", "{} ", " {} ", "\ufeff{}", '\ufeff"{}"')
    return pa.array([form.format(each) for each in cased for form in forms])


def _without_empty_rows(batch: Batch) -> Batch:
    """Spreadsheets write an empty row as its separators alone."""
    if not batch.rows.num_columns or not all(c.null_count for c in batch.rows.itercolumns()):
        return batch
    columns = batch.rows.columns
    filled = to_mask(reduce(pc.or_, (column.is_valid() for column in columns)))
    return batch if filled.all() else only_rows(batch, np.flatnonzero(filled))


def _parse_cells(
    file: InputFile, header: CsvHeader, content: bytes | memoryview, quoting: Quoting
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
                block_size=len(content) + 2 if forgiving else min(len(content) + 2, 4 << 20),
            ),
            arrow_csv.ParseOptions(
                delimiter=header.separator,
                quote_char=quoting.dialect.quote.decode() or False,
                escape_char=quoting.dialect.escape.decode() or False,
                newlines_in_values=quoting.spans_lines,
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
            cause = "" if file.settings.roles.shaping.secrets else f" ({error})"  # It quotes a row.
            raise file.unreadable(f"is not valid CSV{cause}; export it again.") from error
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
        # \N is PostgreSQL's and MySQL's, and NULL is DMS's CsvNullValue unless that is set.
        null_values=["", "\\N", "NULL"] if is_dms else ["", "\\N"],
        strings_can_be_null=True,
        quoted_strings_can_be_null=False,
        check_utf8=False,
    )
