"""Guesses at where keys' rows are, which spare most records of an export the key index.

A guess is believed only if the whole row there, with its key, has the record's digest. So a wrong
or a lost one costs a look-up, and nothing else.
"""

import numpy as np
import pyarrow as pa

from headrace.inputs.values.arrays import Integers, one_chunk
from headrace.table.sync.digests import ODD, digest_rows

SLOTS_A_ROW = 2  # A fifth of the rows then lose their slot to another.
_SLOTS_MAX = 2**32 - 1
_NEIGHBOURS = np.uint64(6)  # Integers that differ only in so many low bits get slots side by side.
_HALF = np.uint64(32)


def slots_of(keys: pa.Table, count: int) -> Integers:
    """Spread keys over some slots. Integers that come in order cause few cache misses."""
    first, near = keys.column(0), 1 << int(_NEIGHBOURS)
    size = np.uint64(min(max(count - near, 1), _SLOTS_MAX))
    is_plain = pa.types.is_integer(first.type) and not first.null_count and count > near
    if keys.num_columns > 1 or not is_plain:
        return (((digest_rows(keys, 0) >> _HALF) * size) >> _HALF).view(np.int64)
    words = one_chunk(first).to_numpy().astype(np.int64, copy=False).view(np.uint64)
    slots = ((((words >> _NEIGHBOURS) * ODD) >> _HALF) * size) >> _HALF
    beside: Integers = (slots + (words & np.uint64(near - 1))).view(np.int64)
    return beside
