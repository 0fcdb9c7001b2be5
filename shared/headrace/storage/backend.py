"""What `Storage` needs of a local folder or an object store."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import pyarrow as pa

Bytes = bytes | memoryview


@dataclass(frozen=True, slots=True)
class FileEntry:
    """A file as a listing describes it."""

    path: str
    size: int
    modified_ns: int
    etag: str | None = None


class Backend(Protocol):
    """The requests that a kind of storage must answer.

    It raises `FileNotFoundError`, `FileExistsError` or another `OSError`.
    """

    def read_tagged(self, path: str) -> tuple[bytes, str]: ...

    def read_range(self, path: str, start: int, length: int) -> bytes | pa.Buffer: ...

    def open(self, path: str) -> pa.NativeFile | None:
        """Return the file, if Arrow can read it without Python."""

    def etag(self, path: str) -> str: ...

    def stat(self, path: str) -> FileEntry: ...

    def begin_write(self, path: str, content: Bytes, *, is_exclusive: bool) -> Callable[[], object]:
        """Return the slow rest of the write, which any thread may do."""

    def publish(self, path: str, content: Bytes, *, overwrite: bool) -> str:
        """Write a file atomically and durably, and return its ETag."""

    def sync_folder(self, folder: str) -> None:
        """Make the names in a folder durable."""

    def move(self, path: str, to: str) -> None: ...

    def delete(self, paths: list[str]) -> None:
        """A file that is not there is no error."""

    def names(self, folder: str) -> list[str]: ...

    def walk(self, skip: Callable[[str], bool], *, follow_links: bool) -> list[FileEntry]: ...
