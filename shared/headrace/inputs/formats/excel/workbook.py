"""Opening a workbook with calamine, and choosing its sheet."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING
from xml.etree.ElementTree import ParseError
from zipfile import ZipFile

from headrace.errors import StorageError, first_line
from headrace.inputs.formats.excel.header import NumberedRow, SheetHeader, find_header
from headrace.inputs.formats.excel.survey import (
    WORKBOOK_PART,
    SheetSurvey,
    WorkbookSurvey,
    member_key,
)
from headrace.inputs.formats.input_file import InputFile
from headrace.wording import listed

if TYPE_CHECKING:
    from python_calamine import CalamineSheet

OLD_WORKBOOK_MAGIC = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"  # An encrypted .xlsx has it too.
_OTHER_DOCUMENTS = {
    "xl/workbook.bin": "an .xlsb workbook",
    "meta-inf/manifest.xml": "an OpenDocument file, such as .ods",
    "[content_types].xml": "an Office document that is no workbook",
}


@dataclass(frozen=True)
class Sheet:
    """A sheet that has a header, with its cells in memory."""

    name: str
    cells: "CalamineSheet"
    survey: SheetSurvey
    header: SheetHeader

    @property
    def first_column(self) -> int:
        return (self.cells.start or (0, 0))[1] + 1

    def rows(self) -> Iterator[NumberedRow]:
        """Yield the rows below the header that are not empty."""
        return (row for row in _filled_rows(self.cells) if row[0] > self.header.row)


def is_workbook(file: InputFile, archive: ZipFile) -> bool:
    """Raise for the other documents that are zip archives."""
    parts = set(map(member_key, archive.namelist()))
    if WORKBOOK_PART in parts:
        return True
    for part, kind in _OTHER_DOCUMENTS.items():
        if part in parts:
            raise file.unreadable(f"is {kind}; save it as .xlsx or as CSV.")
    return False


def open_sheet(file: InputFile, archive: ZipFile) -> tuple[Sheet | None, list[str]]:
    """Return the sheet to load, unless it is empty, and any notice about the choice."""
    try:
        from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum
    except ImportError:
        # For any other kind of error, a landing folder would blame the file and set it aside.
        raise StorageError(
            f"{file.origin} is an Excel workbook, whose reader is not installed; "
            "run: pip install 'headrace[excel]'"
        ) from None

    def load(name: str) -> Sheet | None:
        if not (found := survey.of_sheet(name)).values:
            return None
        cells = workbook.get_sheet_by_name(name, load_merged_cells=False)
        header = find_header(file, _filled_rows(cells))
        return header and Sheet(name, cells, found, header)

    with reporting_faults(file):
        survey = WorkbookSurvey(file, archive)
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(file.read(0, file.size)))
        sheets = workbook.sheets_metadata
        tabs = [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]
        if (wanted := file.settings.options.sheet) is not None:
            return load(_named_sheet(file, wanted, workbook.sheet_names, tabs)), []
        names = [sheet.name for sheet in sheets if sheet.typ == SheetTypeEnum.WorkSheet]
        chosen, filled, keyed = None, [], []
        for sheet in filter(None, (load(name) for name in names if name in tabs)):
            filled.append(sheet.name)
            keyed += [sheet.name] * sheet.header.has_key
            chosen = sheet if chosen is None or keyed == [sheet.name] else chosen
        if not filled and (hidden := [n for n in names if n not in tabs and load(n)]):
            raise file.unreadable(
                f"has data only in hidden sheets ({listed(hidden)}); choose one with "
                "--set sheet=NAME."
            )
    if len(filled) <= 1:
        return chosen, []
    if len(keyed) != 1:
        raise file.unreadable(
            f"has several sheets with data ({listed(keyed or filled)})"
            f"{'' if keyed else ', and none names the key'}; choose one with --set sheet=NAME."
        )
    return chosen, [f"Only sheet {keyed[0]!r} was read, because no other names the key."]


@contextmanager
def reporting_faults(file: InputFile) -> Iterator[None]:
    from python_calamine import CalamineError

    try:
        yield
    except (CalamineError, ParseError, LookupError, ValueError, OverflowError) as error:
        cause = first_line(error)[:200]
        raise file.unreadable(
            f"is not a valid workbook ({cause}); open it in Excel and save it again."
        ) from error


def _named_sheet(file: InputFile, wanted: str, names: list[str], tabs: list[str]) -> str:
    """A name wins over a number, since sheets are often named for years."""
    numbered = {str(number): name for number, name in enumerate(tabs, 1)}
    known = numbered | {name.strip().lower(): name for name in names} | {n: n for n in names}
    if found := known.get(wanted) or known.get(wanted.strip().lower()):
        return found
    raise file.unreadable(
        f"has no sheet {wanted!r}; choose among {listed(names)} with --set sheet=NAME."
    )


def _filled_rows(cells: "CalamineSheet") -> Iterator[NumberedRow]:
    if cells.start is not None:
        rows = enumerate(cells.iter_rows(preserve_errors=True, empty_as_none=True), 1)
        yield from ((number, row) for number, row in rows if row.count(None) < len(row))
