"""Where a table's groups leave handoffs for each other, and take turns to read and to commit.

The handoffs are files in the table's storage, and Redis lists them. They only save work, so one
that cannot be stored or read stops no write.
"""

import json
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, cast

import xxhash
from redis import Redis, RedisError

from headrace.backoff import Backoff
from headrace.cluster.core import names
from headrace.cluster.core.leases import Lease
from headrace.cluster.core.routing import Routing
from headrace.errors import StorageError
from headrace.storage.local_folder import STAGING
from headrace.table.core.state import Position
from headrace.table.core.view import TableView
from headrace.table.write.sharing.handoff import FORMAT, Handoff

_WAITING_MAX = 8  # A group that falls further behind reads the source itself.
_LISTED_SECONDS = 600  # Vacuum deletes a file that nobody has taken.
_LEASE_SECONDS = 5
_COMMIT_WAIT_SECONDS_MAX = 2
_COMMIT_BACKOFF = Backoff(first_seconds=0.002, seconds_max=0.02, growth=1.5, jitter=0.5)


class Member(NamedTuple):
    """A group's worker, with the routing of a table that it shares with others."""

    group: int
    holder: str
    routing: Routing


class RedisExchange:
    """One group's `Exchange` for one source of a table, under one routing."""

    def __init__(
        self,
        redis: Redis,
        view: TableView,
        source: str,
        member: Member,
        wake: Callable[[int], None],
    ) -> None:
        (group, holder, routing), table_id = member, view.definition.id
        self._redis, self._storage, self._wake = redis, view.storage, wake
        self._subject = f"{table_id}:{source}"
        self._reader = Lease(redis, names.reader_key(self._subject), holder, _LEASE_SECONDS)
        self._committer = Lease(redis, names.committer_key(table_id), holder, _LEASE_SECONDS)
        self._is_reading = False
        shards = defaultdict[int, list[int]](list)
        for shard, owner in enumerate(routing.owners):
            shards[owner].extend(view.definition.sharding.stripes_in(shard))
        self._groups = {frozenset(own): owner for owner, own in shards.items() if owner != group}
        self.others = list(self._groups)

    def begin_reading(self) -> bool:
        self._is_reading = self._reader.hold()
        return self._is_reading

    def end_reading(self) -> None:
        if self._is_reading:
            self._is_reading = False
            with suppress(RedisError):
                self._reader.release()

    def wake_others(self) -> None:
        for group in self._groups.values():
            self._wake(group)

    def give(self, shards: frozenset[int], rank: Position, handoff: Handoff) -> None:
        key, path = self._key(shards), f"{STAGING}/{uuid.uuid4().hex}"
        # Text that is not valid Unicode, as in a file's name, cannot be encoded.
        with suppress(StorageError, UnicodeEncodeError):
            if self._redis.hlen(key) < _WAITING_MAX:
                content = handoff.encode(compresses=not self._storage.is_local)
                self._storage.write_scratch(path, content)
                entry = json.dumps([rank, xxhash.xxh3_64_hexdigest(content)])
                with self._redis.pipeline() as pipeline:
                    pipeline.hset(key, path, entry)
                    pipeline.expire(key, _LISTED_SECONDS)
                    pipeline.execute()
                self._wake(self._groups[shards])

    def ranks(self, shards: frozenset[int], start: Position) -> Collection[Position]:
        waiting = self._waiting(shards)
        if passed := [path for path, (rank, _) in waiting.items() if rank < start]:
            with suppress(StorageError):
                self._storage.delete(passed)
            self._redis.hdel(self._key(shards), *passed)
        return {rank for rank, _ in waiting.values() if rank >= start}

    def take(self, shards: frozenset[int], rank: Position) -> Handoff | None:
        for path, (found, checksum) in self._waiting(shards).items():
            with suppress(FileNotFoundError, StorageError):
                content = self._storage.read(path) if found == rank else None
                if content and xxhash.xxh3_64_hexdigest(content) == checksum:
                    return Handoff.decode(content)
        return None

    @contextmanager
    def committing(self) -> Iterator[None]:
        deadline, tries = time.monotonic() + _COMMIT_WAIT_SECONDS_MAX, 0
        with suppress(RedisError):
            while not self._committer.hold() and time.monotonic() < deadline:
                time.sleep(_COMMIT_BACKOFF.seconds(tries := tries + 1))
        try:
            yield
        finally:
            with suppress(RedisError):
                self._committer.release()

    def _waiting(self, shards: frozenset[int]) -> dict[str, tuple[Position, str]]:
        """Return each handoff's rank and checksum, by its path."""
        stored = cast(dict[str, str], self._redis.hgetall(self._key(shards)))
        entries = ((path, json.loads(entry)) for path, entry in stored.items())
        return {
            path: (tuple(rank), checksum)
            for path, (rank, checksum) in entries
            if path.rpartition("/")[0] == STAGING
        }

    def _key(self, shards: frozenset[int]) -> str:
        return names.handoffs_key(FORMAT, self._subject, ",".join(map(str, sorted(shards))))
