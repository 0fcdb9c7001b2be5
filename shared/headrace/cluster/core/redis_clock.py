"""Redis's clock. It goes back if it is corrected, or in a failover to a server that is behind."""

from fnmatch import fnmatchcase
from typing import cast

from redis import Redis

from headrace.cluster.core import names
from headrace.cluster.core.leases import redis_time

_STEP_SECONDS_MIN = 3
_REMEMBERED_SECONDS = 3600


def follow_clock(redis: Redis) -> float:
    """Return Redis's time. If it has gone back, end the waits that would last for that much longer.

    Otherwise a dead worker would keep its lease, and a lost wake-up would not be sent again.
    """
    before, now = cast(str | None, redis.get(names.CLOCK)), redis_time(redis)
    if before and float(before) > now + _STEP_SECONDS_MIN:
        keys = redis.scan_iter("headrace:*", count=1000)
        if waits := [key for key in keys if any(fnmatchcase(key, wait) for wait in names.WAITS)]:
            redis.delete(*waits)
    redis.set(names.CLOCK, now, ex=_REMEMBERED_SECONDS)
    return now
