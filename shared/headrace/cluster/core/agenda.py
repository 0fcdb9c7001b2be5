"""When a group's worker next wants a routine task for each of its tables."""

from collections.abc import Iterable
from typing import cast

from redis import Redis

from headrace.cluster.core import names
from headrace.cluster.core.leases import lease_holders, redis_time
from headrace.cluster.core.routing import read_routing

_REST_SECONDS_MAX = 3600


class Agenda:
    """The times of one task for one holder of a group's lease. A table that has none is due.

    So all is due for a new worker, and whatever Redis loses only makes a task come sooner.
    """

    def __init__(self, redis: Redis, task: str, holder: str) -> None:
        self._redis, self._key = redis, names.agenda_key(task, holder)

    def postpone(self, table: str, seconds: float, *, unless_due: bool = False) -> None:
        """With `unless_due`, a `make_due` since the last postponement stands."""
        now = redis_time(self._redis)
        with self._redis.pipeline() as pipeline:
            pipeline.zremrangebyscore(self._key, 0, now)
            pipeline.zadd(self._key, {table: now + min(seconds, _REST_SECONDS_MAX)}, xx=unless_due)
            pipeline.expire(self._key, _REST_SECONDS_MAX)
            pipeline.execute()

    def make_due(self, table: str) -> None:
        self._redis.zrem(self._key, table)

    def make_all_due(self) -> None:
        self._redis.delete(self._key)

    def postponed(self, now: float) -> set[str]:
        """`now` is Redis's time. A time that is too far ahead was set by another server's clock."""
        return set(
            cast(list[str], self._redis.zrangebyscore(self._key, now, now + _REST_SECONDS_MAX))
        )


def make_due(redis: Redis, task: str, table: str, groups: Iterable[int]) -> None:
    for holder in lease_holders(redis, groups).values():
        Agenda(redis, task, holder).make_due(table)


def make_poll_due(redis: Redis, table: str) -> None:
    make_due(redis, names.POLL, table, read_routing(redis, table).owners)
