"""Keys as 128-bit hashes. Shards and tombstones are stored by them, so the encoding is fixed.

A key is its columns' encodings, joined in key order, and its hash is XXH3-128 of that:

- integers, booleans, dates (days) and timestamps (microseconds): 8 bytes, little-endian;
- floats: the 8 bytes of the double, with -0 as 0;
- decimals: the 16 bytes of the unscaled value;
- text (UTF-8) and bytes: the length in 8 bytes, then the bytes.

A key column that has widened is still hashed in its first type. A key with a value which that type
cannot hold is hashed with seed 1, and in a form that no later widening changes: each integer or
decimal as the 32 bytes of its value in 38 decimal places, and each date as a timestamp.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from headrace.delta.schema import TIMESTAMP, TIMESTAMP_NTZ
from headrace.forking import POLARS
from headrace.inputs.batch import Notation
from headrace.inputs.fit.casting import cast_column
from headrace.inputs.values.arrays import Integers, Mask, are_complete, one_chunk, spread
from headrace.inputs.values.kinds import is_moment
from headrace.parallel import CORES, map_in_threads

Words = npt.NDArray[np.uint64]
HashTypes = Sequence[pa.DataType | None]

_SLICE_ROWS = 1 << 17  # Keeps the intermediate arrays of a large batch in the cache.
_FEW_KEYS = 256  # Hashing so many one by one costs no more than calling Polars.
_GUESSED_PROBES_MIN = 200
_GUESSED_SPACING_MIN = 20


@dataclass(frozen=True, slots=True)
class Hashes:
    """The 128-bit hashes of some keys, as two arrays of 64-bit words."""

    high: Words
    low: Words

    def __len__(self) -> int:
        return len(self.high)

    def __getitem__(self, which: Integers | Mask | slice) -> "Hashes":
        return Hashes(self.high[which], self.low[which])

    @classmethod
    def concatenate(cls, parts: Sequence["Hashes"]) -> Self:
        none = np.zeros(0, np.uint64)
        return cls(
            np.concatenate([none, *(part.high for part in parts)]),
            np.concatenate([none, *(part.low for part in parts)]),
        )

    def shards(self, count: int) -> Integers:
        """Each shard is a range of hashes, so sorted hashes are also grouped by shard."""
        if count == 1:
            return np.zeros(len(self), np.int64)
        return (((self.high >> np.uint64(32)) * np.uint64(count)) >> np.uint64(32)).astype(np.int64)

    def sort(self) -> tuple["Hashes", Integers]:
        """Return the hashes in order, and where each came from. Equal ones keep their order."""
        # Sorting values is many times faster than argsort, so each position rides in the low bits.
        position_bits = np.uint64((1 << len(self).bit_length()) - 1)
        packed = self.high & ~position_bits
        packed |= np.arange(len(self), dtype=np.uint64)
        packed.sort()
        order = (packed & position_bits).view(np.int64)
        ordered = self[order]
        packed &= ~position_bits
        ties = np.flatnonzero(packed[1:] == packed[:-1])
        ties = ties[ordered[ties].differs_from(ordered[ties + 1])]
        if len(ties):
            prefixes = np.unique(packed[ties])
            bounds = zip(
                packed.searchsorted(prefixes), packed.searchsorted(prefixes, "right"), strict=True
            )
            tied = np.concatenate([np.arange(start, stop) for start, stop in bounds])
            resorted = tied[np.lexsort((ordered.low[tied], ordered.high[tied]))]
            for column in (order, ordered.high, ordered.low):
                column[tied] = column[resorted]
        return ordered, order

    def differs_from(self, other: "Hashes") -> Mask:
        different: Mask = (self.high != other.high) | (self.low != other.low)
        return different

    def firsts(self) -> Mask:
        """Mark the first of each run of equal hashes."""
        first = np.ones(len(self), np.bool_)
        first[1:] = self[1:].differs_from(self[:-1])
        return first

    def find_all(self, probes: "Hashes") -> tuple[Integers, Integers]:
        """As `find`, among sorted hashes that may repeat. A probe comes once for each of them."""
        sides = (self.high.searchsorted(probes.high), self.high.searchsorted(probes.high, "right"))
        probe, at = spread(*sides)
        is_same = self.low[at] == probes.low[probe]
        return probe[is_same], at[is_same]

    def find(self, probes: "Hashes") -> tuple[Integers, Integers]:
        """Search sorted, distinct hashes. Return the probes that are here, and where they are."""
        if not len(self):
            return np.zeros(0, np.int64), np.zeros(0, np.int64)
        at = _search(self.high, probes.high)
        pending: Integers = np.flatnonzero(self.high.take(at, mode="clip") == probes.high)
        at = at[pending]
        found, positions = [pending[:0]], [at[:0]]
        while not (same := self.low.take(at) == probes.low.take(pending)).all():
            found.append(pending[same])
            positions.append(at[same])
            pending, at = pending[~same], at[~same] + 1
            near = (at < len(self)) & (self.high.take(at, mode="clip") == probes.high[pending])
            pending, at = pending[near], at[near]
        return np.concatenate([*found, pending]), np.concatenate([*positions, at])


def _search(words: Words, probes: Words) -> Integers:
    """Do as `searchsorted` does. Hashes are even, so a word's value tells roughly where it is.

    In a large array the time goes to cache misses. This has a few for each probe instead of a
    dozen, and those of different probes overlap.
    """
    is_sparse = _GUESSED_PROBES_MIN <= len(probes) <= len(words) // _GUESSED_SPACING_MIN
    if not is_sparse or words[-1] - words[0] < len(words):
        return words.searchsorted(probes)
    density = len(words) / float(words[-1] - words[0])
    at: Integers = ((probes.clip(words[0], words[-1]) - words[0]) * density).astype(np.int64)
    for _ in range(3):
        at += ((probes - words.take(at, mode="clip")).view(np.int64) * density).astype(np.int64)
    at -= 8
    for step in (8, 4, 2, 1):
        at += step * (words.take(at + step, mode="clip") < probes)
    is_right = (words.take(at, mode="clip") < probes) & (probes <= words.take(at + 1, mode="clip"))
    at += 1
    at[~is_right] = words.searchsorted(probes[~is_right])
    return at


def hash_type(kind: pa.DataType) -> pa.DataType:
    """Return the widest type whose values hash as this one's do."""
    if pa.types.is_decimal(kind):
        return pa.decimal128(38, kind.scale)
    if pa.types.is_timestamp(kind):
        return TIMESTAMP_NTZ
    return pa.int64() if pa.types.is_integer(kind) else kind


def hash_keys(keys: pa.Table, hash_types: HashTypes = ()) -> Hashes:
    """Hash key columns that have the table's types and no nulls.

    Hashes that are stored, or that choose a shard, need the definition's `hash_types`.
    """
    POLARS.check()
    if not len(keys) or all(kind is None for kind in hash_types):
        return _hash(keys, 0)
    is_wide, narrow = np.zeros(len(keys), np.bool_), []
    for column, kind in zip(keys.columns, hash_types, strict=True):
        if kind is not None:
            local = column.cast(TIMESTAMP_NTZ) if column.type == TIMESTAMP else column
            column, misfits = cast_column(local, kind, Notation.TYPED, declared=False)
            is_wide |= False if misfits is None else misfits
        narrow.append(column)
    wide = pa.table(list(map(_widest, keys.filter(is_wide).columns)), keys.column_names)
    parts = _hash(pa.table(narrow, keys.column_names).filter(~is_wide), 0), _hash(wide, 1)
    return Hashes.concatenate(parts)[np.argsort(np.argsort(is_wide, kind="stable"))]


def hashes_of(keys: pa.Table, hash_types: HashTypes = ()) -> tuple[Mask, Hashes]:
    """Return which rows have a key, and those keys' hashes. A foreign row may have none."""
    has_key = are_complete(keys.columns)
    return has_key, hash_keys(keys if has_key.all() else keys.filter(has_key), hash_types)


def _widest(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_integer(column.type) or pa.types.is_decimal(column.type):
        return column.cast(pa.decimal256(76, 38))
    return column.cast(TIMESTAMP_NTZ) if is_moment(column.type) else column


def _hash(keys: pa.Table, seed: int) -> Hashes:
    slices = [keys.slice(start, _SLICE_ROWS) for start in range(0, len(keys), _SLICE_ROWS)]
    return Hashes.concatenate(map_in_threads(lambda some: _hash_slice(some, seed), slices, CORES))


def _hash_slice(keys: pa.Table, seed: int) -> Hashes:
    parts = [part for column in keys.columns for part in _encode(one_chunk(column))]
    nothing = pa.scalar(b"", pa.large_binary())
    encoded = parts[0] if len(parts) == 1 else pc.binary_join_element_wise(*parts, nothing)
    if len(encoded) <= _FEW_KEYS:
        digests = b"".join([xxhash.xxh3_128_digest(key, seed) for key in encoded.to_pylist()])
        words = np.frombuffer(digests, ">u8").astype(np.uint64)
        return Hashes(words[0::2], words[1::2])
    return _hash_with_polars(encoded, seed)


def _hash_with_polars(encoded: pa.Array, seed: int) -> Hashes:
    # Imported here because they take a fifth of a second, which a small write does not need.
    import polars
    import polars_hash

    frame = polars.Series("key", encoded).to_frame()
    digests = frame.select(
        polars_hash.col("key").nchash.xxh3_128(seed=seed, return_binary=True, byte_order="little")
    )
    packed = digests.to_series().to_arrow().cast(pa.binary(16))
    words = np.frombuffer(packed.buffers()[1], "<u8", 2 * len(packed), 16 * packed.offset)
    return Hashes(words[1::2], words[0::2])


def _encode(column: pa.Array) -> list[pa.Array]:
    kind = column.type
    if kind in (pa.string(), pa.binary()):
        lengths = pc.binary_length(column).to_numpy().astype("<i8")
        return [_as_bytes(lengths), column.cast(pa.large_binary())]
    if pa.types.is_decimal(kind):
        return [column.view(pa.binary(kind.byte_width)).cast(pa.large_binary())]
    if pa.types.is_floating(kind):
        return [_as_bytes(column.to_numpy().astype("<f8") + 0.0)]
    whole = column.cast(pa.int32()) if pa.types.is_date(kind) else column
    return [_as_bytes(whole.cast(pa.int64()).to_numpy().astype("<i8", copy=False))]


def _as_bytes(numbers: npt.NDArray[Any]) -> pa.Array:
    fixed = pa.Array.from_buffers(pa.binary(8), len(numbers), [None, pa.py_buffer(numbers)])
    return fixed.cast(pa.large_binary())


@dataclass(frozen=True)
class Grouped:
    """A batch's records, grouped by key. Within a key they stay in arrival order."""

    keys: Hashes  # Distinct and sorted.
    record: Integers  # Row numbers in the batch.
    key: Integers  # For each of `record`, its key's number in `keys`.

    @classmethod
    def by_key(cls, hashes: Hashes) -> Self:
        ordered, order = hashes.sort()
        firsts = ordered.firsts()
        if firsts.all():
            return cls(ordered, order, np.arange(len(order)))
        return cls(ordered[firsts], order, np.cumsum(firsts) - 1)

    def key_of_records(self) -> Integers:
        """Return each record's key, in arrival order."""
        key = np.empty(len(self.record), np.int64)
        key[self.record] = self.key
        return key

    @property
    def has_repeats(self) -> bool:
        return len(self.record) > len(self.keys)
