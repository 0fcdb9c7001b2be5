"""The sequences of deleted keys, kept for a while so that a late update cannot revive a row."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from headrace.inputs.values.arrays import Integers
from headrace.table.core.journal import TIME, TOMBSTONES, Segment, read_in_slices
from headrace.table.core.keys import Hashes
from headrace.table.core.view import TableView
from headrace.table.index.index_folder import table_folder
from headrace.table.journals.segment_folder import SegmentFolder

IN_MEMORY_ROWS_MAX = 16_384  # Of one segment.
_FIXED_COLUMNS = [TIME, "hash_high", "hash_low"]


def sequence_name(position: int) -> str:
    return f"sequence_{position}"


def tombstone_records(keys: Hashes, sequences: Sequence[pa.Array], now_ms: int) -> pa.Table:
    names = _FIXED_COLUMNS + list(map(sequence_name, range(len(sequences))))
    return pa.table([np.full(len(keys), now_ms), keys.high, keys.low, *sequences], names=names)


class Tombstones:
    """A reader of the tombstones' journal.

    It sorts each segment once: a small one in memory, and a large one into the local cache.
    """

    def __init__(self, view: TableView, cache_dir: Path) -> None:
        self._view = view
        self._folder = SegmentFolder(lambda: table_folder(cache_dir, view) / TOMBSTONES)
        self._small: dict[Segment, list[pa.RecordBatch]] = {}

    def find(self, keys: Hashes, wanted: Integers) -> list[tuple[Integers, list[pa.Array]]]:
        """Return, in groups, the wanted keys that have a tombstone, with its sequence."""
        view = self._view
        expired_ms = view.surely_expired_ms(view.options.tombstone_retention)
        segments = [each for each in view.state.segments(TOMBSTONES) if each.newest > expired_ms]
        self._small = {each: self._small[each] for each in segments if each in self._small}
        self._folder.keep_only([each for each in segments if each.rows > IN_MEMORY_ROWS_MAX])
        if not (segments and len(wanted)):
            return []
        groups, probes = [], keys[wanted]
        for segment in reversed(segments):
            for records in reversed(self._sorted(segment)):
                found, positions = _hashes(records).find(probes)
                if len(found):
                    current = records[TIME].to_numpy()[positions] > expired_ms
                    sequences = records.take(positions[current]).columns[len(_FIXED_COLUMNS) :]
                    groups.append((wanted[found[current]], sequences))
                    wanted = np.delete(wanted, found)
                    probes = keys[wanted]
        return groups

    def _sorted(self, segment: Segment) -> list[pa.RecordBatch]:
        """Return a segment's slices, oldest first, each sorted by hash."""

        def sort() -> Iterator[pa.RecordBatch]:
            return map(_newest_per_key, read_in_slices(self._view.storage, segment))

        if segment.rows > IN_MEMORY_ROWS_MAX:
            return self._folder.mapped(segment, sort)
        if segment not in self._small:
            self._small[segment] = list(sort())
        return self._small[segment]


def _hashes(records: pa.Table | pa.RecordBatch) -> Hashes:
    return Hashes(records["hash_high"].to_numpy(), records["hash_low"].to_numpy())


def _newest_per_key(records: pa.Table) -> pa.RecordBatch:
    ordered, order = _hashes(records).sort()
    lasts = np.roll(ordered.firsts(), -1)
    return records.take(order[lasts]).combine_chunks().to_batches()[0]
