"""Encoding rows as Parquet, with each column stored in the way that suits its values."""

import io
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from headrace.delta import statistics
from headrace.delta.data import decoded_size

# Small enough that fetching one row decodes little else.
ROW_GROUP_ROWS = 65_536
ROW_GROUP_BYTES = 16 << 20
_SAMPLE_ROWS = 512
_SAMPLED_FILE_ROWS_MIN = 4096  # Most smaller files are soon compacted, so time counts for more.
# A dictionary pays if a sample has at most this share of distinct values.
_DISTINCT_SHARE_MAX = 0.95
_DISTINCT_INTEGERS_SHARE_MAX = 0.1
_INTEGER_DIGITS_MAX = 18


class Encoded(NamedTuple):
    """A Parquet file in memory, and what the log is to say about it."""

    content: io.BytesIO
    rows: int
    decoded_bytes: int
    stats: str


class _Choices(NamedTuple):
    """How a file's columns are stored."""

    dictionaries: list[str]
    integers: list[str]  # Stored as packed differences, which no codec makes much smaller.
    free_text: list[str]  # Long and unique, so its bounds would let no reader skip anything.


def rows_per_group(row_bytes: float) -> int:
    return min(ROW_GROUP_ROWS, max(1, int(ROW_GROUP_BYTES / max(row_bytes, 1))))


def encode(
    pieces: Iterable[pa.Table],
    left_out: Collection[str],
    key: Collection[str] = (),
    hidden: Collection[str] = (),
) -> Encoded:
    """Encode one or more pieces of rows, without the partition columns that are `left_out`.

    Each piece begins a row group. A text column may be given as a dictionary, in every piece.
    The `hidden` columns get no statistics.
    """
    groups = chain.from_iterable(map(_row_groups, pieces))
    ahead = list(islice(groups, 2))
    typed = [field.name for field in ahead[0][0].schema if not pa.types.is_null(field.type)]
    described = [name for name in typed if name not in left_out and name not in hidden]
    # Parquet cannot count rows without a column.
    stored = [name for name in typed if name not in left_out] or typed
    choices = _choose(ahead[0][0].select(stored), key, has_groups=len(ahead) > 1)
    collector = statistics.Collector(choices.free_text)
    options = _writer_options(ahead[0][0].select(stored).schema, choices, key, len(ahead) > 1)
    # Arrow's own buffer is quicker for small writes, but grows by copying, and keeps the old copy.
    sink = io.BytesIO() if len(ahead) > 1 else pa.BufferOutputStream()
    writer, rows, decoded = None, 0, 0
    try:
        while group := ahead.pop(0) if ahead else next(groups, None):
            some = _with_dictionaries(group[0].select(stored), choices.dictionaries)
            writer = writer or pq.ParquetWriter(sink, some.schema, **options)
            writer.write_table(some)
            collector.add(some.select(described))
            rows, decoded = rows + len(some), decoded + group[1]
    finally:
        if writer is not None:
            writer.close()
    content = sink if isinstance(sink, io.BytesIO) else io.BytesIO(sink.getvalue())
    return Encoded(content, rows, decoded, collector.to_json(rows))


def _row_groups(rows: pa.Table) -> Iterator[tuple[pa.Table, int]]:
    """Yield groups with their sizes. One in which long rows crowd is cut again."""
    size = decoded_size.of_rows(rows)
    if len(rows) <= 1 or (len(rows) <= ROW_GROUP_ROWS and size <= 2 * ROW_GROUP_BYTES):
        yield rows, size
        return
    count = rows_per_group(size / len(rows))
    for start in range(0, len(rows), count):
        yield from _row_groups(rows.slice(start, count))


def _choose(rows: pa.Table, key: Collection[str], *, has_groups: bool) -> _Choices:
    choices = _Choices([], [], [])
    is_sampled = has_groups or len(rows) >= _SAMPLED_FILE_ROWS_MIN
    sample = rows.slice(0, _SAMPLE_ROWS)
    for name, column in zip(sample.column_names, sample.columns, strict=True):
        if pa.types.is_nested(kind := column.type):
            continue
        # Arrow would take a name with a dot for a struct's field.
        is_integer = _is_stored_as_integer(kind) and "." not in name
        share_max = _DISTINCT_INTEGERS_SHARE_MAX if is_integer else _DISTINCT_SHARE_MAX
        if pa.types.is_dictionary(kind) or (
            is_sampled and len(column.unique()) < share_max * len(column)
        ):
            choices.dictionaries.append(name)
        elif is_integer:
            choices.integers.append(name)
        elif is_sampled and name not in key and _is_long_text(column):
            choices.free_text.append(name)
    return choices


def _is_long_text(column: pa.ChunkedArray) -> bool:
    """Say whether its values are too long for the log's bounds."""
    length = column.nbytes / len(column) - 4  # Less the offsets.
    return bool(column.type == pa.string() and length > statistics.TEXT_LENGTH_MAX)


def _is_stored_as_integer(kind: pa.DataType) -> bool:
    if pa.types.is_decimal(kind):
        return bool(kind.precision <= _INTEGER_DIGITS_MAX)
    return kind in (pa.int32(), pa.int64(), pa.date32()) or pa.types.is_timestamp(kind)


def _writer_options(
    schema: pa.Schema, choices: _Choices, key: Collection[str], has_groups: bool
) -> dict[str, Any]:
    """Readers skip a lone row group by the log's statistics, and a dictionary by its values."""
    is_flat = not any(map(pa.types.is_nested, schema.types))
    texts = {f.name for f in schema if f.type == pa.string() or pa.types.is_dictionary(f.type)}
    unbounded = texts.intersection(choices.dictionaries).union(choices.free_text).difference(key)
    codecs = {name: "none" if name in choices.integers else "snappy" for name in schema.names}
    bounded = [name for name in schema.names if name not in unbounded]
    return {
        # A nested column's settings would have to name each of its leaves.
        "compression": codecs if is_flat else "snappy",
        "write_statistics": has_groups and (bounded if is_flat else True),
        "use_dictionary": choices.dictionaries,
        "column_encoding": dict.fromkeys(choices.integers, "DELTA_BINARY_PACKED") or None,
        "store_decimal_as_integer": True,
        "write_batch_size": 16_384,
        "store_schema": False,
        "write_page_checksum": True,
    }


def _with_dictionaries(rows: pa.Table, names: Collection[str]) -> pa.Table:
    """Give repetitive text a dictionary of just its values, whose bounds then cost nothing."""
    for name in names:
        position = rows.schema.get_field_index(name)
        column, field = rows.column(position), rows.schema.field(position)
        if field.type == pa.string():
            values = column.combine_chunks().dictionary_encode()
        elif pa.types.is_dictionary(field.type):
            values = _without_unused_values(column.combine_chunks())
        else:
            continue
        rows = rows.set_column(position, field.with_type(values.type), values)
    return rows


def _without_unused_values(values: pa.DictionaryArray) -> pa.DictionaryArray:
    """Or the values of deleted rows would be passed on from file to file."""
    is_used = decoded_size.count_uses(values) > 0
    if is_used.all():
        return values
    numbers = pa.array(np.cumsum(is_used, dtype=np.int32) - 1)
    return pa.DictionaryArray.from_arrays(
        numbers.take(values.indices), values.dictionary.filter(is_used), safe=False
    )
