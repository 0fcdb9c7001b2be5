"""The edits of any rule under which a key's last record decides whether it has a row."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from headrace.inputs.values.arrays import Integers, Mask, one_chunk
from headrace.table.merge.keyed import KeyedChanges
from headrace.table.merge.protocol import Edits, KeySequences


def edits_by_last_record(changes: KeyedChanges, rows_for: Callable[[Mask], pa.Table]) -> Edits:
    """Delete or write each key as its last record that is not stale says, with its sequence.

    `rows_for` is given the last records that are no deletes, and returns a row for each, in order.
    Files thus keep the rows' arrival order, which is often the order that readers filter by.
    """
    outcome, count = changes.outcome, len(changes.rows)
    key, record = outcome.key[outcome.is_last], outcome.record[outcome.is_last]
    removed = key[changes.has_row[key]]
    columns = [one_chunk(changes.rows[name]) for name in changes.sequence]

    def with_sequences(keys: Integers, records: Integers) -> KeySequences:
        return KeySequences(keys, [column.take(records) for column in columns])

    if changes.deletes.any():
        gone = changes.deletes[record]
        deleted = with_sequences(key[gone], record[gone])
        key, record = key[~gone], record[~gone]
    else:
        deleted = KeySequences(key[:0], [column[:0] for column in columns])

    position, is_written = record, np.full(count, len(record) == count)
    if len(record) < count:
        is_written[record] = True
        position = np.cumsum(is_written)[record] - 1
    return Edits(
        effects=outcome.effects,
        removed=removed,
        rows=rows_for(is_written),
        written=with_sequences(key, record),
        position=position,
        deleted=deleted,
    )
