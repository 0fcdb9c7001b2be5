"""Rows as 64-bit digests, by which a record is known to equal its key's row."""

from typing import cast

import numpy as np
import pyarrow as pa

from headrace.forking import POLARS
from headrace.inputs.values.arrays import list_lengths, numbered_table, one_chunk, to_mask
from headrace.table.core.keys.hashing import Words

ODD = np.uint64(0x9E3779B97F4A7C15)


def digest_rows(rows: pa.Table, seed: int) -> Words:
    """Digests compare only within one schema, one seed and one release of Polars."""
    if not len(rows):
        return np.zeros(0, np.uint64)
    return _digest_flat([_flat(c, seed) for c in rows.columns if c.type != pa.null()], seed)


def _digest_flat(columns: list[pa.Array | pa.ChunkedArray], seed: int) -> Words:
    POLARS.check()
    import polars

    rows = numbered_table(columns)
    frame = cast(polars.DataFrame, polars.from_arrow(rows, rechunk=False))
    return frame.hash_rows(seed).to_numpy()


def _flat(column: pa.Array | pa.ChunkedArray, seed: int) -> pa.Array | pa.ChunkedArray:
    """Return a column whose cells Polars tells apart exactly. It takes -0.0 for 0.0."""
    kind = column.type
    if pa.types.is_floating(kind) or pa.types.is_temporal(kind):
        return one_chunk(column).view(pa.int64() if kind.bit_width == 64 else pa.int32())
    # Text is digested by itself, so that it comes out the same from a dictionary.
    if kind == pa.string():
        return pa.array(_digest_flat([column], seed))
    if pa.types.is_dictionary(kind):
        encoded = one_chunk(column)
        texts = pa.concat_arrays([encoded.dictionary, pa.nulls(1, kind.value_type)])
        return pa.array(_digest_flat([texts], seed)).take(encoded.indices.fill_null(len(texts) - 1))
    if not pa.types.is_nested(kind):
        return column
    values = one_chunk(column)
    is_null = to_mask(values.is_null())
    if pa.types.is_struct(kind):
        fields = pa.table([pa.array(is_null), *values.flatten()], names=["", *kind.names])
        return pa.array(digest_rows(fields, seed))
    if pa.types.is_map(kind):
        values = values.cast(pa.list_(pa.struct([kind.key_field, kind.item_field])))
    lengths = list_lengths(values).astype(np.int64)
    ends, elements = np.cumsum(lengths), values.flatten()
    places = np.arange(len(elements)) - np.repeat(ends - lengths, lengths)
    words = digest_rows(pa.table([places, elements], names=["place", "element"]), seed)
    sums = np.zeros(len(words) + 1, np.uint64)
    np.cumsum((words ^ (words >> np.uint64(32))) * ODD, out=sums[1:])
    return pa.array(sums[ends] - sums[ends - lengths], mask=is_null)
