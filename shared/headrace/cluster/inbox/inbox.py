"""A table's inbox: the pushes that are accepted and not yet committed by every shard."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, takewhile
from typing import Any, Literal, NamedTuple, cast

from redis import Redis

from headrace.cluster.core import names
from headrace.cluster.core.records import decode_record, encode_record
from headrace.cluster.core.transport.connection import load_script
from headrace.errors import InboxFull, TableNotFound
from headrace.stored import Members

SOURCE = "inbox"  # Its name in a table's positions.
ENTRIES_AT_ONCE = 1000
_FIRST_LOOK_ENTRIES = 8  # A group that is ahead of the others has read these already.
_ENTRY_BYTES = 256  # What an entry costs besides its header and its rows.
_RECEIPT_SECONDS = 300  # After this, a receipt asks the table.
_ERAS_MAX = 32
_HEADER = Members("push", "key", "is_strict", "asks_after", "sync")


class EntryId(NamedTuple):
    """An entry's place in the stream. A new era begins when Redis may have lost entries."""

    era: int
    microseconds: int

    @classmethod
    def parse(cls, text: bytes) -> "EntryId":
        return cls(*map(int, text.split(b"-")))

    def __str__(self) -> str:
        return f"{self.era}-{self.microseconds}"


class PushHeader(NamedTuple):
    """What an inbox entry says of its push, apart from the rows."""

    push: str
    key: str | None = None  # The idempotency key.
    is_strict: bool = False
    # Set in an entry without rows, which asks what became of the push that had this id.
    asks_after: tuple[int, int] | None = None
    sync: Literal["guarded", "forced"] | None = None  # Set if the rows are the whole table.


class InboxEntry(NamedTuple):
    """A push in the inbox, with the bytes that it counts against the inbox's limit."""

    id: EntryId
    header: PushHeader
    cost: int


@dataclass(frozen=True)
class Bookmark:
    """How far a shard has read: its last entry in each of the latest eras, oldest first."""

    last: Mapping[int, int]

    @classmethod
    def from_position(cls, position: Sequence[int]) -> "Bookmark":
        return cls(dict(zip(position[0::2], position[1::2], strict=True)))

    def has_passed(self, entry: EntryId) -> bool:
        return entry.microseconds <= self.last.get(entry.era, -1)

    def position_after(self, entries: Sequence[InboxEntry]) -> tuple[int, ...]:
        last = {**self.last, **dict(entry.id for entry in entries)}
        return tuple(chain.from_iterable(list(last.items())[-_ERAS_MAX:]))


class Backlog(NamedTuple):
    """How much an inbox holds."""

    pushes: int
    size: int
    oldest: EntryId | None
    newest: EntryId | None


class Inbox:
    """A table's stream of pushes in Redis, with their rows and their posted outcomes."""

    def __init__(self, redis: Redis, table: str) -> None:
        """The connection must give bytes."""
        self._redis, self._table, self._keys = redis, table, names.inbox_keys(table)
        self._append, self._settle = load_script(redis, "append"), load_script(redis, "settle")

    def append(
        self, header: PushHeader, rows: bytes, location: str, bytes_max: int, size: int = 0
    ) -> EntryId:
        """Compressed rows count with `size`, which is what a worker must hold."""
        fields = _HEADER.dump(header)
        if header.sync is None:  # Earlier releases refuse this member, as they must for a sync.
            del fields["sync"]
        text = encode_record(fields)
        cost = len(text) + max(size, len(rows)) + _ENTRY_BYTES
        reply = self._append(
            [*self._keys, names.registration_key(self._table)],
            [text, rows, cost, bytes_max, secrets.randbits(32), location],
        )
        if reply == b"unknown":
            raise TableNotFound(f"The cluster has just stopped serving {self._table!r}.")
        if reply == b"full":
            raise InboxFull(
                f"The inbox of {self._table!r} is full, or Redis is, so the push was not accepted; "
                "send it again later, and see 'headrace status' for why the workers are behind."
            )
        return EntryId.parse(cast(bytes, reply))

    def after(self, bookmark: Bookmark) -> list[InboxEntry]:
        """Return the next entries of a shard."""
        start = "-"
        while first := self._range(start, "+", _FIRST_LOOK_ENTRIES):
            if not bookmark.has_passed(first[0].id):
                is_all = len(first) < _FIRST_LOOK_ENTRIES
                entries = first if is_all else self._range(str(first[0].id), "+", ENTRIES_AT_ONCE)
                return list(takewhile(lambda entry: not bookmark.has_passed(entry.id), entries))
            start = f"({first[0].id.era}-{bookmark.last[first[0].id.era]}"
        return []

    def passed_by_all(self, bookmarks: Sequence[Bookmark]) -> list[InboxEntry]:
        end = min(max(bookmark.last.items(), default=(0, 0)) for bookmark in bookmarks)
        entries = self._range("-", str(EntryId(*end)), ENTRIES_AT_ONCE)
        return [
            entry
            for entry in entries
            if all(bookmark.has_passed(entry.id) for bookmark in bookmarks)
        ]

    def rows_of(self, entries: Sequence[InboxEntry]) -> list[bytes | None]:
        ids = [str(entry.id) for entry in entries]
        return cast(list[bytes | None], self._redis.hmget(self._keys[1], ids))

    def settle(self, outcomes: Sequence[tuple[InboxEntry, str]]) -> None:
        receipts = [names.receipt_key(entry.header.push) for entry, _ in outcomes]
        each = ((str(entry.id), str(entry.cost), outcome) for entry, outcome in outcomes)
        self._settle([*self._keys, *receipts], [_RECEIPT_SECONDS, *chain.from_iterable(each)])

    def look_up(self, push: str, entry: EntryId) -> tuple[bytes | None, bool]:
        """Return a push's outcome if it is posted, and whether its entry is here, at one moment."""
        with self._redis.pipeline() as pipeline:
            pipeline.lindex(names.receipt_key(push), 0)
            pipeline.xrange(self._keys[0], str(entry), str(entry))
            outcome, found = pipeline.execute()
        return outcome, bool(found)

    def await_outcome(self, push: str, seconds: float) -> bytes | None:
        key = names.receipt_key(push)
        # Moving a list's one item onto the list itself waits for it, and leaves it for others.
        timeout: Any = max(seconds, 0.001)
        return cast(bytes | None, self._redis.blmove(key, key, timeout, "LEFT", "RIGHT"))

    def backlog(self) -> Backlog:
        with self._redis.pipeline() as pipeline:
            pipeline.xlen(self._keys[0])
            pipeline.hget(self._keys[2], "bytes")
            pipeline.xrange(self._keys[0], count=1)
            pipeline.xrevrange(self._keys[0], count=1)
            count, size, *ends = pipeline.execute()
        oldest, newest = (EntryId.parse(end[0][0]) if end else None for end in ends)
        return Backlog(count, int(size or 0), oldest, newest)

    def _range(self, start: str, end: str, count: int) -> list[InboxEntry]:
        found = cast(list[Any], self._redis.xrange(self._keys[0], start, end, count))
        return [
            InboxEntry(
                EntryId.parse(at),
                PushHeader(**decode_record(_HEADER, fields[b"header"], "a push")),
                int(fields[b"cost"]),
            )
            for at, fields in found
        ]
