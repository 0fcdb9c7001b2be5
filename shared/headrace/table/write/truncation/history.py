"""The deletes by which a truncate ends the current rows of a table that keeps its history."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from headrace.delta.actions import DataFile
from headrace.delta.data.parquet import read_data_file
from headrace.delta.vectors import unmasked
from headrace.inputs.batch import Batch, Operation
from headrace.inputs.merging import END_AT
from headrace.inputs.values.arrays import to_mask
from headrace.parallel import gather
from headrace.table.write.truncation.floors import typed
from headrace.table.write.truncation.reach import Reach

ROWS_MAX = 250_000  # For one commit, each of which reads and writes the rows that it ends.


def ending_deletes(reach: Reach, event: Batch) -> Iterator[Batch]:
    """Yield a delete for each current row. Nothing else may move the reach's view meanwhile."""
    view = reach.view
    slices = (
        keys.slice(start, ROWS_MAX)
        for keys in (_current_keys(reach, file) for file in reach.files())
        for start in range(0, len(keys), ROWS_MAX)
    )
    for some in gather(slices, len, ROWS_MAX):
        rows = pa.concat_tables(some)
        sequence = typed(reach.floor, view.columns(view.definition.sequence))
        for name in sequence.column_names:
            rows = rows.append_column(name, pa.repeat(sequence[name][0], len(rows)))
        yield Batch(
            rows=rows,
            operation=Operation.DELETE,
            is_shaped=True,
            is_strict=True,
            named_us=view.definition.shaping.named_us,
            modified_us=event.modified_us,
            origin=event.origin,
        )


def _current_keys(reach: Reach, file: DataFile) -> pa.Table:
    view = reach.view
    key, sequence = view.columns(view.definition.key), view.columns(view.definition.sequence)
    rows = read_data_file(view.storage, file, view.columns([*key.names, *sequence.names, END_AT]))
    stripe = reach.stripes_of_rows(file)
    # A newer row is not ended by its delete, but an earlier version that it follows may be.
    is_taken = reach.takes(stripe, None) & ~np.isin(stripe, list(reach.repeats))
    is_taken |= reach.takes(stripe, rows.select(sequence.names))
    is_current = to_mask(rows[END_AT].is_null()) & unmasked(view.mask(file), len(rows))
    return rows.select(key.names).filter(is_taken & is_current).drop_null()
