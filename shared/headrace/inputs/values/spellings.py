"""The ways in which people and spreadsheets spell numbers, dates and booleans in CSV.

Cells are rewritten in the plain spelling, which `text_values` reads. A clean file never comes here.
"""

import re
from dataclasses import dataclass
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from headrace.errors import InvalidInput
from headrace.inputs.values.kinds import is_number
from headrace.inputs.values.text_values import NUMBER, matches, without_null_spellings
from headrace.options import Options

_SAMPLE_CELLS = 50
_GAP = "[ '\u00a0\u202f\u2019]"  # Between thousands, whatever the decimal separator.
_WITH_POINT = (
    rf"[-+]?([1-9]\d{{0,2}}((,|{_GAP})\d{{3}})+|[1-9]\d?(,\d\d)+,\d{{3}}|0|[1-9]\d*)(\.\d+)?"
)
_WITH_COMMA = rf"[-+]?([1-9]\d{{0,2}}((\.|{_GAP})\d{{3}})+|0|[1-9]\d*)(,\d+)?"
SPELLED_NUMBER = f"{_WITH_POINT}|{_WITH_COMMA}"
_MONTHS = ["january", "february", "march", "april", "may", "june", "july", "august"]
_MONTHS += ["september", "october", "november", "december"]
WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6}\.?,? +)?"
# Hours from UTC. CST, IST and BST are left out, because each names several zones.
_ZONES = {"z": 0, "ut": 0, "utc": 0, "gmt": 0, "cet": 1, "cest": 2, "eet": 2, "eest": 3, "jst": 9}
_ZONES |= {"est": -5, "edt": -4, "cdt": -5, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7}
_ZONE = rf"(?:(?:GMT|UTC)[-+]\d|(?:GMT|UTC)?[-+]\d\d)(?::?\d\d)?|{'|'.join(_ZONES)}"
_TIME = (
    r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<part>\d+))?)?"
    r"(?:[\s\u202f]?(?P<half>[ap]m))?"
)
# JavaScript, e-mail and Go name the zone again after its offset.
_NAME_OF_OFFSET = r"(?:(?<=[-+]\d{4}) (?:\([^()]*\)|(?-i:[A-Z]{3,5})))?"
_CLOCK = rf"(?:(?:,? +|T|,? at |:){_TIME}\s?(?P<zone>{_ZONE})?{_NAME_OF_OFFSET})?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_MONTH = r"(?P<month>[a-z]{3,9})\.?"
_DATES = [
    re.compile(WEEKDAY + date, re.IGNORECASE | re.ASCII)
    for date in (
        r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)" + _CLOCK,
        r"(?P<day>\d\d?)\.(?P<month>\d\d?)\.(?P<year>\d{4})" + _CLOCK,
        r"(?P<first>\d\d?)(?P<mark>[-/])(?P<other>\d\d?)(?P=mark)(?P<year>\d{4}|(?<=/)\d\d)"
        + _CLOCK,
        rf"{_DAY}[-/ ]{_MONTH}(?:[-/]|,? )(?P<year>\d{{4}}|\d\d){_CLOCK}",
        rf"{_MONTH} +{_DAY},? (?P<year>\d{{4}}){_CLOCK}",
        # C's ctime. Java and date(1) put a zone before the year, and Git puts one after it.
        rf"{_MONTH} +{_DAY} {_TIME}(?: (?P<zone>{_ZONE}))? (?P<year>\d{{4}})",
        rf"{_MONTH} +{_DAY} {_TIME} (?P<year>\d{{4}}) (?P<zone>{_ZONE})",
    )
]
# In a column that is known to hold dates, these can be nothing else.
_SHORT_DATES = [
    re.compile(r"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)", re.ASCII),
    re.compile(
        r"(?P<day>\d\d?)\.(?P<month>\d\d?)\.(?P<year>\d\d)" + _CLOCK, re.IGNORECASE | re.ASCII
    ),
]
TRUTHS = [
    ("true", "false"),
    ("yes", "no"),
    ("y", "n"),
    ("t", "f"),
    ("on", "off"),
    ("wahr", "falsch"),
]


@dataclass(frozen=True)
class Locale:
    """How one file writes numbers and dates, where an option, its cells or its table say."""

    decimal_separator: str | None = None
    date_order: str | None = None
    may_guess: bool = True  # From a column's own cells. Not if they come from several files.

    @classmethod
    def from_options(cls, options: Options) -> Self:
        marks = {"comma": ",", "point": "."}
        return cls(marks.get(options.decimal_separator or ""), options.date_order)

    def or_else(self, other: "Locale") -> Self:
        mark = self.decimal_separator or other.decimal_separator
        return type(self)(mark, self.date_order or other.date_order)


def respell(cells: pa.Array, target: pa.DataType, locale: Locale) -> pa.Array:
    """Rewrite trimmed cells for a column of a known type. What cannot be read is left as it is."""
    if pa.types.is_boolean(target):
        return _plain_booleans(cells)
    if pa.types.is_temporal(target):
        return _plain_dates(cells, locale, [*_DATES, *_SHORT_DATES])
    if is_number(target):
        return _plain_numbers(cells, locale)
    return cells


def respell_new_column(text: pa.Array, locale: Locale, *, is_key: bool) -> pa.Array:
    """Rewrite a column whose type is yet to be inferred, if its first cells look like one kind."""
    first = without_null_spellings(text.drop_null()[: 20 * _SAMPLE_CELLS])
    sample = first.drop_null()[:_SAMPLE_CELLS]
    cells = sample.to_pylist()
    if not cells:
        return text
    if all(any(date.fullmatch(cell) for date in _DATES) for cell in cells):
        is_plain = all(
            re.fullmatch(r"\d{4}-\d\d-\d\d([T ]\d\d:[\d:.+Z-]*)?", cell) for cell in cells
        )
        return text if is_plain else _plain_dates(without_null_spellings(text), locale, _DATES)
    if is_key or all(re.fullmatch(r"\d{3}( \d{3}){2,}", cell) for cell in cells):  # Telephones.
        return text
    if pc.all(matches(sample, SPELLED_NUMBER)).as_py():
        has_marks = (
            locale.decimal_separator == ","
            or pc.any(pc.match_substring_regex(text, f",|\\d{_GAP}\\d")).as_py()
        )
        return _plain_numbers(without_null_spellings(text), locale) if has_marks else text
    if {cell.lower() for cell in cells} <= {word for pair in TRUTHS for word in pair}:
        trimmed = without_null_spellings(text)
        # Only both of a pair make a boolean: NO alone may be Norway, and F female.
        if set(pc.ascii_lower(trimmed).drop_null().unique().to_pylist()) in map(set, TRUTHS):
            return _plain_booleans(trimmed)
    return text


def _check_may_guess(locale: Locale) -> None:
    if not locale.may_guess:
        raise InvalidInput("One file's cells cannot say how another's are meant.")


def _plain_booleans(cells: pa.Array) -> pa.Array:
    words = pa.array([word for pair in TRUTHS for word in pair])
    plain = pa.array(["true", "false"] * len(TRUTHS))
    return pc.coalesce(plain.take(pc.index_in(pc.ascii_lower(cells), words)), cells)


def _plain_numbers(cells: pa.Array, locale: Locale) -> pa.Array:
    with_point, with_comma = matches(cells, f"{_WITH_POINT}|{NUMBER}"), matches(cells, _WITH_COMMA)
    separator = locale.decimal_separator
    if separator is None:
        _check_may_guess(locale)
        only_point = pc.sum(pc.and_not(with_point, with_comma)).as_py() or 0
        only_comma = pc.sum(pc.and_not(with_comma, with_point)).as_py() or 0
        either = cells.filter(
            pc.and_(pc.and_(with_point, with_comma), pc.match_substring(cells, ","))
        )
        if not (only_point or only_comma) and len(either):
            raise InvalidInput(
                f"The comma in {either[0].as_py()} may mark decimals or thousands; say which with "
                "--set decimal_separator=comma or --set decimal_separator=point."
            )
        separator = "," if only_comma > only_point else "."
    thousands = r"\." if separator == "," else ","
    plain = pc.replace_substring_regex(cells, f"{thousands}|{_GAP}", "")
    return pc.if_else(
        with_comma if separator == "," else with_point, pc.replace_substring(plain, ",", "."), cells
    )


def _plain_dates(cells: pa.Array, locale: Locale, spellings: list[re.Pattern[str]]) -> pa.Array:
    distinct = cells.unique().drop_null()
    texts = distinct.to_pylist()
    found = [
        next(filter(None, (date.fullmatch(text) for date in spellings)), None) for text in texts
    ]
    unordered = [date for date in found if date and "first" in date.groupdict()]
    if unordered and locale.date_order is None:
        _check_may_guess(locale)
    order = locale.date_order or _date_order(unordered)
    plain = [_to_iso(m.groupdict(), order) if m else t for m, t in zip(found, texts, strict=True)]
    return pa.array(plain, pa.string()).take(pc.index_in(cells, distinct))


def _date_order(dates: list[re.Match[str]]) -> str:
    day_first = any(int(date["first"]) > 12 for date in dates)
    month_first = any(int(date["other"]) > 12 for date in dates)
    unclear = [date[0] for date in dates if int(date["first"]) != int(date["other"])]
    if unclear and day_first == month_first:
        raise InvalidInput(
            f"The date {unclear[0]} may have its day or its month first; say which with "
            "--set date_order=dmy or --set date_order=mdy."
        )
    return "dmy" if day_first else "mdy"


def _to_iso(parts: dict[str, str], order: str) -> str:
    if "first" in parts:
        first, other = parts["first"], parts["other"]
        parts["day"], parts["month"] = (first, other) if order == "dmy" else (other, first)
    name = parts["month"].lower()
    month = (
        int(name)
        if name.isdigit()
        else next((n for n, m in enumerate(_MONTHS, 1) if m.startswith(name)), 0)
    )
    year = int(parts["year"])
    if len(parts["year"]) == 2:
        year += 1900 if year >= 69 else 2000
    date = f"{year:04}-{month:02}-{int(parts['day']):02}"
    if not parts.get("hour"):
        return date
    hour = int(parts["hour"])
    if parts["half"]:
        hour = hour % 12 + 12 * (parts["half"].lower() == "pm") if hour <= 12 else 99
    seconds = (parts["second"] or "00") + (f".{parts['part']}" if parts["part"] else "")
    return f"{date}T{hour:02}:{parts['minute']}:{seconds}{_offset(parts['zone'] or '')}"


def _offset(zone: str) -> str:
    if zone.isalpha():
        return f"{hours:+03}:00" if (hours := _ZONES[zone.lower()]) else "Z"
    offset = zone.upper().removeprefix("GMT").removeprefix("UTC").replace(":", "")
    return offset if len(offset) % 2 or not offset else f"{offset[0]}0{offset[1:]}"
