"""Rejecting the records that a merge rule refuses, which only the stored rows can show."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from headrace.errors import BadRows
from headrace.inputs.batch import Batch
from headrace.inputs.fit.conform import conform, shaped
from headrace.table.core.identity import row_hashes
from headrace.table.core.view import TableView
from headrace.table.merge.protocol import RefusedRecords
from headrace.table.write.planning.plan import WritePlan
from headrace.table.write.preparing import Prepared, Stripes, prepare


def plan_without_refused(
    view: TableView,
    batches: Sequence[Batch],
    prepared: Prepared,
    plan: Callable[[Prepared], WritePlan | None],
) -> tuple[Prepared, WritePlan | None]:
    """Plan a write. A refused record is fitted again as a bad one, so it is a reject like any."""
    while True:
        try:
            return prepared, plan(prepared)
        except RefusedRecords as refused:
            batches = _with_refusals(view, batches, prepared.stripes, refused)
            if not isinstance(again := prepare(view, batches, prepared.stripes), Prepared):
                raise BadRows(str(refused)) from None
            prepared = again


def _with_refusals(
    view: TableView, batches: Sequence[Batch], stripes: Stripes, refused: RefusedRecords
) -> list[Batch]:
    schema, definition, records = view.snapshot.schema, view.definition, refused.records
    batches, roles = shaped(batches, schema, view.roles)
    changes = conform(batches, schema, roles)
    if stripes is not None:
        stripe = definition.sharding.stripes_of(row_hashes(definition, changes.rows)[1])
        records = np.flatnonzero(np.isin(stripe, list(stripes)))[records]
    good_before = np.concatenate([records[:0], *(bad.good_before for bad in changes.replayable)])
    reasons = np.full(sum(len(batch.rows) for batch in batches), None)
    reasons[records + good_before.searchsorted(records, "right")] = refused.reasons
    marked, start = [], 0
    for batch in batches:
        own = reasons[start : (start := start + len(batch.rows))]
        if batch.refusals is not None:
            own = np.where(own.astype(np.bool_), own, batch.refusals)
        marked.append(
            replace(
                batch,
                refusals=own,
                # The file is sound, and other groups are loading their parts of it.
                starts_file=False,
                settle=lambda settled, *_: (settled, roles.learned),
            )
        )
    return marked
