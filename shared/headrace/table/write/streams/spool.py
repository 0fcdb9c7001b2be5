"""A local file in which a write puts aside what it cannot hold in memory."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple, Self

import numpy as np
import pyarrow as pa
import xxhash

from headrace.errors import StorageError
from headrace.table.core.keys.hashing import Words

_UNTHREADED = pa.ipc.IpcReadOptions(use_threads=False)


class Ticket(NamedTuple):
    """Where something is in a spool."""

    offset: int
    size: int
    checksum: int


class Spool:
    """A file without a name, so the system frees it however the process ends.

    Whatever is read back is checked, since it is on its way into a table.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._size = folder, 0
        with self._failing():
            self._file = _nameless_file(folder)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with suppress(OSError):  # It may try again to write what a full disk refused.
            self._file.close()

    def put(self, content: bytes | memoryview | pa.Buffer) -> Ticket:
        ticket = Ticket(self._size, memoryview(content).nbytes, xxhash.xxh3_64_intdigest(content))
        with self._failing():
            self._file.seek(ticket.offset)
            self._file.write(content)
            self._file.flush()
        self._size += ticket.size
        return ticket

    def get(self, ticket: Ticket) -> pa.Buffer:
        content = pa.allocate_buffer(ticket.size)
        with self._failing():
            self._file.seek(ticket.offset)
            self._file.readinto(content)  # type: ignore[attr-defined]
            if xxhash.xxh3_64_intdigest(content) != ticket.checksum:
                raise OSError("what was read back fails its checksum")
        return content

    def put_table(self, rows: pa.Table) -> Ticket:
        def write_to(sink: pa.NativeFile) -> None:
            with pa.ipc.new_stream(sink, rows.schema) as writer:
                writer.write_table(rows)

        # A buffer that grew by doubling would take up to three times the room.
        write_to(counter := pa.MockOutputStream())
        content = pa.allocate_buffer(counter.size())
        write_to(pa.FixedSizeBufferWriter(content))
        return self.put(content)

    def get_table(self, ticket: Ticket) -> pa.Table:
        return pa.ipc.open_stream(self.get(ticket), options=_UNTHREADED).read_all()

    def put_words(self, words: Words) -> Ticket:
        return self.put(np.ascontiguousarray(words).data)

    def get_words(self, ticket: Ticket) -> Words:
        return np.frombuffer(self.get(ticket), np.uint64)

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(
                f"The rows cannot be put aside in {self._folder} ({error}), so nothing was "
                "written; set HEADRACE_CACHE_DIR to a disk with room for twice their size."
            ) from error


def _nameless_file(folder: Path) -> IO[bytes]:
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=folder)
    return tempfile.TemporaryFile()  # A write does not fail for lack of a cache.
