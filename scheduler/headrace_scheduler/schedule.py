"""The beat schedule. An entry stands for a round, which sends the tasks that are due."""

import logging
import os
import threading
import time
from functools import cached_property
from typing import TYPE_CHECKING, Any

from celery.beat import ScheduleEntry, Scheduler
from redis import Redis, RedisError

from headrace.cluster.core import names
from headrace.cluster.core.leases import live_parts
from headrace.cluster.core.transport.connection import cause_of, connect
from headrace.cluster.core.transport.settings import (
    ON_DEMAND_VARIABLE,
    REBALANCE_VARIABLE,
    redis_url,
    round_seconds,
)
from headrace.cluster.core.transport.wakeups import Publish, Wakeups, publisher
from headrace_scheduler.balancer import Balancer
from headrace_scheduler.groups import GroupWaker

if TYPE_CHECKING:
    from headrace_scheduler.survey import Survey

SCHEDULE = {task: {"task": task, "schedule": 0.5} for task in (names.POLL, names.SURVEY)}
if REBALANCE_VARIABLE in os.environ:
    SCHEDULE[names.BALANCE] = {"task": names.BALANCE, "schedule": 1}
_REST_PER_SECOND_OF_WORK = 3

logger = logging.getLogger(__name__)


class TableScheduler(Scheduler):  # type: ignore[misc]
    """Beat's scheduler, which runs a round for each entry instead of sending a task for it.

    It keeps nothing on disk: Celery's default scheduler pickles its entries.
    """

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self._rounds: dict[str, threading.Thread] = {}
        self._due_at: dict[str, float] = {}
        self._is_connected = True
        self._awaits_maintenance = ON_DEMAND_VARIABLE in os.environ
        super().__init__(*arguments, **keywords)

    @cached_property
    def _redis(self) -> Redis:
        return connect(redis_url())

    @cached_property
    def _publish(self) -> Publish:
        return publisher(redis_url())

    @cached_property
    def _waker(self) -> GroupWaker:
        return GroupWaker(self._redis, Wakeups(self._publish, self._redis))

    @cached_property
    def _survey(self) -> "Survey":
        from headrace_scheduler.survey import Survey  # It needs Arrow; the first poll does not.

        return Survey(self._publish, self._redis)

    @cached_property
    def _balancer(self) -> Balancer:
        wakeups = Wakeups(self._publish, self._redis)
        return Balancer(self._redis, wakeups, float(os.environ[REBALANCE_VARIABLE]))

    @property
    def producer(self) -> None:
        """Beat's own producer would block until Redis is up, and `Wakeups` has another."""

    def tick(self) -> float:
        """Return the seconds until the next. Celery's own stops when the clock is set back."""
        now = time.monotonic()
        for name, entry in self.schedule.items():
            if now >= self._due_at.get(name, now):
                self._due_at[name] = now + entry.schedule.seconds
                self.apply_entry(entry)
        return min(self._due_at.values()) - now

    def apply_entry(self, entry: ScheduleEntry, producer: Any = None) -> None:
        """Each kind of round has a thread, so that slow storage under a survey delays no poll."""
        if entry.task not in self._rounds or not self._rounds[entry.task].is_alive():
            self._rounds[entry.task] = threading.Thread(
                target=self._run, args=[entry.task], daemon=True
            )
            self._rounds[entry.task].start()

    def _may_survey(self) -> bool:
        if self._awaits_maintenance:
            roles = {part.role for part in live_parts(self._redis)}
            self._awaits_maintenance = "maintenance" not in roles
        return not self._awaits_maintenance

    def _run(self, task: str) -> None:
        try:
            if task == names.POLL:
                self._waker.run()
            elif task == names.BALANCE:
                self._balancer.run()
            elif self._may_survey():
                survey, started = self._survey, time.monotonic()
                rest = round_seconds(survey.wake_maintenance())
                work = time.monotonic() - started
                time.sleep(min(10, max(rest, _REST_PER_SECOND_OF_WORK * work)))
        except RedisError as error:
            if self._is_connected:
                logger.warning("Waiting for Redis: %s", cause_of(error))
            self._is_connected = False
        else:
            self._is_connected = True
