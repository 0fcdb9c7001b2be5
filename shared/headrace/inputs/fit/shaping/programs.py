"""An expression for inputs of known types, as a program that marks the rows on which it fails.

Polars fails a whole column for one bad value, and lets integers wrap. So each operation becomes a
column of its own, which is null where it fails, beside a fault that says why. A fault counts only
if the result needs that operation, as CASE, COALESCE, AND and OR decide.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from functools import lru_cache
from typing import Any, NamedTuple

import polars as pl

from headrace.errors import first_line
from headrace.inputs.fit.shaping.sql import (
    DATE_TRUNC,
    TIME_ZONE,
    Expression,
    Node,
    operands_of,
    to_polars,
)

ERRORS = (pl.exceptions.PolarsError, pl.exceptions.PanicException)
FAULTS = (
    "a value cannot be converted",
    "a number is too large for its type",
    "it divides by zero",
    "a value is out of its range",  # Any other. Polars' own words might quote a secret.
)
_UNCONVERTED, _OVERFLOW, _BY_ZERO, OTHER_FAULT = range(len(FAULTS))
_ORDERINGS, _EQUALITIES = ("Lt", "LtEq", "Gt", "GtEq"), ("Eq", "NotEq", "EqValidity")
_GROWING = ("Plus", "Minus", "Multiply", "Mul", "Abs", "Negate")
_UNITS = {"year": "1y", "quarter": "1q", "month": "1mo", "week": "1w", "day": "1d"}
_UNITS |= {"hour": "1h", "minute": "1m", "second": "1s"}
_NAIVE = pl.Datetime("us")
_EPOCH_SECONDS = (-62_135_596_800, 253_402_300_799)  # The years 1 to 9999.


class Typed(NamedTuple):
    """An input's type. A loose one is only what its cells look like."""

    dtype: pl.DataType
    is_loose: bool = False
    is_text: bool = False  # Its column is text, so 1.1 and 1.10 are two things.


class Mismatch(Exception):
    """An expression cannot take inputs of some types."""


@dataclass(frozen=True)
class Program:
    """Columns to add in turn to a frame of the inputs, and the results to take from it."""

    columns: Sequence[pl.Expr]
    value: pl.Expr
    fault: pl.Expr | None  # A position in `FAULTS`, or null.
    spelled: frozenset[str]  # The inputs that it needs as text too, named by `spelling_of`.

    def run(self, frame: pl.DataFrame) -> pl.DataFrame:
        for column in self.columns:
            frame = frame.with_columns(column)
        fault = pl.lit(None, pl.Int32) if self.fault is None else self.fault
        names = ["\x01value", "\x01fault"]
        return frame.with_columns(self.value.alias(names[0]), fault.alias(names[1])).select(names)


def spelling_of(name: str) -> str:
    return f"\x01text of {name}"


@lru_cache(maxsize=8192)
def compiled(expression: Expression, types: tuple[Typed, ...], wanted: str) -> Program | str:
    """Return the program, or why there is none. `wanted` is "text", "condition" or empty."""
    compiler = _Compiler(dict(zip(expression.inputs, types, strict=True)))
    try:
        part = compiler.part(expression.tree, as_text=wanted == "text")
    except (Mismatch, *ERRORS) as error:
        return first_line(error)  # It has seen only nulls, so it quotes no value.
    if wanted == "condition" and part.dtype not in (pl.Boolean, pl.Null):
        return "it is neither true nor false"
    if isinstance(part.dtype, pl.Duration):
        return "Delta cannot store a duration"
    value = part.value.cast(pl.Decimal(38, 0)) if part.dtype == pl.Int128 else part.value
    return Program(compiler.columns, value, part.fault, frozenset(compiler.spelled))


class _Part(NamedTuple):
    """A part of an expression, compiled."""

    value: pl.Expr
    dtype: pl.DataType
    fault: pl.Expr | None = None


class _Compiler:
    """Tries each column on a row of nulls as it adds it, to learn its type."""

    def __init__(self, types: dict[str, Typed]) -> None:
        self._types = types
        schema = {name: typed.dtype for name, typed in types.items()}
        schema |= {spelling_of(name): pl.String() for name in (*types, "")}
        self._probe = pl.DataFrame(schema=schema).clear(1)
        self.columns: list[pl.Expr] = []
        self.spelled: set[str] = set()

    def part(self, node: Node, *, as_text: bool = False) -> _Part:
        """`as_text` takes an input as it was spelled, so that 1.10 does not become 1.1."""
        ((kind, body),) = node.items()
        children = operands_of(node)
        if kind == "Column":
            dtype = self._types[body].dtype
            if not as_text or dtype == pl.String or dtype.is_nested():
                return _Part(pl.col(body), dtype)
            self.spelled.add(body)
            return _Part(pl.col(spelling_of(body)), pl.String())
        if kind == "Alias":
            return self.part(children[0], as_text=as_text)
        if _is_constant(node) and not _calculates(node):
            return _Part(value := to_polars(node), self._dtype(value))
        if kind == "Ternary":
            return self._case(node, as_text)
        if kind == "Cast":
            return self._cast(node)
        name, options = _operation(node)
        if name == "Coalesce":
            return self._coalesce(children, as_text)
        if name in (*_ORDERINGS, *_EQUALITIES):
            return self._comparison(node, name)
        if name in ("And", "Or"):
            return self._logic(node, name == "Or")
        if _is_arithmetic(name):
            return self._arithmetic(node, name)
        return self._function(node, name, options)

    def _spelled(self, node: Node) -> _Part:
        """A result's text must not tell whether its column was integers or doubles by then."""
        part = self.part(node, as_text=True)
        if not (
            part.dtype.is_float()
            or (part.dtype.is_decimal() and _calculates(node) and "Cast" not in node)
        ):
            return part
        text = part.value.cast(pl.String).str.replace(r"\.0*$|(\.\d*[1-9])0*$", "${1}")
        if part.dtype.is_float():  # Not -0 or 1e+16.
            whole = pl.when(part.value == part.value.floor()).then(part.value)
            text = pl.coalesce(whole.cast(pl.Int64, strict=False).cast(pl.String), text)
        return self._made(text, part.fault)

    def _dtype(self, value: pl.Expr) -> pl.DataType:
        return self._probe.select(value).dtypes[0]

    def _column(self, value: pl.Expr) -> pl.Expr:
        self.columns.append(value.alias(name := f"\x01{len(self.columns)}"))
        self._probe = self._probe.with_columns(self.columns[-1])
        return pl.col(name)

    def _made(self, value: pl.Expr, *faults: pl.Expr | None) -> _Part:
        value, found = self._column(value), [fault for fault in faults if fault is not None]
        return _Part(value, self._dtype(value), self._column(pl.coalesce(found)) if found else None)

    def _checked(self, value: pl.Expr, parts: Sequence[_Part], fault: int) -> _Part:
        """For an operation that makes a null of values only if it fails."""
        value = self._column(value)
        fails = pl.all_horizontal(value.is_null(), *(part.value.is_not_null() for part in parts))
        return self._made(value, *(part.fault for part in parts), pl.when(fails).then(fault))

    def _branches(self, nodes: Sequence[Node], as_text: bool) -> list[_Part]:
        parts = [self.part(node, as_text=as_text) for node in nodes]
        if not as_text and any(part.dtype == pl.String for part in parts):
            parts = [
                part if part.dtype == pl.String else self.part(node, as_text=True)
                for node, part in zip(nodes, parts, strict=True)
            ]
            if any(part.dtype not in (pl.String, pl.Null) for part in parts):
                raise Mismatch("it may give either text or another type")
        return parts

    def _case(self, node: Node, as_text: bool) -> _Part:
        test, *branches = operands_of(node)
        condition, (yes, no) = self.part(test), self._branches(branches, as_text)
        holds = pl.when(self._boolean(condition))
        taken = holds.then(yes.fault).otherwise(no.fault)
        has_fault = yes.fault is not None or no.fault is not None
        value = holds.then(yes.value).otherwise(no.value)
        return self._made(value, condition.fault, taken if has_fault else None)

    def _coalesce(self, nodes: Sequence[Node], as_text: bool) -> _Part:
        parts, is_open = self._branches(nodes, as_text), pl.lit(True)
        faults = []
        for part in parts:
            faults.append(None if part.fault is None else pl.when(is_open).then(part.fault))
            is_open &= part.value.is_null()
        return self._made(pl.coalesce(part.value for part in parts), *faults)

    def _boolean(self, part: _Part) -> pl.Expr:
        if part.dtype not in (pl.Boolean, pl.Null):
            raise Mismatch("a part that should be true or false is neither")
        return part.value.cast(pl.Boolean)

    def _logic(self, node: Node, decisive: bool) -> _Part:
        parts = [self.part(child) for child in operands_of(node)]
        if any(part.dtype.is_integer() for part in parts):  # Then it is & or |, of their bits.
            return self._made(to_polars(node, [p.value for p in parts]), *(p.fault for p in parts))
        values = list(map(self._boolean, parts))
        decides = [
            value.eq_missing(decisive) & (True if part.fault is None else part.fault.is_null())
            for value, part in zip(values, parts, strict=True)
        ]
        is_open = pl.when(~pl.any_horizontal(decides))
        faults = (is_open.then(part.fault) for part in parts if part.fault is not None)
        return self._made(to_polars(node, values), *faults)

    def _comparison(self, node: Node, name: str) -> _Part:
        nodes = operands_of(node)
        inputs = [self._types[child["Column"]] for child in nodes if "Column" in child]
        as_text = name in _EQUALITIES and len(inputs) == 2 and all(i.is_text for i in inputs)
        parts = [self.part(child, as_text=as_text) for child in nodes]
        for ours, theirs in ((0, 1), (1, 0)):
            own, other = parts[ours], parts[theirs]
            if own.dtype in (pl.String, pl.Null) or other.dtype != pl.String:
                continue
            is_loose = self._is_loose(nodes[ours])
            is_spelling = is_loose and name in _EQUALITIES and own.dtype.is_numeric()
            literal = _text_in(nodes[theirs])
            if not is_spelling and (same := _literal_for(own.dtype, literal)) is not None:
                parts[theirs] = _Part(same, self._dtype(same))
            elif is_loose if literal is not None else name in _EQUALITIES:
                is_moment = literal is None and own.dtype.is_temporal()
                parts[ours] = self.part(nodes[ours], as_text=not is_moment)
        values = [_in_utc(part) for part in parts]
        return self._made(to_polars(node, values), *(part.fault for part in parts))

    def _arithmetic(self, node: Node, name: str) -> _Part:
        nodes = operands_of(node)
        parts = [self.part(child) for child in nodes]
        values, faults = [part.value for part in parts], [part.fault for part in parts]
        if any("Column" in n and p.dtype == pl.String for n, p in zip(nodes, parts, strict=True)):
            raise Mismatch("text cannot be calculated with")  # Polars would join it for a plus.
        if not any(part.dtype.is_numeric() for part in parts) and name == "Minus":
            values = [_in_utc(part) for part in parts]
        if any(part.dtype == pl.Null for part in parts):
            return self._made(pl.lit(None), *faults)
        if name == "Generic":  # A power.
            return self._made(values[0].cast(pl.Float64).pow(values[1].cast(pl.Float64)), *faults)
        if name == "Div" and all(part.dtype.is_numeric() for part in parts):
            values = [value.cast(pl.Float64) for value in values]  # A decimal keeps few places.
        if name not in _GROWING:
            is_zero = values[1] == 0
            faults.append(pl.when(is_zero & values[0].is_not_null()).then(_BY_ZERO))
            values[1] = pl.when(~is_zero).then(values[1])
        dtype = self._dtype(to_polars(node, values))
        if name in _GROWING and dtype.is_integer():
            wide = to_polars(node, [value.cast(pl.Int128) for value in values])
            return self._checked(wide.cast(pl.Int64, strict=False), parts, _OVERFLOW)
        if isinstance(dtype, pl.Decimal):
            rough = to_polars(node, [value.cast(pl.Float64) for value in values])
            is_over = self._column(rough.abs() >= 0.999_999 * 10.0 ** (38 - dtype.scale))
            faults.append(pl.when(is_over).then(_OVERFLOW))
            values[0] = pl.when(~is_over).then(values[0])
        return self._made(to_polars(node, values), *faults)

    def _cast(self, node: Node) -> _Part:
        lenient = {"Cast": node["Cast"] | {"options": "NonStrict"}}
        target = self._dtype(to_polars(lenient, [pl.lit(None)]))
        (child,) = operands_of(node)
        part = self._spelled(child) if target == pl.String else self.part(child)
        if target.is_temporal():
            value = self._moment(part, target)
        else:
            value = to_polars(lenient, [part.value])
        if node["Cast"]["options"] == "Strict":
            return self._checked(value, [part], _UNCONVERTED)
        return self._made(value, part.fault)

    def _moment(self, part: _Part, target: pl.DataType) -> pl.Expr:
        if part.dtype.is_numeric():  # Polars would take it for microseconds, or for days.
            raise Mismatch("a number is no time, unless TO_TIMESTAMP takes it for seconds")
        if part.dtype != pl.String:
            return part.value.cast(target, strict=False)
        if target == pl.Time:
            return part.value.str.to_time("%H:%M:%S%.f", strict=False)
        return _from_iso(part.value).cast(target)

    def _function(self, node: Node, name: str, options: Any) -> _Part:
        nodes, family = operands_of(node), node.get("Function", {}).get("function")
        if name == "ConcatHorizontal" and options["delimiter"] == DATE_TRUNC:
            return self._truncated(nodes)
        if name == "FieldByName" and options.startswith(TIME_ZONE):
            return self._in_zone(self.part(nodes[0]), options.removeprefix(TIME_ZONE))
        if name == "FieldByName":  # Which fields an object has depends on its neighbours.
            part = self.part(nodes[0])
            if options not in [field.name for field in getattr(part.dtype, "fields", ())]:
                return self._made(pl.lit(None), part.fault)
        if name == "Strptime":
            return self._parsed(node, options)
        if name == "OffsetBy" and (_text_in(nodes[1]) or "").endswith("s"):  # A date has no hours.
            part = self.part(nodes[0])
            start = part.value.cast(_NAIVE) if part.dtype == pl.Date else part.value
            return self._of_any_null(to_polars(node, [start, to_polars(nodes[1])]), [part])
        takes_text = isinstance(family, dict) and "StringExpr" in family
        if name == "IsIn" and _is_constant(nodes[1]):
            takes_text = self.part(nodes[1]).dtype == pl.List(pl.String)
            if takes_text and (part := self.part(nodes[0])).dtype in (pl.Date, pl.Datetime):
                return self._is_among_times(node, part)
        is_all_text = name in ("ConcatHorizontal", "StartsWith", "EndsWith", "Contains", "Replace")
        parts = [
            self._spelled(child) if takes_text and (is_all_text or not number) else self.part(child)
            for number, child in enumerate(nodes)
        ]
        sorts = {(p.dtype.is_numeric(), p.dtype.is_temporal()) for p in parts if p.dtype != pl.Null}
        if name in ("MaxHorizontal", "MinHorizontal") and len(sorts) > 1:
            raise Mismatch("it compares numbers, times and text with each other")
        values = [part.value for part in parts]
        if takes_text and parts[0].dtype == pl.Null:
            values[0] = values[0].cast(pl.String)
        if takes_text and name == "Contains" and _is_constant(nodes[1]):
            self._dtype(to_polars(node, [pl.lit("x"), *values[1:]]))  # A null tries no pattern.
        return self._of_any_null(to_polars(node, values), parts)

    def _parsed(self, node: Node, options: Any) -> _Part:
        """DATE and TO_TIMESTAMP. Without a format, Polars would guess one from other rows."""
        nodes, target = operands_of(node), pl.Date() if options[0]["Literal"] == "Date" else _NAIVE
        part, has_format = self.part(nodes[0]), options[1]["format"] is not None
        if part.dtype.is_numeric() and target != pl.Date and not has_format:
            seconds = part.value.cast(pl.Float64)
            micros = pl.when(seconds.is_between(*_EPOCH_SECONDS)).then((seconds * 1e6).round())
            value = micros.cast(pl.Int64).cast(pl.Datetime("us", "UTC"))
            return self._checked(value, [part], OTHER_FAULT)
        if not has_format or (part.dtype.is_temporal() and not self._is_loose(nodes[0])):
            return self._checked(self._moment(part, target), [part], _UNCONVERTED)
        # The format counts before any guess at what the cell spells.
        text = self.part(nodes[0], as_text=True)
        spelled = text.value.cast(pl.String)
        lenient = json.loads(json.dumps(node).replace('"strict": true', '"strict": false'))
        value = to_polars(lenient, [spelled, *map(to_polars, nodes[1:])])
        if part.dtype.is_temporal():
            value = pl.coalesce(value, _from_iso(spelled).cast(self._dtype(value)))
        if options[1]["strict"]:
            return self._checked(value, [part], _UNCONVERTED)
        return self._made(value, part.fault)

    def _is_among_times(self, node: Node, part: _Part) -> _Part:
        column, texts = operands_of(node)
        listed = pl.select(to_polars(texts)).item()
        moments = pl.select(_from_iso(pl.lit(listed))).to_series().drop_nulls()
        tests = [_in_utc(part).cast(_NAIVE).is_in(moments.implode())]
        if "Column" in column:
            tests.append(to_polars(node, [self.part(column, as_text=True).value, to_polars(texts)]))
        return self._made(pl.any_horizontal(tests), part.fault)

    def _is_loose(self, node: Node) -> bool:
        return "Column" in node and self._types[node["Column"]].is_loose

    def _of_any_null(self, value: pl.Expr, parts: Sequence[_Part]) -> _Part:
        """Polars' functions refuse a null that has no type, where SQL's give null."""
        if any(part.dtype == pl.Null for part in parts):
            try:
                self._dtype(value)
            except ERRORS:
                value = pl.lit(None)
        return self._made(value, *(part.fault for part in parts))

    def _truncated(self, nodes: Sequence[Node]) -> _Part:
        unit = (_text_in(nodes[0]) or "").lower()
        if len(nodes) != 2 or unit not in _UNITS:
            raise Mismatch(f"DATE_TRUNC takes one of {', '.join(map(repr, _UNITS))}, and a time")
        part = self.part(nodes[1])
        return self._of_any_null(part.value.dt.truncate(_UNITS[unit]), [part])

    def _in_zone(self, part: _Part, zone: str) -> _Part:
        """Return the clock time in a zone. As everywhere, a time without a zone is in UTC."""
        if not (part.dtype.is_temporal() or part.dtype == pl.Null):
            raise Mismatch("AT TIME ZONE takes a time")
        zoned = _in_utc(part).cast(_NAIVE).dt.replace_time_zone("UTC").dt.convert_time_zone(zone)
        return self._made(zoned.dt.replace_time_zone(None), part.fault)


def _operation(node: Node) -> tuple[str, Any]:
    """Return the name of an operator or a function, with its options."""
    if "BinaryExpr" in node:
        return node["BinaryExpr"]["op"], None
    function = node["Function"]["function"]
    while isinstance(function, dict):
        ((name, inner),) = function.items()
        if not (name.endswith("Expr") or name in ("Sql", "Binary", "Boolean", "Pow")):
            return name, inner
        function = inner
    return function, None


def _is_arithmetic(name: str) -> bool:
    return name in (*_GROWING, "Generic") or any(word in name for word in ("Div", "Rem", "Mod"))


def _calculates(node: Node) -> bool:
    """Polars would calculate with constants in 32 bits."""
    is_operation = "BinaryExpr" in node or "Function" in node
    is_own = is_operation and _is_arithmetic(_operation(node)[0])
    return is_own or any(map(_calculates, operands_of(node)))


def _is_constant(node: Node) -> bool:
    if "Function" in node and "\\u0001" in json.dumps(node["Function"]["function"]):
        return False  # It stands in for another function.
    return "Column" not in node and all(map(_is_constant, operands_of(node)))


def _text_in(node: Node) -> str | None:
    text: str | None = node.get("Literal", {}).get("Scalar", {}).get("String")
    return text


def _literal_for(dtype: pl.DataType, text: str | None) -> pl.Expr | None:
    """Return quoted text as the number or the time that it is compared with, if it is one."""
    if text is not None and dtype.is_temporal():
        moment = pl.select(_from_iso(pl.lit(text))).item()
        return None if moment is None else pl.lit(moment, _NAIVE)
    if text is not None and dtype.is_numeric():
        with suppress(InvalidOperation):
            if (number := Decimal(text)).is_finite():
                return pl.lit(float(number) if dtype.is_float() else Decimal(format(number, "f")))
    return None


def _in_utc(part: _Part) -> pl.Expr:
    """Polars does not compare a time that has a zone with one that has none."""
    has_zone = isinstance(part.dtype, pl.Datetime) and part.dtype.time_zone
    return part.value.dt.replace_time_zone(None) if has_zone else part.value


def _from_iso(text: pl.Expr) -> pl.Expr:
    plain = text.str.strip_chars().str.replace(r"^(\d{4}-\d\d-\d\d)$", "${1}T00:00")
    plain = plain.str.replace(r"^(.{10})[T ](\d\d:\d\d)(:\d\d[\d.]*)? ?", "${1}T${2}${3}")
    plain = plain.str.replace(r"^(.{16})($|[^:])", "${1}:00${2}")
    plain = plain.str.replace(r"^(.{19}[\d.]*)(Z|UTC|GMT)?$", "${1}+00:00")
    zoned = plain.str.to_datetime("%Y-%m-%dT%H:%M:%S%.f%#z", time_unit="us", strict=False)
    return zoned.dt.replace_time_zone(None)
