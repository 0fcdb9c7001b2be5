"""What a CSV file's cells show of how it spells numbers and dates, and what a table keeps of that.

An option counts first, then what the file shows, then what the table's last such file showed.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from headrace.errors import InvalidInput
from headrace.inputs.batch import Batch
from headrace.inputs.fit.shaping.dependencies import all_reads
from headrace.inputs.formats.input_file import ReadSettings
from headrace.inputs.learned import Learned
from headrace.inputs.roles import is_among
from headrace.inputs.values.arrays import one_chunk
from headrace.inputs.values.kinds import is_moment, is_number
from headrace.inputs.values.spellings import SPELLED_NUMBER, WEEKDAY, Locale
from headrace.inputs.values.text_values import matches, without_null_spellings

COMMA_REMEMBERED = (
    "Earlier files had decimal commas, so a number such as 1.250 is read as 1250; "
    "--set decimal_separator=point changes that."
)
_GLANCE_CELLS = 8
_SAMPLE_CELLS = 1000


class _Sign(StrEnum):
    """What a column shows. The last three are cells that can be read either way."""

    COMMA = ","
    POINT = "."
    DMY = "dmy"
    MDY = "mdy"
    DOTTED = "1.234"
    WITH_COMMA = "1,234"
    UNORDERED = "3/4/2026"


_MARKS, _ORDERS = frozenset([_Sign.COMMA, _Sign.POINT]), frozenset([_Sign.DMY, _Sign.MDY])
_WHOLE = r"\d[\d '\x{a0}\x{202f}\x{2019}]*"
_LONG = rf"(0|\d{{4,}}|{_WHOLE}[^\d.,]\d{{3}})"
_DAY_OVER_12 = r"(1[3-9]|2\d|3[01])"
_YEAR_ON = r"\d\d(\d\d)?(\D.*)?"
_DAY = f"(?i:{WEEKDAY})"
_PATTERNS = {
    _Sign.COMMA: rf"[-+]?([1-9]\d{{0,2}}(\.\d{{3}})+,\d+|{_WHOLE},(\d\d?|\d{{4,}})|{_LONG},\d+)",
    _Sign.POINT: (
        rf"[-+]?([1-9]\d{{0,2}}(,\d\d\d?)*,\d{{3}}\.\d+|[1-9]\d{{0,2}}(,\d\d\d?)+,\d{{3}}"
        rf"|{_WHOLE}\.(\d\d?|\d{{4,}})|{_LONG}\.\d+)"
    ),
    _Sign.DMY: rf"{_DAY}{_DAY_OVER_12}(/\d\d?/{_YEAR_ON}|-\d\d?-\d{{4}}.*)",
    _Sign.MDY: rf"{_DAY}\d\d?(/{_DAY_OVER_12}/{_YEAR_ON}|-{_DAY_OVER_12}-\d{{4}}.*)",
    _Sign.DOTTED: r"[-+]?[1-9]\d{0,2}\.\d{3}",
    _Sign.WITH_COMMA: r"[-+]?[1-9]\d{0,2},\d{3}",
    _Sign.UNORDERED: rf"{_DAY}\d\d?(/\d\d?/{_YEAR_ON}|-\d\d?-\d{{4}}.*)",
}
_MILLIONS = r"[-+]?[1-9]\d{0,2}(\.\d{3}){2,}"  # In a new column, it may be an IP address.
_UNORDERED = re.compile(_PATTERNS[_Sign.UNORDERED])
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?")
_PLAIN_FRACTION = re.compile(r"-?(\d+\.(\d\d?|\d{4,})|(0|\d{4,})\.\d+)")
_MAY_BE_NUMBER = re.compile(rf"{SPELLED_NUMBER}|.{{0,4}}")  # A short one may be a null.


@dataclass(frozen=True)
class Shown:
    """The signs in the rows of a file that have been looked at. The first to show a way stand."""

    settings: ReadSettings
    separator: str
    signs: frozenset[tuple[str, _Sign]] = frozenset()  # Each with its column, in lower case.

    @property
    def is_in_doubt(self) -> bool:
        """Say whether some cell's meaning hangs on what the file's other rows show."""
        found = {sign for _, sign in self.signs}
        # Between commas, 1.234 is so seldom a thousand that it is worth no second reading.
        either = {_Sign.WITH_COMMA, *([] if self.separator == "," else [_Sign.DOTTED])}
        has_numbers = bool(found & either) and not found & _MARKS
        return has_numbers or (_Sign.UNORDERED in found and not found & _ORDERS)

    def after(self, rows: pa.Table) -> Self:
        options, roles, schema = self.settings.options, self.settings.roles, self.settings.schema
        found = {sign for _, sign in self.signs}
        wants_mark = not (options.decimal_separator or found & _MARKS)
        wants_order = not (options.date_order or found & _ORDERS)
        kinds = (*zip(schema.names, schema.types, strict=True), *roles.types.items())
        # The type of a derived or hashed column says nothing of the cells that it is made from.
        shaping = roles.shaping
        read = all_reads(shaping)
        remade = read.intersection([*shaping.expressions, *map(str.lower, shaping.hash)])
        types = {name.lower(): kind for name, kind in kinds if name.lower() not in remade}
        unread = shaping.secrets - read
        signs = set(self.signs)
        for position, name in enumerate(shaping.renamed(n).lower() for n in rows.column_names):
            kind = pa.string() if name in unread else types.get(name)
            is_new = kind is None or pa.types.is_null(kind)
            # A key with a fraction is text.
            for_mark = wants_mark and (not is_among(name, roles.key) if is_new else is_number(kind))
            for_order = wants_order and (is_new or is_moment(kind))
            if for_mark or for_order:
                column = rows.column(position)
                first = [cell.strip() for cell in _filled(column, _GLANCE_CELLS).to_pylist()]
                if for_mark:
                    signs.update((name, sign) for sign in _number_signs(column, first, is_new))
                if for_order:
                    signs.update((name, sign) for sign in _date_signs(column, first, is_new))
        return replace(self, signs=frozenset(signs))

    def settle(self, batch: Batch, schema: pa.Schema, learned: Learned) -> tuple[Batch, Learned]:
        # A column may have become text since the file was opened.
        found = {
            sign
            for name, sign in self.signs
            if is_among(name, self.settings.roles.shaping.derive)
            or not any(c.name.lower() == name and c.type == pa.string() for c in schema)
        }
        marks, orders = found & _MARKS, found & _ORDERS
        given, mark = Locale.from_options(self.settings.options), learned.decimal_separator
        has_dotted = any(
            sign is _Sign.DOTTED and not any((name, shown) in self.signs for shown in _MARKS)
            for name, sign in self.signs
        )
        if len(marks) == 2:  # Then each column speaks for itself.
            if has_dotted and mark == ",":
                raise InvalidInput(
                    f"{batch.origin} has decimal commas and decimal points, so 1.234 may be a "
                    "fraction or not; say which with --set decimal_separator=comma or point."
                )
            mark = None
        elif marks == {self.separator} and has_dotted and mark != ",":
            mark = None  # Between commas, a quoted 1,2 may be a list, and 1.259 is a fraction.
        elif marks:
            mark = marks.pop().value
            learned = replace(learned, decimal_separator=mark)
        elif has_dotted and mark == ",":
            batch = replace(batch, notices=[*batch.notices, COMMA_REMEMBERED])
        if len(orders) == 1:
            learned = replace(learned, date_order=next(iter(orders)).value)
        order = learned.date_order if len(orders) < 2 else None
        return replace(batch, locale=given.or_else(Locale(mark, order))), learned


def _number_signs(column: pa.ChunkedArray, first: list[str], is_new: bool) -> Iterator[_Sign]:
    """Clean files must stay cheap, so a few cells or a search of the bytes come first."""
    if is_new and not any(map(_MAY_BE_NUMBER.fullmatch, first)):
        return
    if not may_hold(column, b","):
        if all(map(_PLAIN_NUMBER.fullmatch, first)) and any(map(_PLAIN_FRACTION.fullmatch, first)):
            yield _Sign.POINT
            return
        if not may_hold(column, b"."):
            return
    cells = without_null_spellings(one_chunk(column)).drop_null()
    if is_new and not _is_mostly(cells, SPELLED_NUMBER):
        return
    commas = _count(cells, _PATTERNS[_Sign.COMMA] + ("" if is_new else f"|{_MILLIONS}"))
    points = _count(cells, _PATTERNS[_Sign.POINT])
    if commas or points:
        yield _Sign.COMMA if commas > points else _Sign.POINT
    else:
        yield from (s for s in (_Sign.DOTTED, _Sign.WITH_COMMA) if _count(cells, _PATTERNS[s]))


def _date_signs(column: pa.ChunkedArray, first: list[str], is_new: bool) -> Iterator[_Sign]:
    if not any(map(_UNORDERED.fullmatch, first)) and not may_hold(column, b"/"):
        return
    pattern = _PATTERNS[_Sign.UNORDERED]
    if is_new and not _is_mostly(without_null_spellings(_filled(column, _SAMPLE_CELLS)), pattern):
        return
    cells = without_null_spellings(one_chunk(column).unique())
    yield from (s for s in (*_ORDERS, _Sign.UNORDERED) if _count(cells, _PATTERNS[s]))


def _filled(column: pa.ChunkedArray, count: int) -> pa.Array:
    first = column[:count]
    return one_chunk(column.drop_null()[:count] if first.null_count else first)


def may_hold(column: pa.ChunkedArray, character: bytes) -> bool:
    """Search the bytes of a text column, which may include rows that were sliced off."""
    contents = (chunk.buffers()[2] for chunk in column.chunks)
    return any(content and character in content.to_pybytes() for content in contents)


def _is_mostly(cells: pa.Array, pattern: str) -> bool:
    """Only a column of numbers, or of dates, has a say: free text may look like anything."""
    sample = cells.drop_null()[:_SAMPLE_CELLS]
    return _count(sample, pattern) >= 0.8 * len(sample)


def _count(cells: pa.Array, pattern: str) -> int:
    return int(pc.sum(matches(cells, pattern)).as_py() or 0)
