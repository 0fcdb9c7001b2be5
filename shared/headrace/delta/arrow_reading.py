"""Reading with Arrow so that its threads never hold a Python object.

One that lets go of such an object while the interpreter exits aborts the process. Headrace's own
threads, one for each file, give the parallelism instead.
"""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq


def open_parquet(source: pa.NativeFile | bytes, **options: Any) -> pq.ParquetFile:
    """Read it with `use_threads=False`. Pages that have checksums are checked against them."""
    return pq.ParquetFile(
        pa.BufferReader(source) if isinstance(source, bytes) else source,
        pre_buffer=False,
        # Spark's INT96 timestamps overflow nanoseconds outside the years 1677 to 2262.
        coerce_int96_timestamp_unit="us",
        **{"page_checksum_verification": True} | options,
    )


def read_columns(file: pq.ParquetFile, columns: Sequence[str] | None = None) -> pa.Table:
    return file.read(columns, use_threads=False)


def reader_of_copy(content: bytes | memoryview) -> pa.BufferReader:
    """For the CSV and JSON parsers, which always read ahead in a thread."""
    copy = pa.allocate_buffer(len(content))
    memoryview(copy).cast("B")[:] = content
    return pa.BufferReader(copy)
