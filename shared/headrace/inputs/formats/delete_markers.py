"""Flat files that mark their deletes in a column: AWS DMS's `Op`, or one that the user names."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.inputs.batch import Batch
from headrace.inputs.fit.faults import rejects_for
from headrace.inputs.fit.markers import marker_text, position_of
from headrace.inputs.fit.subsets import rows_alone
from headrace.inputs.formats.dms_files import is_full_load
from headrace.inputs.formats.input_file import InputFile
from headrace.inputs.shaping import Shaping
from headrace.inputs.values.arrays import Mask, to_mask
from headrace.inputs.values.spellings import TRUTHS
from headrace.inputs.values.text_values import matches

_BLANK = r"0(\.0*)?|1970-01-01([t ]00:00[0:.+z]*)?"
_BOOLEANS = {words[0]: [*words, digit] for *words, digit in zip(*TRUTHS, "10", strict=True)}


def with_dms_operations(batch: Batch, file: InputFile) -> Batch:
    if (position := _position_of_operations(batch, file)) is None:
        return batch
    operations = batch.rows.column(position)
    letters = marker_text(operations).fill_null("i")
    unknown = np.flatnonzero(~to_mask(pc.is_in(letters, pa.array(["i", "u", "d"]))))
    complaint = "is not one of DMS's operations I, U and D."
    rejects = rejects_for(batch, unknown, operations, complaint) if len(unknown) else []
    deletes = to_mask(pc.equal(letters, "d"))
    changes = replace(batch, rows=batch.rows.remove_column(position), deletes=deletes)
    roles = file.settings.roles
    sequence = [old for name in roles.sequence for old in roles.shaping.spellings(name)]
    changes = _doubting_blank_sequences(changes, deletes, sequence)
    if rejects:
        known = np.delete(np.arange(len(letters)), unknown)
        changes = rows_alone(changes, known, file.settings.schema, file.settings.roles)
    return replace(changes, unparsed=[*batch.unparsed, *rejects])


def _doubting_blank_sequences(batch: Batch, deletes: Mask, sequence: Sequence[str]) -> Batch:
    """A source that logs only the key of a delete leaves a blank, which would look stale."""
    if_stale, deleted = np.full(len(batch.rows), None), np.flatnonzero(deletes)
    for name in sequence if len(deleted) else ():
        if (position := position_of(name, batch)) is not None:
            cells = batch.rows.column(position)
            rows = deleted[to_mask(matches(marker_text(cells.take(deleted)), _BLANK))]
            complaint = (
                f"in {name!r} deletes nothing, but may be the blank of a delete by key alone; "
                "have the source log whole rows."
            )
            if_stale[rows] = rejects_for(batch, rows, cells, complaint) if len(rows) else None
    return replace(batch, if_stale=if_stale) if if_stale.any() else batch


def _position_of_operations(batch: Batch, file: InputFile) -> int | None:
    """A full load has none, unless DMS is told to begin it with an `Op` that is always I."""
    names = batch.rows.column_names
    if not is_full_load(file.path):
        return names.index("Op") if "Op" in names else position_of("op", batch)
    if names[:1] != ["Op"]:
        return None
    is_inserts = pc.all(pc.equal(marker_text(batch.rows.column(0)), "i"), min_count=0).as_py()
    return 0 if is_inserts or file.settings.options.csv_columns else None


def with_marked_deletes(batch: Batch, condition: str, shaping: Shaping) -> Batch:
    column, _, value = condition.partition("=")
    spellings = pa.array(_BOOLEANS.get(value := value.strip().lower(), [value]))
    for name in shaping.aliases(column.strip()):
        if (position := position_of(name, batch)) is not None:
            marked = to_mask(pc.is_in(marker_text(batch.rows.column(position)), spellings))
            deletes = marked if batch.deletes is None else marked | batch.deletes
            batch = replace(batch, deletes=deletes)
    return batch
