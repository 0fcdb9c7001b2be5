"""Showing failures in Flower, also those of tasks that otherwise send no events."""

import os
import uuid
from contextlib import suppress

from celery import Celery, Task
from kombu.exceptions import OperationalError
from redis import RedisError

from headrace.cluster.core.transport.settings import NODE_VARIABLE
from headrace.cluster.core.transport.wakeups import Failed


class TaskFailed(Exception):
    """A task's work has failed. Beat sends it again for as long as it is due."""


def ending(task: Task, outcome: str) -> str:
    """Return the line of a task's result, or raise it if it tells of a failure."""
    if not isinstance(outcome, Failed):
        return outcome
    if not task.send_events:
        report_failure(task.app, task.name, tuple(task.request.args), outcome)
    raise TaskFailed(str(outcome))


def report_failure(app: Celery, task: str, arguments: tuple[object, ...], message: str) -> None:
    """Send the events of a task that was received and has failed."""
    node, identity = os.environ.get(NODE_VARIABLE), str(uuid.uuid4())
    with suppress(OperationalError, RedisError), app.events.default_dispatcher(node) as events:
        events.send("task-received", uuid=identity, name=task, args=repr(arguments), kwargs="{}")
        events.send("task-failed", uuid=identity, exception=repr(TaskFailed(str(message))))
