"""Sending tasks. Each is a wake-up with names only, so losing or doubling one is harmless."""

import json

from celery import Celery
from redis import Redis

from headrace.cluster import names

# A wake-up that has not started after this long may be lost, so another may be sent.
_RESEND_SECONDS = 3
_EXPIRY_SECONDS = 120


class Wakeups:
    def __init__(self, app: Celery, redis: Redis) -> None:
        self._app, self._redis = app, redis

    def send(self, task: str, queue: str, *arguments: object) -> None:
        """Queue a task, unless the same one is waiting already."""
        if self._redis.set(_key(task, arguments), 1, nx=True, ex=_RESEND_SECONDS):
            self._app.send_task(task, arguments, queue=queue, expires=_EXPIRY_SECONDS, retry=False)

    def note_started(self, task: str, *arguments: object) -> None:
        self._redis.delete(_key(task, arguments))

    def hold_back(self, task: str, seconds: float, *arguments: object) -> None:
        self._redis.set(_key(task, arguments), 1, px=max(1, int(seconds * 1000)))


def _key(task: str, arguments: tuple[object, ...]) -> str:
    return names.queued_key(task, json.dumps(arguments))
