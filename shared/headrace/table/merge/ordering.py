"""The order of a sequence that is stored as text, although nobody declared it to be text.

As text, 10 comes before 9, and 10:00 in Paris after 09:30 in London. So where all of a key's values
are numbers, or all are times, they are compared as such. Each key is judged by itself, so that one
odd value cannot change the order of the others.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.delta.schema import TIMESTAMP, TIMESTAMP_NTZ
from headrace.inputs.fit.casting import plain_times
from headrace.inputs.fit.sequences import doubtful_order
from headrace.inputs.roles import is_among
from headrace.inputs.values.arrays import Integers, Mask, numbered_table, to_mask
from headrace.inputs.values.equality import are_same
from headrace.inputs.values.text_values import (
    cut_to_microseconds,
    keep_where,
    matches,
    parse_text,
    try_cast,
)
from headrace.table.core.definition import Definition

_NUMBER = r"[-+]?\d{1,57}(\.\d{1,18})?"
_HEX = "0[xX][0-9a-fA-F]{1,16}"
_EXACT = pa.decimal256(76, 18)
_DIGITS_MAX = 64
_SECONDS = r"(:\d\d|T\d{6})"  # Their fraction is padded on the right.


def is_open_text(definition: Definition, name: str, kind: pa.DataType) -> bool:
    return kind == pa.string() and not is_among(name, definition.types)


def ranks(
    definition: Definition, names: Sequence[str], columns: Sequence[pa.Array], key: Integers
) -> Integers:
    """Number values in the order of their keys and then of their sequences. Null comes first.

    Two of one key have the same number if their sequences are equal.
    """
    if not len(key) or np.bincount(key).max() == 1:
        return key.astype(np.int64)
    plain = [pa.array(key)]
    for name, values in zip(names, columns, strict=True):
        if is_open_text(definition, name, values.type):
            plain += sort_keys(name, values, key)
        elif values.type != pa.null():
            # Adding zero makes -0 equal to 0.
            plain += [pc.add(values, 0.0) if pa.types.is_floating(values.type) else values]
    table = numbered_table(plain)
    order = pc.sort_indices(table, [(name, "ascending", "at_start") for name in table.column_names])
    is_same = np.logical_and.reduce([are_same(c[1:], c[:-1]) for c in table.take(order).columns])
    rank = np.empty(len(key), np.int64)
    rank[order.to_numpy()] = np.cumsum(np.append(False, ~is_same))
    return rank


def sort_keys(name: str, text: pa.Array, key: Integers) -> list[pa.Array]:
    """Return columns that put the values of one key in order. `key` numbers each value's key."""
    is_digits = pc.all(pc.ascii_is_decimal(text)).as_py()
    for kind in [pa.int64()] if is_digits else [TIMESTAMP, TIMESTAMP_NTZ]:
        # A cast that fails takes as long as one that works, so one value is tried first.
        if try_cast(text[:1], kind) is not None and (plain := try_cast(text, kind)) is not None:
            return [plain]
    left = to_mask(text.is_valid())
    columns = []
    for read in (_numbers, _times):
        if left.any() and (values := read(keep_where(text, pa.array(left)))).null_count < len(text):
            fits = left & _for_whole_key(key, to_mask(values.is_valid()) | ~left)
            left = left & ~fits
            zero = pa.scalar(0, values.type)
            columns.append(
                pc.if_else(fits, values, keep_where(pa.repeat(zero, len(text)), text.is_valid()))
            )
    if left.any() or not columns:
        padded = _with_padded_digits(name, text, key)
        columns.append(pc.if_else(pa.array(left | to_mask(text.is_null())), padded, ""))
    return columns


def _numbers(text: pa.Array) -> pa.Array:
    text = pc.ascii_trim_whitespace(text)
    in_hex = keep_where(text, matches(text, _HEX)).cast(pa.uint64()).cast(_EXACT)
    return pc.coalesce(keep_where(text, matches(text, _NUMBER)).cast(_EXACT), in_hex)


def _times(text: pa.Array) -> pa.Array:
    times = parse_text(text, TIMESTAMP, declared=False)
    if times.null_count > text.null_count:
        others = keep_where(text, pc.and_(times.is_null(), matches(text, r".*\d\d\D.*\d.*")))
        plain = cut_to_microseconds(plain_times(others))
        times = pc.coalesce(times, parse_text(plain, TIMESTAMP, declared=False))
    return times.cast(pa.int64())


def _with_padded_digits(name: str, text: pa.Array, key: Integers) -> pa.Array:
    """Put the numbers inside text in their order, so that v9 comes before v10."""
    # Debezium's source.sequence begins so until the first commit.
    text = pc.replace_substring_regex(text, r"^\[null,", '["0",')
    is_null = to_mask(text.is_null())

    def all_match(pattern: str) -> Mask:
        return _for_whole_key(key, to_mask(matches(text, pattern)) | is_null)

    is_even = _is_one_for_key(key, pc.binary_length(text).fill_null(0).to_numpy(), text)
    # Codes of one width, such as hex and ULIDs, are in order as they are.
    is_open = ~is_even | all_match("[^A-Za-z]*")
    if not is_open.any():
        return text
    padded = pc.replace_substring_regex(text, rf"({_SECONDS}\.\d+)", r"\1" + "0" * 9)
    padded = pc.replace_substring_regex(padded, rf"({_SECONDS}\.\d{{9}})\d*", r"\1")
    shapes = pc.replace_substring_regex(padded, r"\d+", "0").dictionary_encode().indices
    is_alike = _is_one_for_key(key, shapes.fill_null(0).to_numpy(), text)
    is_hex = all_match("[0-9a-fA-F]+") & ~all_match(r"\D*")
    if len(doubtful := text.filter(is_open & is_hex & ~is_alike).drop_null()):
        raise doubtful_order(name, doubtful[0].as_py())
    padded = pc.replace_substring_regex(padded, r"\d+", "0" * _DIGITS_MAX + r"\0")
    padded = pc.replace_substring_regex(padded, rf"0*(\d{{{_DIGITS_MAX},}})", r"\1")
    return pc.if_else(is_open & is_alike, padded, text)


def _is_one_for_key(key: Integers, labels: Integers, text: pa.Array) -> Mask:
    is_valid = to_mask(text.is_valid())
    some = np.zeros(int(key.max()) + 1, labels.dtype)
    some[key[is_valid]] = labels[is_valid]
    return _for_whole_key(key, (labels == some[key]) | ~is_valid)


def _for_whole_key(key: Integers, holds: Mask) -> Mask:
    fails: Mask = np.bincount(key[~holds], minlength=int(key.max()) + 1)[key] > 0
    return ~fails
