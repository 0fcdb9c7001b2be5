"""Sending tasks. Each is a wake-up with names only, so losing or doubling one is harmless."""

import hashlib
import json
import threading
import uuid
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import cast

from kombu import Connection, Producer
from kombu.exceptions import OperationalError
from redis import Redis, RedisError

from headrace.cluster.core import names
from headrace.cluster.core.transport.connection import load_script
from headrace.cluster.core.transport.redis_url import for_kombu
from headrace.failpoints import Failpoint

Publish = Callable[[str, str, Sequence[object]], None]  # A task, a queue and the arguments.

# Passes the task and the queue, before a wake-up is published. True drops it.
BEFORE_SEND = Failpoint("before a task is sent")
# Passes the same, once it is published. True publishes it a second time.
AFTER_SEND = Failpoint("after a task is sent")

# A wake-up that has neither started nor is in its queue after this long is taken for lost.
_RESEND_SECONDS = 3
_PEEKED_MAX = 8  # More than one table's tasks.


class Failed(str):
    """The line of a task's result, when it tells of a failure."""


def publisher(url: str) -> Publish:
    """It needs no Celery app, which in a producer's process would obey that program's settings."""
    url, options = for_kombu(url)
    options |= {"socket_timeout": 5, "max_retries": 0}
    lock = threading.Lock()
    producer = cache(lambda: Producer(Connection(url, transport_options=options)))

    def publish(task: str, queue: str, arguments: Sequence[object]) -> None:
        # It never expires: that would be judged by a worker's clock, which may be far ahead.
        headers = {
            "lang": "py",
            "task": task,
            "id": str(uuid.uuid4()),
            "argsrepr": repr(tuple(arguments)),
            "kwargsrepr": "{}",
            "ignore_result": True,
            "headrace_table": arguments[0],
            "headrace_wakeup": _digest(task, queue, arguments),
        }
        body: object = [arguments, {}, {}]
        with lock:
            try:
                producer().publish(body, routing_key=queue, headers=headers, serializer="json")
            except (OperationalError, RedisError) as error:
                # After a failover, its connection may be to a server that has become a replica.
                producer().connection.collect()
                producer.cache_clear()
                raise RedisError(str(error)) from error

    return publish


class Wakeups:
    """Sends tasks, so that none is in its queue twice."""

    def __init__(self, publish: Publish, redis: Redis) -> None:
        self._publish, self._redis = publish, redis
        self._admit = load_script(redis, "admit")

    def send(self, task: str, queue: str, *arguments: object) -> None:
        """Queue a task, unless the same one is waiting already."""
        keys = _key(task, queue, arguments), queue
        if self._admit(keys, [_digest(task, queue, arguments), _RESEND_SECONDS]):
            if BEFORE_SEND(task, queue):
                return
            self._publish(task, queue, arguments)
            if AFTER_SEND(task, queue):
                self._publish(task, queue, arguments)

    def wake_groups(self, task: str, groups: Iterable[int], table: str) -> None:
        for group in set(groups):
            self.send(task, names.group_queue(group), table)

    def note_started(self, task: str, queue: str, *arguments: object) -> None:
        self._redis.delete(_key(task, queue, arguments))

    def hold_back(self, task: str, queue: str, seconds: float, *arguments: object) -> None:
        self._redis.set(_key(task, queue, arguments), 1, px=max(1, int(seconds * 1000)))

    def waiting(self, queue: str) -> list[tuple[str, str | None]]:
        """Return the next few tasks of a group's worker, each with its table if that is known."""
        with self._redis.pipeline(transaction=False) as pipeline:
            pipeline.lrange(queue, -_PEEKED_MAX, -1)
            pipeline.llen(names.PUSH_QUEUE)
            messages, pushes = pipeline.execute()
        headers = (json.loads(message)["headers"] for message in cast(list[str], messages))
        tasks = [(each["task"], each.get("headrace_table")) for each in headers]
        return [*tasks, (names.UPSERT, None)] if pushes else tasks


def _key(task: str, queue: str, arguments: Sequence[object]) -> str:
    return names.queued_key(task, queue, json.dumps(arguments))


def _digest(task: str, queue: str, arguments: Sequence[object]) -> str:
    return hashlib.sha256(_key(task, queue, arguments).encode()).hexdigest()[:32]
