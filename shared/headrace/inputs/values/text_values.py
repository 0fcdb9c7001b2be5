"""Reading numbers, booleans and times out of text. What cannot be read exactly becomes null."""

from collections.abc import Iterator
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

from headrace.delta.schema import TIMESTAMP, TIMESTAMP_NTZ

_NULL_SPELLINGS = pa.array(["", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "Null", "None", "\\N"])

INTEGER = r"-?(0|[1-9]\d*)"
NUMBER = r"(-?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d{1,3})?|(?i:nan|-?inf(inity)?))"
BOOLEAN = r"(?i:true|false)"
DATE = r"\d{4}-\d\d-\d\d"
_TIME = r"[T ]\d\d:\d\d(:\d\d(\.\d+)?)?"
LOCAL_TIME = rf"{DATE}({_TIME})?"
ZONED_TIME = rf"{DATE}{_TIME} ?(Z|UTC|GMT|[-+]\d\d(:?\d\d)?)"
# A double tells apart numbers of up to 17 digits; a longer one was not printed from a double.
TOO_PRECISE = r"^[-+]?[0.]*[1-9](\.?\d){16}[\d.]*[1-9]"


def matches(text: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(text, f"^(?:{pattern})$")


def keep_where(values: pa.Array, condition: pa.Array) -> pa.Array:
    if pc.all(condition).as_py() is not False:
        return values
    return pc.if_else(condition, values, pa.scalar(None, values.type))


def without_null_spellings(text: pa.Array) -> pa.Array:
    """Prepare the cells of a column that is not text: trimmed, and null where they say so."""
    trimmed = pc.ascii_trim_whitespace(text)
    return keep_where(trimmed, pc.invert(pc.is_in(trimmed, _NULL_SPELLINGS)))


def cut_to_microseconds(text: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(text, r"(:\d\d\.\d{6})\d+", r"\1")


def without_exponents(text: pa.Array) -> pa.Array:
    has_one = matches(text, r"[-+]?\d+\.?\d*[eE][-+]?\d{1,3}").fill_null(False)
    plain = [format(Decimal(cell), "f") for cell in text.filter(has_one).to_pylist()]
    return pc.replace_with_mask(text, has_one, pa.array(plain, pa.string())) if plain else text


def parse_text(text: pa.Array, target: pa.DataType, *, declared: bool) -> pa.Array:
    """Only in a column whose type the user declared is `007` a number."""
    if pa.types.is_boolean(target):
        return cast_each(keep_where(text, matches(text, f"{BOOLEAN}|[01]")), target)
    if pa.types.is_timestamp(target):
        return _parse_times(text, zoned=target.tz is not None)
    if pa.types.is_date(target):
        midnight = rf"^({DATE})[T ]00:00(:00(\.0+)?)?$"
        if (dates := try_cast(text, target)) is not None:
            return dates
        text = pc.replace_substring_regex(text, midnight, r"\1")
        return cast_each(keep_where(text, matches(text, DATE)), target)
    if pa.types.is_integer(target):
        return _parse_integers(text, target, declared=declared)
    if pa.types.is_floating(target) or pa.types.is_decimal(target):
        return _parse_numbers(text, target, declared=declared)
    return pa.nulls(len(text), target)


def cast_each(values: pa.Array, target: pa.DataType) -> pa.Array:
    """Cast safely, with null for each value that fails, where Arrow would fail them all."""
    if (whole := try_cast(values, target)) is not None:
        return whole
    # Halving finds a few bad values quickly; working on distinct ones copes with many alike.
    distinct = values.unique()
    converted = pa.concat_arrays(list(_cast_halves(distinct, target)))
    return converted.take(pc.index_in(values, distinct))


def _cast_halves(values: pa.Array, target: pa.DataType) -> Iterator[pa.Array]:
    if (whole := try_cast(values, target)) is not None:
        yield whole
    elif len(values) == 1:
        yield pa.nulls(1, target)
    else:
        yield from _cast_halves(values[: len(values) // 2], target)
        yield from _cast_halves(values[len(values) // 2 :], target)


def try_cast(values: pa.Array, target: pa.DataType) -> pa.Array | None:
    try:
        return values.cast(target)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None


def _parse_integers(text: pa.Array, target: pa.DataType, *, declared: bool) -> pa.Array:
    numbers = try_cast(text, target)
    # Arrow also reads 007 and 0x1F. Spelling the numbers again is the quickest way to notice.
    if numbers is not None and numbers.cast(pa.string()).equals(text):
        return numbers
    digits = r"[-+]?\d+" if declared else rf"(\+[1-9]\d*|{INTEGER})"
    text = keep_where(text, matches(text, rf"{digits}(\.0*)?"))
    return cast_each(pc.replace_substring_regex(text, r"^\+|\.0*$", ""), target)


def _parse_numbers(text: pa.Array, target: pa.DataType, *, declared: bool) -> pa.Array:
    if declared:
        text = pc.replace_substring_regex(text, r"^\+?(-?)0*(\d)", r"\1\2")
    elif pc.any(pc.starts_with(text, "+")).as_py():
        text = pc.replace_substring_regex(text, r"^\+([\d.])", r"\1")
    text = keep_where(text, matches(text, NUMBER))
    if pa.types.is_decimal(target):
        return _parse_decimals(text, target)
    numbers = text.cast(pa.float64())
    # A fraction is an approximation anyway, but a whole number must stay the number it is.
    if pc.any(pc.greater_equal(pc.abs(numbers), 2.0**53)).as_py():
        numbers = pa.array(
            map(_unless_changed, text.to_pylist(), numbers.to_pylist()), pa.float64()
        )
    return numbers if target == pa.float64() else narrow_floats(numbers)


def _parse_decimals(text: pa.Array, target: pa.DataType) -> pa.Array:
    """Arrow wraps around past 128 bits without an error, so it gets only digits that fit."""
    if pc.any(pc.match_substring_regex(text, r"\d\.?[eE]")).as_py():
        text = pa.array(
            [cell and format(Decimal(cell), "f") for cell in text.to_pylist()], pa.string()
        )
    whole, fraction = target.precision - target.scale, target.scale
    text = pc.replace_substring_regex(text, rf"(\.\d{{{fraction}}})0+$", r"\1")
    fitting = rf"-?(0|\d{{0,{whole}}})(\.\d{{0,{fraction}}})?"
    return cast_each(keep_where(text, matches(text, fitting)), target)


def _unless_changed(text: str | None, number: float | None) -> float | None:
    if text is None or number is None:
        return None
    if abs(number) == float("inf"):
        return number if "inf" in text.lower() else None
    return None if text.lstrip("-").isdigit() and int(text) != number else number


def narrow_floats(numbers: pa.Array) -> pa.Array:
    """Keep the doubles that a 32-bit float holds exactly, or prints the same, as it does 0.1."""
    narrow = numbers.cast(pa.float32(), safe=False)
    exact = pc.or_(pc.equal(narrow.cast(pa.float64()), numbers), pc.is_nan(numbers))
    alike = pc.equal(narrow.cast(pa.string()).cast(pa.float64()), numbers)
    return keep_where(narrow, pc.or_(exact, alike))


def _parse_times(text: pa.Array, *, zoned: bool) -> pa.Array:
    if (times := try_cast(text, TIMESTAMP if zoned else TIMESTAMP_NTZ)) is not None:
        return times
    text = pc.replace_substring_regex(text, r"(\.\d{6})0+($|\D)", r"\1\2")
    local = cast_each(keep_where(text, matches(text, LOCAL_TIME)), TIMESTAMP_NTZ)
    if not zoned:
        return local
    text = keep_where(text, matches(text, ZONED_TIME))
    text = pc.replace_substring_regex(text, r" ?(Z|UTC|GMT)$", "Z")
    with_zone = cast_each(pc.replace_substring_regex(text, " ([-+])", r"\1"), TIMESTAMP)
    return pc.coalesce(with_zone, local.cast(TIMESTAMP))
