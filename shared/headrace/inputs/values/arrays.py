"""The NumPy array types that cross module boundaries, and their conversion from Arrow."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

Mask = npt.NDArray[np.bool_]
Objects = npt.NDArray[np.object_]
Integers = npt.NDArray[np.integer[Any]]

# What Arrow raises for values at fault. `ArrowException` would take in a lack of memory too.
ARROW_REFUSALS = (
    pa.ArrowInvalid,
    pa.ArrowTypeError,
    pa.ArrowNotImplementedError,
    pa.ArrowCapacityError,
    pa.ArrowKeyError,
    pa.ArrowIndexError,
)

_CACHED_BYTES = 1 << 20


def to_mask(condition: pa.Array | pa.ChunkedArray) -> Mask:
    """Convert an Arrow condition, in which null means no."""
    filled = condition.fill_null(False) if condition.null_count else condition
    return np.asarray(filled.to_numpy(zero_copy_only=False), np.bool_)


def to_indices(positions: Integers) -> pa.Array:
    """Prepare positions for `take`, so that a negative one yields null."""
    return pa.array(positions, mask=positions < 0)


def one_chunk(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if isinstance(column, pa.Array):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def are_complete(columns: Sequence[pa.Array | pa.ChunkedArray]) -> Mask:
    """Mark the rows that have a value in each of one or more columns."""
    is_complete = np.ones(len(columns[0]), np.bool_)
    for column in (column for column in columns if column.null_count):
        is_complete &= to_mask(column.is_valid())
    return is_complete


def numbered_table(columns: Sequence[object]) -> pa.Table:
    """Name columns by their positions, since Arrow may take a real name for a field's path."""
    return pa.table(list(columns), names=list(map(str, range(len(columns)))))


def list_lengths(lists: pa.Array) -> Integers:
    """A null list has none."""
    return np.asarray(pc.list_value_length(lists).fill_null(0).to_numpy())


def list_offsets(lengths: Integers) -> pa.Array:
    return pa.array(np.concatenate([[0], np.cumsum(lengths)]), pa.int32())


def children_of(values: pa.StructArray) -> list[pa.Array]:
    """Return a struct's fields, null where it is. Arrow's `flatten` aborts on a union."""
    if not any(pa.types.is_union(field.type) for field in values.type):
        return list(values.flatten())
    rows = pa.array(np.arange(len(values)), mask=to_mask(values.is_null()))
    return [values.field(position).take(rows) for position in range(values.type.num_fields)]


def groups_of(labels: Integers) -> Iterator[tuple[int, Integers]]:
    """Yield each label, ascending, with the ascending positions that have it. None is negative."""
    if len(labels) == 0:
        return
    # NumPy sorts 16-bit integers by radix, in linear time.
    order = np.argsort(labels.astype(np.uint16) if labels.max() < 2**16 else labels, kind="stable")
    counts = np.bincount(labels)
    present = np.flatnonzero(counts)
    stops = np.cumsum(counts[present]).tolist()
    for label, start, stop in zip(present.tolist(), [0, *stops], stops, strict=False):
        yield label, order[start:stop]


def spread(starts: Integers, stops: Integers) -> tuple[Integers, Integers]:
    """Return every position in some ranges, each after the number of its range."""
    counts = stops - starts
    number = np.repeat(np.arange(len(counts)), counts)
    return number, np.arange(len(number)) + (starts - (np.cumsum(counts) - counts))[number]


def positions_of(content: bytes | memoryview, byte: int) -> Integers:
    characters = np.frombuffer(content, np.uint8)
    steps = range(0, len(characters), _CACHED_BYTES)
    found = [np.flatnonzero(characters[at : at + _CACHED_BYTES] == byte) + at for at in steps]
    return np.concatenate([np.zeros(0, np.int64), *found])


def count_of(content: bytes | memoryview, byte: int) -> int:
    """Unlike `bytes.count`, this is vectorised and lets other threads run."""
    characters = np.frombuffer(content, np.uint8)
    steps = range(0, len(characters), _CACHED_BYTES)
    return sum(int(np.count_nonzero(characters[at : at + _CACHED_BYTES] == byte)) for at in steps)
