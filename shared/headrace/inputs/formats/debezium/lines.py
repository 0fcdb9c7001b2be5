"""The lines of a chunk, grouped by the schema that they begin with, and without it."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.inputs.values.arrays import Integers, Mask, positions_of, to_mask

_WRAPPER = b'{"schema"'
_PAYLOAD = re.compile(rb', ?"payload": ?')
_SCHEMAS_MAX = 200  # In a chunk. Each costs a look at every line.


@dataclass(frozen=True)
class Lines:
    """Lines that are the same text around different bodies."""

    numbers: Integers  # Their places in the chunk, ascending.
    bodies: pa.Array  # Each ends with a line feed.
    prefix: bytes = b""
    schema: Any = None
    # Each body begins with { and ends with }. So no valid value spans two of them, and a reader
    # that gives as many rows as there are bodies has read one from each.
    are_objects: bool = True

    def __len__(self) -> int:
        return len(self.numbers)

    @cached_property
    def offsets(self) -> Integers:
        return np.frombuffer(self.bodies.buffers()[1], np.int64, len(self) + 1)

    def content(self, start: int, stop: int) -> pa.Buffer:
        first, end = self.offsets[[start, stop]].tolist()
        return self.bodies.buffers()[2].slice(first, end - first)

    def take(self, rows: Integers) -> "Lines":
        return replace(self, numbers=self.numbers[rows], bodies=self.bodies.take(rows))

    def whole(self, rows: Integers) -> list[bytes]:
        """Return some lines as the file has them."""
        suffix = b"}" if self.prefix else b""
        return [
            self.prefix + body.rstrip(b"\r\n") + suffix
            for body in self.bodies.take(rows).to_pylist()
        ]


def split_lines(block: bytes, used: int) -> Iterator[Lines]:
    """Group the lines in the first bytes of a block. Tombstones and empty lines are left out."""
    if used and block[used - 1] != ord("\n"):
        block, used = block[:used] + b"\n", used + 1
    characters = np.frombuffer(block, np.uint8)
    stops = positions_of(memoryview(block)[:used], ord("\n")) + 1
    edges = np.concatenate([[0], stops])
    starts, lines = edges[:-1], _cut(block, edges)
    ends = stops - 1 - (characters[stops - 2] == ord("\r")) if used > 1 else starts
    waiting, short = ends > starts, np.flatnonzero(ends - starts == len(b"null"))
    waiting[short] = ~_start_with(lines.take(short), b"null")
    odd = np.zeros(len(starts), np.bool_)

    def gathered(rows: Mask, prefix: bytes = b"", **more: Any) -> Lines:
        numbers = np.flatnonzero(rows)
        cuts = [starts + len(prefix), ends - bool(prefix), ends, stops]
        pieces = _cut(block, np.stack(cuts, axis=1)[numbers].ravel())
        # Of each line's four pieces, the first is its body and the third its line end.
        kept = pieces.filter(np.arange(len(pieces)) % 2 == 0)
        offsets = np.frombuffer(kept.buffers()[1], np.int64, len(kept) + 1)[::2].copy()
        return Lines(numbers, _cut(kept.buffers()[2], offsets), prefix, **more)

    def objects(rows: Mask, prefix: bytes = b"") -> Mask:
        found: Mask = rows & (ends - starts > len(prefix) + 2)
        found[found] = (characters[starts[found] + len(prefix)] == ord("{")) & (
            (characters[ends[found] - 1] == ord("}"))
            & (characters[ends[found] - 1 - bool(prefix)] == ord("}"))
        )
        return found

    wrapped = waiting & _start_with(lines, _WRAPPER)
    if (plain := objects(waiting & ~wrapped)).any():
        yield gathered(plain)
    odd |= waiting & ~wrapped & ~plain
    for _ in range(_SCHEMAS_MAX):
        if not wrapped.any():
            break
        first = int(wrapped.argmax())
        prefix, schema = _prefix_of(block[starts[first] : ends[first]])
        alike = wrapped & (_start_with(lines, prefix) if prefix else starts == starts[first])
        if (sound := objects(alike, prefix) & bool(prefix)).any():
            yield gathered(sound, prefix, schema=schema)
        odd |= alike & ~sound
        wrapped &= ~alike
    if (odd := odd | wrapped).any():
        yield gathered(odd, are_objects=False)


def _cut(content: bytes | pa.Buffer, offsets: Integers) -> pa.Array:
    data = pa.py_buffer(content) if isinstance(content, bytes) else content
    buffers = [None, pa.py_buffer(offsets.astype(np.int64)), data]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def _start_with(lines: pa.Array, prefix: bytes) -> Mask:
    return to_mask(pc.starts_with(lines, prefix))


def _prefix_of(line: bytes) -> tuple[bytes, Any]:
    """Return all that comes before a line's payload, with the schema that is there, or nothing."""
    if found := _PAYLOAD.search(line):
        try:
            wrapper = json.loads(line[: found.end()].decode() + "null}")
        except (ValueError, RecursionError):
            return b"", None
        if wrapper.keys() == {"schema", "payload"}:
            return line[: found.end()], wrapper["schema"]
    return b"", None
