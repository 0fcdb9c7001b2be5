"""Reading rows of several files in one order, a row group at a time.

A large file that is in that order already is read as its rows are needed. The other files' rows are
held in memory. Sizes are measured as rows are decoded, because an estimate can be far out.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from threading import Lock
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyroaring import BitMap

from headrace.delta.actions import DataFile
from headrace.delta.data import decoded_size, encoding
from headrace.delta.data.parquet import decoded_bytes, dictionary_columns, stream_rows
from headrace.delta.row_tracking import schema_for_copies
from headrace.delta.vectors import ascending_bitmap, to_rows
from headrace.inputs.values.arrays import Integers, one_chunk
from headrace.parallel import CORES, map_in_threads
from headrace.table.core.view import TableView
from headrace.table.maintenance.compaction_policy import counted_bytes, full_bytes

LARGE_BYTES = 32 << 20  # From here on, freed memory is given back at once.
_PART_ROWS_MIN = 250_000  # A longer file is read by several threads.
_STREAMS_MAX = 8  # Each holds a batch, and a page of every column.
STREAMED_ROWS_MIN = 50_000


class Selection(NamedTuple):
    """Some rows of a file."""

    file: DataFile
    rows: BitMap


def read_within_a_step(
    view: TableView, wanted: Sequence[Selection], schema: pa.Schema, row_bytes_min: int = 0
) -> tuple[list[Selection], list[pa.ChunkedArray]]:
    """Read until the rows fill a step. Return which of each file's were read, and their columns."""
    lock, size = Lock(), 0

    def read(part: Selection) -> list[tuple[BitMap, pa.Table]]:
        nonlocal size
        pieces, stream = [], stream_rows(view.storage, part.file, schema, part.rows)
        while size < full_bytes() and (piece := next(stream, None)):
            pieces.append(piece)
            with lock:
                size += max(decoded_size.of_rows(piece[1]), row_bytes_min * len(piece[1]))
        return pieces

    parts = [list(_parts(selection)) for selection in wanted]
    # Each reader holds a batch beside the rows that are counted.
    is_small = all((decoded_bytes(file) or LARGE_BYTES) < LARGE_BYTES for file, _ in wanted)
    threads = CORES if is_small else min(CORES, 2)
    results = iter(map_in_threads(read, list(chain.from_iterable(parts)), threads))
    found, tables = [], []
    for (file, _), own in zip(wanted, parts, strict=True):
        pieces = [piece for _ in own for piece in next(results)]
        found.append(Selection(file, BitMap.union(BitMap(), *(rows for rows, _ in pieces))))
        tables += [table for _, table in pieces]
    return found, pa.concat_tables(tables or [schema.empty_table()]).columns


def _parts(selection: Selection) -> Iterator[Selection]:
    file, rows = selection
    # A file that is moved in several steps is read from its start, so their keys do not overlap.
    is_whole = (decoded_bytes(file) or full_bytes()) * len(rows) < full_bytes() * (file.rows or 0)
    if not is_whole or (count := min(CORES, len(rows) // _PART_ROWS_MIN + 1)) == 1:
        yield from [selection] if rows else []
        return
    cuts = [rows[len(rows) * part // count] for part in range(count)]
    for start, stop in pairwise([*cuts, rows.max() + 1]):
        yield Selection(file, rows & BitMap(range(start, stop)))


class _Stream:
    """The rows of one file, handed out from the front."""

    def __init__(self, pieces: Iterator[tuple[BitMap, pa.Table]]) -> None:
        self._pieces = pieces
        self._held: list[pa.Table] = []

    def fill(self, count: int) -> int:
        """Read towards so many rows, and return how many are at hand. Long rows stop it short."""
        while sum(map(len, self._held)) < count:
            if sum(rows.nbytes for rows in self._held) > decoded_size.BATCH_BYTES_MAX:
                break
            self._held.append(next(self._pieces)[1])
        return sum(map(len, self._held))

    def take(self, count: int) -> pa.Table:
        rows = pa.concat_tables(self._held)
        self._held = [pa.Table.from_batches([batch]) for batch in rows[count:].to_batches()]
        return rows[:count]


class KeyMerge:
    """A reader of some files' rows in a given order. The rows are numbered through the files."""

    def __init__(self, view: TableView, inputs: Sequence[Selection], order: Integers) -> None:
        """Rows that do not fit in memory are dropped from the order, as `is_kept` shows."""
        self._view, self._inputs = view, inputs
        self._starts = np.cumsum([0, *(len(rows) for _, rows in inputs)])
        self._schema = self._schema_with_dictionaries()
        rank = np.full(self._starts[-1], -1, np.int32)
        rank[order] = np.arange(len(order), dtype=np.int32)
        ranks = [rank[start:stop] for start, stop in pairwise(self._starts)]
        wanted = [
            Selection(file, rows if own.min(initial=0) >= 0 else some_of(rows, own >= 0))
            for (file, rows), own in zip(inputs, ranks, strict=True)
        ]
        streamed = [n for n in range(len(inputs)) if _can_stream(wanted[n], ranks[n])]
        streamed = sorted(streamed, key=lambda n: -len(wanted[n].rows))[:_STREAMS_MAX]
        self._streams = [
            _Stream(stream_rows(view.storage, wanted[n].file, self._schema, wanted[n].rows))
            for n in streamed
        ]
        # For each row: its position among those held, or a stream's number counted down from -1.
        source = np.zeros(len(rank), np.int32)
        is_read = np.ones(len(rank), np.bool_)
        for stream, number in enumerate(streamed):
            source[self._starts[number] : self._starts[number + 1]] = -1 - stream
        held = [number for number in range(len(inputs)) if number not in streamed]
        found, self._held = self._hold([wanted[number] for number in held])
        at = 0
        for number, (_, rows) in zip(held, found, strict=True):
            own = slice(self._starts[number], self._starts[number + 1])
            if len(rows) < len(inputs[number].rows):
                is_read[own] = np.isin(to_rows(inputs[number].rows), to_rows(rows), kind="table")
            source[own][is_read[own]] = np.arange(at, at := at + len(rows))
        self.is_kept = is_read[order]
        self._source = source[order[self.is_kept]]
        sizes = [
            (decoded_bytes(wanted[n].file) or 0) / (wanted[n].file.rows or 1) for n in streamed
        ]
        sizes.append(decoded_size.of_rows(self._held) / max(len(self._held), 1))
        self._group_rows = encoding.rows_per_group(max(sizes))

    @property
    def is_sequential(self) -> bool:
        """Whether `pieces` must be asked for from front to back, by one thread."""
        return bool(self._streams)

    def pieces(self, start: int, stop: int) -> Iterator[pa.Table]:
        """Yield the rows at these positions among the kept ones."""
        while start < stop:
            source = self._source[start : min(start + self._group_rows, stop)]
            rows = self._gather(source) if self._streams else self._held.take(source)
            start += len(rows)
            yield rows

    def _gather(self, source: Integers) -> pa.Table:
        members = [np.flatnonzero(source == -1 - n) for n in range(len(self._streams))]
        count = len(source)
        for stream, own in zip(self._streams, members, strict=True):
            if (at_hand := stream.fill(len(own))) < len(own):
                count = min(count, int(own[at_hand]))
        members = [own[: own.searchsorted(count)] for own in members]
        parts = [
            s.take(len(own)) for s, own in zip(self._streams, members, strict=True) if len(own)
        ]
        if len(held := np.flatnonzero(source[:count] >= 0)):
            parts.append(self._held.take(source[held]))
        if len(parts) == 1:
            return parts[0]
        positions = np.empty(count, np.int32)
        positions[np.concatenate([*members, held])] = np.arange(count, dtype=np.int32)
        return pa.concat_tables(parts).combine_chunks().take(positions)

    def _hold(self, wanted: Sequence[Selection]) -> tuple[list[Selection], pa.Table]:
        """Join the pieces a column at a time, so that memory never holds the rows twice."""
        found, columns = read_within_a_step(self._view, wanted, self._schema, counted_bytes(0, 1))
        is_large = sum(column.get_total_buffer_size() for column in columns) > 4 * LARGE_BYTES
        for number in range(len(columns)):
            columns[number] = one_chunk(columns[number])
            if is_large:
                pa.default_memory_pool().release_unused()
        return found, pa.table(columns, schema=self._schema)

    def _schema_with_dictionaries(self) -> pa.Schema:
        """Text that the largest file has in small dictionaries stays in dictionaries."""
        largest = max(self._inputs, key=lambda selection: len(selection.rows))
        names = dictionary_columns(self._view.storage, largest.file) if largest.rows else ()
        as_dictionary = pa.dictionary(pa.int32(), pa.string())
        return pa.schema(
            field.with_type(as_dictionary)
            if field.name in names and field.type == pa.string()
            else field
            for field in schema_for_copies(self._view.snapshot)
        )


def some_of(rows: BitMap, is_chosen: np.ndarray) -> BitMap:
    return ascending_bitmap(to_rows(rows).compress(is_chosen))


def _can_stream(wanted: Selection, ranks: Integers) -> bool:
    if len(wanted.rows) < STREAMED_ROWS_MIN or decoded_bytes(wanted.file) is None:
        return False
    return bool((np.diff(ranks.compress(ranks >= 0)) > 0).all())
