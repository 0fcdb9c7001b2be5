"""What a truncate does to the journals: earlier deletes and rejects have no more say."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from headrace.inputs.values.arrays import Integers
from headrace.storage.storage import Uploads
from headrace.table.core import journal
from headrace.table.core.journal import REPLAYABLE, TOMBSTONES, Segment
from headrace.table.core.state import TableState
from headrace.table.journals.replayable import (
    ReplayStatus,
    ReplayStatuses,
    numbered_batches,
    status_records,
    whole_keys,
)
from headrace.table.journals.tombstones import hashes_in
from headrace.table.write.sharing.stripes import stripes_of
from headrace.table.write.truncation.reach import Reach


def with_floors(state: TableState, reach: Reach, uploads: Uploads) -> TableState:
    """A truncate without a sequence starts its stripes afresh, so that any sequence may follow."""
    state = state.with_floor(reach.stripes, reach.floor)
    if reach.floor or not (segments := state.segments(TOMBSTONES)):
        return state
    kept = [] if reach.is_everything else [*_others_tombstones(reach, segments, uploads)]
    return replace(state, journals={**state.journals, TOMBSTONES: kept})


def _others_tombstones(
    reach: Reach, segments: list[Segment], uploads: Uploads
) -> Iterator[Segment]:
    storage, sharding = reach.view.storage, reach.view.definition.sharding
    for segment in segments:
        for records in journal.read_in_slices(storage, segment):
            kept = records.filter(~reach.takes(sharding.stripes_of(hashes_in(records)), None))
            if len(kept) == segment.rows:
                yield segment
            else:
                yield from journal.write_segment(storage, TOMBSTONES, kept, uploads=uploads)


def truncated_rejects(reach: Reach, statuses: ReplayStatuses) -> pa.Table:
    """Return the records which keep a replay from writing the rows that it would have taken."""
    view = reach.view
    numbers = np.concatenate([np.zeros(0, np.int64), *_taken_rejects(reach)])
    numbers = numbers[statuses.of(view.state, numbers) < ReplayStatus.REPLAYED]
    return status_records(numbers, ReplayStatus.TRUNCATED, view.stamp_ms())


def _taken_rejects(reach: Reach) -> Iterator[Integers]:
    view, definition = reach.view, reach.view.definition
    key_schema = view.columns(definition.key if view.snapshot.schema else [])
    for records in journal.read_all_in_slices(view.storage, view.state.segments(REPLAYABLE)):
        for numbers, batch in numbered_batches(records):
            sequences = None
            if reach.floor and key_schema:
                columns = view.columns(definition.sequence)
                fits, sequences = whole_keys(batch, columns, definition.roles)
                sequences = sequences.take(pa.array(np.cumsum(fits) - 1, mask=~fits))
            yield numbers[reach.takes(stripes_of(batch, key_schema, definition), sequences)]
