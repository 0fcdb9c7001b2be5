"""What tells a table's rows apart: the key, and in a history also when a version ended.

An ended version keeps the first word of its key's hash. So it is in its key's shard, and the index
has it beside the key's other versions, while only the current row answers to the key's own hash.
"""

import numpy as np
import pyarrow as pa

from headrace.inputs.merging import END_AT
from headrace.inputs.values.arrays import Mask, children_of, numbered_table, one_chunk
from headrace.table.core.definition import Definition, select_named
from headrace.table.core.keys.hashing import Hashes, hashes_of


def identity_columns(definition: Definition) -> list[str]:
    return [*definition.key, END_AT] if definition.merging.scd2 else definition.key


def row_hashes(definition: Definition, rows: pa.Table) -> tuple[Mask, Hashes]:
    """Return which rows have a key, and those rows' hashes. A foreign row may have none."""
    keys = select_named(rows, definition.key)
    has_key, hashes = hashes_of(keys, definition.hash_types)
    if not definition.merging.scd2 or rows[END_AT].null_count == len(rows):
        return has_key, hashes
    return has_key, of_versions(hashes, rows[END_AT].filter(has_key))


def of_versions(keys: Hashes, edges: pa.ChunkedArray) -> Hashes:
    """Tell a key's versions apart by their starts or ends. Null leaves a hash as it is."""
    parts = period_parts(edges)
    is_given, hashes = hashes_of(numbered_table(parts))
    low = np.array(keys.low)
    low[is_given] ^= hashes.low
    return Hashes(keys.high, low)


def period_parts(column: pa.Array | pa.ChunkedArray) -> list[pa.Array]:
    """Return `__START_AT` or `__END_AT` as the sequence's columns."""
    values = one_chunk(column)
    return children_of(values) if pa.types.is_struct(values.type) else [values]
