"""How far each group is behind its tables' topics, as a part of those tables' status."""

from collections.abc import Collection, Mapping
from itertools import zip_longest
from typing import Any

from redis import Redis

from headrace.cluster.core.leases import redis_time
from headrace.cluster.core.mirror import send_status
from headrace.sources.kafka.settings import Topic
from headrace.sources.kafka.status import TopicLag

_REST_SECONDS = 3  # A consumer that has looked within this long is not behind for that.


def send_lag(redis: Redis, table: str, topic: Topic, group: int, lag: TopicLag) -> None:
    stored = lag._asdict() | {"at": redis_time(redis)}
    send_status(redis, table, {_field(topic, group): stored})


def topic_status(
    status: Mapping[str, Any], topic: Topic, groups: Collection[int], now: float
) -> dict[str, Any]:
    """Describe a topic by the slowest of a table's groups."""
    found = [lag for group in set(groups) if (lag := status.get(_field(topic, group)))]
    offsets = map(min, zip_longest(*(lag["offsets"] for lag in found), fillvalue=0))
    ends = map(max, zip_longest(*(lag["ends"] for lag in found), fillvalue=0))
    partitions = [
        {"partition": number, "offset": offset, "end": end, "lag_messages": max(0, end - offset)}
        for number, (offset, end) in enumerate(zip(offsets, ends, strict=True))
    ]
    messages = sum(each["lag_messages"] for each in partitions)
    seconds = max((lag["seconds"] + now - lag["at"] for lag in found), default=0)
    return {
        "topic": topic.name,
        "lag_messages": messages if found else None,
        "lag_seconds": round(seconds, 3) if messages or seconds > _REST_SECONDS else 0,
        "tombstone_retention_seconds": found[0]["tombstone_seconds"] if found else None,
        "partitions": partitions,
    }


def _field(topic: Topic, group: int) -> str:
    return f"topic {topic.name} {group}"
