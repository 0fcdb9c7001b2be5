"""The order of keys, in which compaction stores rows so that readers can skip by ranges."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.forking import POLARS
from headrace.inputs.values.arrays import Integers, numbered_table


def key_order(keys: pa.Table) -> Integers:
    """Return the positions of the rows, from the lowest key to the highest."""
    column = keys.column(0)
    if keys.num_columns == 1 and len(keys) and not column.null_count:
        if pa.types.is_integer(column.type):
            values, bits = column.to_numpy().astype(np.int64), len(keys).bit_length()
            if (int(values.max()) - int(values.min())).bit_length() + bits < 64:
                # Sorting values is many times faster than argsort, so positions ride in low bits.
                packed: Integers = (values - values.min()) << bits | np.arange(len(keys))
                packed.sort()
                return packed & ((1 << bits) - 1)
        elif column.type == pa.string():
            POLARS.check()
            import polars

            return polars.Series(column).arg_sort().to_numpy().astype(np.int64)
    keys = numbered_table(keys.columns)
    order = pc.sort_indices(keys, [(name, "ascending") for name in keys.column_names])
    return np.asarray(order, np.int64)
