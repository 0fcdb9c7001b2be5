"""The one boundary to storage: a local folder, or an object store's prefix.

A write that has returned is durable. A missing file raises `FileNotFoundError`, and every other
failure `StorageError`.
"""

import errno
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import pyarrow as pa

from headrace.errors import InvalidUsage, StorageError, first_line
from headrace.failpoints import Failpoint
from headrace.parallel import Item, Result, map_in_threads
from headrace.storage.backend import Backend, Bytes, FileEntry
from headrace.storage.local_folder import LocalFolder
from headrace.storage.remote_file import open_remote

Location = str | os.PathLike[str]

# An `OSError` that an action of these failpoints raises is treated as the disk's or the store's.
# Passes the storage and the path, before a file's content, size or ETag is read.
BEFORE_READ = Failpoint("before a read")
# Passes the storage and the path, once a file's content, or a range of it, has been read.
AFTER_READ = Failpoint("after a read")
# Passes the storage, the path and the content, before `write`.
BEFORE_WRITE = Failpoint("before a write")
# Passes the same after `write`, when the file may still be among unfinished uploads.
AFTER_WRITE = Failpoint("after a write")
# Passes the storage, the path and the content, before `create`. True overwrites a file that exists.
BEFORE_CREATE = Failpoint("before a create")
# Passes the same once `create` has made the file.
AFTER_CREATE = Failpoint("after a create")
# Passes the same once `replace` has put the file in place.
AFTER_REPLACE = Failpoint("after a replace")
# Passes the storage and the folder, which is "" for the root, before a listing.
BEFORE_LISTING = Failpoint("before a listing")
# Passes the same after a listing.
AFTER_LISTING = Failpoint("after a listing")
# Passes the storage and the paths, before they are deleted.
BEFORE_DELETE = Failpoint("before a delete")

_URL = re.compile(r"[a-z][a-z0-9+]*://", re.IGNORECASE)
# obstore refuses control characters and names that are not UTF-8, and keeps `#1` for its uploads.
_UNADDRESSABLE = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]|#\d+$")
_REQUESTS_AT_ONCE = 16
# What a mount that is only for reading may answer to a sync.
_WITHOUT_SYNC = errno.EROFS, errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF
_WHOLE_BYTES_MAX = 1 << 20


@cache
def _waiting_pool(process: int) -> ThreadPoolExecutor:
    """It only waits for disks and networks, and no job of it waits for another.

    Each process has its own, because a fork leaves the threads behind.
    """
    return ThreadPoolExecutor(_REQUESTS_AT_ONCE, thread_name_prefix="headrace-storage")


def is_addressable(path: str) -> bool:
    return not _UNADDRESSABLE.search(path)


def is_addressable_file(path: str) -> bool:
    """An object's key, unlike a path in a folder, may have `//`, `.` or `..` in it."""
    return is_addressable(path) and {"", ".", ".."}.isdisjoint(path.split("/"))


def resolve(location: Location) -> str:
    """Return the one spelling of a location: an absolute path, or a URL."""
    if not isinstance(location, str | os.PathLike):
        raise InvalidUsage(f"A location must be a path or a URL, not {location!r}.")
    text = os.fspath(location)
    if not text or not is_addressable(text + "/"):
        raise InvalidUsage(f"{text!r} is not a usable path; give one without control characters.")
    if not _URL.match(text):
        return os.path.realpath(os.path.expanduser(text))
    try:
        url = urlsplit(text)
    except ValueError:
        raise InvalidUsage("The URL is not valid; give one such as s3://BUCKET/PATH.") from None
    if url.scheme == "file":
        return os.path.realpath(unquote(url.path))
    # A secret may hold a slash, so whatever has a colon before its first one is taken for a login.
    if url.password or url.query or (":" in url.netloc and "@" in text):
        raise InvalidUsage("Put credentials in the environment or storage_options, not in the URL.")
    if "#" in text:
        raise InvalidUsage(f"{text} has a #, where a URL ends; use a path without one.")
    return text.rstrip("/")


def is_within(inner: str, outer: str) -> bool:
    """Compare resolved locations, which may be URLs. Each is within itself."""
    return f"{inner}/".startswith(f"{outer.rstrip('/')}/")


class Storage:
    """Files under one root, named by relative paths with forward slashes."""

    def __init__(self, location: Location, options: Mapping[str, Any] | None = None) -> None:
        self.location = resolve(location)
        self._options = dict(options or {})
        self._root = None if _URL.match(self.location) else Path(self.location)
        self._backend: Backend = LocalFolder(self.location)
        self._objects = None
        if self._root is None:
            from headrace.storage.object_store import ObjectPrefix

            self._backend = self._objects = ObjectPrefix(self.location, self._options)

    def __reduce__(self) -> tuple[Any, ...]:
        return Storage, (self.location, self._options)

    @property
    def is_local(self) -> bool:
        return self._root is not None

    def map(self, request: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
        """Yield each item's result in order. Over a network, several requests are made at once."""
        for start in range(0, len(items), 4 * _REQUESTS_AT_ONCE):
            some = items[start : start + 4 * _REQUESTS_AT_ONCE]
            yield from (
                map(request, some)
                if self.is_local
                else map_in_threads(request, some, _REQUESTS_AT_ONCE)
            )

    def read(self, path: str) -> bytes:
        return self.read_tagged(path)[0]

    def read_tagged(self, path: str) -> tuple[bytes, str]:
        """Return a file's content and its ETag."""
        with self._translating("read", path):
            BEFORE_READ(self, path)
            tagged = self._backend.read_tagged(path)
            AFTER_READ(self, path)
        return tagged

    def read_range(self, path: str, start: int, length: int) -> pa.Buffer:
        """Return up to `length` bytes, from a `start` that lies inside the file."""
        return pa.py_buffer(self._read_range(path, start, length))

    def read_bytes(self, path: str, start: int, length: int) -> bytes:
        """As `read_range`. It spares a local file's content the copy out of a buffer."""
        return bytes(self._read_range(path, start, length))

    def _read_range(self, path: str, start: int, length: int) -> bytes | pa.Buffer:
        if length <= 0:
            return b""
        with self._translating("read", path):
            BEFORE_READ(self, path)
            content = self._backend.read_range(path, start, length)
            AFTER_READ(self, path)
        return content

    def open(self, path: str, size: int) -> pa.NativeFile:
        """Return a seekable file that fetches only the ranges that are read."""
        if size <= _WHOLE_BYTES_MAX:
            return pa.BufferReader(self.read_range(path, 0, size))
        with self._translating("read", path):
            BEFORE_READ(self, path)
            native = self._backend.open(path)
        return open_remote(partial(self.read_range, path), size) if native is None else native

    def etag(self, path: str) -> str | None:
        """Return what identifies a file's present content, or None if there is no such file."""
        with suppress(FileNotFoundError), self._translating("read", path):
            BEFORE_READ(self, path)
            return self._backend.etag(path)
        return None

    def stat(self, path: str) -> FileEntry:
        with self._translating("read", path):
            BEFORE_READ(self, path)
            return self._backend.stat(path)

    def is_listed(self, entry: FileEntry) -> bool:
        """Say whether an object store lists a file so, whatever it answers when asked for it."""
        with self._translating("list", ""):
            return self._objects is not None and self._objects.is_listed(entry)

    def last_touched(self, entry: FileEntry) -> float:
        """Return when a file last changed. A copy may set its modification time to anything."""
        if self._root is not None:
            with suppress(OSError):
                return max(entry.modified_ns, (self._root / entry.path).stat().st_ctime_ns) / 1e9
        return entry.modified_ns / 1e9

    def is_behind_link(self, path: str) -> bool:
        return self._root is not None and not (self._root / path).parent.resolve().is_relative_to(
            self._root
        )

    def may_read(self, path: str) -> bool:
        """Say no only for a file that is there and is forbidden to this user."""
        file = f"{self.location}/{path}"
        return self._root is None or os.access(file, os.R_OK) or not os.path.exists(file)

    def check_reachable(self) -> None:
        if self._root is not None and not self._root.is_dir():
            raise StorageError(f"The folder {self.location} is gone; mount it, or put it back.")

    def write(
        self,
        path: str,
        content: Bytes,
        uploads: "Uploads | None" = None,
        *,
        is_exclusive: bool = False,
    ) -> None:
        """Write a file that nothing refers to yet. It is durable once any `uploads` finish."""
        with self._failing_to_write(path):
            BEFORE_WRITE(self, path, content)
            rest = self._backend.begin_write(path, content, is_exclusive=is_exclusive)
        written = set() if uploads is None else uploads.paths
        written.add(path)

        def finish() -> None:
            with self._failing_to_write(path):
                try:
                    rest()
                except FileExistsError:
                    # The request was repeated, or another writer chose the name.
                    if self.read(path) != content:
                        written.discard(path)
                        raise

        if uploads is None:
            finish()
            self.make_durable(path)
        else:
            uploads.add(path, finish)
        with self._failing_to_write(path):
            AFTER_WRITE(self, path, content)

    def write_scratch(self, path: str, content: Bytes) -> None:
        """Write a file that a power cut may take or damage."""
        with self._failing_to_write(path):
            BEFORE_WRITE(self, path, content)
            rest = self._backend.begin_write(path, content, is_exclusive=False)
            if not self.is_local:
                rest()

    def create(self, path: str, content: Bytes) -> str | None:
        """Write a file unless it exists, atomically. Return its ETag, or None if it existed."""
        with suppress(FileExistsError), self._translating("write", path):
            overwrite = BEFORE_CREATE(self, path, content)
            etag = self._backend.publish(path, content, overwrite=overwrite)
            AFTER_CREATE(self, path, content)
            return etag
        return None

    def replace(self, path: str, content: Bytes) -> None:
        """Write a file atomically, over any that is there."""
        with self._failing_to_write(path):
            self._backend.publish(path, content, overwrite=True)
            AFTER_REPLACE(self, path, content)

    def make_durable(self, path: str) -> None:
        """Make a file's name durable, as after a `create` that failed once it had appeared."""
        with self._failing_to_write(path):
            self._backend.sync_folder(os.path.dirname(path))

    def make_found_durable(self, path: str) -> None:
        """Make durable a file that another process has created, and may not have synced yet.

        Whoever acts on such a file could otherwise tell of something that a power cut then takes.
        """
        try:
            self._backend.sync_folder(os.path.dirname(path))
        except OSError as error:
            if error.errno not in _WITHOUT_SYNC:
                raise self.failure("sync the folder of", path, error) from error

    def move(self, path: str, to: str) -> None:
        with self._translating("move", path):
            self._backend.move(path, to)

    def delete(self, paths: Sequence[str]) -> None:
        # obstore would take `/a` for `a`, which is another object.
        if paths := [path for path in paths if self.is_local or is_addressable_file(path)]:
            with self._translating("delete", paths[0]):
                BEFORE_DELETE(self, paths)
                self._backend.delete(list(paths))

    def delete_empty_folders(self, is_chosen: Callable[[str], bool]) -> None:
        """Delete those whose names are chosen. An object store has no folders."""
        for parent, folders, _ in os.walk(self._root, topdown=False) if self._root else ():
            for name in filter(is_chosen, folders):
                with suppress(OSError):
                    os.rmdir(os.path.join(parent, name))

    def names(self, folder: str = "") -> list[str]:
        """Return the sorted names directly inside a folder; none if there is no such folder."""
        with suppress(FileNotFoundError), self._translating("list", folder):
            BEFORE_LISTING(self, folder)
            names = sorted(self._backend.names(folder))
            AFTER_LISTING(self, folder)
            return names
        return []

    def walk(self, skip: Callable[[str], bool], *, follow_links: bool) -> list[FileEntry]:
        """Return every file, but for those whose own name or whose folder's name is skipped."""
        with self._translating("list", ""):
            BEFORE_LISTING(self, "")
            entries = self._backend.walk(skip, follow_links=follow_links)
            AFTER_LISTING(self, "")
        return entries

    @contextmanager
    def _translating(self, verb: str, path: str) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, FileExistsError):
            raise
        except OSError as error:
            if isinstance(error, NotADirectoryError) and verb == "read":
                raise FileNotFoundError(str(error)) from error
            raise self.failure(verb, path, error) from error

    @contextmanager
    def _failing_to_write(self, path: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self.failure("write", path, error) from error

    def failure(self, verb: str, path: str, error: OSError) -> StorageError:
        cause = error.strerror or first_line(error)
        where = error.filename or f"{self.location}/{path}".rstrip("/")
        return StorageError(f"Cannot {verb} {where}: {cause}.")


class Uploads:
    """The files of one commit, which become durable side by side while the rest are made."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._running: list[Future[None]] = []
        self._in_each_folder: dict[str, str] = {}
        self.paths: set[str] = set()

    def add(self, path: str, finish: Callable[[], None]) -> None:
        self._in_each_folder[os.path.dirname(path)] = path
        try:
            self._running.append(_waiting_pool(os.getpid()).submit(finish))
        except RuntimeError:  # The interpreter is exiting, and this is a last write.
            finish()

    def finish(self) -> None:
        for path in list(self._in_each_folder.values()) if self._storage.is_local else ():
            self.add(path, partial(self._storage.make_durable, path))
        running, self._running, self._in_each_folder = self._running, [], {}
        wait(running)
        for upload in running:
            upload.result()

    def discard(self) -> None:
        """Delete the files, which no commit refers to. Vacuum finds any that are left."""
        with suppress(StorageError):
            self.finish()
        with suppress(StorageError):
            self._storage.delete(sorted(self.paths))
        self.paths.clear()
