"""Whether cells are the same. Null equals null, and floats are compared by their bits."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.inputs.values.arrays import Mask, one_chunk, to_mask
from headrace.inputs.values.json_values import to_json, to_python


def are_same(old: pa.Array | pa.ChunkedArray, new: pa.Array | pa.ChunkedArray) -> Mask:
    if pa.types.is_null(old.type):
        return np.ones(len(old), np.bool_)
    if pa.types.is_nested(old.type):
        cells = zip(to_python(old), to_python(new), strict=True)
        return np.array([to_json(before) == to_json(after) for before, after in cells], np.bool_)
    if pa.types.is_floating(old.type):  # So that NaN is NaN, and -0 is not 0.
        bits = pa.int64() if old.type == pa.float64() else pa.int32()
        old, new = one_chunk(old).view(bits), one_chunk(new).view(bits)
    return to_mask(pc.equal(old, new)) | (to_mask(old.is_null()) & to_mask(new.is_null()))
