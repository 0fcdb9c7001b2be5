"""Idempotency keys: a write that is repeated has no effect, and returns its first result."""

import hashlib
import json
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.delta.schema import nested_types
from headrace.delta.storage import Storage
from headrace.errors import IdempotencyConflict, InvalidUsage
from headrace.inputs.arrays import one_chunk, to_mask
from headrace.inputs.batch import Batch
from headrace.inputs.casting import is_sequence, map_entries, simplify
from headrace.table.journal import TIME, Segment, SegmentCache
from headrace.table.result import WriteResult, counts_of

JOURNAL = "idempotency"
KEY_LENGTH_MAX = 1024


def check_key(key: object) -> None:
    if not isinstance(key, str) or not 0 < len(key) <= KEY_LENGTH_MAX:
        raise InvalidUsage(f"idempotency_key must be a text of 1 to {KEY_LENGTH_MAX:,} characters.")


def idempotency_record(key: str, content: str, result: WriteResult, now_ms: int) -> pa.Table:
    fields = {"version": result.version, "nulled_columns": result.nulled_columns}
    stored = json.dumps(fields | counts_of(result))
    return pa.table({TIME: [now_ms], "key": [_hash(key)], "content": [content], "result": [stored]})


class IdempotencyKeys:
    def __init__(self, storage: Storage) -> None:
        self._cache: SegmentCache[pa.Table] = SegmentCache(storage, lambda records: records)

    def first_result(
        self, segments: Sequence[Segment], key: str, content: str, expired_ms: int
    ) -> WriteResult | None:
        for records in self._cache.newest_first(segments, expired_ms):
            for record in records.filter(pc.equal(records["key"], _hash(key))).to_pylist():
                if record[TIME] <= expired_ms:
                    continue
                if record["content"] != content:
                    raise IdempotencyConflict(
                        f"Idempotency key {key!r} was already used for other rows, so nothing was "
                        "written; give each batch its own key."
                    )
                fields = json.loads(record["result"])
                fields["nulled_columns"] = tuple(fields["nulled_columns"])
                return WriteResult(**fields, repeated=True)
        return None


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


def _hash(key: str) -> str:
    """Only a digest is stored, because keys are sometimes made from tokens."""
    return hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()[:32]
