"""Reading a marker: a column that says what is to happen to its row, such as `Op`."""

import pyarrow as pa
import pyarrow.compute as pc

from headrace.inputs.batch import Batch, Notation
from headrace.inputs.fit.casting import cast_column


def position_of(name: str, batch: Batch) -> int | None:
    """A file may repeat a name, and Arrow then refuses to look that name up."""
    names = [column.lower() for column in batch.rows.column_names]
    return names.index(name.lower()) if name.lower() in names else None


def marker_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    text, _ = cast_column(column, pa.string(), Notation.TYPED, declared=False)
    return pc.utf8_lower(pc.utf8_trim_whitespace(text))
