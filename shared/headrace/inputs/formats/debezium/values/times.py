"""Debezium's dates and times, kept within the years 1 to 9999, which every reader can show."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.delta.schema import TIMESTAMP_NTZ
from headrace.inputs.formats.debezium.values.losses import (
    Converted,
    Loss,
    Losses,
    malformed,
    unharmed,
)
from headrace.inputs.formats.debezium.values.mixed import assemble, members_of
from headrace.inputs.values.arrays import Integers, Mask, to_mask

INFINITIES = ("infinity", "-infinity")
_DAYS = (-719_162, 2_932_896)
_MICROSECONDS = (-62_135_596_800_000_000, 253_402_300_799_999_999)
# These stand for PostgreSQL's infinities, in any unit.
_PAST, _FUTURE = -9_223_372_036_832_400_000, 9_223_372_036_825_200_000
# Those of dates. The negative ones are the server's extremes, overflowed by counting from 1970.
_PAST_DAYS, _FUTURE_DAYS = [-2_147_472_691], [2_146_033_979, -2_147_472_692]


def from_days(days: pa.Array, target: pa.DataType | None) -> Converted:
    if days.type != pa.int64():
        return malformed(days)
    counts, is_null = _counts(days)
    is_past, is_future = np.isin(counts, _PAST_DAYS), np.isin(counts, _FUTURE_DAYS)
    nearest, losses = _clamped(counts, _DAYS, is_past, is_future)
    dates = pa.array(nearest.astype(np.int32), pa.date32(), mask=is_null)
    if target == pa.string():
        return _with_named_infinities(dates.cast(target), losses, is_past, is_future)
    return Converted(dates, losses)


def from_epoch(nanoseconds_each: int, given: pa.Array, target: pa.DataType | None) -> Converted:
    if pa.types.is_decimal(given.type) and given.type.scale == 0:
        return _from_long_epoch(nanoseconds_each, given, target)
    if given.type != pa.int64():
        return malformed(given)
    counts, is_null = _counts(given)
    is_past, is_future = counts <= _PAST, counts >= _FUTURE
    factor = max(nanoseconds_each // 1000, 1)
    if nanoseconds_each == 1:
        micros = counts // 1000
    else:  # Just beyond the limits, so that the product cannot overflow.
        micros = (
            counts.clip(_MICROSECONDS[0] // factor - 1, _MICROSECONDS[1] // factor + 1) * factor
        )
    nearest, losses = _clamped(micros, _MICROSECONDS, is_past, is_future)
    moments = pa.array(nearest, TIMESTAMP_NTZ, mask=is_null)
    is_fine = (counts % 1000 != 0) & (losses == 0) & (nanoseconds_each == 1)
    fine, coarse = np.flatnonzero(is_fine), np.flatnonzero(~is_fine)
    # The cast decides what becomes of nanoseconds, as it does for every input.
    pieces = [(coarse, moments.take(coarse)), (fine, pa.array(counts[fine], pa.timestamp("ns")))]
    if target != pa.string():
        return Converted(assemble(pieces, len(given)), losses)
    text = assemble([(rows, _spelled(times)) for rows, times in pieces], len(given))
    return _with_named_infinities(text, losses, is_past, is_future)


def from_epoch_in_utc(
    nanoseconds_each: int, given: pa.Array, target: pa.DataType | None
) -> Converted:
    values, losses = from_epoch(nanoseconds_each, given, target)
    zoned = [
        (
            rows,
            each.cast(pa.timestamp(each.type.unit, "UTC"))
            if pa.types.is_timestamp(each.type)
            else each,
        )
        for rows, each in members_of(values)
    ]
    return Converted(assemble(zoned, len(values)), losses)


def from_iso(text: pa.Array, target: pa.DataType | None) -> Converted:
    """Times stay text, for the cast to read."""
    if text.type != pa.string() or target == pa.string():
        return unharmed(text)
    is_date = target == pa.date32()
    if is_date:
        text = pc.utf8_rtrim(text, "Z")
    is_outside = to_mask(
        pc.match_substring_regex(text, r"^(-?infinity$|([-+]\d{4,}|\d{5,}|0000)-)")
    )
    if not is_outside.any():
        return unharmed(text)
    zone = "" if target == TIMESTAMP_NTZ else "Z"
    first, last = ("", "") if is_date else (f"T00:00:00{zone}", f"T23:59:59.999999{zone}")
    is_early = pc.match_substring_regex(text, "^[-0]")
    nearest = pc.if_else(is_early, f"0001-01-01{first}", f"9999-12-31{last}")
    is_infinite = to_mask(pc.is_in(text, pa.array(INFINITIES)))
    losses = Loss.INFINITE.at(is_infinite) | Loss.LOST.at(is_outside & ~is_infinite)
    return Converted(pc.if_else(is_outside, nearest, text), losses)


def from_midnight(nanoseconds_each: int, given: pa.Array, _: pa.DataType | None) -> Converted:
    """Delta has no time of day, so it is text. MySQL's may be negative, or pass 24 hours."""
    if given.type != pa.int64():
        return malformed(given)
    counts, is_null = _counts(given)
    seconds, part = np.divmod(np.abs(counts), 10**9 // nanoseconds_each)

    def digits(numbers: Integers, width: int) -> pa.Array:
        return pc.ascii_lpad(pa.array(numbers, mask=is_null).cast(pa.string()), width, "0")

    clock = [digits(each, 2) for each in (seconds // 3600, seconds // 60 % 60, seconds % 60)]
    fraction = pc.ascii_rtrim(digits(part * nanoseconds_each, 9), "0")
    sign, point = pc.if_else(counts < 0, "-", ""), pc.if_else(part > 0, ".", "")
    whole = pc.binary_join_element_wise(*clock, ":")
    return unharmed(pc.binary_join_element_wise(sign, whole, point, fraction, ""))


def _counts(values: pa.Array) -> tuple[Integers, Mask]:
    return values.fill_null(0).to_numpy(), to_mask(values.is_null())


def _clamped(
    counts: Integers, limits: tuple[int, int], is_past: Mask, is_future: Mask
) -> tuple[Integers, Losses]:
    nearest = np.select([is_past, is_future], list(limits), counts.clip(*limits))
    is_infinite = is_past | is_future
    return nearest, Loss.INFINITE.at(is_infinite) | Loss.LOST.at((nearest != counts) & ~is_infinite)


def _from_long_epoch(
    nanoseconds_each: int, given: pa.Array, target: pa.DataType | None
) -> Converted:
    """Nanoseconds outside the years 1677 to 2262 take over 64 bits."""
    exact = [int(count or 0) * nanoseconds_each for count in given.to_pylist()]
    micros = [min(max(each // 1000, _MICROSECONDS[0] - 1), _MICROSECONDS[1] + 1) for each in exact]
    values, losses = from_epoch(1000, pa.array(micros, mask=to_mask(given.is_null())), target)
    is_rounded = np.array([each % 1000 != 0 for each in exact], np.bool_)
    return Converted(values, losses | Loss.ROUNDED.at(is_rounded))


def _spelled(times: pa.Array) -> pa.Array:
    text = pc.replace_substring(times.cast(pa.string()), " ", "T")
    return pc.ascii_rtrim(pc.ascii_rtrim(text, "0"), ".")


def _with_named_infinities(
    text: pa.Array, losses: Losses, is_past: Mask, is_future: Mask
) -> Converted:
    named = pc.if_else(is_past, "-infinity", pc.if_else(is_future, "infinity", text))
    return Converted(named, losses & np.uint8(Loss.LOST))
