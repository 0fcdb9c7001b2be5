"""Noticing a partition column that makes a partition for nearly every row."""

import shlex
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from headrace.inputs.fit.fitting import Changes
from headrace.table.core.definition import stored_names
from headrace.table.core.view import TableView

_ROWS_MIN = 50
_SAMPLE_ROWS = 1000
_NEARLY_ALL = 0.8


def with_partition_notice(view: TableView, changes: Changes) -> Changes:
    """The notice is the same for every write, so that it is said once."""
    if len(changes.rows) < _ROWS_MIN:
        return changes
    for name in stored_names(view.definition.partition_by, changes.rows.column_names):
        values = changes.rows[name]
        if _are_distinct(values[:_SAMPLE_ROWS]) and _are_distinct(values) and _is_thin(view):
            is_time = pa.types.is_timestamp(values.type)
            quoted = name if name.isidentifier() else f'"{name}"'
            part, sql = ("day", f"CAST({quoted} AS DATE)") if is_time else ("part", "SQL")
            notice = (
                f"The partition column {name!r} makes a partition for nearly every row, which is "
                "slow to write and to read; create the table with a coarser one, as by "
                f"--derive {shlex.quote(f'{part}={sql}')} --partition-by {part}."
            )
            return replace(changes, notices=[*changes.notices, notice])
    return changes


def _are_distinct(values: pa.ChunkedArray) -> bool:
    count = len(values) - values.null_count  # A delete has none.
    return bool(count >= _ROWS_MIN and pc.count_distinct(values).as_py() >= _NEARLY_ALL * count)


def _is_thin(view: TableView) -> bool:
    """A few updates may well be in as many partitions of a table that has full ones."""
    files = list(view.snapshot.files.values())  # The writer's thread may change them.
    return sum(file.rows or 0 for file in files) <= 2 * len(files)
