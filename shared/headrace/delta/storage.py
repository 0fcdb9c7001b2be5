"""The one boundary to storage: a local folder or an object store's prefix, through obstore.

A write that has returned is durable. A missing file raises `FileNotFoundError`, and every other
failure `StorageError`.
"""

import io
import os
import re
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import obstore
import pyarrow as pa
from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import LocalStore, ObjectStore, from_url

from headrace.errors import InvalidUsage, StorageError
from headrace.parallel import map_in_threads

Location = str | os.PathLike[str]
Bytes = bytes | memoryview

STAGING = "_headrace/staging"
_URL = re.compile(r"[a-z][a-z0-9+]*://", re.IGNORECASE)
# obstore refuses control characters and names that are not UTF-8, and keeps `#1` for its uploads.
_UNADDRESSABLE = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]|#\d+$")


@dataclass(frozen=True, slots=True)
class Entry:
    path: str
    size: int
    modified_ns: int
    etag: str | None = None


def is_addressable(path: str) -> bool:
    return not _UNADDRESSABLE.search(path)


def resolve(location: Location) -> str:
    """Return the one spelling of a location: an absolute path, or a URL."""
    if not isinstance(location, str | os.PathLike):
        raise InvalidUsage(f"A location must be a path or a URL, not {location!r}.")
    text = os.fspath(location)
    if not text or not is_addressable(text + "/"):
        raise InvalidUsage(f"{text!r} is not a usable path; give one without control characters.")
    if not _URL.match(text):
        return os.path.realpath(os.path.expanduser(text))
    url = urlsplit(text)
    if url.scheme == "file":
        return os.path.realpath(unquote(url.path))
    if url.password or url.query:
        raise InvalidUsage("Put credentials in the environment or storage_options, not in the URL.")
    return text.rstrip("/")


class Storage:
    """Files under one root, named by relative paths with forward slashes."""

    def __init__(self, location: Location, options: Mapping[str, Any] | None = None) -> None:
        self.location = resolve(location)
        self._options = dict(options or {})
        self._root = None if _URL.match(self.location) else Path(self.location)
        self._durable_folders: set[Path] = set()

    @property
    def is_local(self) -> bool:
        return self._root is not None

    @cached_property
    def _store(self) -> ObjectStore:
        if self._root is None:
            return from_url(self.location, **self._options)
        self._root.stat()
        return LocalStore(self._root)

    def read(self, path: str) -> bytes:
        return self.read_tagged(path)[0]

    def read_tagged(self, path: str) -> tuple[bytes, str | None]:
        """Return a file's content and its ETag."""
        with self._translating("read", path):
            reply = obstore.get(self._store, path)
            etag = reply.meta["e_tag"]
            return bytes(reply.bytes()), etag

    def read_range(self, path: str, start: int, length: int) -> pa.Buffer:
        """Return up to `length` bytes, from a `start` that lies inside the file."""
        if length <= 0:
            return pa.py_buffer(b"")
        with self._translating("read", path):
            return pa.py_buffer(obstore.get_range(self._store, path, start=start, length=length))

    def open(self, path: str, size: int) -> pa.NativeFile:
        """Return a seekable file that fetches only the ranges that are read."""
        if size <= 1 << 20:
            return pa.BufferReader(self.read_range(path, 0, size))
        return pa.PythonFile(_RangeReader(self, path, size), mode="r")

    def etag(self, path: str) -> str | None:
        """Return what identifies a file's present content, or None if there is no such file."""
        with suppress(FileNotFoundError), self._translating("read", path):
            return obstore.head(self._store, path)["e_tag"] or ""
        return None

    def stat(self, path: str) -> Entry:
        with self._translating("read", path):
            if self._root is None:
                return _remote_entry(obstore.head(self._store, path))
            try:
                status = os.stat(f"{self.location}/{path}")
            except NotADirectoryError as error:
                raise FileNotFoundError(str(error)) from error
            return _local_entry(path, status)

    def last_touched(self, entry: Entry) -> float:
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

    def write(self, path: str, content: Bytes) -> None:
        """Write a file under a name that nothing refers to yet."""
        with self._translating("write", path):
            self._put(path, content)
            self._sync_folders(path)

    def create(self, path: str, content: Bytes) -> str | None:
        """Write a file unless it exists, atomically. Return its ETag, or None if it existed."""
        with suppress(AlreadyExistsError), self._translating("write", path):
            return self._publish(path, content, overwrite=False)
        return None

    def replace(self, path: str, content: Bytes) -> None:
        """Write a file atomically, over any that is there."""
        with self._translating("write", path):
            self._publish(path, content, overwrite=True)

    def make_durable(self, path: str) -> None:
        """Finish a `create` that failed after its file had appeared."""
        with self._translating("write", path):
            self._sync_folders(path)

    def move(self, path: str, to: str) -> None:
        with self._translating("move", path):
            obstore.rename(self._store, path, to, overwrite=True)

    def delete(self, paths: Sequence[str]) -> None:
        def delete_one(path: str) -> None:
            with suppress(FileNotFoundError), self._translating("delete", path):
                if self._root is None or is_addressable(path):
                    obstore.delete(self._store, path)
                else:  # One of obstore's own unfinished files, left by a crash.
                    (self._root / path).unlink()

        map_in_threads(delete_one, paths)

    def names(self, folder: str = "") -> list[str]:
        """Return the sorted names directly inside a folder; none if there is no such folder."""
        with suppress(FileNotFoundError), self._translating("list", folder):
            if self._root is not None:
                return sorted(os.listdir(self._root / folder))
            found = obstore.list_with_delimiter(self._store, folder or None)
            paths = [*found["common_prefixes"], *(item["path"] for item in found["objects"])]
            return sorted(path.rpartition("/")[2] for path in paths)
        return []

    def walk(self, skip: Callable[[str], bool], *, follow_links: bool) -> list[Entry]:
        """Return every file, but for those whose own name or whose folder's name is skipped."""
        with self._translating("list", ""):
            if self._root is not None:
                # obstore fails a whole listing on one odd name, and takes a missing root as empty.
                return list(_walk_folder(self.location, "", skip, frozenset(), follow_links))
            entries = (_remote_entry(item) for page in obstore.list(self._store) for item in page)
            return [entry for entry in entries if not any(map(skip, entry.path.split("/")))]

    def _put(self, path: str, content: Bytes) -> str:
        if self._root is not None and not self._durable_folders:
            self._make_root(self._root)
        etag = obstore.put(self._store, path, content, use_multipart=False)["e_tag"]
        if self._root is not None:
            _fsync(self._root / path)  # obstore never does.
        return etag or ""

    def _publish(self, path: str, content: Bytes, *, overwrite: bool) -> str:
        if self._root is None:
            mode: Any = "overwrite" if overwrite else "create"
            reply = obstore.put(self._store, path, content, mode=mode, use_multipart=False)
            return reply["e_tag"] or ""
        # The content reaches the disk before its name does, or a power cut could leave it empty.
        staged = f"{STAGING}/{uuid.uuid4().hex}"
        try:
            etag = self._put(staged, content)
            obstore.rename(self._store, staged, path, overwrite=overwrite)
        except BaseException:
            with suppress(OSError):
                (self._root / staged).unlink()
            raise
        self._sync_folders(path)
        return etag

    def _make_root(self, root: Path) -> None:
        missing = [folder for folder in (root, *root.parents) if not folder.exists()]
        root.mkdir(parents=True, exist_ok=True)
        for folder in missing:
            _fsync(folder.parent)
        self._durable_folders.add(root)

    def _sync_folders(self, path: str) -> None:
        """Make a file's name durable, and the names of the folders that may be new with it."""
        if self._root is None:
            return
        folder = (self._root / path).parent
        _fsync(folder)
        fresh = []
        while folder != self._root and folder not in self._durable_folders:
            _fsync(folder.parent)
            fresh.append(folder)
            folder = folder.parent
        self._durable_folders.update(fresh)

    @contextmanager
    def _translating(self, verb: str, path: str) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, AlreadyExistsError):
            raise
        except (BaseError, OSError) as error:
            # obstore appends a dump of its own structures to the first line.
            cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
            where = getattr(error, "filename", None) or f"{self.location}/{path}".rstrip("/")
            raise StorageError(f"Cannot {verb} {where}: {cause}.") from error


class _RangeReader(io.RawIOBase):
    def __init__(self, storage: Storage, path: str, size: int) -> None:
        self._storage, self._path, self._size, self._position = storage, path, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read_buffer(self, size: int) -> pa.Buffer:
        length = min(size, self._size - self._position)
        content = self._storage.read_range(self._path, self._position, length)
        self._position += len(content)
        return content

    def read(self, size: int = -1) -> bytes:
        return bytes(self.read_buffer(self._size if size < 0 else size))


def _local_entry(path: str, status: os.stat_result) -> Entry:
    # A file can be dated 1601 or 2300, which 64 bits of nanoseconds do not reach.
    return Entry(path, status.st_size, max(-(2**63), min(status.st_mtime_ns, 2**63 - 2)))


def _remote_entry(item: Mapping[str, Any]) -> Entry:
    # A listing may give milliseconds where a HEAD request gives only seconds.
    modified_ns = int(item["last_modified"].timestamp()) * 10**9
    return Entry(item["path"], item["size"], modified_ns, item["e_tag"])


def _walk_folder(
    folder: str, prefix: str, skip: Callable[[str], bool], ancestors: frozenset[str], links: bool
) -> Iterator[Entry]:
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
                yield _local_entry(prefix + child.name, child.stat())


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
