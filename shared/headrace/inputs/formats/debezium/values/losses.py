"""What can happen to a value on its way from an event to a column."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from headrace.inputs.values.arrays import Mask

# For each value, the sum of its losses.
Losses = npt.NDArray[np.uint8]


class Loss(IntEnum):
    """A way in which a value changed as it was converted. Each is a bit, so they combine."""

    ROUNDED = 1
    INFINITE = 2  # It became the first or the last date or time.
    LOST = 4  # No column of its type holds it, so it became the nearest value, or null.
    MALFORMED = 8  # It is not what its schema says.

    def at(self, rows: Mask) -> Losses:
        return rows.astype(np.uint8) * np.uint8(self)


class Converted(NamedTuple):
    """Converted values, with what each of them lost."""

    values: pa.Array
    losses: Losses


def unharmed(values: pa.Array) -> Converted:
    return Converted(values, np.zeros(len(values), np.uint8))


def malformed(values: pa.Array) -> Converted:
    is_valid = np.asarray(values.is_valid().to_numpy(zero_copy_only=False))
    return Converted(pa.nulls(len(values)), Loss.MALFORMED.at(is_valid))
