"""Batches whose columns have the names that the table's had before a rename or a drop."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from headrace.inputs.batch import Batch
from headrace.inputs.column_change import ColumnChange
from headrace.inputs.fit.shaping.renaming import renamed, without_notes
from headrace.inputs.roles import is_among
from headrace.inputs.shaping import Refusal, Shaping, Unfinished
from headrace.inputs.values.arrays import Objects


def with_todays_names(batch: Batch, shaping: Shaping) -> Batch:
    """Take a batch through the changes that came after its columns were named."""
    if (named_us := batch.named_us) is not None:
        notices = list(batch.notices)
        for change in (change for change in shaping.column_changes if change.at_us > named_us):
            notices += [
                f"Records from before {name!r} passed to another column were read by the old names."
                for name in change.reused
                if is_among(name, batch.rows.column_names)
            ]
            batch = batch_after(batch, change, shaping)
        batch = replace(batch, named_us=None, notices=notices)
    if batch.is_shaped and shaping.former:
        former = {n: new for n, new in shaping.former.items() if not is_among(n, shaping.derive)}
        batch = renamed(batch, Shaping(former=former))
    return batch


def with_first_names(batch: Batch, shaping: Shaping) -> Batch:
    """Undo the table's renames, as far as the columns can then be told apart."""
    for change in reversed(shaping.column_changes):
        back = Shaping(rename={new: old for old, new in change.renamed.items()})
        names = batch.rows.column_names
        if len({back.renamed(name).lower() for name in names}) == len(names):
            batch = renamed(batch, back)
    return batch


def batch_after(batch: Batch, change: ColumnChange, shaping: Shaping) -> Batch:
    """A name that the table's own `rename` has yet to replace is not that of a column."""
    spared = [] if batch.is_shaped else shaping.rename
    dropped = [name for name in change.dropped if not is_among(name, spared)]
    names = {old: new for old, new in change.renamed.items() if not is_among(old, spared)}
    batch = renamed(_without(batch, dropped), Shaping(rename=names))
    if batch.refusals is None:
        return batch
    return replace(batch, refusals=_refusals_after(batch.refusals, change))


def notices_of_old_names(batch: Batch, shaping: Shaping) -> list[str]:
    asked_for = [*shaping.rename, *shaping.drop]
    return [
        f"The input still has {old!r}, which is stored as {new!r} now."
        if new and not is_among(new, shaping.unstored)
        else f"The input still has {old!r}, which the table has dropped, so it is left out."
        for old, new in shaping.former.items()
        if is_among(old, batch.rows.column_names) and not is_among(old, asked_for)
    ]


def _without(batch: Batch, names: Sequence[str]) -> Batch:
    def rest(rows: pa.Table) -> pa.Table:
        return rows.select([n for n, c in enumerate(rows.column_names) if not is_among(c, names)])

    if not names:
        return batch
    remake = batch.remake
    return replace(
        without_notes(batch, names),
        rows=rest(batch.rows),
        remake=remake and (lambda some: rest(remake(some))),
    )


def _refusals_after(refusals: Objects, change: ColumnChange) -> Objects:
    def after(names: Sequence[str]) -> tuple[str, ...]:
        return tuple((change.after(name) or name).lower() for name in names)

    refusals = refusals.copy()
    for row in np.flatnonzero(refusals.astype(np.bool_)).tolist():
        if isinstance(found := refusals[row], Refusal) and (left := found.unfinished):
            unfinished = Unfinished(after(left.steps), after(left.lost), left.file)
            refusals[row] = Refusal.of(found, unfinished, is_stored=found.is_stored)
    return refusals
