"""Whatever a caller passes as rows, as a batch."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from headrace.errors import InvalidInput, InvalidUsage
from headrace.inputs.batch import Batch, Operation
from headrace.inputs.values.arrays import ARROW_REFUSALS
from headrace.inputs.values.names import FieldPath, arrow_name, describe_name
from headrace.inputs.values.python_values import NamedBy, column_from_values, table_from_records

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
    if polars is not None and isinstance(rows, polars.DataFrame):
        check_polars_schema(rows.schema.items())
    if pandas is not None and isinstance(rows, pandas.DataFrame):
        return Batch(rows=_from_pandas(rows, read_schema()), operation=operation)
    if hasattr(rows, "__arrow_c_stream__") or hasattr(rows, "__arrow_c_array__"):
        with reading_arrow():
            return Batch(rows=_from_arrow(rows), operation=operation)
    if isinstance(rows, Mapping | str | bytes) or not isinstance(rows, Iterable):
        raise InvalidInput(f"Rows must be {_ACCEPTED}, not a {type(rows).__name__}.")

    records = list(rows)
    for kind in set(map(type, records)):
        if not issubclass(kind, Mapping):
            raise InvalidInput(f"Rows must be {_ACCEPTED}, but one is a {kind.__name__}.")
    schema = read_schema()
    table = table_from_records(records, schema)
    given = {}
    if operation is Operation.PATCH:
        given = {
            name: np.fromiter((name in record for record in records), np.bool_, len(records))
            for name in table.column_names
        }
    return Batch(
        rows=table,
        operation=operation,
        given=given,
        remake=lambda some: table_from_records([records[row] for row in some.tolist()], schema),
    )


@contextmanager
def reading_arrow() -> Iterator[None]:
    try:
        yield
    except (*ARROW_REFUSALS, TypeError) as error:
        raise InvalidInput(f"The rows cannot be read as an Arrow table: {error}.") from error


def check_polars_schema(fields: Iterable[tuple[str, Any]], above: FieldPath = ()) -> None:
    """Polars panics if it has to hand over a name with a NUL."""
    for name, kind in fields:
        if "\0" in name:
            path = (*above, name)
            raise InvalidInput(f"A table cannot have {describe_name(path, 'holds a NUL')}")
        while hasattr(kind, "inner"):
            kind = kind.inner
        if str(kind) == "Object":  # It would hand over the objects' addresses in memory.
            raise InvalidInput(f"Column {(*above, name)[0]!r} has Polars' type Object; cast it.")
        check_polars_schema(
            ((f.name, f.dtype) for f in getattr(kind, "fields", ())), (*above, name)
        )


def _from_arrow(rows: Any) -> pa.Table:
    """Arrow's C interface cuts a name short at a NUL, so pyarrow's own objects go round it."""
    if isinstance(rows, pa.RecordBatchReader):
        return rows.read_all()
    if isinstance(rows, pa.RecordBatch):
        return pa.Table.from_batches([rows])
    return rows if isinstance(rows, pa.Table) else pa.table(rows)


def _from_pandas(frame: Any, schema: pa.Schema) -> pa.Table:
    # A named index is data, often the key itself.
    if levels := [name for name in frame.index.names if name is not None and name not in frame]:
        frame = frame.reset_index(levels)
    known = {field.name: field.type for field in schema}
    fields, columns = [], []
    for name, series in frame.items():
        if str(series.dtype).startswith("period"):
            series = series.astype(str).where(series.notna(), None).astype(object)
        if series.dtype == object:
            values = series.where(series.notna(), None).tolist()
            columns.append(column_from_values(values, known.get(name)))
            fields.append(NamedBy.ALL.field(str(name), columns[-1].type))
            continue
        try:
            columns.append(pa.array(series, from_pandas=True))
        except ARROW_REFUSALS as error:
            raise InvalidInput(f"Column {name!r} has no Arrow type ({error}); cast it.") from error
        fields.append(pa.field(arrow_name(str(name)), columns[-1].type))
    return pa.table(columns, schema=pa.schema(fields))
