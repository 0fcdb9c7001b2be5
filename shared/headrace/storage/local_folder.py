"""Storage on a local disk. obstore is passed over: it never calls fsync, and it fails a whole
listing on one odd name.
"""

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import pyarrow as pa

from headrace.failpoints import Failpoint
from headrace.storage.backend import Bytes, FileEntry

STAGING = "_headrace/staging"

# Passes the absolute path and the content, before any file is written, a staged one included.
BEFORE_DISK_WRITE = Failpoint("before a write to disk")
# Passes the absolute path of a file or a folder, before it is synced.
BEFORE_SYNC = Failpoint("before a sync")


class LocalFolder:
    """The backend for a folder on a disk, which syncs files and the folders that name them."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._durable_folders: set[str] = set()

    def read_tagged(self, path: str) -> tuple[bytes, str]:
        with open(f"{self._root}/{path}", "rb", buffering=0) as file:
            return file.readall(), _etag(os.fstat(file.fileno()))

    def read_range(self, path: str, start: int, length: int) -> bytes:
        with open(f"{self._root}/{path}", "rb") as file:
            file.seek(start)
            return file.read(length)

    def open(self, path: str) -> pa.NativeFile:
        return pa.OSFile(os.fsencode(f"{self._root}/{path}"))

    def etag(self, path: str) -> str:
        return _etag(os.stat(f"{self._root}/{path}"))

    def stat(self, path: str) -> FileEntry:
        return _entry(path, os.stat(f"{self._root}/{path}"))

    def begin_write(self, path: str, content: Bytes, *, is_exclusive: bool) -> Callable[[], None]:
        self._make_folder(os.path.dirname(path))
        BEFORE_DISK_WRITE(f"{self._root}/{path}", content)
        try:
            with open(f"{self._root}/{path}", "xb" if is_exclusive else "wb") as file:
                file.write(content)
        except BaseException as error:
            if not isinstance(error, FileExistsError):
                self.delete([path])  # On a full disk, the part would keep it full.
            raise
        return partial(_fsync, f"{self._root}/{path}")

    def publish(self, path: str, content: Bytes, *, overwrite: bool) -> str:
        # The content reaches the disk before its name does, or a power cut could leave it empty.
        staged = f"{STAGING}/{uuid.uuid4().hex}"
        try:
            self.begin_write(staged, content, is_exclusive=True)()
            etag = self.etag(staged)
            self._make_folder(os.path.dirname(path))
            (os.replace if overwrite else os.link)(f"{self._root}/{staged}", f"{self._root}/{path}")
        finally:
            with suppress(OSError):
                os.unlink(f"{self._root}/{staged}")
        self.sync_folder(os.path.dirname(path))
        return etag

    def sync_folder(self, folder: str) -> None:
        _fsync(f"{self._root}/{folder}")

    def move(self, path: str, to: str) -> None:
        os.makedirs(os.path.dirname(f"{self._root}/{to}"), exist_ok=True)
        os.replace(f"{self._root}/{path}", f"{self._root}/{to}")

    def delete(self, paths: list[str]) -> None:
        for path in paths:
            with suppress(FileNotFoundError):
                os.unlink(f"{self._root}/{path}")

    def names(self, folder: str) -> list[str]:
        return os.listdir(f"{self._root}/{folder}")

    def walk(self, skip: Callable[[str], bool], *, follow_links: bool) -> list[FileEntry]:
        return list(_walk_folder(self._root, "", skip, frozenset(), follow_links))

    def _make_folder(self, folder: str) -> None:
        """Another process may have made it a moment ago, so its name is synced in any case."""
        path = f"{self._root}/{folder}"
        if folder in self._durable_folders and os.path.isdir(path):
            return
        if folder:
            self._make_folder(os.path.dirname(folder))
            Path(path).mkdir(exist_ok=True)
            self.sync_folder(os.path.dirname(folder))
        else:
            missing = [each for each in (Path(path), *Path(path).parents) if not each.exists()]
            Path(path).mkdir(parents=True, exist_ok=True)
            for each in missing:
                _fsync(str(each.parent))
        self._durable_folders.add(folder)


def _etag(status: os.stat_result) -> str:
    return f"{status.st_ino:x}-{status.st_mtime_ns:x}-{status.st_size:x}"


def _entry(path: str, status: os.stat_result) -> FileEntry:
    # A file can be dated 1601 or 2300, which 64 bits of nanoseconds do not reach.
    return FileEntry(path, status.st_size, max(-(2**63), min(status.st_mtime_ns, 2**63 - 2)))


def _walk_folder(
    folder: str, prefix: str, skip: Callable[[str], bool], ancestors: frozenset[str], links: bool
) -> Iterator[FileEntry]:
    real = os.path.realpath(folder)
    if real in ancestors:
        return  # A link that leads back up would repeat every file.
    with os.scandir(folder) as listing:
        children = [
            child for child in listing if not skip(child.name) and (links or not child.is_symlink())
        ]
    for child in children:
        if child.is_symlink() and not os.path.exists(child.path):
            continue
        with suppress(FileNotFoundError):  # It went away during the listing.
            if child.is_dir():
                yield from _walk_folder(
                    child.path, f"{prefix}{child.name}/", skip, ancestors | {real}, links
                )
            elif child.is_file():
                yield _entry(prefix + child.name, child.stat())


def _fsync(path: str) -> None:
    BEFORE_SYNC(path)
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
