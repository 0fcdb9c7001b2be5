"""A local copy of a stream, which can then be read at any offset, and more than once."""

import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import pyarrow as pa

from headrace.errors import StorageError
from headrace.storage.remote_file import open_remote


class Spool:
    """A temporary file without a name, so that not even a killed process leaves it behind.

    It is read as a `Storage` is, under any path. Its space is freed by `close`, or once nothing
    refers to it.
    """

    location = ""  # It is in no folder.

    def __init__(self, pieces: Iterable[bytes], subject: str) -> None:
        self._subject, self._lock, self.size = subject, threading.Lock(), 0
        with self._translating():
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.close = weakref.finalize(self, self._file.close)
        for piece in pieces:
            rest = memoryview(piece)
            with self._translating():
                while rest:
                    rest = rest[self._file.write(rest) :]
            self.size += len(piece)

    def may_read(self, path: str) -> bool:
        return True

    def read_bytes(self, path: str, start: int, length: int) -> bytes:
        with self._lock, self._translating():
            self._file.seek(start)
            return self._file.read(max(length, 0))

    def open(self, path: str, size: int) -> pa.NativeFile:
        return open_remote(lambda *span: pa.py_buffer(self.read_bytes(path, *span)), size)

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(
                f"Cannot keep a temporary copy of {self._subject}: {error.strerror}; set TMPDIR "
                "to a folder that has room for it."
            ) from error
