"""Each table's load: the time that the groups spend on writing it."""

import math
from collections import Counter

from redis import Redis

from headrace.cluster.core import names
from headrace.cluster.core.leases import redis_time

KEPT_SECONDS = 3600
SLOT_SECONDS = 2


def note_load(redis: Redis, table: str, seconds: float) -> None:
    """A job that took several slots counts in each of them."""
    end = redis_time(redis) / SLOT_SECONDS
    start = end - seconds / SLOT_SECONDS
    with redis.pipeline() as pipeline:
        for slot in range(math.floor(start), math.ceil(end)):
            share = min(end, slot + 1) - max(start, slot)
            pipeline.hincrbyfloat(names.load_key(slot), table, share * SLOT_SECONDS)
            pipeline.expire(names.load_key(slot), KEPT_SECONDS)
        pipeline.execute()


def read_loads(redis: Redis, seconds: float, ago: float = 0) -> dict[str, float]:
    """Return the share of one worker's time that each table took, over a period that has ended."""
    end = math.floor((redis_time(redis) - ago) / SLOT_SECONDS)
    slots = range(end - math.ceil(seconds / SLOT_SECONDS), end)
    with redis.pipeline(transaction=False) as pipeline:
        for slot in slots:
            pipeline.hgetall(names.load_key(slot))
        totals: Counter[str] = Counter()
        for stored in pipeline.execute():
            totals.update({table: float(spent) for table, spent in stored.items()})
    return {table: spent / (len(slots) * SLOT_SECONDS) for table, spent in totals.items()}
