"""The beat schedule. An entry stands for one task for each table for which it is due."""

import logging
from functools import cached_property
from typing import Any

from celery.beat import ScheduleEntry, Scheduler
from kombu.exceptions import OperationalError
from redis import RedisError

from headrace.cluster import names
from headrace.cluster.connection import connect
from headrace.cluster.registry import Registry
from headrace.cluster.wakeups import Wakeups
from headrace_scheduler import due

# Each task with the seconds between its rounds, and what a round does.
_ROUNDS = {names.POLL: (0.5, due.wake_polls)}
SCHEDULE = {task: {"task": task, "schedule": seconds} for task, (seconds, _) in _ROUNDS.items()}

logger = logging.getLogger(__name__)


class TableScheduler(Scheduler):  # type: ignore[misc]
    """It keeps nothing on disk: Celery's default scheduler pickles its entries."""

    _is_connected = True

    @cached_property
    def _cluster(self) -> tuple[Registry, Wakeups]:
        redis = connect(self.app.conf.broker_url)
        return Registry(redis), Wakeups(self.app, redis)

    @property
    def producer(self) -> None:
        """Beat's own producer would block until Redis is up, and `Wakeups` has another."""

    def apply_entry(self, entry: ScheduleEntry, producer: Any = None) -> None:
        try:
            _ROUNDS[entry.task][1](*self._cluster)
        except (RedisError, OperationalError) as error:
            if self._is_connected:
                logger.warning("Waiting for Redis: %s", error)
            self._is_connected = False
        else:
            self._is_connected = True
