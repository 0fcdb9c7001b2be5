"""Rows that their source makes as they are read, taken whole if few and in chunks if many."""

import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa

from headrace.inputs.rows import check_polars_schema, reading_arrow
from headrace.inputs.values.plain_arrays import simplify

# A chunk ends at either. The rows count since a write works with some 200 bytes for each.
CHUNK_BYTES = 32 << 20
CHUNK_ROWS = 1 << 19
_WHOLE_CHUNKS_MAX = 2
_SLICES_A_CHUNK = 32
_DUCKDB_BATCH_ROWS = 16_384  # Its own choice is a million, however wide they are.


def is_stream(rows: object) -> bool:
    """A table or a frame is in memory already, so chunks would save little."""
    pandas, polars = sys.modules.get("pandas"), sys.modules.get("polars")
    if polars is not None and isinstance(rows, polars.LazyFrame | polars.DataFrame):
        return isinstance(rows, polars.LazyFrame)
    if pandas is not None and isinstance(rows, pandas.DataFrame):
        return False
    return hasattr(rows, "__arrow_c_stream__") and not isinstance(rows, pa.Table | pa.RecordBatch)


def read_stream(rows: Any) -> pa.Table | Iterator[pa.Table]:
    """Return a short stream as a table, and a long one as chunks of one schema, none empty."""
    with reading_arrow():
        schema, batches = _open(rows)
        head: deque[pa.RecordBatch] = deque()
        size = count = 0
        for batch in batches:
            head.append(batch)
            size, count = size + batch.get_total_buffer_size(), count + len(batch)
            if count and _in_chunks(size, count) > _WHOLE_CHUNKS_MAX:
                return _chunks(head, batches)
        return pa.Table.from_batches(head, head[0].schema if head else schema)


def _open(rows: Any) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    polars, duckdb = sys.modules.get("polars"), sys.modules.get("duckdb")
    if polars is not None and isinstance(rows, polars.LazyFrame):
        check_polars_schema((columns := rows.collect_schema()).items())
        batches = (b for frame in rows.collect_batches() for b in pa.table(frame).to_batches())
        return pa.table(polars.DataFrame(schema=columns)).schema, batches
    if duckdb is not None and isinstance(rows, duckdb.DuckDBPyRelation):
        # Through the C interface, it would first hold its whole result.
        to_reader = getattr(rows, "to_arrow_reader", None) or rows.fetch_arrow_reader
        rows = to_reader(_DUCKDB_BATCH_ROWS)
    if not isinstance(rows, pa.RecordBatchReader):
        rows = pa.RecordBatchReader.from_stream(rows)
    return rows.schema, iter(rows)


def _in_chunks(size: int, count: int) -> float:
    return max(size / CHUNK_BYTES, count / CHUNK_ROWS)


def _chunks(head: deque[pa.RecordBatch], rest: Iterator[pa.RecordBatch]) -> Iterator[pa.Table]:
    def batches() -> Iterator[pa.RecordBatch]:
        while head:
            yield head.popleft()
        yield from rest

    gathered: list[pa.RecordBatch] = []

    def chunk() -> pa.Table:
        rows = pa.Table.from_batches(gathered).combine_chunks()
        gathered.clear()
        return rows

    size = count = 0
    with reading_arrow():
        for batch in batches():
            whole = _in_chunks(batch.get_total_buffer_size(), len(batch))
            step = max(1, int(len(batch) / whole / _SLICES_A_CHUNK)) if len(batch) else 1
            for start in range(0, len(batch), step):
                gathered.append(_plain(batch.slice(start, step)))
                size, count = size + gathered[-1].nbytes, count + len(gathered[-1])
                if _in_chunks(size, count) >= 1:
                    yield chunk()
                    size = count = 0
        if gathered:
            yield chunk()


def _plain(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Decode views and dictionaries: a slice of one keeps all of it, and hides its own size."""
    for position, column in enumerate(batch.schema):
        kinds = list(_types_in(column.type))
        is_labelled = any(isinstance(kind, pa.BaseExtensionType) for kind in kinds)
        if any(map(_is_encoded, kinds)) and not is_labelled:
            with suppress(pa.ArrowNotImplementedError):
                values = simplify(batch.column(position))
                batch = batch.set_column(position, column.with_type(values.type), values)
    return batch


def _types_in(kind: pa.DataType) -> Iterator[pa.DataType]:
    yield kind
    if pa.types.is_dictionary(kind):
        yield from _types_in(kind.value_type)
    for position in range(kind.num_fields):
        yield from _types_in(kind.field(position).type)


def _is_encoded(kind: pa.DataType) -> bool:
    is_view = kind in (pa.string_view(), pa.binary_view())
    return bool(is_view or pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind))
