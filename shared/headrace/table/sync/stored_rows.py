"""A table's rows at one version, each with a digest and with what an export has said of it."""

import mmap
import os
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash
from pyroaring import BitMap

from headrace.delta.actions import DataFile
from headrace.delta.data.parquet import count_rows, dictionary_columns, stream_rows
from headrace.delta.vectors import ascending_bitmap, to_rows
from headrace.errors import StorageError
from headrace.inputs.merging import END_AT
from headrace.inputs.values.arrays import Integers, Mask, to_mask
from headrace.parallel import CORES, gather, map_in_threads
from headrace.table.core.definition import select_named
from headrace.table.core.keys.hashing import Grouped, Words, hash_keys
from headrace.table.core.view import TableView
from headrace.table.index.key_index import KeyIndex
from headrace.table.sync.digest_cache import DigestCache, Digested, Span
from headrace.table.sync.digests import digest_rows
from headrace.table.sync.hints import GUESSES, Buffer, Hints, tags_of

_IN_MEMORY_BYTES_MAX = 16 << 20
_SPAN_ROWS = 1 << 20
_SPAN_BYTES = 32 << 20  # As stored.
_CODED = pa.dictionary(pa.int32(), pa.string())
# A row's marks.
_CURRENT = np.uint8(1)  # It is its key's row: neither masked, nor an ended version.
_NAMED = np.uint8(2)  # The export has a record of its key, if only a rejected one.
_TOUCHED = np.uint8(4)  # The next record of its key must be written, even if it equals the row.
_DELETED = np.uint8(8)  # The last record of its key is a delete.


class StoredRows:
    """The rows of a view that nothing moves on. A row's place counts through all the files."""

    def __init__(self, view: TableView, cache_dir: Path) -> None:
        self._view, self._index = view, KeyIndex(view, cache_dir)
        self.schema = view.definition.merging.without_period(view.snapshot.schema)
        self._seed = xxhash.xxh3_64_intdigest(view.definition.id.encode())
        self._cache_dir = cache_dir
        counts = {f.path: count_rows(view.storage, f) for f in view.snapshot.files.values()}
        self._starts = dict(zip(counts, accumulate(counts.values(), initial=0), strict=False))
        self._spans = [s for f in view.snapshot.files.values() for s in _spans(f, counts[f.path])]
        places = sum(counts.values()) + 1  # The last is the place of a key that has no row.
        self._digests = np.frombuffer(_room(cache_dir, 8 * places), np.uint64)
        self._marks = np.frombuffer(_room(cache_dir, places), np.uint8)
        self._hints = Hints(places, partial(_room, cache_dir))
        self.count = 0  # Of the current rows, once they are read.

    def read(self) -> Iterator[None]:
        """Digest the rows and bring the index up to date, yielding wherever it may pause."""
        if not self._spans:
            return
        cache = DigestCache(self._view, self._cache_dir, self.schema, self._seed)
        cache.keep_only(self._spans)
        for spans in gather(self._spans, _stored_bytes, 4 * CORES * _SPAN_BYTES):
            masks = {span.file.path: self._view.mask(span.file) for span in spans}
            work = [(span, masks[span.file.path], cache) for span in spans]
            self.count += sum(map_in_threads(lambda each: self._read_span(*each), work, CORES))
            yield
        for shard in range(self._view.definition.shards) if self.count else ():
            while not self._index.warm(shard, lambda: True):
                yield

    def keys_of(self, rows: pa.Table) -> pa.Table:
        return select_named(rows, self._view.definition.key)

    def digests_of(self, rows: pa.Table) -> Words:
        return digest_rows(rows, self._seed)

    def guess_places(self, keys: pa.Table, digests: Words) -> Integers:
        """Return the place of the current row that each record equals. -1 says nothing."""
        tags, places, left = tags_of(keys), np.full(len(keys), -1), np.arange(len(keys))
        for attempt in range(GUESSES):
            guessed = self._hints.guess(tags, attempt)
            is_right = (self._digests.take(guessed) == digests) & (guessed >= 0)
            places[left] = np.where(is_right, guessed, -1)
            wrong = np.flatnonzero(~is_right)
            tags, digests, left = tags.take(wrong), digests.take(wrong), left.take(wrong)
        return places

    def find_places(self, keys: pa.Table) -> Integers:
        """Return the place of each key's row, or -1. Keys may repeat, and must not be null."""
        places = np.full(len(keys), -1)
        if len(keys):
            grouped = Grouped.by_key(hash_keys(keys, self._view.definition.hash_types))
            found = self._index.find(grouped.keys)
            starts = np.array([*(self._starts[file.path] for file in found.files), -1])
            of_keys = starts.take(found.file) + np.where(found.file < 0, 0, found.row)
            places[grouped.record] = of_keys.take(grouped.key)
        return places

    def equal(self, places: Integers, digests: Words) -> Mask:
        is_equal: Mask = self._digests.take(places) == digests
        return is_equal

    def are_untouched(self, places: Integers) -> Mask:
        """Say which places have a current row that no record has touched."""
        are: Mask = self._marks.take(places) & (_CURRENT | _TOUCHED) == _CURRENT
        return are

    def note_named(self, places: Integers) -> None:
        self._marks[places] |= _NAMED

    def note_touched(self, places: Integers) -> None:
        self._marks[places] |= _TOUCHED

    def note_last(self, places: Integers, deletes: Mask) -> None:
        """Note whether the last record so far of each of some keys is a delete."""
        self._marks[places] = self._marks[places] & ~_DELETED | deletes * _DELETED

    def count_deleted(self) -> int:
        """Count the rows that the export's own records delete."""
        both = _CURRENT | _DELETED
        return sum(int(np.count_nonzero(self._marks_of(s) & both == both)) for s in self._spans)

    def unnamed(self, columns: pa.Schema) -> Iterator[pa.Table]:
        """Yield some columns of the current rows of whose keys the export has no record."""
        for span in self._spans:
            rows = np.flatnonzero(self._marks_of(span) & (_CURRENT | _NAMED) == _CURRENT)
            if len(rows):
                wanted = ascending_bitmap((rows + span.rows.start).astype(np.uint32))
                pieces = stream_rows(self._view.storage, span.file, columns, wanted)
                yield pa.concat_tables(piece for _, piece in pieces).combine_chunks()

    def _marks_of(self, span: Span) -> Integers:
        start = self._starts[span.file.path]
        return self._marks[start + span.rows.start : start + span.rows.stop]

    def _read_span(self, span: Span, mask: BitMap, cache: DigestCache) -> int:
        if (found := cache.get(span)) is None:
            cache.put(span, found := self._digest(span))
        start, marks = self._starts[span.file.path] + span.rows.start, self._marks_of(span)
        self._digests[start : start + len(marks)] = found.digests
        marks[:] = found.is_open * _CURRENT
        marks[to_rows(mask & BitMap(span.rows)) - span.rows.start] = 0
        current = np.flatnonzero(marks)
        self._hints.add(found.tags.take(current), current + start)
        return len(current)

    def _digest(self, span: Span) -> Digested:
        view, has_history = self._view, self._view.definition.merging.scd2
        coded = dictionary_columns(view.storage, span.file)
        coded -= set(view.columns(view.definition.key).names)
        columns = pa.schema(
            c.with_type(_CODED) if c.name in coded and c.type == pa.string() else c
            for c in self.schema
        )
        if has_history:
            columns = columns.append(view.snapshot.schema.field(END_AT))
        parts = [
            Digested(
                self.digests_of(rows.select(range(len(self.schema)))),
                tags_of(self.keys_of(rows)),
                to_mask(rows[END_AT].is_null()) if has_history else np.ones(len(rows), np.bool_),
            )
            for _, rows in stream_rows(view.storage, span.file, columns, BitMap(span.rows))
        ]
        return Digested(*map(np.concatenate, zip(*parts, strict=True)))


def _spans(file: DataFile, rows: int) -> Iterator[Span]:
    step = max(1, min(_SPAN_ROWS, rows * _SPAN_BYTES // max(file.size, 1)))
    for start in range(0, rows, step):
        yield Span(file, range(start, min(start + step, rows)))


def _stored_bytes(span: Span) -> int:
    """A small file counts for more, because opening it takes a request."""
    return max(_SPAN_BYTES // 8, span.file.size * len(span.rows) // (span.file.rows or 1))


def _room(folder: Path, size: int) -> Buffer:
    """Return zeros. Many are mapped from a file without a name, which the system can page out."""
    if size <= _IN_MEMORY_BYTES_MAX:
        return bytearray(size)
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryFile(dir=folder if os.access(folder, os.W_OK) else None) as file:
            # A full disk would kill the process at its first write to a page that has no block.
            for start in range(0, size, _IN_MEMORY_BYTES_MAX):
                file.write(bytes(min(_IN_MEMORY_BYTES_MAX, size - start)))
            file.flush()
            return mmap.mmap(file.fileno(), size)
    except OSError as error:
        raise StorageError(
            f"The table's digests cannot be put aside in {folder} ({error}), so nothing was "
            f"written; set HEADRACE_CACHE_DIR to a disk with room for {size:,} bytes."
        ) from error
