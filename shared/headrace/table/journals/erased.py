"""The journal of erased keys, which keeps late records from bringing their rows back.

It has a key's hash and last sequence, and no value besides. Its records never expire.
"""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.errors import CorruptTable
from headrace.inputs.fit.casting import recast
from headrace.inputs.values.arrays import Integers, one_chunk, to_mask
from headrace.table.core.documents import STATE_ROOT, document, encode_document
from headrace.table.core.journal import SegmentCache, read_all_in_slices
from headrace.table.core.keys.hashing import Grouped, Hashes
from headrace.table.core.view import TableView
from headrace.table.journals.tombstones import by_hash, hashes_in, sequence_name, tombstone_records

JOURNAL = "erased"
_FINISHED = f"{STATE_ROOT}/erasures.json"
VERSION = "version"  # Of the commit that erased the key. It is null where the key is readmitted.


def erased_records(
    keys: Hashes, sequences: Sequence[pa.Array], version: int | None, now_ms: int
) -> pa.Table:
    versions = pa.repeat(pa.scalar(version, pa.int64()), len(keys))
    return tombstone_records(keys, sequences, now_ms).append_column(VERSION, versions)


class ErasedKeys:
    """A reader of the journal, in which a key's newest record counts."""

    def __init__(self, view: TableView) -> None:
        self._view = view
        self._cache = SegmentCache(view.storage, lambda records: by_hash(records, keeps_all=False))

    def find(self, keys: Hashes, sequence: pa.Schema) -> tuple[Integers, pa.Table]:
        """Return which of some distinct keys are erased, and their last sequences or null."""
        wanted = np.arange(len(keys))
        found, parts = [wanted[:0]], [sequence.empty_table()]
        for records in self._cache.newest_first(self._view.state.segments(JOURNAL), -1):
            probes, at = hashes_in(records).find(keys[wanted])
            is_erased = to_mask(records[VERSION].take(at).is_valid())
            found.append(wanted[probes[is_erased]])
            parts.append(sequences_in(records.take(at[is_erased]), sequence))
            wanted = np.delete(wanted, probes)
        return np.concatenate(found), pa.concat_tables(parts)


def sequences_in(records: pa.Table | pa.RecordBatch, sequence: pa.Schema) -> pa.Table:
    """The columns may have been retyped since the records were stored."""
    columns = []
    for number, column in enumerate(sequence):
        name = sequence_name(number)
        stored = records[name] if name in records.schema.names else pa.nulls(len(records))
        columns.append(one_chunk(recast(stored, column.type)[0]))
    return pa.Table.from_arrays(columns, schema=sequence)


def has_erased_keys(view: TableView) -> bool:
    """Say whether any key is erased, and has not been readmitted."""
    found = list(map(hashes_in, read_all_in_slices(view.storage, view.state.segments(JOURNAL))))
    keys = Grouped.by_key(Hashes.concatenate(found)).keys
    return len(ErasedKeys(view).find(keys, pa.schema([]))[0]) > 0


def unfinished_erasures(view: TableView) -> tuple[Hashes, set[int]]:
    """Return the keys of the erases that are under way or were cut off, and those' versions."""
    finished, keys, versions = _finished(view), [], set()
    for records in read_all_in_slices(view.storage, view.state.segments(JOURNAL)):
        is_done = pc.is_in(records[VERSION], pa.array([*finished, None], pa.int64()))
        records = records.filter(pc.invert(is_done))
        keys.append(hashes_in(records))
        versions.update(records[VERSION].unique().to_pylist())
    return Hashes.concatenate(keys), versions


def note_finished(view: TableView, versions: set[int]) -> None:
    """If two erases do this at once, one of them may only have to be run again."""
    finished = sorted({*_finished(view), *versions})
    view.storage.replace(_FINISHED, encode_document({"finished": finished}))


def _finished(view: TableView) -> list[int]:
    with suppress(FileNotFoundError, CorruptTable), document(view.storage, _FINISHED) as stored:
        return list(stored["finished"])
    return []
