"""Storage under a prefix of S3, GCS or Azure, through obstore."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cached_property, partial
from typing import Any

import obstore
import pyarrow as pa
from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import ObjectStore, from_url

from headrace.delta.backend import Bytes, Entry
from headrace.errors import InvalidUsage, UnsupportedTable
from headrace.options import duration, parse_argument

PROBE = "_headrace/conditional-put"

# Throttling, server errors and timeouts are retried for this long, which fits within a task.
_RETRIES = {
    "max_retries": 10,
    "retry_timeout": timedelta(seconds=20),
    "backoff": {"max_backoff": timedelta(seconds=4)},
}
_OF_THE_CLIENT = {
    "allow_http",
    "allow_invalid_certificates",
    "connect_timeout",
    "timeout",
    "proxy_url",
}
# deltalake's users have these, and they make no difference here.
_NEEDLESS = {"s3_allow_unsafe_rename", "s3_locking_provider", "conditional_put"}
_ENDPOINT_SETTING = re.compile(r"(^|^aws_|^azure_storage_)endpoint(_url(_s3)?)?$", re.IGNORECASE)
_HEADER_SETTING = re.compile(r"(access_key_id|session_token|^(aws_)?token|region)$", re.IGNORECASE)
_ENDPOINT = re.compile(r"https?://[^\s@]+")


class ObjectPrefix:
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._url, self._options = url, options
        self._is_probed = False

    @cached_property
    def _store(self) -> ObjectStore:
        options = {"retry_config": _RETRIES, **self._options}
        client: Any = dict(options.pop("client_options", None) or {})
        for name in list(options):
            if (plain := name.lower().removeprefix("aws_")) in _OF_THE_CLIENT:
                client[plain] = options.pop(name)
            elif plain in _NEEDLESS:
                del options[name]
        settings = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
        settings |= {name: value for name, value in options.items() if isinstance(value, str)}
        # obstore panics on these, instead of raising an error.
        for name, value in settings.items():
            is_endpoint = bool(_ENDPOINT_SETTING.search(name))
            if is_endpoint and not _ENDPOINT.fullmatch(value):
                raise InvalidUsage(f"{name} must look like https://HOST:PORT, with no login in it.")
            if _HEADER_SETTING.search(name) and re.search(r"\s", value):
                raise InvalidUsage(f"{name} has a space or a line break in it; take that out.")
            if is_endpoint and value.startswith("http://"):
                client.setdefault("allow_http", True)
        for name in client.keys() & {"timeout", "connect_timeout"}:
            client[name] = timedelta(seconds=parse_argument(name, client[name], duration))
        try:
            store: ObjectStore = from_url(self._url, client_options=client or None, **options)
        except (BaseError, ValueError, TypeError) as error:
            cause = str(error).partition("\n")[0]
            raise InvalidUsage(
                f"Cannot use {self._url}: {cause}; check the URL and storage_options."
            ) from None
        return store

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
        with _as_os_errors():
            return obstore.head(self._store, path)["e_tag"] or ""

    def stat(self, path: str) -> Entry:
        with _as_os_errors():
            return _entry(obstore.head(self._store, path))

    def begin_write(self, path: str, content: Bytes, *, is_exclusive: bool) -> Callable[[], str]:
        return partial(self.publish, path, content, overwrite=not is_exclusive)

    def publish(self, path: str, content: Bytes, *, overwrite: bool) -> str:
        if not (overwrite or self._is_probed):
            self._check_conditional_puts()
        return self._put(path, content, "overwrite" if overwrite else "create")

    def _check_conditional_puts(self) -> None:
        """Some stores ignore the condition, so two writers would both win a version."""
        with suppress(FileExistsError):
            for _ in range(2):
                self._put(PROBE, b"", "create")
            self.delete([PROBE])
            raise UnsupportedTable(
                f"The store of {self._url} ignores conditional puts, so commits could overwrite "
                "each other; use one that honours If-None-Match."
            )
        self._is_probed = True

    def _put(self, path: str, content: Bytes, mode: Any) -> str:
        """obstore repeats no conditional put that timed out. Callers know their own content."""

        def put() -> str:
            with _as_os_errors():
                reply = obstore.put(self._store, path, content, mode=mode, use_multipart=False)
            return reply["e_tag"] or ""

        if mode == "create":
            with suppress(TimeoutError):
                return put()
        return put()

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
            files = [entry for entry in entries if not any(map(skip, entry.path.split("/")))]
        # Consoles stand for a folder with an empty object.
        folders = {"", *(entry.path.rpartition("/")[0] for entry in files)}
        return [entry for entry in files if entry.size or entry.path not in folders]


@contextmanager
def _as_os_errors() -> Iterator[None]:
    try:
        yield
    except AlreadyExistsError as error:
        raise FileExistsError(str(error)) from error
    except BaseError as error:
        # obstore appends a dump of its own structures to the first line.
        cause, code = str(error).partition("\n")[0], re.search(r"<Code>(\w+)</Code>", str(error))
        raise (TimeoutError if "TimedOut" in str(error) else OSError)(
            cause.partition("<?xml")[0].rstrip(": ") + (f" ({code[1]})" if code else "")
        ) from error


def _entry(item: Mapping[str, Any]) -> Entry:
    # A listing may give milliseconds where a HEAD request gives only seconds.
    modified_ns = int(item["last_modified"].timestamp()) * 10**9
    return Entry(item["path"], item["size"], modified_ns, (item["e_tag"] or "").strip('"'))
