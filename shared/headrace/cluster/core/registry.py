"""The tables that the cluster serves. Tasks carry a table's name, and find the rest here."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain
from typing import Any, cast

from redis import Redis

from headrace.cluster.core import names
from headrace.cluster.core.records import decode_record, encode_record, load_members
from headrace.cluster.core.transport.connection import load_script
from headrace.errors import InvalidUsage
from headrace.stored import Members

# Whoever registered a table does so again every second, which mends a Redis that has lost its data.
REGISTRATION_SECONDS = 15
_TRANSIENT_FAILURES_MAX = 5

# Given a location, and the id of the table that was there if that is known: whether it was the
# table in hand, and has moved.
HasLeft = Callable[[str, str | None], bool]

_REGISTRATION = Members(
    "name",
    "location",
    "table_id",
    "created_ns",
    "first_owners",
    "landing",
    "format",
    "options",
    "config",
    "topics",
)
_FAILURE = Members("message", "is_transient", "times", "task")


@dataclass(frozen=True, kw_only=True)
class Registration:
    """All that a worker or a producer needs to know to find a table by its name."""

    name: str
    location: str
    table_id: str
    created_ns: int = 0
    first_owners: list[int] = field(default_factory=lambda: [0])  # By shard, until it is written.
    landing: dict[str, str | None] = field(default_factory=dict)  # Each folder, with its glob.
    format: str = "auto"
    # For producers. Workers read them from the table, so a change does not make them reopen it.
    options: dict[str, Any] = field(default_factory=dict, compare=False)
    # The file that declares it. Such a table stays, and takes pushes, while its cluster is down.
    config: str | None = None
    topics: list[dict[str, Any]] = field(default_factory=list)  # The fields of each `Topic`.

    @property
    def order(self) -> tuple[int, str]:
        return self.created_ns, self.name

    @property
    def lease_seconds(self) -> int | None:
        return None if self.config else REGISTRATION_SECONDS

    @classmethod
    @lru_cache(maxsize=8192)  # Beat reads every table's several times a second.
    def from_json(cls, stored: str | bytes) -> "Registration":
        return cls(**decode_record(_REGISTRATION, stored, "a table's registration"))

    def to_json(self) -> str:
        stored = _REGISTRATION.dump(self)
        if not self.topics:  # A release that knows none refuses only a table that has some.
            del stored["topics"]
        return encode_record(stored)


@dataclass(frozen=True, kw_only=True)
class Failure:
    """Why a task for a table is failing, and how many times in a row it has failed."""

    message: str
    is_transient: bool
    times: int
    task: str | None = None

    @property
    def is_lasting(self) -> bool:
        """Whether a run that is to end should give up on it."""
        return not self.is_transient or self.times >= _TRANSIENT_FAILURES_MAX


class Registry:
    """The registrations of the cluster's tables, and their tasks' failures, in Redis."""

    def __init__(self, redis: Redis) -> None:
        self._redis = redis

    def claim_name(self, table: Registration, has_left: HasLeft) -> None:
        """Raise if another table has this one's name, or has left pushes under it."""
        other = self.find(table.name) or table
        is_same = (other.location, other.landing.keys()) == (table.location, table.landing.keys())
        is_redeclared = table.config and table.config == other.config
        if not (is_same or is_redeclared or has_left(other.location, other.table_id)):
            raise InvalidUsage(
                f"This Redis already serves a table named {table.name!r}, at {other.location}; "
                "stop that service, or use another Redis database."
            )
        self._note_id(other)
        stream, _, notes = names.inbox_keys(table.name)
        location = self._redis.xlen(stream) and self._redis.hget(notes, "location")
        if location and location != table.location:
            table_id = cast(str | None, self._redis.hget(notes, f"id at {location!s}"))
            if not has_left(str(location), table_id):
                raise InvalidUsage(
                    f"This Redis holds pushes for another table named {table.name!r}, at "
                    f"{location!s}; serve that table until they are committed, or use another "
                    "Redis database."
                )
            self._note_id(table)
            self._redis.hset(notes, "location", table.location)
        if other.table_id != table.table_id:
            self._redis.delete(*_derived_keys(table.name))

    def register(self, table: Registration) -> None:
        with self._redis.pipeline() as pipeline:
            key, seconds = names.registration_key(table.name), table.lease_seconds
            pipeline.set(key, table.to_json(), ex=seconds)
            for derived in _derived_keys(table.name):
                pipeline.expire(derived, seconds) if seconds else pipeline.persist(derived)
            pipeline.sadd(names.TABLES, table.name)
            pipeline.hdel(names.UNOPENED, table.name)
            pipeline.execute()

    def keep(self, expected: Mapping[str, tuple[str, str]]) -> set[str]:
        """Keep the keys of the tables that Redis has as expected, and return those tables' names.

        Each is expected with its registration's text, and the number of its definition in `status`.
        """
        keys = ((names.registration_key(name), *_derived_keys(name)) for name in expected)
        arguments = ((name, *texts) for name, texts in expected.items())
        changed = load_script(self._redis, "keep")(
            [names.TABLES, *chain.from_iterable(keys)], list(chain.from_iterable(arguments))
        )
        listed = list(expected)
        return set(listed).difference(listed[n] for n in cast(list[int], changed))

    def note_unopened(self, reasons: Mapping[str, str]) -> None:
        """Say why some declared tables are not served yet, so that none is taken for unknown."""
        if reasons:
            with self._redis.pipeline() as pipeline:
                pipeline.hset(names.UNOPENED, mapping=dict(reasons))  # type: ignore[arg-type]
                pipeline.expire(names.UNOPENED, REGISTRATION_SECONDS)
                pipeline.execute()

    def note_mistakes(self, config: str, mistakes: Sequence[str]) -> None:
        """Say which mistakes keep parts of a file from being taken up."""
        if not mistakes:
            self._redis.hdel(names.MISTAKES, json.dumps(config))
            return
        with self._redis.pipeline() as pipeline:
            pipeline.hset(names.MISTAKES, json.dumps(config), json.dumps(mistakes))
            pipeline.expire(names.MISTAKES, REGISTRATION_SECONDS)
            pipeline.execute()

    def mistakes(self) -> list[str]:
        stored = cast(list[str], self._redis.hvals(names.MISTAKES))
        return sorted(chain.from_iterable(map(json.loads, stored)))

    def unopened(self) -> dict[str, str]:
        return cast(dict[str, str], self._redis.hgetall(names.UNOPENED))

    def unregister(self, name: str) -> None:
        """Pushes that are not committed stay, for the next service of the table."""
        if table := self.find(name):
            self._note_id(table)
        self._redis.delete(
            names.registration_key(name), names.failures_key(name), *_derived_keys(name)
        )
        self._redis.srem(names.TABLES, name)
        self._redis.hdel(names.UNOPENED, name)
        if not self._redis.xlen(names.inbox_keys(name)[0]):
            self._redis.delete(*names.inbox_keys(name))

    def find(self, name: str) -> Registration | None:
        value = cast(str | None, self._redis.get(names.registration_key(name)))
        return Registration.from_json(value) if value else None

    def tables(self) -> list[Registration]:
        """Return them oldest first, the order in which the cluster numbers their shards."""
        listed = list(cast(set[str], self._redis.smembers(names.TABLES)))
        stored = (
            cast(list[str | None], self._redis.mget(map(names.registration_key, listed)))
            if listed
            else []
        )
        if gone := [name for name, value in zip(listed, stored, strict=True) if value is None]:
            self._redis.srem(names.TABLES, *gone)
        found = map(Registration.from_json, filter(None, stored))
        return sorted(found, key=lambda table: table.order)

    def with_pushes(self, tables: Sequence[str]) -> set[str]:
        return self._filled(tables, [names.inbox_keys(name)[0] for name in tables])

    def with_chunks(self, tables: Sequence[str]) -> set[str]:
        return self._filled(tables, list(map(names.chunks_key, tables)))

    def with_failures(self, tables: Sequence[str]) -> set[str]:
        return self._filled(tables, list(map(names.failures_key, tables)))

    def failures(self, name: str) -> dict[str, Failure]:
        """Return the error of each task that failed when it last ran for a table on a queue."""
        stored = cast(dict[str, Any], self._redis.hgetall(names.failures_key(name)))
        return {
            task: Failure(**load_members(_FAILURE, json.loads(failure), "a task's failure"))
            for task, failure in stored.items()
        }

    def note_failure(
        self,
        name: str,
        task: str,
        queue: str,
        message: str,
        *,
        is_transient: bool,
        adds_up: bool = True,
    ) -> Failure:
        earlier = self.failures(name).get(f"{task} {queue}")
        times = earlier.times + adds_up if earlier else 1
        failure = Failure(message=message, is_transient=is_transient, times=times, task=task)
        stored = json.dumps(_FAILURE.dump(failure))
        with self._redis.pipeline() as pipeline:
            pipeline.hset(names.failures_key(name), f"{task} {queue}", stored)
            pipeline.expire(names.failures_key(name), 10 * REGISTRATION_SECONDS)
            pipeline.execute()
        return failure

    def count_unfinished(self, name: str, task: str) -> int:
        """Note that a task starts. Return how often it has started, and not ended, just before."""
        key = names.unfinished_key(task, name)
        with self._redis.pipeline() as pipeline:
            pipeline.incr(key)
            pipeline.expire(key, 10 * REGISTRATION_SECONDS)
            return int(pipeline.execute()[0]) - 1

    def keep_unfinished(self, name: str, task: str) -> None:
        self._redis.expire(names.unfinished_key(task, name), 10 * REGISTRATION_SECONDS)

    def note_ended(self, name: str, task: str) -> None:
        self._redis.delete(names.unfinished_key(task, name))

    def note_success(self, name: str, task: str, queue: str) -> None:
        self._redis.hdel(names.failures_key(name), f"{task} {queue}")

    def withdraw_failures(
        self, name: str, tasks: Collection[str], owed: Collection[tuple[str, str]]
    ) -> set[tuple[str, str]]:
        """Keep these tasks' failures only where they are owed, and return those.

        `owed` has pairs of a task and a queue. A task that is not sent again can never succeed.
        """
        parts = (field.partition(" ") for field in self.failures(name))
        failing = {(task, queue) for task, _, queue in parts if task in tasks}
        for task, queue in failing.difference(owed):
            self.note_success(name, task, queue)
        return failing.intersection(owed)

    def _filled(self, tables: Sequence[str], keys: Sequence[str]) -> set[str]:
        return {tables[n] for n in cast(list[int], load_script(self._redis, "filled")(keys))}

    def _note_id(self, table: Registration) -> None:
        """Pushes name only a location, and can outlast the registration that says whose it was."""
        notes = names.inbox_keys(table.name)[2]
        if self._redis.exists(notes):  # They never lapse, so only a push may begin them.
            self._redis.hset(notes, f"id at {table.location}", table.table_id)


def _derived_keys(name: str) -> list[str]:
    kinds = names.routing_key, names.schema_key, names.status_key, names.fills_key
    return [key(name) for key in kinds]
