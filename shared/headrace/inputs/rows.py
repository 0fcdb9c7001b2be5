"""Whatever a caller passes as rows, as a batch."""

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from headrace.errors import InvalidInput, InvalidUsage
from headrace.inputs.batch import Batch, Operation
from headrace.inputs.python_values import column_from_values, table_from_records

_ACCEPTED = "a list of dicts, a pandas or Polars DataFrame, or an Arrow table or stream"

OnBadRows = Literal["raise", "reject"]


def is_strict(on_bad_rows: object) -> bool:
    if on_bad_rows not in ("raise", "reject"):
        raise InvalidUsage(f'on_bad_rows must be "raise" or "reject", not {on_bad_rows!r}.')
    return on_bad_rows == "raise"


def batch_from_rows(rows: Any, operation: Operation, read_schema: Callable[[], pa.Schema]) -> Batch:
    """The table's schema is read only for Python objects, which Arrow has to be told about."""
    # Looking in sys.modules spares the import: a caller who has not made it has no such frame.
    pandas, polars = sys.modules.get("pandas"), sys.modules.get("polars")
    if polars is not None and isinstance(rows, polars.LazyFrame):
        rows = rows.collect()
    if pandas is not None and isinstance(rows, pandas.DataFrame):
        return Batch(rows=_from_pandas(rows, read_schema()), operation=operation)
    if hasattr(rows, "__arrow_c_stream__") or hasattr(rows, "__arrow_c_array__"):
        try:
            return Batch(
                rows=rows if isinstance(rows, pa.Table) else pa.table(rows), operation=operation
            )
        except (pa.ArrowException, TypeError) as error:
            raise InvalidInput(f"The rows cannot be read as an Arrow table: {error}.") from error
    if isinstance(rows, Mapping | str | bytes) or not isinstance(rows, Iterable):
        raise InvalidInput(f"Rows must be {_ACCEPTED}, not a {type(rows).__name__}.")

    records = list(rows)
    for kind in set(map(type, records)):
        if not issubclass(kind, Mapping):
            raise InvalidInput(f"Rows must be {_ACCEPTED}, but one is a {kind.__name__}.")
    table = table_from_records(records, read_schema())
    given = {}
    if operation is Operation.PATCH:
        given = {
            name: np.fromiter((name in record for record in records), np.bool_, len(records))
            for name in table.column_names
        }
    return Batch(rows=table, operation=operation, given=given)


def _from_pandas(frame: Any, schema: pa.Schema) -> pa.Table:
    # A named index is data, often the key itself.
    if levels := [name for name in frame.index.names if name is not None and name not in frame]:
        frame = frame.reset_index(levels)
    known = {field.name: field.type for field in schema}
    columns = []
    for name, series in frame.items():
        if series.dtype == object:
            values = series.where(series.notna(), None).tolist()
            columns.append(column_from_values(values, known.get(name)))
            continue
        try:
            columns.append(pa.array(series, from_pandas=True))
        except pa.ArrowException as error:
            raise InvalidInput(f"Column {name!r} has no Arrow type ({error}); cast it.") from error
    return pa.table(columns, names=[str(name) for name in frame.columns])
