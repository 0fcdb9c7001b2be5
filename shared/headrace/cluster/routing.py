"""The routing table: which group has each shard. The tables decide, and Redis is their echo."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, cast

from redis import Redis

from headrace.cluster import names
from headrace.cluster.registry import Registration


@dataclass(frozen=True)
class Routing:
    owners: list[int]  # By shard.
    epochs: list[int]
    sweeping: int | None = None  # A shard whose writes wait until its new owner has caught up.

    @classmethod
    def from_json(cls, stored: str | bytes | None) -> "Routing":
        return cls(**json.loads(stored)) if stored else cls([], [])

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    def writable_by(self, group: int) -> list[int]:
        return [n for n, owner in enumerate(self.owners) if owner == group and n != self.sweeping]

    def merged_with(self, other: "Routing") -> "Routing":
        """Take the other's owners, except where this one's epoch is later."""
        if len(self.owners) != len(other.owners):
            return other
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


def raise_routing(redis: Redis, table: Registration, found: Routing) -> None:
    def attempt(pipeline: Any) -> None:
        stored = read_routing(pipeline, table.name)
        pipeline.multi()
        pipeline.set(key, stored.merged_with(found).to_json(), ex=table.lease_seconds)

    key, stored = names.routing_key(table.name), read_routing(redis, table.name)
    if stored.merged_with(found) != stored:
        redis.transaction(attempt, key)
