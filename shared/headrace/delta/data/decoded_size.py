"""What rows take in memory, also before they are decoded. Their stored size does not tell."""

from collections.abc import Callable, Sequence

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

# A batch takes so much if each text in it is the longest of its column.
BATCH_BYTES_MAX = 16 << 20
PROBED_ROWS = 16
_OFFSET_BYTES = 4
_VALUE_BYTES = 16  # The widest value, a decimal, which can be stored in a single bit.


def of_rows(rows: pa.Table) -> int:
    """Return what rows take in memory, with any dictionaries of text spelled out."""
    size = int(rows.nbytes)
    for number, kind in enumerate(rows.schema.types):
        for values in rows.column(number).chunks if pa.types.is_dictionary(kind) else ():
            lengths = pc.binary_length(values.dictionary).to_numpy()
            size += int(count_uses(values) @ lengths) - values.dictionary.nbytes
    return size


def count_uses(values: pa.DictionaryArray) -> npt.NDArray[np.intp]:
    """Return how many rows have each of a dictionary's values."""
    indices = values.indices.drop_null() if values.null_count else values.indices
    return np.bincount(indices.to_numpy(), minlength=len(values.dictionary))


def null_row_bytes(fields: pa.Schema | pa.StructType) -> int:
    """Return the least that a row takes. A null takes as much room as a number."""
    return sum(_null_bytes(field.type) for field in fields)


def _null_bytes(kind: pa.DataType) -> int:
    if pa.types.is_struct(kind):
        return null_row_bytes(kind)
    if pa.types.is_null(kind):
        return 0
    is_fixed = pa.types.is_primitive(kind) or pa.types.is_decimal(kind)
    return kind.bit_width // 8 if is_fixed else _OFFSET_BYTES


def row_bytes_max(
    parquet: pq.ParquetFile,
    as_dictionaries: Callable[[], pq.ParquetFile],
    group: int,
    columns: Sequence[str],
) -> float:
    """Return the most that a row of a group adds to a row of nulls, if lists are of even length.

    `as_dictionaries` opens the file so that it leaves its texts in their dictionaries.
    """
    metadata, size = parquet.metadata.row_group(group), 0
    wanted = set(columns)
    for leaf, path in enumerate(parquet.reader.column_paths):
        if path[0] not in wanted:
            continue
        chunk = metadata.column(leaf)
        size += chunk.total_uncompressed_size
        size += _VALUE_BYTES * (chunk.num_values - metadata.num_rows)
        if chunk.physical_type != "BYTE_ARRAY":
            continue
        if chunk.is_stats_set and chunk.statistics.null_count == chunk.num_values:
            continue
        # These two encodings store a text once, however often it repeats.
        if "DELTA_BYTE_ARRAY" in chunk.encodings:
            size += chunk.num_values * _longest_text(parquet, group, leaf)
        elif any("DICTIONARY" in encoding for encoding in chunk.encodings):
            size += chunk.num_values * _longest_text(as_dictionaries(), group, leaf)
    return float(size / metadata.num_rows)


def _longest_text(parquet: pq.ParquetFile, group: int, leaf: int) -> int:
    """Look at the first rows that have a text. They bring the whole dictionary with them."""
    for batch in parquet.reader.iter_batches(PROBED_ROWS, [group], [leaf], use_threads=False):
        texts = batch.column(0)
        while pa.types.is_nested(texts.type):
            texts = texts.field(0) if pa.types.is_struct(texts.type) else texts.values
        if pa.types.is_dictionary(texts.type):
            texts = texts.dictionary
        if texts.null_count < len(texts):
            return int(pc.max(pc.binary_length(texts.cast(pa.large_binary()))).as_py())
    return 0
