"""The quick way through clean CSV: one cast, and a look at how each cell begins."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.inputs.values.text_values import try_cast

_ZERO, _NINE, _MINUS = b"09-"


def cast_if_plain(text: pa.ChunkedArray, target: pa.DataType) -> pa.ChunkedArray | None:
    """Return None unless the careful way would accept every cell, and read it the same."""
    if text.type != pa.string():
        return None
    if pa.types.is_temporal(target):
        return try_cast(text, target)
    is_integer = pa.types.is_integer(target)
    if not (is_integer or target == pa.float64()):
        return None
    if not all(_begin_plainly(chunk, is_integer) for chunk in text.chunks):
        return None
    numbers = try_cast(text, target)
    if numbers is None or is_integer:
        return numbers
    # Past this, a double may not be the whole number that was written.
    return None if pc.any(pc.greater_equal(pc.abs(numbers), 2.0**53)).as_py() else numbers


def _begin_plainly(text: pa.StringArray, is_integer: bool) -> bool:
    """Arrow also reads 007, +7 and 0x1F."""
    _, offset_buffer, content = text.buffers()
    if text.null_count == len(text):
        return True
    if not content:
        return False
    offsets = np.frombuffer(offset_buffer, np.int32, len(text) + 1, 4 * text.offset)
    starts, stops, characters = offsets[:-1], offsets[1:], np.frombuffer(content, np.uint8)
    if text.null_count:
        starts, stops = starts[stops > starts], stops[stops > starts]
    first = characters.take(starts, mode="clip")
    if (is_negative := first == _MINUS).any():
        starts = starts + is_negative
        first = characters.take(starts, mode="clip")
    if len(first) == 0 or first.min() < _ZERO or first.max() > _NINE:
        return False
    after_zero = starts[(first == _ZERO) & (stops - starts > 1)] + 1
    return not len(after_zero) if is_integer else bool((characters[after_zero] == ord(".")).all())
