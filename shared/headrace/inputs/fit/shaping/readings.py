"""The types in which an expression sees its inputs.

A cell has its column's type, if the table has one that it fits. Otherwise it is typed by itself,
and never by its neighbours, so that the boundaries of batches change nothing. For the same reason,
a type that the table has only inferred changes neither a cell's spelling nor how text is read.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from headrace.delta.schema import TIMESTAMP, TIMESTAMP_NTZ, nested_types, type_name
from headrace.errors import InvalidInput
from headrace.inputs.batch import Notation
from headrace.inputs.fit.casting import cast_column
from headrace.inputs.fit.inference import storable_type
from headrace.inputs.fit.shaping.columns import Part, parts_of, text_of
from headrace.inputs.values.arrays import Integers, Mask, one_chunk, to_mask
from headrace.inputs.values.plain_arrays import without_wrappers
from headrace.inputs.values.python_values import UNCONVERTIBLE
from headrace.inputs.values.spellings import SPELLED_NUMBER, Locale
from headrace.inputs.values.text_values import (
    BOOLEAN,
    DATE,
    INTEGER,
    LOCAL_TIME,
    NUMBER,
    ZONED_TIME,
    matches,
    without_null_spellings,
)

_TIMES = [(DATE, pa.date32()), (LOCAL_TIME, TIMESTAMP_NTZ), (ZONED_TIME, TIMESTAMP)]
_OTHER_TIME = r"(\pL+\.?,? +)?(\d{1,4}[-/. ]+\w+|\pL{3,}\.?[-/ ]+\d\d?\pL*)[-/., ]+\d{1,4}(\D.*)?"
_SPELLINGS = [
    (INTEGER, pa.int64()),
    (INTEGER, pa.decimal128(38, 0)),
    (NUMBER, pa.float64()),
    (BOOLEAN, pa.bool_()),
    *_TIMES,
]
_OF_CSV = [
    (SPELLED_NUMBER, pa.float64()),
    *((_OTHER_TIME, kind) for kind in (pa.date32(), TIMESTAMP_NTZ, TIMESTAMP)),
]
_PADDED = r"[-+]?\d+"  # Such as 007, which is text unless only a number will do.
_MAY_BE_TYPED = rf"[-+]?\d.*|{BOOLEAN}|{NUMBER}|{SPELLED_NUMBER}|{_OTHER_TIME}"
_NULL_TYPES = [pa.null(), TIMESTAMP_NTZ, pa.int64(), pa.string(), pa.list_(pa.string())]


class Cells(NamedTuple):
    """Some cells of an input that are read alike."""

    rows: Integers
    readings: list[pa.Array]  # The first that the expression can take counts.
    source: pa.Array  # What to spell, where the expression wants text.
    is_loose: bool = True
    is_text: bool = False  # Their column is, whatever they look like.
    misfit: str | None = None  # Why they have no reading.


@dataclass(frozen=True, kw_only=True)
class Input:
    """A column or a field that an expression reads, with what is known of its type."""

    name: str
    values: pa.Array
    notation: Notation = Notation.TYPED
    locale: Locale | None = None
    kind: pa.DataType | None = None
    is_declared: bool = False
    is_from_path: bool = False
    is_secret: bool = False

    def take(self, rows: Integers) -> Self:
        return (
            self if len(rows) == len(self.values) else replace(self, values=self.values.take(rows))
        )

    def cells(self, *, is_thorough: bool) -> Iterator[Cells]:
        """Only if it is thorough does text have a second reading, as what it spells."""
        for part in parts_of(self.values):
            if self.kind is None:
                yield from self._alone(part, is_thorough)
                continue
            typed, misfits = self._cast(part.values, self.kind)
            fitting, rest = _split(Part(part.rows, typed), ~misfits), _split(part, misfits)
            if self.is_declared:
                yield Cells(fitting.rows, [_plain(fitting.values)], fitting.values, is_loose=False)
                misfit = f"its {self.name!r} does not fit the type {type_name(self.kind)}"
                yield Cells(rest.rows, [], rest.values, misfit=misfit)
                continue
            source = _split(part, ~misfits)
            if self.kind != pa.string():
                yield Cells(fitting.rows, [_plain(fitting.values)], source.values)
            elif pa.types.is_primitive(source.values.type):
                yield from map(_or_as_text, self._alone(source, is_thorough))
            else:
                yield from map(_or_as_text, self._alone(fitting, is_thorough))
            if len(rest.rows):  # The column may be about to widen.
                yield from self._alone(rest, is_thorough)

    def _cast(self, values: pa.Array, kind: pa.DataType) -> tuple[pa.Array, Mask]:
        try:
            typed, misfits = cast_column(
                pa.chunked_array([values]),
                kind,
                self.notation,
                declared=self.is_declared or self.is_from_path,
                locale=self.locale,
                rounded=set(),
            )
        except InvalidInput:
            if not self.is_secret:
                raise
            raise InvalidInput(
                f"Column {self.name!r} can be read in two ways; say which with --set date_order "
                "or --set decimal_separator."
            ) from None
        return one_chunk(typed), np.zeros(len(values), np.bool_) if misfits is None else misfits

    def _alone(self, part: Part, is_thorough: bool) -> Iterator[Cells]:
        part = Part(part.rows, without_wrappers(part.values))
        kind = part.values.type
        if kind == pa.string():
            if is_thorough or self.notation is not Notation.TYPED:
                yield from _spelled(part, self.notation, self.locale)
            else:
                yield Cells(part.rows, [part.values], part.values)
            return
        misfits = np.ones(len(part.rows), np.bool_)
        with suppress(InvalidInput):
            if UNCONVERTIBLE not in nested_types(kind):
                typed, misfits = self._cast(part.values, storable_type(self.name, kind))
                rows, typed = _split(Part(part.rows, typed), ~misfits)
                is_null, source = pa.types.is_null(typed.type), _split(part, ~misfits).values
                yield _nulls(rows) if is_null else Cells(rows, [_plain(typed)], source)
        rest = _split(part, misfits)
        yield Cells(rest.rows, [], rest.values, misfit=f"its {self.name!r} has no type of Delta's")


def possible_types(kind: pa.DataType | None, *, is_declared: bool) -> tuple[pa.DataType, ...]:
    """Return the types in which some cell of a column may be read."""
    spelled = tuple(dict.fromkeys(each for _, each in _SPELLINGS))
    if kind is None:
        return tuple(_NULL_TYPES)
    if kind == pa.string() and not is_declared:
        return (kind, *spelled)
    return (pa.int64() if pa.types.is_integer(kind) else kind,)


def spelling(cells: Cells, positions: Integers) -> pa.Array:
    return text_of(cells.source.take(positions))


def _or_as_text(cells: Cells) -> Cells:
    """A cell of a text column may look like a number, and yet be compared with its like."""
    if cells.misfit or any(reading.type == pa.string() for reading in cells.readings):
        return cells
    return cells._replace(readings=[*cells.readings, text_of(cells.source)], is_text=True)


def _spelled(part: Part, notation: Notation, locale: Locale | None) -> Iterator[Cells]:
    """Sort text by what each cell spells. That comes first only as far as its notation says."""
    is_null = to_mask(part.values.is_null())
    yield _nulls(part.rows[is_null])
    part, is_csv = _split(part, ~is_null), notation is Notation.CSV
    trimmed = without_null_spellings(part.values) if is_csv else part.values
    says_null = to_mask(trimmed.is_null())
    rows, text = _split(part, says_null)
    yield Cells(rows, [text, *_nulls(rows).readings], text)

    is_left, locale = ~says_null, replace(locale or Locale(), may_guess=False)
    open_rows = np.flatnonzero(to_mask(matches(trimmed, _MAY_BE_TYPED)))
    for pattern, kind in [*_SPELLINGS, (_PADDED, pa.int64()), *(_OF_CSV if is_csv else ())]:
        open_rows = open_rows[is_left[open_rows]]
        found = open_rows[to_mask(matches(trimmed.take(open_rows), pattern))]
        if not len(found):
            continue
        with suppress(InvalidInput):  # What can be read in two ways stays text.
            typed, _ = cast_column(
                pa.chunked_array([trimmed.take(found)]),
                kind,
                notation,
                declared=pattern is _PADDED,
                locale=locale,
                rounded=None if kind == pa.int64() else set(),
            )
            found, typed = found[to_mask(typed.is_valid())], one_chunk(typed).drop_null()
            is_left[found], text = False, part.values.take(found)
            is_meant = is_csv or (notation is Notation.JSON and (pattern, kind) in _TIMES)
            is_first = is_meant and pattern is not _PADDED
            yield Cells(part.rows[found], [typed] if is_first else [text, typed], text)
    rows, text = _split(part, is_left)
    yield Cells(rows, [text], text)


def _nulls(rows: Integers) -> Cells:
    return Cells(rows, [pa.nulls(len(rows), kind) for kind in _NULL_TYPES], pa.nulls(len(rows)))


def _split(part: Part, kept: Mask) -> Part:
    return part if kept.all() else Part(part.rows[kept], part.values.filter(kept))


def _plain(values: pa.Array) -> pa.Array:
    """An integer's width is its source's choice, and must not change a result."""
    return values.cast(pa.int64()) if pa.types.is_integer(values.type) else values
