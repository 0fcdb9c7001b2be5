"""Storage under a prefix of S3, GCS or Azure, through obstore."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any

import obstore
import pyarrow as pa
from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import ObjectStore, from_url

from headrace.delta.backend import Bytes, Entry


class ObjectPrefix:
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._url, self._options = url, options

    @cached_property
    def _store(self) -> ObjectStore:
        return from_url(self._url, **self._options)

    def read_tagged(self, path: str) -> tuple[bytes, str]:
        with _as_os_errors():
            reply = obstore.get(self._store, path)
            etag = reply.meta["e_tag"] or ""
            return bytes(reply.bytes()), etag

    def read_range(self, path: str, start: int, length: int) -> pa.Buffer:
        with _as_os_errors():
            return pa.py_buffer(obstore.get_range(self._store, path, start=start, length=length))

    def open(self, path: str) -> None:
        return None

    def etag(self, path: str) -> str:
        return self.stat(path).etag or ""

    def stat(self, path: str) -> Entry:
        with _as_os_errors():
            return _entry(obstore.head(self._store, path))

    def begin_write(self, path: str, content: Bytes, *, is_exclusive: bool) -> Callable[[], str]:
        return partial(self.publish, path, content, overwrite=not is_exclusive)

    def publish(self, path: str, content: Bytes, *, overwrite: bool) -> str:
        mode: Any = "overwrite" if overwrite else "create"
        with _as_os_errors():
            reply = obstore.put(self._store, path, content, mode=mode, use_multipart=False)
        return reply["e_tag"] or ""

    def sync_folder(self, folder: str) -> None:
        """An object store has no folders."""

    def move(self, path: str, to: str) -> None:
        with _as_os_errors():
            obstore.rename(self._store, path, to, overwrite=True)

    def delete(self, paths: list[str]) -> None:
        with suppress(FileNotFoundError), _as_os_errors():
            obstore.delete(self._store, paths)

    def names(self, folder: str) -> list[str]:
        with _as_os_errors():
            found = obstore.list_with_delimiter(self._store, folder or None)
        paths = [*found["common_prefixes"], *(item["path"] for item in found["objects"])]
        return [path.rpartition("/")[2] for path in paths]

    def walk(self, skip: Callable[[str], bool], *, follow_links: bool) -> list[Entry]:
        with _as_os_errors():
            entries = (_entry(item) for page in obstore.list(self._store) for item in page)
            return [entry for entry in entries if not any(map(skip, entry.path.split("/")))]


@contextmanager
def _as_os_errors() -> Iterator[None]:
    try:
        yield
    except AlreadyExistsError as error:
        raise FileExistsError(str(error)) from error
    except BaseError as error:
        # obstore appends a dump of its own structures to the first line.
        raise OSError(str(error).partition("\n")[0]) from error


def _entry(item: Mapping[str, Any]) -> Entry:
    # A listing may give milliseconds where a HEAD request gives only seconds.
    modified_ns = int(item["last_modified"].timestamp()) * 10**9
    return Entry(item["path"], item["size"], modified_ns, item["e_tag"])
