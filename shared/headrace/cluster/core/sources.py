"""The databases that the cluster mirrors, and what their readers last reported."""

from collections.abc import Collection
from typing import cast

import msgspec
from redis import Redis

from headrace.cluster.core import names
from headrace.cluster.core.leases import redis_time
from headrace.cluster.core.records import decode_record, encode_record
from headrace.cluster.core.registry import REGISTRATION_SECONDS
from headrace.sources.postgres.status import MirrorStatus
from headrace.stored import Members

_KEPT_SECONDS = 7 * 86_400  # A reader that is down leaves its last status.
_MEMBERS = Members("holder", "at", "status", "notes")


class ReaderReport(msgspec.Struct, frozen=True, kw_only=True):
    """A reader's status, with its latest notes for the user."""

    holder: str
    at: float  # By Redis's clock, when it last read the stream.
    status: MirrorStatus
    notes: list[tuple[int, str]]  # Each after its number.


def announce_sources(redis: Redis, sources: Collection[str]) -> None:
    """Say that these should have a reader, so that the lack of one shows."""
    if sources:
        now = redis_time(redis)
        with redis.pipeline() as pipeline:
            pipeline.zremrangebyscore(names.SOURCES, 0, now)
            pipeline.zadd(names.SOURCES, dict.fromkeys(sources, now + REGISTRATION_SECONDS))
            pipeline.expire(names.SOURCES, REGISTRATION_SECONDS)
            pipeline.execute()


def withdraw_source(redis: Redis, source: str) -> None:
    redis.zrem(names.SOURCES, source)
    redis.delete(names.source_status_key(source))


def announced_sources(redis: Redis) -> list[str]:
    return sorted(cast(list[str], redis.zrangebyscore(names.SOURCES, redis_time(redis), "+inf")))


def send_report(redis: Redis, source: str, report: ReaderReport) -> None:
    stored = encode_record(msgspec.to_builtins(report))
    redis.set(names.source_status_key(source), stored, ex=_KEPT_SECONDS)


def read_report(redis: Redis, source: str) -> ReaderReport | None:
    if not (stored := cast(str | None, redis.get(names.source_status_key(source)))):
        return None
    return msgspec.convert(decode_record(_MEMBERS, stored, "a reader's status"), ReaderReport)
