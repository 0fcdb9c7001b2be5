"""The rows in a table's inserts, updates and deletes, cut out a column at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.inputs.values.arrays import Integers, Mask, to_indices, to_mask
from headrace.sources.postgres.decoding.pgoutput import HEADER_BYTES, MessageBuffer

_TEXT, _UNCHANGED = b"tu"
_CACHED_MESSAGES = 8192  # Each column visits them all, so they should stay in the CPU's cache.


@dataclass(frozen=True, kw_only=True)
class TextRows:
    """Changes as text. An update of a key is a delete of the old key, and then a new row."""

    rows: pa.Table
    message: Integers  # For each row, the message that it came from.
    deletes: Mask
    is_in_place: Mask  # It updates a row that has its key already.
    unchanged: dict[str, Mask]  # The cells that the server left out, for they are large.


class _Cells(NamedTuple):
    """One column of some tuples."""

    kinds: Integers
    starts: Integers
    ends: Integers


def decode_rows(messages: pa.Array, names: Sequence[str], key: Sequence[str]) -> TextRows:
    """A tuple may lack the last columns, which were added later, and are then null."""
    starts = range(0, len(messages), _CACHED_MESSAGES)
    parts = [
        _decode(MessageBuffer.of(messages[at : at + _CACHED_MESSAGES]), names, key) for at in starts
    ]
    return TextRows(
        rows=pa.concat_tables(part.rows for part in parts),
        message=np.concatenate([p.message + at for p, at in zip(parts, starts, strict=True)]),
        deletes=np.concatenate([part.deletes for part in parts]),
        is_in_place=np.concatenate([part.is_in_place for part in parts]),
        unchanged={
            name: np.concatenate([p.unchanged.get(name, np.zeros_like(p.deletes)) for p in parts])
            for name in names
            if any(name in part.unchanged for part in parts)
        },
    )


def _decode(messages: MessageBuffer, names: Sequence[str], key: Sequence[str]) -> TextRows:
    body = messages.starts + HEADER_BYTES
    kinds = messages.numbers(body, "u1")
    has_old = (kinds == ord("U")) & (messages.numbers(body + 5, "u1") != ord("N"))
    # The tuples in the order of the buffer: an old one comes just before its new one.
    last = np.cumsum(has_old + 1) - 1
    old, starts = last[has_old] - 1, np.repeat(body + 6, has_old + 1)
    if len(old):
        *_, final = _columns(messages, starts[old], len(names))
        starts[old + 1] = final.ends + 1
    columns = dict(zip(names, _columns(messages, starts, len(names)), strict=True))

    def text(name: str, tuples: Integers) -> pa.Array:
        cells = columns[name]
        bounds = np.column_stack([cells.starts, cells.ends]).ravel()
        wanted = np.where(cells.kinds[tuples] == _TEXT, 2 * tuples, -1)
        return messages.cut(bounds, pa.large_string()).take(to_indices(wanted)).cast(pa.string())

    is_moved = np.zeros(len(old), np.bool_)
    for name in key if len(old) else ():
        is_moved |= to_mask(pc.not_equal(text(name, old), text(name, old + 1)))
    is_row, deletes, is_in_place = np.zeros((3, len(starts)), np.bool_)
    is_row[last] = is_row[old[is_moved]] = True
    deletes[last[kinds == ord("D")]] = deletes[old] = True
    is_in_place[last[kinds == ord("U")]] = True
    is_in_place[old[is_moved] + 1] = False
    rows, arrays, unchanged = np.flatnonzero(is_row), [], {}
    for name, cells in columns.items():
        tuples, is_left_out = rows, (cells.kinds == _UNCHANGED) & ~deletes
        if is_left_out.any():
            is_in_old = np.zeros(len(starts), np.bool_)
            is_in_old[old + 1] = is_left_out[old + 1] & (cells.kinds[old] == _TEXT)
            tuples = rows - is_in_old[rows]
            if (is_lacking := (is_left_out & ~is_in_old)[rows]).any():
                unchanged[name] = is_lacking
        arrays.append(text(name, tuples))
    return TextRows(
        rows=pa.table(arrays, names=list(names)),
        message=np.repeat(np.arange(len(body)), has_old + 1)[rows],
        deletes=deletes[rows],
        is_in_place=is_in_place[rows],
        unchanged=unchanged,
    )


def _columns(messages: MessageBuffer, tuples: Integers, count: int) -> Iterator[_Cells]:
    widths, at = messages.numbers(tuples, "i2"), tuples + 2
    narrowest = widths.min()
    for number in range(count):
        step = 1 if number < narrowest else number < widths
        kinds = messages.numbers(at, "u1") * step
        is_text = kinds == _TEXT
        starts = at + step + 4 * is_text
        at = starts + messages.numbers(at + 1, "i4") * is_text
        yield _Cells(kinds, starts, at)
