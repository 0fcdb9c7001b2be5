"""The positions of named subscriptions, a file each in the table. Vacuum spares what they need."""

import re
import zlib
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from headrace.delta.log.listing import commit_path
from headrace.errors import InvalidUsage
from headrace.storage.storage import Storage
from headrace.stored import Members
from headrace.table.core.documents import STATE_ROOT, document, encode_document
from headrace.table.core.view import TableView

FOLDER = f"{STATE_ROOT}/subscriptions"
WAY_BACK = "drop that subscription, and start it again from a snapshot"
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}")
_POSITION_MEMBERS = Members("version", "is_snapshot", "has_schema", "keys_done")
_STATUS_MEMBERS = "quota_bytes", "quota_used_bytes", "window_seconds"
_MEMBERS = Members("position", "reached", *_STATUS_MEMBERS, "last_read")


class FeedPosition(NamedTuple):
    """What comes next: a version's changes, or its whole content, from some key on."""

    version: int
    is_snapshot: bool = False
    has_schema: bool = False  # Whether its schema, if that is to be told, has been.
    keys_done: int = 0

    @property
    def base_version(self) -> int:
        """The oldest version whose files are needed."""
        return self.version if self.is_snapshot else self.version - 1


@dataclass(frozen=True, kw_only=True)
class Subscribed:
    """What a table stores about a named subscription."""

    position: FeedPosition
    # No later version has been delivered. None while it runs, and so after a crash.
    reached: int | None = None
    quota_bytes: int = 0
    quota_used_bytes: int = 0
    window_seconds: float = 0.0
    last_read: tuple[int, int] | None = None  # A commit's version and `commit_digest`.

    def is_ahead_of(self, view: TableView) -> bool:
        """Say whether it has read commits that the table, having been restored, no longer has."""
        version, digest = self.last_read or (self.position.base_version, None)
        with suppress(FileNotFoundError):
            found = commit_digest(view.storage.read(commit_path(version)))
            return digest not in (None, found)
        view.catch_up()
        return version > view.snapshot.version


def commit_digest(content: bytes) -> int:
    return zlib.crc32(content)


def check_name(name: object) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise InvalidUsage(
            f"A subscription's name must be letters, digits and _-. only, not {name!r}."
        )


def read_subscription(storage: Storage, name: str) -> Subscribed | None:
    subject = f"{storage.location}/{_path(name)}"
    with suppress(FileNotFoundError), document(storage, _path(name), WAY_BACK) as stored:
        stored["position"] = FeedPosition(**_POSITION_MEMBERS.load(stored["position"], subject))
        stored["last_read"] = tuple(stored.get("last_read") or ()) or None
        return Subscribed(**_MEMBERS.load(stored, subject))
    return None


def read_subscriptions(storage: Storage) -> dict[str, Subscribed]:
    names = (name.removesuffix(".json") for name in storage.names(FOLDER))
    found = ((name, read_subscription(storage, name)) for name in names if _NAME.fullmatch(name))
    return {name: subscribed for name, subscribed in found if subscribed is not None}


def read_durable_subscriptions(storage: Storage) -> dict[str, Subscribed]:
    """For whoever deletes what they have passed: a power cut cannot take these positions back."""
    if stored := read_subscriptions(storage):
        storage.make_found_durable(_path(min(stored)))
    return stored


def write_subscription(storage: Storage, name: str, subscribed: Subscribed) -> None:
    fields = _MEMBERS.dump(subscribed) | {"position": _POSITION_MEMBERS.dump(subscribed.position)}
    storage.replace(_path(name), encode_document(fields))


def has_subscriptions(storage: Storage) -> bool:
    return bool(storage.names(FOLDER))


def is_subscribed(storage: Storage, name: str) -> bool:
    return storage.etag(_path(name)) is not None


def delete_subscription(storage: Storage, name: str) -> bool:
    """Return whether there was one."""
    existed = is_subscribed(storage, name)
    storage.delete([_path(name)])
    return existed


def subscription_status(view: TableView) -> list[dict[str, Any]]:
    """Lag is worked out here, so that it is right for a subscriber that has died."""
    status = []
    for name, found in read_subscriptions(view.storage).items():
        behind = max(0, view.snapshot.version + 1 - found.position.version)
        seconds = None if behind else 0.0
        with suppress(FileNotFoundError):
            if behind:
                committed = view.storage.stat(commit_path(found.position.version)).modified_ns / 1e9
                seconds = round(max(0.0, view.clock() - committed), 3)
        own = {
            name: value for name, value in _MEMBERS.dump(found).items() if name in _STATUS_MEMBERS
        }
        own["is_ahead"] = found.is_ahead_of(view)
        status.append({"name": name, "lag_versions": behind, "lag_seconds": seconds, **own})
    return status


def _path(name: str) -> str:
    return f"{FOLDER}/{name}.json"
