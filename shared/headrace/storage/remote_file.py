"""A file in an object store, read in few requests."""

import io
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from headrace.parallel import map_in_threads
from headrace.storage.checksums import Span

ReadRange = Callable[[int, int], pa.Buffer]  # Given the start and the length.

_GAP_BYTES_MAX = 256 << 10  # Fetching so much in vain is quicker than another request.
_REQUEST_BYTES = 8 << 20
_AHEAD_BYTES = 48 << 20


class RemoteFile(pa.PythonFile):  # type: ignore[misc]
    """An object that Arrow can read as a file. Its `reader` can fetch ranges ahead."""

    reader: "_RangeReader"


def open_remote(read_range: ReadRange, size: int) -> RemoteFile:
    file = RemoteFile(reader := _RangeReader(read_range, size), mode="r")
    file.reader = reader
    return file


def fetching_ahead(
    source: pa.NativeFile,
    parquet: pq.ParquetFile,
    groups: Sequence[int],
    columns: Collection[str] | None = None,
    widen: Callable[[Span], Span] = lambda span: span,
) -> Iterator[int]:
    """Yield row groups to read, having fetched their columns, and the next ones', side by side."""
    if not isinstance(source, RemoteFile):
        yield from groups
        return
    waiting: list[int] = []
    spans: list[Span] = []
    for group in groups:
        waiting.append(group)
        spans += map(widen, column_spans(parquet.metadata.row_group(group), columns))
        size = sum(stop - start for start, stop in spans)
        if size >= _AHEAD_BYTES or group == groups[-1]:
            source.reader.fetch(spans if size < 4 * _AHEAD_BYTES else [])
            yield from waiting
            waiting, spans = [], []


def column_spans(group: pq.RowGroupMetaData, columns: Collection[str] | None) -> Iterator[Span]:
    """Yield where some columns of a row group are stored, nested ones with all their leaves."""
    prefixes = ("",) if columns is None else tuple(f"{name}." for name in columns)
    for chunk in map(group.column, range(group.num_columns)):
        if f"{chunk.path_in_schema}.".startswith(prefixes):
            start = chunk.dictionary_page_offset or chunk.data_page_offset
            yield start, start + chunk.total_compressed_size


class _RangeReader(io.RawIOBase):
    """Serves a read from the ranges that were fetched ahead, or else with a request."""

    def __init__(self, read_range: ReadRange, size: int) -> None:
        self._read_range, self._size, self._position = read_range, size, 0
        self._fetched: list[tuple[int, pa.Buffer]] = []

    def fetch(self, spans: Iterable[Span]) -> None:
        joined: list[Span] = []
        for start, stop in sorted(spans):
            if (
                joined
                and start - joined[-1][1] <= _GAP_BYTES_MAX
                and stop - joined[-1][0] <= _REQUEST_BYTES
            ):
                start = joined.pop()[0]
            joined.append((start, stop))
        self._fetched = []
        self._fetched = map_in_threads(
            lambda span: (span[0], self._read_range(span[0], span[1] - span[0])), joined
        )

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read_buffer(self, size: int) -> pa.Buffer:
        start, length = self._position, max(0, min(size, self._size - self._position))
        held = (
            b.slice(start - at, length)
            for at, b in self._fetched
            if at <= start <= at + len(b) - length
        )
        content = next(held, None) or self._read_range(start, length)
        self._position += len(content)
        return content

    def read(self, size: int = -1) -> bytes:
        return bytes(self.read_buffer(self._size if size < 0 else size))
