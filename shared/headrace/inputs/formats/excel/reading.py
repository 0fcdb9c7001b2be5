"""A sheet's rows as chunks. An offset in a workbook is a row of its sheet."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from zipfile import ZipFile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.inputs.batch import Batch, Located, Notation, Reject
from headrace.inputs.formats.csv_locale import Shown
from headrace.inputs.formats.excel.cells import text_of
from headrace.inputs.formats.excel.faults import sound_rows
from headrace.inputs.formats.excel.numbers import LIKE_THOUSANDS, SheetSpellings
from headrace.inputs.formats.excel.workbook import Sheet, open_sheet, reporting_faults
from headrace.inputs.formats.input_file import Chunk, InputFile, Offset
from headrace.inputs.values.arrays import Integers, to_mask
from headrace.inputs.values.spellings import Locale
from headrace.inputs.values.text_values import matches

_STEP_CELLS = 200_000
_MERGED = "Merged cells give their value only to the first of them, and the others are null."


@dataclass(frozen=True)
class _Cells:
    """All that is below a header, with every value as text."""

    rows: pa.Table
    texts: pa.Table  # The same, with null for what was not text in the sheet.
    numbers: Integers  # Of the rows, in the sheet.
    rejects: list[Reject]


def read_workbook(file: InputFile, archive: ZipFile, start: Offset) -> Iterator[Chunk]:
    sheet, notices = open_sheet(file, archive)
    if sheet is None:
        yield Chunk(Batch(rows=pa.table({}), notation=Notation.CSV, origin=file.origin), None)
        return
    if sheet.survey.last_merged_row > sheet.header.row:
        notices.append(_MERGED)
    with reporting_faults(file):
        cells = _read_cells(file, sheet)
    del sheet  # calamine's copy is several times as large as ours.
    blank = Batch(
        rows=cells.rows,
        notation=Notation.CSV,
        locale=Locale.from_options(file.settings.options),
        origin=file.origin,
        notices=notices,
        settle=_spellings(file, cells).settle,
    )
    step = max(1, len(cells.rows) * file.settings.chunk_bytes // max(cells.rows.nbytes, 1))
    done, first = start.at, int(np.searchsorted(cells.numbers, start.at, "right"))
    while True:
        numbers = cells.numbers[first : first + step]
        is_last = first + step >= len(cells.numbers)
        end = np.inf if is_last else numbers[-1]
        batch = replace(
            blank,
            # A slice would count as large as the whole sheet.
            rows=cells.rows.take(np.arange(first, first + len(numbers))),
            locate=partial(_locate, numbers),
            unparsed=[reject for reject in cells.rejects if done < (reject.line or 0) <= end],
        )
        if is_last:
            yield Chunk(batch, None)
            return
        done, first = int(end), first + step
        yield Chunk(batch, Offset(done))


def _locate(numbers: Integers, rows: Integers) -> Located:
    return [(number, None) for number in numbers[rows].tolist()]


def _spellings(file: InputFile, cells: _Cells) -> SheetSpellings:
    like_thousands = {}
    columns = zip(cells.rows.column_names, cells.rows.columns, cells.texts.columns, strict=True)
    for name, column, texts in columns:
        values = column.filter(texts.is_null())
        if len(found := values.filter(matches(values, LIKE_THOUSANDS))):
            like_thousands[name] = found.unique()
    return SheetSpellings(Shown(file.settings, "\t").after(cells.texts), like_thousands)


def _read_cells(file: InputFile, sheet: Sheet) -> _Cells:
    width = max(sheet.cells.width, len(sheet.header.names))
    names = [*sheet.header.names, *[""] * (width - len(sheet.header.names))]
    first = sheet.first_column
    used = [at for at, name in enumerate(names) if name or first + at in sheet.survey.columns]
    values: dict[int, list[pa.Array]] = {position: [] for position in used}
    texts: dict[int, list[pa.Array]] = {position: [] for position in used}
    numbers: list[int] = []
    rejects: list[Reject] = []
    sound = sound_rows(file, sheet, names, rejects)
    while step := list(islice(sound, max(1, _STEP_CELLS // width))):
        file.note_progress()
        numbers += [number for number, _ in step]
        for position in used:
            is_inside = position < len(step[0][1])  # `csv_columns` may name more than there are.
            column = [row[position] for _, row in step] if is_inside else [None] * len(step)
            spelled = pa.array(list(map(text_of, column)), pa.string())
            is_text = pa.array([type(cell) is str for cell in column], pa.bool_())
            values[position].append(spelled)
            texts[position].append(pc.if_else(is_text, spelled, None))

    # A column with values needs a name, as pandas' index does.
    kept = {
        position: names[position] or f"column_{first + position}"
        for position in used
        if names[position] or any(part.null_count < len(part) for part in values[position])
    }

    def table(columns: dict[int, list[pa.Array]]) -> pa.Table:
        arrays = [pa.chunked_array(columns[position], pa.string()) for position in kept]
        return pa.table(arrays, names=list(kept.values()))

    rows, filled = table(values), np.zeros(len(numbers), np.bool_)
    for column in rows.columns:
        filled |= to_mask(column.is_valid())
    lines = np.array(numbers, np.int64)
    return _Cells(rows.filter(filled), table(texts).filter(filled), lines[filled], rejects)
