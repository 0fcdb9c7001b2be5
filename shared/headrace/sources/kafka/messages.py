"""Some messages of a topic, as columns."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from headrace.inputs.values.arrays import Integers

Offsets = tuple[int, ...]  # By partition.


@dataclass(frozen=True)
class Messages:
    """Messages as columns, in order within each partition. A tombstone has a null value."""

    values: pa.Array
    keys: pa.Array
    partitions: Integers
    offsets: Integers
    times: Integers  # In milliseconds, or -1.

    @classmethod
    def joined(cls, parts: Sequence["Messages"]) -> "Messages":
        if len(parts) == 1:
            return parts[0]
        values, keys, *numbers = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(pa.concat_arrays(values), pa.concat_arrays(keys), *map(np.concatenate, numbers))

    @property
    def size(self) -> int:
        return int(self.values.nbytes + self.keys.nbytes) + 24 * len(self)

    def __len__(self) -> int:
        return len(self.offsets)

    def take(self, rows: Integers) -> "Messages":
        return Messages(*(column.take(rows) for column in vars(self).values()))

    def between(self, start: int, stop: int) -> "Messages":
        return Messages(*(column[start:stop] for column in vars(self).values()))

    def lasts(self) -> "Messages":
        """Return the last one of each partition."""
        return self.take(len(self) - 1 - np.unique(self.partitions[::-1], return_index=True)[1])

    def before(self, ends: Integers, distance: int) -> "Messages":
        """Return those that are at most so many offsets before their partitions' ends."""
        distances = ends[self.partitions] - self.offsets
        return self.take(np.flatnonzero((distances > 0) & (distances <= distance)))

    def after(self, start: Offsets) -> Offsets:
        """Return the offsets that follow these messages."""
        offsets = np.array(start, np.int64)
        np.maximum.at(offsets, self.partitions, self.offsets + 1)
        return tuple(offsets.tolist())
