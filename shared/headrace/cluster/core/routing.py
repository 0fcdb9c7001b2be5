"""The routing table: which group has each shard. The tables decide, and Redis mirrors them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, cast

from redis import Redis

from headrace.cluster.core import names
from headrace.cluster.core.records import load_members
from headrace.cluster.core.registry import Registration
from headrace.stored import Members

_ROUTING = Members("owners", "epochs", "sweeping")


@dataclass(frozen=True)
class Routing:
    """The group that owns each shard of a table, and the epoch in which it does."""

    owners: list[int]  # By shard.
    epochs: list[int]
    sweeping: int | None = None  # A shard whose writes wait until its new owner has caught up.

    @classmethod
    @lru_cache(maxsize=1024)  # Beat reads every table's again and again, and most are alike.
    def from_json(cls, stored: str | bytes | None) -> "Routing":
        if not stored:
            return cls([], [])
        return cls(**load_members(_ROUTING, json.loads(stored), "a table's routing"))

    def to_json(self) -> str:
        return json.dumps(_ROUTING.dump(self))

    @property
    def poller(self) -> int | None:
        """The group that lists the table's landing folders."""
        return self.owners[0] if self.owners else None

    def writable_by(self, group: int) -> list[int]:
        return [n for n, owner in enumerate(self.owners) if owner == group and n != self.sweeping]

    def is_ahead_of(self, other: "Routing") -> bool:
        return any(ours > theirs for ours, theirs in zip(self.epochs, other.epochs, strict=False))

    def merged_with(self, other: "Routing") -> "Routing":
        """Take the other's owners, except where this one's epoch is later."""
        if len(self.owners) != len(other.owners):
            return self if self.is_ahead_of(other) else other  # A reshard lies between them.
        later = [ours > theirs for ours, theirs in zip(self.epochs, other.epochs, strict=True)]
        return Routing(
            [(self if is_later else other).owners[n] for n, is_later in enumerate(later)],
            list(map(max, self.epochs, other.epochs)),
            self.sweeping,
        )


def read_routing(redis: Redis, table: str) -> Routing:
    """It has no shards if Redis does not know the table."""
    return Routing.from_json(cast(str | None, redis.get(names.routing_key(table))))


def read_routings(redis: Redis, tables: Sequence[Registration]) -> list[Routing]:
    keys = [names.routing_key(table.name) for table in tables]
    return list(map(Routing.from_json, cast(list[Any], redis.mget(keys)) if keys else []))


def follow_routing(redis: Redis, table: Registration, found: Routing, seen: Routing) -> None:
    """Store the table's routing. `seen` is what Redis held before the table was read.

    Redis only copies what is committed. So a later epoch in `seen` is from a history that a restore
    has undone, whereas one that has come since is news.
    """

    def followed(stored: Routing) -> Routing:
        if stored == seen and seen.is_ahead_of(found):
            return replace(found, sweeping=stored.sweeping)
        return stored.merged_with(found)

    def attempt(pipeline: Any) -> None:
        stored = read_routing(pipeline, table.name)
        pipeline.multi()
        pipeline.set(key, followed(stored).to_json(), ex=table.lease_seconds)

    key = names.routing_key(table.name)
    if followed(seen) != seen:
        redis.transaction(attempt, key)
