"""The sequences of deleted keys, kept for a while so that a late update cannot revive a row.

A history keeps its absorbed records here instead, several for a key, with their ignored cells.
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from headrace.inputs.roles import is_among
from headrace.inputs.values.arrays import Integers, Mask
from headrace.table.core.definition import Definition
from headrace.table.core.journal import TIME, TOMBSTONES, Segment, read_in_slices
from headrace.table.core.keys.hashing import Hashes
from headrace.table.core.view import TableView
from headrace.table.index.index_folder import table_folder
from headrace.table.journals.segment_folder import SegmentFolder

IN_MEMORY_ROWS_MAX = 16_384  # Of one segment.
IS_DELETE = "is_delete"
_FIXED_COLUMNS = [TIME, "hash_high", "hash_low"]


def sequence_name(position: int) -> str:
    return f"sequence_{position}"


def tombstone_records(keys: Hashes, sequences: Sequence[pa.Array], now_ms: int) -> pa.Table:
    names = _FIXED_COLUMNS + list(map(sequence_name, range(len(sequences))))
    return pa.table([np.full(len(keys), now_ms), keys.high, keys.low, *sequences], names=names)


def absorbed_columns(definition: Definition, schema: pa.Schema) -> dict[str, pa.Field]:
    """Return the table's columns that an absorbed record keeps, by their names in the journal."""
    names = {sequence_name(n): name for n, name in enumerate(definition.sequence)}
    for number, name in enumerate(definition.merging.scd2_ignore if names else ()):
        names |= {} if is_among(name, definition.sequence) else {f"ignored_{number}": name}
    known = {column.name.lower(): column for column in schema}
    return {own: known[name.lower()] for own, name in names.items() if name.lower() in known}


def absorbed_records(
    keys: Hashes, deletes: Mask, cells: Mapping[str, pa.Array], now_ms: int
) -> pa.Table:
    """`cells` has each column under its name in the journal."""
    columns = [np.full(len(keys), now_ms), keys.high, keys.low, *cells.values(), deletes]
    return pa.table(columns, names=[*_FIXED_COLUMNS, *cells, IS_DELETE])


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
        segments, expired_ms = self._current()
        if not (segments and len(wanted)):
            return []
        groups, probes = [], keys[wanted]
        for segment in reversed(segments):
            for records in self._sorted(segment, newest_first=True):
                found, positions = hashes_in(records).find(probes)
                if len(found):
                    current = records[TIME].to_numpy()[positions] > expired_ms
                    sequences = records.take(positions[current]).columns[len(_FIXED_COLUMNS) :]
                    groups.append((wanted[found[current]], sequences))
                    wanted = np.delete(wanted, found)
                    probes = keys[wanted]
        return groups

    def find_all(self, keys: Hashes, wanted: Integers) -> list[tuple[Integers, pa.RecordBatch]]:
        """Return, in groups and oldest first, every record of the wanted keys, after its key."""
        (segments, expired_ms), groups, probes = self._current(), [], keys[wanted]
        for segment in segments if len(wanted) else ():
            for records in self._sorted(segment):
                found, positions = hashes_in(records).find_all(probes)
                if (current := records[TIME].to_numpy()[positions] > expired_ms).any():
                    groups.append((wanted[found[current]], records.take(positions[current])))
        return groups

    def _current(self) -> tuple[list[Segment], int]:
        """Return the segments that have not expired, and the time up to which records have."""
        view = self._view
        expired_ms = view.surely_expired_ms(view.options.tombstone_retention)
        segments = [each for each in view.state.segments(TOMBSTONES) if each.newest > expired_ms]
        self._small = {each: self._small[each] for each in segments if each in self._small}
        self._folder.keep_only([each for each in segments if each.rows > IN_MEMORY_ROWS_MAX])
        return segments, expired_ms

    def _sorted(self, segment: Segment, *, newest_first: bool = False) -> Iterator[pa.RecordBatch]:
        """Yield a segment's slices, each sorted by hash. Only at its end can they be trusted."""

        def sort() -> Iterator[pa.RecordBatch]:
            keeps_all = self._view.definition.merging.scd2
            slices = read_in_slices(self._view.storage, segment)
            return (by_hash(records, keeps_all=keeps_all) for records in slices)

        if segment.rows > IN_MEMORY_ROWS_MAX:
            with self._folder.mapped(segment, sort) as batches:
                yield from batches[:: -1 if newest_first else 1]
            return
        if segment not in self._small:
            self._small[segment] = list(sort())
        yield from self._small[segment][:: -1 if newest_first else 1]


def hashes_in(records: pa.Table | pa.RecordBatch) -> Hashes:
    return Hashes(records["hash_high"].to_numpy(), records["hash_low"].to_numpy())


def by_hash(records: pa.Table, *, keeps_all: bool) -> pa.RecordBatch:
    """Otherwise it keeps the newest record of each key."""
    ordered, order = hashes_in(records).sort()
    kept = order if keeps_all else order[np.roll(ordered.firsts(), -1)]
    return records.take(kept).combine_chunks().to_batches()[0]
