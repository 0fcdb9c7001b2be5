"""Connect's decimals, which are unscaled integers in base64, and may be of any size."""

import decimal
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.inputs.formats.debezium.values.losses import Converted, Loss, malformed, unharmed
from headrace.inputs.formats.debezium.values.mixed import Member, assemble
from headrace.inputs.values.arrays import Integers, Mask, groups_of, to_mask
from headrace.inputs.values.text_values import keep_where, try_cast

PRECISION_MAX = 38
_BYTES_MAX = 15  # Any integer of this size has fewer than 38 digits.
_ANY_DECIMAL = pa.decimal256(2 * PRECISION_MAX, PRECISION_MAX)
_SCALE_MAX = 200_000  # PostgreSQL has up to 131,072 digits before the point.
_BEYOND_DOUBLE = r"[1-9](\.?\d){14}[\d.]*[1-9]"
_EXACT = decimal.Context(
    decimal.MAX_PREC, decimal.ROUND_HALF_UP, decimal.MIN_EMIN, decimal.MAX_EMAX
)


def from_base64(text: pa.Array) -> Converted:
    if text.type == pa.binary():  # Avro has bytes as they are.
        return unharmed(text)
    if text.type != pa.string():
        return malformed(text)
    import polars  # It is slow to import, and most commands have no need of it.

    content = polars.Series(text).str.decode("base64", strict=False).to_arrow().cast(pa.binary())
    return Converted(content, Loss.MALFORMED.at(to_mask(text.is_valid()) & ~_is_valid(content)))


def from_unscaled(text: pa.Array, scales: Integers, target: pa.DataType) -> Converted:
    """Return the nearest values of a type, which is a decimal, a float or text."""
    content, losses = from_base64(text)
    if content.null_count == len(content):
        return Converted(content, losses)
    losses |= Loss.MALFORMED.at(_is_valid(content) & (np.abs(scales) > _SCALE_MAX))
    is_given = _is_valid(content) & (losses == 0)
    lengths = pc.binary_length(content).fill_null(0).to_numpy()
    is_short = is_given & (lengths <= _BYTES_MAX) & (scales >= 0) & (scales <= PRECISION_MAX)
    short, long = np.flatnonzero(is_short), np.flatnonzero(is_given & ~is_short)
    found = [
        (short[rows], _nearest(_as_decimals(content.take(short[rows]), scale), target))
        for scale, rows in groups_of(scales[short])
    ]
    numbers = [
        Decimal(int.from_bytes(cell, signed=True)).scaleb(-scale, _EXACT)
        for cell, scale in zip(content.take(long).to_pylist(), scales[long].tolist(), strict=True)
    ]
    pieces: list[Member] = []
    for rows, (values, own) in [*found, (long, _nearest_singly(numbers, target))]:
        pieces.append((rows, values))
        losses[rows] = own
    return Converted(assemble(pieces, len(text)), losses)


def from_numbers(numbers: pa.Array, target: pa.DataType) -> Converted:
    """For the converter's `decimal.format=NUMERIC`."""
    text = numbers.cast(pa.string())
    is_short = pc.match_substring_regex(text, r"^-?\d{1,18}(\.\d{1,18})?$")
    if pa.types.is_decimal(target) and pc.all(is_short).as_py():
        return _nearest(text.cast(pa.decimal128(PRECISION_MAX, 18)), target)
    rows = np.flatnonzero(_is_valid(text))
    found = _nearest_singly(list(map(Decimal, text.drop_null().to_pylist())), target)
    losses = np.zeros(len(text), np.uint8)
    losses[rows] = found.losses
    return Converted(assemble([(rows, found.values)], len(text)), losses)


def _is_valid(values: pa.Array) -> Mask:
    return to_mask(values.is_valid())


def _as_decimals(content: pa.Array, scale: int) -> pa.Array:
    """Turn big-endian integers of up to 15 bytes into Arrow's little-endian ones of 16."""
    offsets = np.frombuffer(content.buffers()[1], np.int32, len(content) + 1)
    lengths = np.diff(offsets)
    data = np.append(np.frombuffer(content.buffers()[2] or b"", np.uint8), np.uint8(0))
    signs = np.where((lengths > 0) & (data[offsets[:-1]] > 127), 255, 0).astype(np.uint8)
    cells = np.repeat(signs[:, None], 16, axis=1)
    for place in range(int(lengths.max())):
        at = np.maximum(offsets[1:] - 1 - place, 0)
        cells[:, place] = np.where(place < lengths, data[at], signs)
    kind = pa.decimal128(PRECISION_MAX, scale)
    # A copy, so that Arrow's threads never hold NumPy's memory.
    return pa.concat_arrays(
        [pa.Array.from_buffers(kind, len(content), [None, pa.py_buffer(cells)])]
    )


def _nearest(numbers: pa.Array, target: pa.DataType) -> Converted:
    if not pa.types.is_decimal(target):
        text = numbers.cast(pa.string())
        if pc.any(pc.match_substring(text, "E")).as_py():
            return _nearest_singly(numbers.to_pylist(), target)
        return _from_text(text, target)
    if numbers.type == target:
        return unharmed(numbers)
    if target.scale == numbers.type.scale and (exact := try_cast(numbers, target)) is not None:
        return unharmed(exact)
    wide = numbers.cast(_ANY_DECIMAL)
    rounded = pc.round(wide, target.scale, round_mode="half_towards_infinity")
    largest = Decimal(10**target.precision - 1).scaleb(-target.scale, _EXACT)
    fits = pc.less_equal(pc.abs(rounded), pa.scalar(largest, _ANY_DECIMAL))
    losses = Loss.ROUNDED.at(to_mask(pc.and_(fits, pc.not_equal(rounded, wide))))
    losses |= Loss.LOST.at(to_mask(pc.invert(fits)))
    return Converted(keep_where(rounded, fits).cast(target), losses)


def _nearest_singly(numbers: list[Decimal], target: pa.DataType) -> Converted:
    if not pa.types.is_decimal(target):
        return _from_text(pa.array([f"{number:f}" for number in numbers], pa.string()), target)
    step, limit = Decimal(1).scaleb(-target.scale), 10 ** (target.precision - target.scale)
    values: list[Decimal | None] = []
    losses = []
    for number in numbers:
        rounded = number.quantize(step, context=_EXACT) if number.is_finite() else None
        fits = rounded is not None and -limit < rounded < limit
        values.append(rounded if fits else None)
        losses.append(Loss.ROUNDED * (rounded != number) if fits else Loss.LOST)
    return Converted(pa.array(values, target), np.array(losses, np.uint8))


def _from_text(text: pa.Array, target: pa.DataType) -> Converted:
    if target == pa.string():
        return unharmed(text)
    numbers = text.cast(target)
    is_lost = pc.and_(pc.is_inf(numbers), pc.match_substring_regex(text, r"\d"))
    is_rounded = to_mask(pc.match_substring_regex(text, _BEYOND_DOUBLE))
    losses = Loss.LOST.at(to_mask(is_lost)) | Loss.ROUNDED.at(is_rounded)
    return Converted(keep_where(numbers, pc.invert(is_lost)), losses)
