"""Finding a sheet's header, below any title."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

from headrace.inputs.fit.shaping.dependencies import inputs_of
from headrace.inputs.formats.csv_header import bare_name
from headrace.inputs.formats.excel.cells import text_of
from headrace.inputs.formats.input_file import InputFile
from headrace.inputs.roles import is_among

_ROWS_ABOVE_MAX = 50

NumberedRow = tuple[int, Sequence[Any]]


class SheetHeader(NamedTuple):
    """A sheet's column names, some of which may be empty, and the row that has them."""

    names: list[str]
    row: int  # 0 if they come from `csv_columns`.
    has_key: bool


def find_header(file: InputFile, rows: Iterable[NumberedRow]) -> SheetHeader | None:
    """The header is the first row that names the key. Failing that, the first with any text."""
    named = ((row, [(text_of(cell) or "").strip() for cell in cells]) for row, cells in rows)
    top = list(islice(((row, names) for row, names in named if any(names)), _ROWS_ABOVE_MAX + 1))
    if not top:
        return None
    if given := file.settings.options.csv_columns:
        return _header_with(given, top)
    roles = file.settings.roles
    key = [name for name in roles.key if not is_among(name, file.constants)]
    stored = {name.lower() for name in key if not is_among(name, roles.shaping.derive)}
    derived = (name for name in key if is_among(name, roles.shaping.derive))
    inputs = {each.lower() for name in derived for each in inputs_of(roles.shaping, name)}
    inputs -= set(map(str.lower, file.constants))
    renamed = [{roles.shaping.renamed(name).lower() for name in names} for _, names in top]
    keyed = [position for position, names in enumerate(renamed) if stored <= names]

    def likeness(position: int) -> tuple[int, int]:
        """A derived key is in no header, but the columns that it is made of are."""
        count = len(inputs & renamed[position])
        return count, count and len(renamed[position] - {""})

    best = max(keyed, key=likeness, default=0)
    row, names = top[best]
    is_made = not inputs or bool(inputs & renamed[best])
    return SheetHeader(names, row, has_key=bool(keyed) and is_made)


def _header_with(given: Sequence[str], top: list[tuple[int, list[str]]]) -> SheetHeader:
    """A row is a header if it has most of the `csv_columns`, however it spaces and cases them."""
    spellings = {bare_name(name): name for name in given}
    for row, names in top:
        if 2 * len(spellings.keys() & set(map(bare_name, names))) > len(given):
            names = [spellings.get(bare_name(name), name) for name in names]
            return SheetHeader(names, row, has_key=True)
    return SheetHeader(list(given), 0, has_key=True)
