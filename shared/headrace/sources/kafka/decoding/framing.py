"""Telling what some keys or values are: JSON, Avro after a schema's id, or neither."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.inputs.values.arrays import Integers, Mask, count_of, groups_of, to_mask
from headrace.sources.kafka.registry import Registered, SchemaRegistry

HEADER_BYTES = 5  # A zero, and a schema's id.


class Framed(NamedTuple):
    """The contents that name one schema."""

    schema: Registered
    rows: Integers


def framed(
    contents: pa.Array, registry: SchemaRegistry, needed: Mask | bool = True
) -> Iterator[Framed]:
    """Of those not needed, one with a huge id is taken for other bytes, such as a UUID's."""
    starts, ends, characters = _bytes_of(contents)
    is_likely = needed | (characters[np.minimum(starts + 1, len(characters) - 1)] == 0)
    rows = np.flatnonzero((ends - starts >= HEADER_BYTES) & (characters[starts] == 0) & is_likely)
    numbers = np.zeros(len(rows), np.int64)
    for place in range(1, HEADER_BYTES):
        numbers = numbers << 8 | characters[starts[rows] + place]
    distinct, labels = np.unique(numbers, return_inverse=True)
    for label, own in groups_of(labels):
        yield Framed(registry.find(int(distinct[label])), rows[own])


def without_headers(contents: pa.Array, rows: Integers) -> pa.Array:
    is_framed = np.zeros(len(contents), np.bool_)
    is_framed[rows] = True
    return pc.if_else(is_framed, pc.binary_slice(contents, HEADER_BYTES, 2**31), contents)


def are_objects(contents: pa.Array) -> Mask:
    """Mark those that begin with { and end with }.

    No valid JSON then spans two of them. So a parser that finds as many values as there are
    contents has read one from each.
    """
    starts, ends, characters = _bytes_of(contents)
    is_braced: Mask = (characters[starts] == ord("{")) & (characters[ends - 1] == ord("}"))
    return is_braced & (ends - starts >= 2) & to_mask(contents.is_valid())


def trimmed(contents: pa.Array, rows: Mask) -> pa.Array:
    """Take the spaces, and any byte order mark, from around some contents."""
    if not rows.any():
        return contents
    bare = [
        each.removeprefix(b"\xef\xbb\xbf").strip(b" \t\r\n")
        for each in contents.filter(rows).to_pylist()
    ]
    return pc.replace_with_mask(contents, rows, pa.array(bare, contents.type))


def as_lines(contents: pa.Array) -> bytes:
    """A tab is a space between values, as a line end is, and like that is not allowed in text."""
    if count_of(block := _ended(contents), ord("\n")) == len(contents):
        return block
    return _ended(pc.replace_substring(contents, "\n", "\t"))


def _ended(contents: pa.Array) -> bytes:
    end, nothing = (pa.scalar(each, contents.type) for each in (b"\n", b""))
    _, offsets, content = pc.binary_join_element_wise(contents, nothing, end).buffers()
    return bytes(content[: int(np.frombuffer(offsets, np.int64)[len(contents)])])


def _bytes_of(contents: pa.Array) -> tuple[Integers, Integers, Integers]:
    _, offsets, content = contents.buffers()
    edges = np.frombuffer(offsets, np.int64, len(contents) + 1, 8 * contents.offset)
    characters = np.frombuffer(content or b"\0", np.uint8)
    last = len(characters) - 1  # An empty one may start at the very end.
    starts = np.minimum(edges[:-1], last)
    return starts, np.where(edges[:-1] > last, starts, edges[1:]), characters
