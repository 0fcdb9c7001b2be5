"""Files as users send them, and loading them as `headrace upsert` does."""

import io
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import xlsxwriter

from headrace import Table
from headrace.declaration import Declaration
from headrace.sources.loading import load
from support.files import drop


def upsert(path, name, content, **declared):
    file = drop(path.parent, name, content)
    return load(str(path), [str(file)], Declaration(**{"key": ["id"], **declared}))[1]


def rows_of(path):
    return Table.open(path).to_arrow().sort_by("id").to_pylist()


def parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), content := io.BytesIO())
    return content.getvalue()


def zipped(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(content := io.BytesIO(), "w", method) as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return content.getvalue()


def workbook(sheets, edit=lambda book: None, **options):
    """Make a workbook of one sheet's rows, or of several by name."""
    options = {"default_date_format": "yyyy-mm-dd hh:mm", "in_memory": True, **options}
    with xlsxwriter.Workbook(content := io.BytesIO(), options) as book:
        for name, rows in (sheets if isinstance(sheets, dict) else {"Data": sheets}).items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)
        edit(book)
    return content.getvalue()
