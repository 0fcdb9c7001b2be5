"""A look through a workbook's XML before calamine reads it, for what calamine does not say.

It allocates a sheet's whole rectangle and a copy of each shared text, so their size must be known
first. It also takes a formula that was never calculated for an empty cell, and a date before the
calendar's start for midnight.
"""

import posixpath
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from xml.etree.ElementTree import Element, iterparse
from zipfile import ZipFile

from headrace.inputs.formats.input_file import InputFile
from headrace.inputs.formats.zip_archive import reporting_damage
from headrace.inputs.roles import check_column_count

WORKBOOK_PART = "xl/workbook.xml"
_CELLS_MAX = 50_000_000  # Each takes calamine 32 bytes, even if it is empty.
_SPARSE_CELLS_MAX = 4_000_000
_CELLS_PER_VALUE_MAX = 100
_TEXT_BYTES_MAX = 1 << 30
_DIGITS = "0123456789"

Place = tuple[int, int]  # A row and a column, each from 1.


@dataclass
class SheetSurvey:
    """What a sheet's cells hold, besides their values."""

    values: int = 0
    columns: set[int] = field(default_factory=set)  # Those that have values.
    uncalculated: set[Place] = field(default_factory=set)
    negative: set[Place] = field(default_factory=set)  # Those with a format, which may be a date's.
    last_merged_row: int = 0


class WorkbookSurvey:
    """The parts of one workbook, each read only when it is needed."""

    def __init__(self, file: InputFile, archive: ZipFile) -> None:
        self._file, self._archive = file, archive
        self._members = {member_key(member.filename): member for member in archive.infolist()}
        targets = {
            link.get("Id"): posixpath.normpath(posixpath.join("/xl", link.get("Target", "")))
            for link in self._elements("xl/_rels/workbook.xml.rels", "Relationship")
        }
        self._parts = {
            sheet.get("name"): targets[value]
            for sheet in self._elements(WORKBOOK_PART, "sheet")
            for name, value in sheet.items()
            if name.endswith("}id")
        }
        self._awaits_calculation = any(
            settings.get("fullCalcOnLoad") in ("1", "true")
            for settings in self._elements(WORKBOOK_PART, "calcPr")
        )

    def of_sheet(self, name: str) -> SheetSurvey:
        """Raise if the sheet is beyond a limit."""
        found, zeros, has_results = SheetSurvey(), set(), False
        rows, columns = set[int](), found.columns
        row = text_bytes = 0
        for element in self._elements(self._parts[name], "row", "mergeCell"):
            if merged := element.get("ref"):
                found.last_merged_row = max(found.last_merged_row, _place(merged.split(":")[-1])[0])
                continue
            row, column = int(element.get("r", row + 1)), 0
            space = element.tag.removesuffix("row")
            value_tag, formula_tag = f"{space}v", f"{space}f"
            for cell in element:
                reference = cell.get("r")
                place = _place(reference) if reference else (row, column + 1)
                column = place[1]
                if not len(cell):
                    continue
                found.values += 1
                rows.add(place[0])
                columns.add(column)
                value, kind = cell.findtext(value_tag), cell.get("t")
                if kind == "s" and value:
                    text_bytes += self._text_lengths[int(value)]
                elif value and value[0] == "-" and cell.get("s"):
                    found.negative.add(place)
                if cell.find(formula_tag) is not None:
                    if value == "0":
                        zeros.add(place)
                    elif value or kind == "inlineStr" or (kind == "str" and value is not None):
                        has_results = True
                    else:
                        found.uncalculated.add(place)
        # XlsxWriter stores 0 for each result, and asks Excel to calculate them on opening.
        if self._awaits_calculation and not has_results:
            found.uncalculated |= zeros
        if found.values:
            self._check_size(name, found.values, max(rows), columns, text_bytes)
        return found

    def _check_size(
        self, name: str, values: int, last_row: int, columns: set[int], text_bytes: int
    ) -> None:
        file, width = self._file, max(columns) - min(columns) + 1
        check_column_count(len(columns), f"Sheet {name!r} of {file.origin}")
        cells = last_row * width
        if cells > max(_SPARSE_CELLS_MAX, _CELLS_PER_VALUE_MAX * values):
            raise file.unreadable(
                f"has only {values:,} values in sheet {name!r}, but they reach row {last_row:,} "
                f"and column {column_letters(max(columns))}; delete the stray cells."
            )
        if cells > _CELLS_MAX or text_bytes > _TEXT_BYTES_MAX:
            raise file.unreadable(
                f"has over {_CELLS_MAX:,} cells or 1 GiB of text in sheet {name!r}; save it as CSV."
            )
        file.check_expansion(text_bytes, file.size, "save it as CSV")

    @cached_property
    def _text_lengths(self) -> "array[int]":
        texts = self._elements("xl/sharedStrings.xml", "si")
        return array("q", (sum(map(len, text.itertext())) for text in texts))

    def _elements(self, part: str, *names: str) -> Iterator[Element]:
        """Yield a part's elements with these names, in any namespace. Each is emptied after use."""
        member = self._members[member_key(part)]
        with reporting_damage(self._file), self._archive.open(member) as content:
            for _, element in iterparse(content):
                if element.tag.rpartition("}")[2] in names:
                    self._file.note_progress()
                    yield element
                    element.clear()


def member_key(name: str) -> str:
    return name.replace("\\", "/").lstrip("/").lower()


def column_letters(column: int) -> str:
    above, letter = divmod(column - 1, 26)
    return (column_letters(above) if above > 0 else "") + chr(ord("A") + letter)


def _place(reference: str) -> Place:
    letters = reference.rstrip(_DIGITS)
    return int(reference[len(letters) :]), _column_number(letters)


@cache
def _column_number(letters: str) -> int:
    if not (len(letters) <= 3 and letters.isascii() and letters.isalpha()):
        raise ValueError(f"{letters[:10]!r} is not a column")
    return sum(26**n * (ord(each) - ord("A") + 1) for n, each in enumerate(letters.upper()[::-1]))
