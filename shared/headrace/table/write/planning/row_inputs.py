"""Which of a commit's files or pushes each of its new rows came from, for that row's history.

A file's rows are in their order of arrival within each bucket, so a few runs say it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from headrace.delta.actions import DataFile
from headrace.inputs.values.arrays import Integers
from headrace.table.core.keys.hashing import Grouped
from headrace.table.core.provenance import INPUTS_MAX, ROW_INPUTS, Provenance
from headrace.table.merge.effects import STALE
from headrace.table.write.planning.plan import WritePlan
from headrace.table.write.preparing import Prepared

_RUNS_MAX = 4000  # Every reader of the table parses them.


def row_inputs(
    provenance: Provenance, prepared: Prepared, plan: WritePlan | None, files: Sequence[DataFile]
) -> dict[str, Any]:
    """Return the member of `commitInfo`, or none if it would say nothing or be too long."""
    grouped, shares = prepared.grouped, prepared.changes.shares
    is_known = len(provenance.by_batch) == len(shares) and 1 < len(provenance.inputs) <= INPUTS_MAX
    # In a history, a late record counts without being the one that makes the current row.
    if not (is_known and plan and grouped and files) or prepared.definition.merging.scd2:
        return {}
    numbers = {name: number for number, name in enumerate(provenance.inputs)}
    of_batch = np.array([numbers.get(name, -1) for name in provenance.by_batch], np.int16)
    of_record = of_batch.repeat([share.rows for share in shares])
    entries, last = plan.entries, _last_records(grouped, plan.effects)
    starts = np.cumsum([0, *(file.rows or 0 for file in files)])
    places = starts[entries.file] + entries.row
    if len(entries) < len(last):
        found, key = grouped.keys.find(entries.keys)
        places, last = places[found], last[key]
    of_row = np.full(starts[-1], -1, np.int16)
    of_row[places] = np.where(last >= 0, of_record[last], -1)
    edges = np.union1d(np.flatnonzero(np.diff(of_row)) + 1, starts)
    if len(edges) > _RUNS_MAX:
        return {}
    runs = np.stack([of_row[edges[:-1]], np.diff(edges)], axis=1)
    by_file = np.split(runs, edges.searchsorted(starts[1:-1]))
    return {ROW_INPUTS: {f.path: r.ravel().tolist() for f, r in zip(files, by_file, strict=True)}}


def _last_records(grouped: Grouped, effects: Integers) -> Integers:
    """Return the last record of each key that was not stale, or -1."""
    records = np.where(effects[grouped.record] < STALE, grouped.record, -1)
    if not grouped.has_repeats:
        return records
    return np.maximum.reduceat(records, np.flatnonzero(np.diff(grouped.key, prepend=-1)))
