"""A digest of a write's content, by which a repeat is told from a reused idempotency key."""

import hashlib
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.delta.schema import nested_types
from headrace.inputs.batch import Batch
from headrace.inputs.values.arrays import one_chunk, to_mask
from headrace.inputs.values.kinds import is_sequence
from headrace.inputs.values.plain_arrays import map_entries, simplify


def fingerprint(batches: Sequence[Batch]) -> str:
    """Digest the values, whatever their chunks, column order, integer width or string layout."""
    digest = hashlib.sha256()

    def feed(part: bytes) -> None:
        digest.update(len(part).to_bytes(8, "little") + part)

    for batch in batches:
        feed(batch.operation.encode())
        columns = zip(batch.rows.column_names, batch.rows.columns, strict=True)
        for name, column in sorted(columns, key=lambda named: named[0]):
            feed(name.encode(errors="surrogatepass"))
            feed(batch.given.get(name, np.ones(len(column), np.bool_)).tobytes())
            _feed_values(feed, one_chunk(column))
    return digest.hexdigest()[:32]


def _feed_values(feed: Callable[[bytes], None], values: pa.Array) -> None:
    values = simplify(values)
    kind = values.type
    if any(map(pa.types.is_union, nested_types(kind))):
        feed(repr(values.to_pylist()).encode(errors="surrogatepass"))
        return
    feed(to_mask(values.is_null()).tobytes())
    values = values.drop_null()
    if len(values) == 0:
        return
    if pa.types.is_map(kind):
        _feed_values(feed, map_entries(values))
    elif is_sequence(kind):
        feed(pc.list_value_length(values).to_numpy().astype("<i8").tobytes())
        _feed_values(feed, values.flatten())
    elif pa.types.is_struct(kind):
        for field, child in sorted(
            zip(kind, values.flatten(), strict=True), key=lambda f: f[0].name
        ):
            feed(field.name.encode())
            _feed_values(feed, child)
    elif pa.types.is_floating(kind) or pa.types.is_integer(kind):
        feed(values.to_numpy().astype("<f8" if pa.types.is_floating(kind) else "<i8").tobytes())
    elif pa.types.is_temporal(kind):
        feed(getattr(kind, "unit", "day").encode())
        _feed_values(feed, values.view(pa.int32() if kind.bit_width == 32 else pa.int64()))
    else:
        raw = (values if kind == pa.binary() else values.cast(pa.string())).cast(pa.binary())
        feed(pc.binary_length(raw).to_numpy().astype("<i8").tobytes())
        whole = pa.ListArray.from_arrays([0, len(raw)], raw)
        feed(pc.binary_join(whole, pa.scalar(b""))[0].as_py())
