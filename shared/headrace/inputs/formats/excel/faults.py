"""The rows of a sheet that are rejected before they are read, as their values are not known."""

import datetime as dt
from collections.abc import Iterator, Sequence

from headrace.inputs.batch import Reject
from headrace.inputs.fit.shaping.dependencies import key_inputs
from headrace.inputs.formats.csv_header import bare_name
from headrace.inputs.formats.excel.cells import may_have_lost_digits, text_of
from headrace.inputs.formats.excel.header import NumberedRow
from headrace.inputs.formats.excel.survey import column_letters
from headrace.inputs.formats.excel.workbook import Sheet
from headrace.inputs.formats.input_file import InputFile
from headrace.inputs.roles import is_among
from headrace.inputs.values.json_values import to_json


def sound_rows(
    file: InputFile, sheet: Sheet, names: Sequence[str], rejects: list[Reject]
) -> Iterator[NumberedRow]:
    """Yield the rows whose values are known, and add a reject for each of the others."""
    roles, first, survey = file.settings.roles, sheet.first_column, sheet.survey
    named = [(at, bare_name(name)) for at, name in enumerate(names[: sheet.cells.width]) if name]
    inputs = key_inputs(roles)
    key = [at for at, _ in named if is_among(roles.shaping.renamed(names[at]), inputs)]
    uncalculated = dict(sorted(survey.uncalculated, reverse=True))
    if sheet.header.row in uncalculated:
        cause = _uncalculated(sheet.header.row, uncalculated[sheet.header.row])
        raise file.unreadable(f"has a header that cannot be read. {cause}")
    negative_rows = {row for row, _ in survey.negative}

    def fault(number: int, row: Sequence[object]) -> str | None:
        if (column := uncalculated.pop(number, None)) is not None:
            return _uncalculated(number, column)
        for at in key:
            if may_have_lost_digits(row[at]):
                return _too_long(number, first + at)
        for at, value in enumerate(row) if number in negative_rows else ():
            if isinstance(value, dt.time) and (number, first + at) in survey.negative:
                cell = f"{column_letters(first + at)}{number}"
                return f"Cell {cell} is a date before the workbook's calendar; write it as text."
        cells = ((row[at], name) for at, name in named)
        if named and all(isinstance(v, str) and bare_name(v) == name for v, name in cells):
            return "It repeats the header."
        return None

    # These rejects are not shaped, so they must not keep what the table drops or hashes. They
    # keep the key, by which a sync knows not to delete it.
    private = [*roles.shaping.drop, *roles.shaping.hash]
    shown = [at for at in key if not is_among(roles.shaping.renamed(names[at]), private)]
    shown = shown if private else [at for at, _ in named]
    if file.settings.mode == "sync":
        _check_keys_are_known(file, sheet, key)
    for number, row in sheet.rows():
        if reason := fault(number, row):
            record = to_json({names[at]: text_of(row[at]) for at in shown})
            rejects.append(Reject(file.origin, number, reason, record))
        else:
            yield number, row
    # A row of nothing but such formulas looks empty.
    rejects += [
        Reject(file.origin, number, _uncalculated(number, column), "")
        for number, column in uncalculated.items()
        if number > sheet.header.row
    ]


def _check_keys_are_known(file: InputFile, sheet: Sheet, key: Sequence[int]) -> None:
    """A sync would delete the stored row of a key that cannot be read."""
    for row, column in sorted(sheet.survey.uncalculated):
        if row > sheet.header.row and column - sheet.first_column in key:
            raise file.unreadable(f"cannot be synced. {_uncalculated(row, column)}")
    for row, cells in sheet.rows():
        for at in key:
            if may_have_lost_digits(cells[at]):
                raise file.unreadable(
                    f"cannot be synced. {_too_long(row, sheet.first_column + at)}"
                )


def _too_long(row: int, column: int) -> str:
    return (
        f"Cell {column_letters(column)}{row} is a key of over 15 digits, of which a workbook may "
        "have lost some; export that column as text."
    )


def _uncalculated(row: int, column: int) -> str:
    return (
        f"Cell {column_letters(column)}{row} has a formula that was never calculated; open the "
        "workbook in Excel and save it again."
    )
