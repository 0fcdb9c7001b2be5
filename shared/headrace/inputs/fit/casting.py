"""Casting without loss: a value that does not fit becomes null, and the caller rejects its row."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.delta.schema import TIMESTAMP
from headrace.inputs.batch import Notation
from headrace.inputs.values.arrays import (
    Mask,
    children_of,
    list_lengths,
    list_offsets,
    one_chunk,
    to_mask,
)
from headrace.inputs.values.kinds import (
    is_moment,
    is_number,
    is_sequence,
    is_text,
    says_nothing,
)
from headrace.inputs.values.plain_arrays import (
    are_given,
    map_entries,
    simplify,
    union_positions,
    without_wrappers,
)
from headrace.inputs.values.plain_cells import cast_if_plain
from headrace.inputs.values.python_values import UNCONVERTIBLE
from headrace.inputs.values.spellings import Locale, respell
from headrace.inputs.values.text_values import (
    LOCAL_TIME,
    TOO_PRECISE,
    ZONED_TIME,
    cast_each,
    cut_to_microseconds,
    keep_where,
    narrow_floats,
    parse_text,
    without_exponents,
    without_null_spellings,
)

types = pa.types

CUT_TIMES = "times with more than six decimal places, which are cut to microseconds"
ROUNDED_NUMBERS = (
    "numbers with more digits than a double holds, which are rounded; "
    "declare a decimal to keep them"
)
_DOUBLE_DIGITS = 17
_ISO_OR_AMBIGUOUS = rf"^({ZONED_TIME}|{LOCAL_TIME})$|(^|\s)\d\d?[-/]\d\d?[-/]\d"


class _Rules(NamedTuple):
    """How lenient a cast is: whether its type was declared, and where to note any rounding."""

    declared: bool
    rounded: set[str] | None


def cast_column(
    column: pa.ChunkedArray,
    target: pa.DataType,
    notation: Notation,
    *,
    declared: bool,
    locale: Locale | None = None,
    rounded: set[str] | None = None,
) -> tuple[pa.Array | pa.ChunkedArray, Mask | None]:
    """Return the column in the target type, and the rows whose value does not fit, if any.

    Given a set, it rounds the times and fractions that are too fine, and adds which it has.
    """
    if column.type == target:
        return column, None
    if is_text(column.type) and target == pa.string():
        return column.cast(target), None
    if notation is Notation.CSV and types.is_union(column.type):  # Its text may be spelled.
        union, members, faults = one_chunk(column), [], []
        for member in (pa.chunked_array([union.field(n)]) for n in range(union.type.num_fields)):
            cast, bad = cast_column(
                member, target, notation, declared=declared, locale=locale, rounded=rounded
            )
            members.append(one_chunk(cast))
            faults.append(np.zeros(len(member), np.bool_) if bad is None else bad)
        positions = union_positions(union)
        is_bad = np.concatenate(faults)[positions]
        return pa.concat_arrays(members).take(positions), is_bad if is_bad.any() else None
    is_csv_text = notation is Notation.CSV and is_text(column.type)
    is_spelled = is_csv_text and target not in (pa.string(), pa.binary())
    locale = locale or Locale()
    # With decimal commas, 1.234 is plain enough to be read, but wrongly.
    is_foreign = is_spelled and locale.decimal_separator == "," and is_number(target)
    rules = _Rules(declared, rounded)
    if is_spelled and not is_foreign and (plain := cast_if_plain(column, target)) is not None:
        _note_rounding(column, target, rules)
        return plain, None
    values = simplify(one_chunk(column))
    if is_spelled:
        values = without_null_spellings(values)
    converted = _cast(respell(values, target, locale) if is_foreign else values, target, rules)
    if is_spelled and not is_foreign and _misfits(values, converted).any():
        converted = _cast(respell(values, target, locale), target, rules)
    misfits = _misfits(values, converted)
    return converted, misfits if misfits.any() else None


def recast(
    values: pa.Array | pa.ChunkedArray, target: pa.DataType
) -> tuple[pa.Array | pa.ChunkedArray, Mask | None]:
    """As `cast_column`, for values that have been in their column's type, which has changed."""
    column = pa.chunked_array([values]) if isinstance(values, pa.Array) else values
    return cast_column(column, target, Notation.TYPED, declared=True)


def _misfits(values: pa.Array, converted: pa.Array) -> Mask:
    if converted.null_count == 0 or (
        types.is_null(converted.type) and _is_empty_object(values.type)
    ):
        return np.zeros(len(values), np.bool_)
    # Among numbers NaN is one too, which only some types hold.
    is_given = to_mask(pc.is_valid(values)) if is_number(converted.type) else are_given(values)
    return is_given & to_mask(converted.is_null())


def _is_empty_object(kind: pa.DataType) -> bool:
    return all(says_nothing(m.type) for m in kind) if types.is_union(kind) else says_nothing(kind)


def _cast(values: pa.Array, target: pa.DataType, rules: _Rules) -> pa.Array:
    values = simplify(values if types.is_nested(target) else without_wrappers(values))
    source = values.type
    if source == target:
        return values
    if types.is_union(source):
        return _cast_union(values, target, rules)
    if source == pa.string():
        return values.cast(target) if target == pa.binary() else _cast_text(values, target, rules)
    if target == pa.string() and types.is_floating(source):
        values = keep_where(values, pc.invert(pc.is_nan(values)))
        # JSON's 100000000000 is a double if a neighbour is, and must not become 1e+11 for that.
        return pc.coalesce(_cast_number(values, pa.int64()).cast(target), values.cast(target))
    if target == pa.string() and not (types.is_nested(source) or types.is_duration(source)):
        return cast_each(values, target)
    if is_number(source) and is_number(target):
        converted = _cast_number(values, target)
        may_round = rules.rounded is not None and types.is_decimal(source)
        if may_round and target == pa.float64() and converted.null_count > values.null_count:
            # Through text, so that a decimal and its spelling in CSV have one fate.
            text = pc.replace_substring_regex(values.cast(pa.string()), r"\.0*$", "")
            return _cast_text(text, target, rules)
        return converted
    if is_moment(source) and is_moment(target):
        if rules.rounded is not None and getattr(source, "unit", None) == "ns":
            in_utc = pc.floor_temporal(values.cast(pa.timestamp("ns")), unit="microsecond")
            fine, values = values, in_utc.cast(source)
            if types.is_timestamp(target) and not values.equals(fine):
                rules.rounded.add(CUT_TIMES)
        return _cast_moment(values, target)
    if types.is_struct(source) and types.is_struct(target) and source != UNCONVERTIBLE:
        return _cast_struct(values, target, rules)
    if is_sequence(source) and types.is_list(target):
        return _cast_list(values, target, rules)
    if types.is_map(source) and types.is_map(target):
        return _cast_map(values, target, rules)
    return pa.nulls(len(values), target)


def _cast_text(text: pa.Array, target: pa.DataType, rules: _Rules) -> pa.Array:
    # In a key, 1.23457E+11 is what a spreadsheet has left of a longer number.
    if (
        types.is_decimal(target)
        and not target.scale
        and rules.rounded is None
        and not rules.declared
    ):
        text = keep_where(text, pc.invert(pc.match_substring_regex(text, "[eE]")))
    converted = parse_text(text, target, declared=rules.declared)
    _note_rounding(text, target, rules)
    if rules.rounded is None or converted.null_count == text.null_count:
        return converted
    if types.is_integer(target):
        return parse_text(without_exponents(text), target, declared=rules.declared)
    if not is_moment(target):
        return converted
    text = plain_times(keep_where(text, converted.is_null()))
    converted = pc.coalesce(converted, parse_text(text, target, declared=rules.declared))
    if types.is_timestamp(target):
        cut = parse_text(cut_to_microseconds(text), target, declared=rules.declared)
        if (whole := pc.coalesce(converted, cut)).null_count < converted.null_count:
            rules.rounded.add(CUT_TIMES)
            return whole
    return converted


def plain_times(text: pa.Array) -> pa.Array:
    """Spell in ISO the dates and times whose day and month cannot be mistaken for each other."""
    is_other = pc.invert(pc.match_substring_regex(text, _ISO_OR_AMBIGUOUS)).fill_null(False)
    others = respell(text.filter(is_other), TIMESTAMP, Locale(may_guess=False))
    return pc.replace_with_mask(text, is_other, others) if len(others) else text


def _note_rounding(text: pa.Array | pa.ChunkedArray, target: pa.DataType, rules: _Rules) -> None:
    if rules.rounded is not None and target == pa.float64():
        # Searching takes longer than parsing, so only long cells are searched.
        long = pc.greater(pc.binary_length(text), _DOUBLE_DIGITS + 1)
        if (
            pc.any(long).as_py()
            and pc.any(pc.match_substring_regex(text.filter(long), TOO_PRECISE)).as_py()
        ):
            rules.rounded.add(ROUNDED_NUMBERS)


def _cast_union(values: pa.UnionArray, target: pa.DataType, rules: _Rules) -> pa.Array:
    members = [_cast(values.field(code), target, rules) for code in range(values.type.num_fields)]
    return pa.concat_arrays(members).take(union_positions(values))


def _cast_number(values: pa.Array, target: pa.DataType) -> pa.Array:
    source = values.type
    if types.is_floating(source) and types.is_floating(target):
        return values.cast(target) if target == pa.float64() else narrow_floats(values)
    if types.is_decimal(source) and types.is_decimal(target):
        gains_places = target.scale - source.scale
        if 0 <= gains_places <= target.precision - source.precision:
            return values.cast(target)
    if types.is_decimal(target):
        # Through text, so that 0.1 is the tenth that its author meant.
        return parse_text(values.cast(pa.string()), target, declared=False)
    if types.is_decimal(source) and types.is_floating(target):
        numbers = values.cast(pa.string()).cast(target)
        return keep_where(numbers, pc.equal(_cast_number(numbers, source), values).fill_null(False))
    if types.is_integer(target) and not types.is_floating(source):
        return cast_each(values, target)
    converted = values.cast(target, safe=False)
    # An overflow can saturate, and then survive the way back; the integer's range shows it.
    whole, fractional = (target, values) if types.is_integer(target) else (source, converted)
    limit = 2.0 ** (whole.bit_width - types.is_signed_integer(whole))
    unchanged = pc.equal(converted.cast(source, safe=False), values)
    return keep_where(converted, pc.and_(unchanged, pc.less(fractional, limit)))


def _cast_moment(values: pa.Array, target: pa.DataType) -> pa.Array:
    """A time without a zone is taken as UTC, but a zone is never dropped."""
    if getattr(values.type, "tz", None) is not None and getattr(target, "tz", None) is None:
        return pa.nulls(len(values), target)
    converted = values.cast(target, safe=False)
    return keep_where(converted, pc.equal(converted.cast(values.type, safe=False), values))


def _cast_struct(values: pa.StructArray, target: pa.DataType, rules: _Rules) -> pa.Array:
    given: dict[str, list[pa.Array]] = {}
    for field, child in zip(values.type, children_of(values), strict=True):
        given.setdefault(field.name.lower(), []).append(child)
    nulls = to_mask(values.is_null())
    children = []
    for field in target:
        merged = pa.nulls(len(values), field.type)
        # Delta ignores the case of names, so a record may spell one either way, but not both.
        for number, child in enumerate(given.pop(field.name.lower(), ())):
            converted = _cast(child, field.type, rules)
            nulls = nulls | _misfits(child, converted)
            if number:
                nulls = nulls | to_mask(pc.and_(merged.is_valid(), converted.is_valid()))
                converted = pc.if_else(merged.is_valid(), merged, converted)
            merged = converted
        children.append(merged)
    for unknown in (child for spellings in given.values() for child in spellings):
        nulls = nulls | _misfits(unknown, pa.nulls(len(values)))
    return pa.StructArray.from_arrays(children, fields=list(target), mask=pa.array(nulls))


def _cast_list(values: pa.Array, target: pa.DataType, rules: _Rules) -> pa.Array:
    lengths = list_lengths(values)
    elements = values.flatten()
    converted = _cast(elements, target.value_type, rules)
    nulls = to_mask(values.is_null()).copy()
    nulls[np.repeat(np.arange(len(values)), lengths)[_misfits(elements, converted)]] = True
    offsets = list_offsets(lengths)
    return pa.ListArray.from_arrays(offsets, converted, target, mask=pa.array(nulls))


def _cast_map(values: pa.MapArray, target: pa.DataType, rules: _Rules) -> pa.Array:
    entries = map_entries(values)
    lengths = list_lengths(entries)
    keys, items = children_of(entries.flatten())
    new_keys = _cast(keys, target.key_type, rules)
    new_items = _cast(items, target.item_type, rules)
    owners = np.repeat(np.arange(len(values)), lengths)
    nulls = to_mask(values.is_null()).copy()
    nulls[owners[_misfits(keys, new_keys) | _misfits(items, new_items)]] = True
    # A map may hold no null key, even where it is null itself.
    kept = ~nulls[owners]
    offsets = list_offsets(np.where(nulls, 0, lengths))
    return pa.MapArray.from_arrays(
        offsets, new_keys.filter(kept), new_items.filter(kept), target, mask=pa.array(nulls)
    )
