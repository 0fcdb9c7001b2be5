"""The tables that the cluster serves. Tasks carry a table's name, and find the rest here."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, cast

from redis import Redis

from headrace.cluster import names
from headrace.errors import InvalidUsage

# The command that registered a table renews it. That also mends a Redis that has lost its data.
LEASE_SECONDS = 15


@dataclass(frozen=True, kw_only=True)
class Registration:
    name: str
    location: str
    table_id: str
    landing: dict[str, str | None]  # Each folder, with its glob.
    format: str
    options: dict[str, Any] = field(default_factory=dict)  # So that workers notice a change.


@dataclass(frozen=True, kw_only=True)
class Failure:
    message: str
    is_transient: bool
    times: int
    task: str | None = None


class Registry:
    def __init__(self, redis: Redis) -> None:
        self._redis = redis

    def register(self, table: Registration) -> None:
        key, value = names.registration_key(table.name), json.dumps(asdict(table))
        held = self._redis.set(key, value, nx=True, get=True, ex=LEASE_SECONDS)
        other = Registration(**json.loads(cast(str, held))) if held else table
        if (other.location, other.landing.keys()) != (table.location, table.landing.keys()):
            raise InvalidUsage(
                f"This Redis already serves a table named {table.name!r}, at {other.location}, "
                f"from {', '.join(other.landing)}; stop that run, or use another Redis database."
            )
        if other.table_id != table.table_id:
            self._redis.delete(names.fills_key(table.name))
        self._redis.set(key, value, ex=LEASE_SECONDS)
        self._redis.expire(names.fills_key(table.name), LEASE_SECONDS)
        self._redis.sadd(names.TABLES, table.name)

    def unregister(self, name: str) -> None:
        self._redis.delete(
            names.registration_key(name), names.failures_key(name), names.fills_key(name)
        )
        self._redis.srem(names.TABLES, name)

    def find(self, name: str) -> Registration | None:
        value = cast(str | None, self._redis.get(names.registration_key(name)))
        return Registration(**json.loads(value)) if value else None

    def tables(self) -> list[Registration]:
        found = []
        for name in sorted(cast(set[str], self._redis.smembers(names.TABLES))):
            if table := self.find(name):
                found.append(table)
            else:
                self._redis.srem(names.TABLES, name)
        return found

    def failures(self, name: str) -> dict[str, Failure]:
        """Return the error of each task that failed when it last ran for a table."""
        stored = cast(dict[str, Any], self._redis.hgetall(names.failures_key(name)))
        return {task: Failure(**json.loads(failure)) for task, failure in stored.items()}

    def note_failure(self, name: str, task: str, message: str, *, is_transient: bool) -> Failure:
        earlier = self.failures(name).get(task)
        times = earlier.times + 1 if earlier else 1
        failure = Failure(message=message, is_transient=is_transient, times=times, task=task)
        with self._redis.pipeline() as pipeline:
            pipeline.hset(names.failures_key(name), task, json.dumps(asdict(failure)))
            pipeline.expire(names.failures_key(name), 10 * LEASE_SECONDS)
            pipeline.execute()
        return failure

    def count_unfinished(self, name: str, task: str) -> int:
        """Note that a task starts. Return how often it has started, and not ended, just before."""
        key = names.unfinished_key(task, name)
        with self._redis.pipeline() as pipeline:
            pipeline.incr(key)
            pipeline.expire(key, 10 * LEASE_SECONDS)
            return int(pipeline.execute()[0]) - 1

    def note_ended(self, name: str, task: str) -> None:
        self._redis.delete(names.unfinished_key(task, name))

    def note_success(self, name: str, task: str) -> None:
        self._redis.hdel(names.failures_key(name), task)
