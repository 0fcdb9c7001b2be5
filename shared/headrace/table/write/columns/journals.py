"""The journals that hold a table's own cells, as they must be once its columns have changed."""

from collections.abc import Callable, Sequence
from functools import partial

import pyarrow as pa

from headrace.inputs.batch_bytes import encode_batch
from headrace.inputs.column_change import ColumnChange
from headrace.inputs.fit.shaping.old_names import batch_after
from headrace.inputs.roles import is_among
from headrace.inputs.shaping import Shaping
from headrace.storage.storage import Uploads
from headrace.table.core import journal
from headrace.table.core.definition import Definition
from headrace.table.core.journal import REPLAYABLE, TOMBSTONES
from headrace.table.core.state import TableState
from headrace.table.core.view import TableView
from headrace.table.journals import copies, tombstones
from headrace.table.journals.replayable import numbered_batches
from headrace.table.write.columns.values import converted


def journals_after(
    view: TableView,
    definition: Definition,
    retyped: Sequence[pa.Field],
    names: ColumnChange,
    uploads: Uploads,
) -> TableState:
    """Return the state to commit with new types and names. `definition` has those names."""
    before, state = view.definition, copies.without_copies(view.state)

    def rewritten(name: str, change: Callable[[pa.Table], pa.Table]) -> TableState:
        segments = [
            segment
            for records in journal.read_all_in_slices(view.storage, state.segments(name))
            for segment in journal.write_segment(
                view.storage, name, change(records), uploads=uploads
            )
        ]
        return state.with_journal(name, segments) if segments else state

    if sequences := [column for column in retyped if is_among(column.name, before.sequence)]:
        state = rewritten(TOMBSTONES, partial(_with_types, before.sequence, sequences))
    if len(definition.merging.scd2_ignore) < len(ignored := before.merging.scd2_ignore):
        state = rewritten(TOMBSTONES, partial(_with_places, ignored, names))
    if names:
        state = rewritten(REPLAYABLE, partial(_with_names, names, before.shaping))
    return state


def _with_types(
    sequence: Sequence[str], columns: Sequence[pa.Field], records: pa.Table
) -> pa.Table:
    """Tombstones hold their sequences in the columns' types."""
    for column in columns:
        name = tombstones.sequence_name([*map(str.lower, sequence)].index(column.name.lower()))
        values = converted(records[name], column, True)
        records = records.set_column(records.schema.get_field_index(name), name, values)
    return records


def _with_places(ignored: Sequence[str], names: ColumnChange, records: pa.Table) -> pa.Table:
    """A history's absorbed records know their ignored cells by their places in `scd2_ignore`."""
    old = [f"ignored_{place}" for place in range(len(ignored))]
    kept = [own for own, name in zip(old, ignored, strict=True) if names.after(name)]
    new = dict(zip(kept, old, strict=False))
    records = records.select([n for n in records.column_names if n in kept or n not in old])
    return records.rename_columns([new.get(name, name) for name in records.column_names])


def _with_names(names: ColumnChange, shaping: Shaping, records: pa.Table) -> pa.Table:
    batches = (batch_after(batch, names, shaping) for _, batch in numbered_batches(records))
    contents = pa.array(map(encode_batch, batches), pa.large_binary())
    return records.set_column(records.schema.get_field_index("batch"), "batch", contents)
