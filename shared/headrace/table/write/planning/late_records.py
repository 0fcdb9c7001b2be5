"""The records of erased keys. One counts only if its sequence shows that it is a new one."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from headrace.inputs.fit.fitting import Changes
from headrace.inputs.values.arrays import Integers, Mask, are_complete, one_chunk
from headrace.table.core.definition import select_named
from headrace.table.core.keys.hashing import Grouped
from headrace.table.core.view import TableView
from headrace.table.journals.erased import JOURNAL, ErasedKeys
from headrace.table.merge.effects import EFFECTS
from headrace.table.merge.ordering import ranks

_SKIPPED = (
    "Records of an erased key were skipped as stale. If the key may have a row again, run "
    "'headrace erase TABLE KEY --readmit' and send them again."
)
_RETURNED = (
    "An erased key has a row again, from a record with a newer sequence. If that is wrong, take "
    "the key out of the source and erase it again."
)


class ErasedRecords(NamedTuple):
    """Which of a write's records have an erased key."""

    is_late: Mask
    newer: Integers

    def notices(self, effects: Integers) -> list[str]:
        has_returned = (effects[self.newer] == EFFECTS.index("inserted")).any()
        return [_SKIPPED] * bool(self.is_late.any()) + [_RETURNED] * bool(has_returned)


def judge_erased(
    view: TableView, erased: ErasedKeys, changes: Changes, grouped: Grouped
) -> ErasedRecords | None:
    """Return None if no record has an erased key."""
    if not view.state.segments(JOURNAL):
        return None
    ours = select_named(changes.rows, view.definition.sequence)
    keys, limits = erased.find(grouped.keys, ours.schema)
    if not len(keys):
        return None
    limit = np.full(len(grouped.keys), -1)
    limit[keys] = np.arange(len(keys))
    limit = limit[grouped.key_of_records()]
    records = np.flatnonzero(limit >= 0)
    is_newer = np.zeros(len(records), np.bool_)
    if view.definition.sequence:
        is_newer = _are_newer(view, ours.take(records), limits.take(limit[records]))
    if changes.snapshots is not None:  # A snapshot's position says nothing of a row's age.
        is_newer &= ~changes.snapshots[records]
    is_late = np.zeros(len(limit), np.bool_)
    is_late[records[~is_newer]] = True
    return ErasedRecords(is_late, records[is_newer])


def _are_newer(view: TableView, ours: pa.Table, limits: pa.Table) -> Mask:
    count, both = len(ours), pa.concat_tables([ours, limits])
    columns = list(map(one_chunk, both.columns))
    rank = ranks(view.definition, both.column_names, columns, np.tile(np.arange(count), 2))
    is_known = are_complete(limits.columns)
    is_newer: Mask = is_known & (rank[:count] > rank[count:])
    return is_newer
