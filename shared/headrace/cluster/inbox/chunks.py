"""A mirrored table's chunks in Redis, between the database's reader and the table's groups."""

from collections.abc import Collection
from contextlib import suppress
from typing import cast

from redis import Redis

from headrace.cluster.core import names
from headrace.cluster.core.routing import read_routing
from headrace.cluster.core.transport.connection import reporting_outages
from headrace.cluster.core.transport.wakeups import Wakeups
from headrace.sources.postgres.chunks import LogPosition, Span

_KEPT_SECONDS = 3600  # The slot has them too, so they need not outlast a mirror that is gone.


class RedisChunkQueue:
    """A hash of chunks by their spans. Every command is safe to repeat."""

    def __init__(self, redis: Redis, wakeups: Wakeups, table: str) -> None:
        """The connection must give bytes."""
        self._redis, self._wakeups = redis, wakeups
        self._table, self._key = table, names.chunks_key(table)

    @reporting_outages()
    def add(self, span: Span, content: bytes) -> None:
        with self._redis.pipeline() as pipeline:
            pipeline.hset(self._key, _field(span), content)
            pipeline.expire(self._key, _KEPT_SECONDS)
            pipeline.execute()
        owners = read_routing(self._redis, self._table).owners
        self._wakeups.wake_groups(names.DRAIN, owners, self._table)

    @reporting_outages()
    def spans(self) -> Collection[Span]:
        found = []
        for field in cast(list[bytes], self._redis.hkeys(self._key)):
            with suppress(ValueError, TypeError):
                ends = (LogPosition(*map(int, end.split())) for end in field.split(b"-"))
                found.append(Span(*ends))
        return found

    @reporting_outages()
    def get(self, span: Span) -> bytes | None:
        return cast(bytes | None, self._redis.hget(self._key, _field(span)))

    @reporting_outages()
    def remove(self, spans: Collection[Span]) -> None:
        if spans:
            self._redis.hdel(self._key, *map(_field, spans))


def _field(span: Span) -> str:
    return "-".join(" ".join(map(str, end)) for end in span)
