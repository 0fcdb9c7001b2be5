"""The sequences of deleted keys, kept for a while so that a late update cannot revive a row."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from headrace.inputs.values.arrays import Integers
from headrace.storage.storage import Storage
from headrace.table.core.journal import TIME, Segment, SegmentCache
from headrace.table.core.keys import Hashes

_FIXED_COLUMNS = [TIME, "hash_high", "hash_low"]


def sequence_name(position: int) -> str:
    return f"sequence_{position}"


def tombstone_records(keys: Hashes, sequences: Sequence[pa.Array], now_ms: int) -> pa.Table:
    names = _FIXED_COLUMNS + list(map(sequence_name, range(len(sequences))))
    return pa.table([np.full(len(keys), now_ms), keys.high, keys.low, *sequences], names=names)


class Tombstones:
    """A reader of the tombstones' journal, which keeps its segments sorted in memory."""

    def __init__(self, storage: Storage) -> None:
        self._cache = SegmentCache(storage, _newest_per_key)

    def find(
        self, segments: Sequence[Segment], keys: Hashes, wanted: Integers, expired_ms: int
    ) -> list[tuple[Integers, list[pa.Array]]]:
        """Return, in groups, the wanted keys that have a tombstone, with its sequence."""
        groups = []
        for hashes, records in self._cache.newest_first(segments, expired_ms):
            found, positions = hashes.find(keys[wanted])
            if len(found):
                current = records[TIME].to_numpy()[positions] > expired_ms
                sequences = records.take(positions[current]).columns[len(_FIXED_COLUMNS) :]
                groups.append((wanted[found[current]], sequences))
                wanted = np.delete(wanted, found)
        return groups


def _newest_per_key(records: pa.Table) -> tuple[Hashes, pa.RecordBatch]:
    hashes = Hashes(records["hash_high"].to_numpy(), records["hash_low"].to_numpy())
    ordered, order = hashes.sort()
    lasts = np.roll(ordered.firsts(), -1)
    return ordered[lasts], records.take(order[lasts]).combine_chunks().to_batches()[0]
