"""Storage under a prefix of S3, GCS or Azure, through obstore."""

import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cached_property, partial
from itertools import takewhile
from typing import Any

import obstore
import pyarrow as pa
from obstore.exceptions import AlreadyExistsError, BaseError, PermissionDeniedError
from obstore.store import ObjectStore, S3Store, from_url

from headrace.backoff import Backoff
from headrace.errors import InvalidUsage, UnsupportedTable, first_line
from headrace.forking import OBSTORE
from headrace.options import duration, parse_argument
from headrace.parallel import map_in_threads
from headrace.storage.backend import Bytes, FileEntry
from headrace.storage.s3_listing import list_keys

PROBE = "_headrace/conditional-put"

# Throttling, server errors and timeouts are retried for this long, which fits within a task.
_RETRY_SECONDS = 20
_BACKOFF = Backoff(first_seconds=0.1, seconds_max=4, jitter=0.5)
_RETRIES = {
    "max_retries": 10,
    "retry_timeout": timedelta(seconds=_RETRY_SECONDS),
    "backoff": {"max_backoff": timedelta(seconds=_BACKOFF.seconds_max)},
}
_TIMEOUT = timedelta(seconds=30)
_UPLOAD_BYTES_A_TIMEOUT = 256 << 10
_PART_BYTES = 8 << 20
_PARTS_AT_ONCE = 4
_OF_THE_CLIENT = re.compile(
    r"allow_http|allow_invalid_certificates|(connect_|read_)?timeout|(proxy|pool|http[12])_\w+"
    r"|default_content_type|randomize_addresses|user_agent"
)
_VARIABLE_PREFIXES = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_", "ab": "AZURE_", "ad": "AZURE_"}
# deltalake's users have these, and they make no difference here.
_NEEDLESS = {"s3_allow_unsafe_rename", "s3_locking_provider", "conditional_put"}
_ENDPOINT_SETTING = re.compile(r"(^|^aws_|^azure_storage_)endpoint(_url(_s3)?)?$", re.IGNORECASE)
_HEADER_SETTING = re.compile(r"(access_key_id|session_token|^(aws_)?token|region)$", re.IGNORECASE)
# By what the store's refusal says.
_FIXES = {"403 Forbidden": "check the credentials, and their rights"}
_FIXES |= {"NoSuchBucket": "check the bucket's name, or create it"}
_ENDPOINT = re.compile(r"https?://[^\s@]+")


class ObjectPrefix:
    """The backend for the objects under one prefix of a bucket."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._url, self._options = url, options
        self._is_probed = False
        self._stores: dict[int, ObjectStore] = {}
        self._empty_objects: dict[FileEntry, bool] = {}  # Whether each is a file.

    @property
    def _store(self) -> ObjectStore:
        return self._store_for_sending(0)

    def _store_for_sending(self, size: int) -> ObjectStore:
        """Each byte that arrives restarts obstore's timeout, but none that is sent does.

        So an upload has more time for more bytes. Linux cuts off one that stalls for 30 seconds.
        """
        OBSTORE.check()
        timeouts = 1 << (max(size - 1, 0) // _UPLOAD_BYTES_A_TIMEOUT).bit_length()
        if timeouts not in self._stores:
            options, client = self._settings
            patient: Any = client | {"read_timeout": client["read_timeout"] * timeouts}
            try:
                self._stores[timeouts] = from_url(self._url, client_options=patient, **options)
            except (BaseError, ValueError, TypeError) as error:
                cause = first_line(error)
                raise InvalidUsage(
                    f"Cannot use {self._url}: {cause}; check the URL and storage_options."
                ) from None
        return self._stores[timeouts]

    @cached_property
    def _settings(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the store's options and its HTTP client's."""
        options = {"retry_config": _RETRIES, **self._options}
        # Once it is given any option for its client, obstore takes none from the environment.
        prefix = _VARIABLE_PREFIXES.get(self._url[:2], "AWS_")
        client: dict[str, Any] = {
            plain: value
            for name, value in os.environ.items()
            if name.startswith(prefix)
            and _OF_THE_CLIENT.fullmatch(plain := name.removeprefix(prefix).lower())
        }
        client |= options.pop("client_options", None) or {}
        for name in list(options):
            if _OF_THE_CLIENT.fullmatch(plain := name.lower().removeprefix("aws_")):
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
        for name in client.keys() & {"timeout", "connect_timeout", "read_timeout"}:
            client[name] = timedelta(seconds=parse_argument(name, client[name], duration))
        # A request may be slow, but not silent. obstore cannot do without a limit on the whole.
        client.setdefault("read_timeout", client.get("timeout", _TIMEOUT))
        return options, client | {"timeout": timedelta(days=1)}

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

    def stat(self, path: str) -> FileEntry:
        with _as_os_errors():
            return _entry(obstore.head(self._store, path))

    def begin_write(self, path: str, content: Bytes, *, is_exclusive: bool) -> Callable[[], str]:
        return partial(self.publish, path, content, overwrite=not is_exclusive)

    def publish(self, path: str, content: Bytes, *, overwrite: bool) -> str:
        if not (overwrite or self._is_probed):
            self._check_conditional_puts()
        return self._put(path, content) if overwrite else self._create(path, content)

    def _check_conditional_puts(self) -> None:
        """Some stores ignore the condition, so two writers would both win a version."""
        with suppress(FileExistsError):
            for _ in range(2):
                self._create(PROBE, b"")
            self.delete([PROBE])
            raise UnsupportedTable(
                f"The store of {self._url} ignores conditional puts, so commits could overwrite "
                "each other; use one that honours If-None-Match."
            )
        self._is_probed = True

    def _put(self, path: str, content: Bytes) -> str:
        """A large file goes in parts, which obstore retries singly, and aborts if one fails."""
        store = self._store_for_sending(min(len(content), _PART_BYTES * _PARTS_AT_ONCE))
        with _as_os_errors():
            reply = obstore.put(
                store, path, content, chunk_size=_PART_BYTES, max_concurrency=_PARTS_AT_ONCE
            )
        return reply["e_tag"] or ""

    def _create(self, path: str, content: Bytes) -> str:
        """obstore repeats no conditional put that timed out, or that met another in flight.

        Callers know their own content, so they can tell when a repeat finds the first attempt's.
        """
        store = self._store_for_sending(len(content))
        deadline, conflicts, has_timed_out = time.monotonic() + _RETRY_SECONDS, 0, False
        while True:
            try:
                with _as_os_errors():
                    reply = obstore.put(store, path, content, mode="create", use_multipart=False)
            except TimeoutError:
                if has_timed_out:
                    raise
                deadline, has_timed_out = time.monotonic() + _RETRY_SECONDS, True
            except _Conflict:
                if time.monotonic() > deadline:
                    raise
                conflicts += 1
                time.sleep(_BACKOFF.seconds(conflicts))
            else:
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

    def walk(self, skip: Callable[[str], bool], *, follow_links: bool) -> list[FileEntry]:
        entries = [entry for entry in self._list() if not any(map(skip, entry.path.split("/")))]
        # Consoles stand for a folder with an empty object, which obstore lists without its slash.
        folders = {"", *(entry.path.rpartition("/")[0] for entry in entries)}
        empty = [entry for entry in entries if not (entry.size or entry.path in folders)]
        known = self._empty_objects
        unknown = [entry for entry in empty if entry not in known]
        known = known | dict(zip(unknown, map_in_threads(self._is_file, unknown, 16), strict=True))
        self._empty_objects = {entry: known[entry] for entry in empty}
        return [entry for entry in entries if entry.size or known.get(entry)]

    def is_listed(self, entry: FileEntry) -> bool:
        # Keys come in order, so one page is enough. This one's may end in a slash.
        nearby = self._list(after=entry.path[:-1].rstrip("./"))
        return entry in takewhile(lambda found: found.path <= f"{entry.path}/", nearby)

    def _is_file(self, entry: FileEntry) -> bool:
        try:
            return self.stat(entry.path) == entry
        except (FileNotFoundError, PermissionError, ValueError):  # The last is for an odd name.
            return False

    def _list(self, after: str = "") -> Iterator[FileEntry]:
        listed = set()
        try:
            with _as_os_errors():
                for page in obstore.list(self._store, offset=after or None):
                    listed.update(entries := [_entry(item) for item in page])
                    yield from entries
        except _OddKey as odd:
            if not isinstance(store := self._store, S3Store):
                raise
            prefix = f"{store.prefix}/" if store.prefix else ""
            try:
                items = list_keys(partial(_sign_query, store), prefix, after, self._settings[1])
                yield from (entry for entry in map(_entry, items) if entry not in listed)
            except OSError as error:
                raise OSError(f"{odd} (listing around it failed: {error})") from error


class _Conflict(OSError):
    """Another request for the same key is in flight, and this one did nothing."""


class _OddKey(OSError):
    """A listing holds a key that obstore cannot represent."""


def _sign_query(store: S3Store, query: str) -> str:
    """obstore signs only URLs of objects, so the query goes in as part of an endpoint."""
    lifetime = timedelta(minutes=5)
    with _as_os_errors():
        of_object = obstore.sign(store, "GET", "x", lifetime).partition("?")[0]
        bucket = of_object.rsplit("/", len(f"{store.prefix or ''}/x".strip("/").split("/")))[0]
        endpoints = dict.fromkeys(["endpoint", "aws_endpoint_url_s3"], f"{bucket}?{query}#")
        config: Any = {**store.config, **endpoints, "virtual_hosted_style_request": True}
        signer = S3Store(
            config=config,
            client_options=store.client_options,
            credential_provider=store.credential_provider,
        )
        return obstore.sign(signer, "GET", "x", lifetime)


@contextmanager
def _as_os_errors() -> Iterator[None]:
    try:
        yield
    except BaseError as error:
        # obstore appends a dump of its own structures to the first line.
        text = str(error)
        cause, code = text.partition("\n")[0], re.search(r"<Code>(\w+)</Code>", text)
        cause = cause.partition("<?xml")[0].rstrip(": ") + (f" ({code[1]})" if code else "")
        if code and code[1] in ("ConditionalRequestConflict", "OperationAborted"):
            raise _Conflict(f"another request for it is still in flight ({code[1]})") from error
        cause += "".join(f"; {fix}" for sign, fix in _FIXES.items() if sign in cause)
        if isinstance(error, AlreadyExistsError):
            raise FileExistsError(text) from error
        if isinstance(error, PermissionDeniedError):
            raise PermissionError(cause) from error
        if odd := re.search(r'(?:EmptySegment|BadSegment) \{\s*path: (".*")', text):
            raise _OddKey(
                f"the key {odd[1]} has a name that cannot be opened; rename it"
            ) from error
        raise (TimeoutError if "TimedOut" in text else OSError)(cause) from error


def _entry(item: Mapping[str, Any]) -> FileEntry:
    # A listing may give milliseconds where a HEAD request gives only seconds.
    modified_ns = int(item["last_modified"].timestamp()) * 10**9
    return FileEntry(item["path"], item["size"], modified_ns, (item["e_tag"] or "").strip('"'))
