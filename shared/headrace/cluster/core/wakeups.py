"""Sending tasks. Each is a wake-up with names only, so losing or doubling one is harmless."""

import datetime as dt
import json
import uuid
from collections.abc import Callable, Sequence

from kombu import Connection
from kombu.exceptions import OperationalError
from kombu.pools import producers
from redis import Redis, RedisError

from headrace.cluster.core import names
from headrace.cluster.core.settings import verifying
from headrace.failpoints import Failpoint

Publish = Callable[[str, str, Sequence[object]], None]  # A task, a queue and the arguments.

# Passes the task and the queue, before a wake-up is published. True drops it.
BEFORE_SEND = Failpoint("before a task is sent")
# Passes the same, once it is published. True publishes it a second time.
AFTER_SEND = Failpoint("after a task is sent")

# A wake-up that has not started after this long may be lost, so another may be sent.
_RESEND_SECONDS = 3
_EXPIRY = dt.timedelta(minutes=2)


def publisher(url: str) -> Publish:
    """It needs no Celery app, which in a producer's process would obey that program's settings."""
    connection = Connection(
        verifying(url), transport_options={"socket_timeout": 5, "max_retries": 0}
    )

    def publish(task: str, queue: str, arguments: Sequence[object]) -> None:
        headers = {
            "lang": "py",
            "task": task,
            "id": str(uuid.uuid4()),
            "argsrepr": repr(tuple(arguments)),
            "kwargsrepr": "{}",
            "expires": (dt.datetime.now(dt.UTC) + _EXPIRY).isoformat(),
            "ignore_result": True,
        }
        try:
            with producers[connection].acquire(block=True) as producer:
                body: object = [arguments, {}, {}]
                producer.publish(body, routing_key=queue, headers=headers, serializer="json")
        except OperationalError as error:
            raise RedisError(str(error)) from error

    return publish


class Wakeups:
    """Sends tasks, and remembers in Redis which are waiting, so that queues stay short."""

    def __init__(self, publish: Publish, redis: Redis) -> None:
        self._publish, self._redis = publish, redis

    def send(self, task: str, queue: str, *arguments: object) -> None:
        """Queue a task, unless the same one is waiting already."""
        if self._redis.set(_key(task, queue, arguments), 1, nx=True, ex=_RESEND_SECONDS):
            if task in names.URGENT_TASKS:
                self._redis.set(names.urgent_key(queue), 1, ex=_RESEND_SECONDS)
            if BEFORE_SEND(task, queue):
                return
            self._publish(task, queue, arguments)
            if AFTER_SEND(task, queue):
                self._publish(task, queue, arguments)

    def note_started(self, task: str, queue: str, *arguments: object) -> None:
        urgent = [names.urgent_key(queue)] if task in names.URGENT_TASKS else []
        self._redis.delete(_key(task, queue, arguments), *urgent)

    def hold_back(self, task: str, queue: str, seconds: float, *arguments: object) -> None:
        self._redis.set(_key(task, queue, arguments), 1, px=max(1, int(seconds * 1000)))

    def has_urgent(self, queue: str) -> bool:
        return bool(self._redis.exists(names.urgent_key(queue)))


def _key(task: str, queue: str, arguments: tuple[object, ...]) -> str:
    return names.queued_key(task, queue, json.dumps(arguments))
