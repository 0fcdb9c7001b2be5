"""Many Avro values of one schema as an Arrow array, a field at a time.

One vector of positions advances through all the values, each within its own bounds. So a bad value
is found by itself, and cannot shift another. Polars's reader takes the values as one stream, and
panics at a bad length. The types are those of the wire, as in JSON: logical ones are applied later.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from headrace.inputs.formats.avro.schemas import Schema
from headrace.inputs.formats.debezium.values.mixed import assemble
from headrace.inputs.values.arrays import Integers, groups_of, spread, to_indices

ELEMENTS_MAX = 100_000  # In a list or a map of other things than floats, each of which is a step.
_VARINT_BYTES = 10
_FLOATS = {"float": "<f4", "double": "<f8"}


class Decoded(NamedTuple):
    """The values that are sound, and which ones those are."""

    values: pa.Array
    rows: Integers


class _Read(NamedTuple):
    """The positions after some values, and the way to make them an array if they are sound."""

    at: Integers
    build: Callable[[], pa.Array]


def decode_values(contents: pa.Array, schema: Schema, skipped: int = 0) -> Decoded:
    """Decode each of some large binaries, but for its first bytes."""
    reader = _Reader(contents)
    starts, ends, rows = reader.edges[:-1] + skipped, reader.edges[1:], np.arange(len(contents))
    read = reader.read(schema, starts, ends)
    if not (is_sound := read.at == ends).all():
        rows = rows[is_sound]
        read = reader.read(schema, starts[rows], ends[rows])
    try:
        return Decoded(read.build(), rows)
    except pa.ArrowInvalid:  # Some text is not UTF-8.
        if len(rows) == 1:
            return decode_values(contents[:0], schema)
    halves = [
        (own, decode_values(contents.take(own), schema, skipped)) for own in np.array_split(rows, 2)
    ]
    rows = np.concatenate([own[half.rows] for own, half in halves])
    return Decoded(reader.read(schema, starts[rows], ends[rows]).build(), rows)


class _Reader:
    """Some values in one buffer. A value that is bad is sent to a position past them all."""

    def __init__(self, contents: pa.Array) -> None:
        _, offsets, content = contents.buffers()
        edges = np.frombuffer(offsets, np.int64, len(contents) + 1, 8 * contents.offset)
        own = content[int(edges[0]) : int(edges[-1])] if content else b""
        self.edges, self._lost = edges - edges[0], len(own) + 1
        self._buffer = pa.py_buffer(b"".join([own, bytes(2 * _VARINT_BYTES)]))
        self._bytes = np.frombuffer(self._buffer, np.uint8)

    def read(self, schema: Schema, at: Integers, ends: Integers) -> _Read:
        """The positions ascend, and `ends` has where each one's message ends."""
        kind = schema["type"]
        if kind == "null":
            return _Read(at, lambda: pa.nulls(len(at)))
        if kind in ("int", "long"):
            numbers, after = self._varints(at)
            return _Read(after, lambda: pa.array(numbers))
        if kind in _FLOATS:
            width = np.dtype(_FLOATS[kind]).itemsize
            return _Read(
                self._unless(at + width > ends, at + width), lambda: self._floats(kind, at)
            )
        if kind == "boolean":
            flags = self._bytes[at]
            return _Read(self._unless(flags > 1, at + 1), lambda: pa.array(flags == 1))
        if kind == "enum":
            numbers, after = self._varints(at)
            is_bad = (numbers < 0) | (numbers >= len(schema["symbols"]))
            symbols = pa.array(schema["symbols"], pa.string())
            return _Read(self._unless(is_bad, after), lambda: symbols.take(numbers))
        if kind in ("string", "bytes", "fixed"):
            return self._binaries(schema, at, ends)
        if kind == "record":
            return self._records(schema, at, ends)
        return (self._unions if kind == "union" else self._lists)(schema, at, ends)

    def _unless(self, is_bad: object, at: Integers) -> Integers:
        return np.minimum(np.where(np.asarray(is_bad), self._lost, at), self._lost)

    def _varints(self, at: Integers) -> tuple[Integers, Integers]:
        byte = self._bytes[at]
        numbers, after, going = (byte & 127).astype(np.uint64), at + 1, byte > 127
        for step in range(1, _VARINT_BYTES):
            if not going.any():
                break
            byte = self._bytes[at + step] * going
            numbers |= (byte & 127).astype(np.uint64) << np.uint64(7 * step)
            after += going
            going = byte > 127
        signed = (numbers >> np.uint64(1)).view(np.int64) ^ -(numbers.view(np.int64) & 1)
        return signed, self._unless(going, after)

    def _floats(self, kind: str, at: Integers) -> pa.Array:
        everywhere = np.ndarray(self._lost + 1, _FLOATS[kind], self._buffer, strides=1)
        return pa.array(everywhere[at].astype(np.float64))

    def _binaries(self, schema: Schema, at: Integers, ends: Integers) -> _Read:
        is_fixed = schema["type"] == "fixed"
        sizes, starts = (
            (np.full(len(at), int(schema["size"])), at) if is_fixed else self._varints(at)
        )
        after = self._unless((sizes < 0) | (sizes > ends - starts), starts + sizes)

        def build() -> pa.Array:
            bounds = np.append(np.column_stack([starts, after]).ravel(), self._lost)
            buffers = [None, pa.py_buffer(bounds), self._buffer]
            cut = pa.Array.from_buffers(pa.large_binary(), 2 * len(at), buffers)
            values = cut.take(np.arange(0, 2 * len(at), 2))
            return values.cast(pa.string() if schema["type"] == "string" else pa.binary())

        return _Read(after, build)

    def _records(self, schema: Schema, at: Integers, ends: Integers) -> _Read:
        names, builders, count = [field["name"] for field in schema["fields"]], [], len(at)
        for field in schema["fields"]:
            at, build = self.read(field["type"], at, ends)
            builders.append(build)
        if not names:
            return _Read(at, lambda: pa.nulls(count))
        return _Read(at, lambda: pa.StructArray.from_arrays([each() for each in builders], names))

    def _unions(self, schema: Schema, at: Integers, ends: Integers) -> _Read:
        branches, (tags, starts) = schema["branches"], self._varints(at)
        if len(at) and 0 <= tags[0] < len(branches) and (tags == tags[0]).all():
            return self.read(branches[tags[0]], starts, ends)
        after, members = np.full(len(at), self._lost), []
        for tag, rows in groups_of(np.where(tags < 0, len(branches), tags).clip(max=len(branches))):
            if tag < len(branches):
                after[rows], build = self.read(branches[tag], starts[rows], ends[rows])
                members += [] if branches[tag]["type"] == "null" else [(rows, build)]

        def united() -> pa.Array:
            if len(members) != 1:
                return assemble([(rows, build()) for rows, build in members], len(at))
            source = np.full(len(at), -1)
            source[members[0][0]] = np.arange(len(members[0][0]))
            return members[0][1]().take(to_indices(source))

        return _Read(after, united)

    def _lists(self, schema: Schema, at: Integers, ends: Integers) -> _Read:
        """Find where each element starts, in blocks that each begin with a count."""
        element = schema.get("items") or _entry(schema["values"])
        after, counts, left = at.copy(), np.zeros(len(at), np.int64), np.zeros(len(at), np.int64)
        rows, starts = np.arange(len(at)), [at[:0]]
        width = np.dtype(_FLOATS[element["type"]]).itemsize if element["type"] in _FLOATS else 0
        while len(rows):
            if len(new := rows[left[rows] == 0]):
                sizes, after[new] = self._varints(after[new])
                sized = new[sizes < 0]  # Such a block says its bytes too.
                after[sized] = self._varints(after[sized])[1]
                sizes = np.abs(sizes.clip(-self._lost))
                is_bad = sizes > (ends[new] - after[new]) // max(width, 1)
                is_bad |= (counts[new] + sizes > ELEMENTS_MAX) & (not width)
                after[new], left[new] = self._unless(is_bad, after[new]), sizes * ~is_bad
                counts[new] += left[new]
            rows = rows[(left[rows] > 0) & (after[rows] < self._lost)]
            if width:
                owner, place = spread(np.zeros_like(rows), left[rows])
                starts.append(after[rows][owner] + width * place)
                after[rows] += width * left[rows]
                left[rows] = 0
            else:
                starts.append(after[rows])
                after[rows] = self.read(element, after[rows], ends[rows]).at
                left[rows] -= 1

        def build() -> pa.Array:
            ordered = np.sort(np.concatenate(starts))
            values = self.read(element, ordered, np.repeat(ends, counts)).build()
            offsets = pa.array(np.append(0, np.cumsum(counts)), pa.int32())
            if schema["type"] == "array":
                return pa.ListArray.from_arrays(offsets, values)
            return pa.MapArray.from_arrays(offsets, values.field(0), values.field(1))

        return _Read(after, build)


def _entry(values: Schema) -> Schema:
    fields = [{"name": "key", "type": {"type": "string"}}, {"name": "value", "type": values}]
    return {"type": "record", "fields": fields}
