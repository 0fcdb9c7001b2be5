"""Leases: which worker serves a group, and which other parts are alive.

A lease only decides who should work. What keeps two workers from harm is the table's epochs.
"""

import json
import os
import socket
from collections.abc import Iterable
from typing import NamedTuple, cast

from redis import Redis

from headrace.cluster.core import names
from headrace.cluster.core.transport.connection import load_script

ROLES = ("group", "standby", "maintenance", "beat", "flower", "feed", "reader")


class Lease:
    """A Redis key that names its holder, and expires unless that holder renews it."""

    def __init__(self, redis: Redis, key: str, holder: str, seconds: float) -> None:
        self._redis, self.key, self.holder, self._seconds = redis, key, holder, seconds

    def hold(self, replacing: str = "") -> bool:
        """Take or renew it. A holder whose name begins with `replacing` is known to be gone."""
        arguments = self.holder, int(self._seconds * 1000), replacing
        return bool(load_script(self._redis, "hold")([self.key], arguments))

    def release(self) -> None:
        load_script(self._redis, "release")([self.key], [self.holder])


def lease_holders(redis: Redis, groups: Iterable[int]) -> dict[int, str]:
    """Return those of the groups that have a live worker, each with its name."""
    numbers = sorted(set(groups))
    held = cast(list[str | None], redis.mget(map(names.lease_key, numbers))) if numbers else []
    return {group: holder for group, holder in zip(numbers, held, strict=True) if holder}


class LiveProcess(NamedTuple):
    """A running part of the cluster, as it announces itself in Redis."""

    role: str
    group: int | None
    host: str
    pid: int

    @classmethod
    def here(cls, role: str, group: int | None = None) -> "LiveProcess":
        return cls(role, group, socket.gethostname(), os.getpid())

    @classmethod
    def from_json(cls, stored: str) -> "LiveProcess":
        role, group, host, pid = json.loads(stored)
        return cls(role=role, group=group, host=host, pid=pid)

    def to_json(self) -> str:
        return json.dumps([self.role, self.group, self.host, self.pid])


def announce(redis: Redis, part: LiveProcess, seconds: float) -> None:
    """Say that a part will be alive for this long. Only Redis's clock is used."""
    now = redis_time(redis)
    with redis.pipeline() as pipeline:
        pipeline.zremrangebyscore(names.ALIVE, 0, now)
        pipeline.zadd(names.ALIVE, {part.to_json(): now + seconds})
        pipeline.expire(names.ALIVE, 3600)
        pipeline.execute()


def withdraw(redis: Redis, part: LiveProcess) -> None:
    redis.zrem(names.ALIVE, part.to_json())


def live_parts(redis: Redis) -> list[LiveProcess]:
    found = cast(list[str], redis.zrangebyscore(names.ALIVE, redis_time(redis), "+inf"))
    parts = map(LiveProcess.from_json, found)
    return sorted(parts, key=lambda part: (part.role, part.group or 0, part.host, part.pid))


def redis_time(redis: Redis) -> float:
    seconds, microseconds = redis.time()
    return seconds + microseconds / 1e6
