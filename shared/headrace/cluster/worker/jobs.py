"""What every task for a table does around its work: find the table, and report how it went."""

import logging
from collections.abc import Callable, Collection
from typing import Generic, TypeVar

from celery.exceptions import SoftTimeLimitExceeded
from redis import Redis, RedisError

from headrace.backoff import Backoff
from headrace.cluster.core import names
from headrace.cluster.core.registry import Registration, Registry
from headrace.cluster.core.transport.connection import describe_outage
from headrace.cluster.core.transport.wakeups import Failed, Publish, Wakeups
from headrace.errors import HeadraceError, ServiceError, StorageError
from headrace.failpoints import Failpoint
from headrace.storage.storage import Storage
from headrace.table.core.view import TableView

Opened = TypeVar("Opened")

# Passes the task and the table's name, before the table is opened for the job's work.
BEFORE_JOB = Failpoint("before a job")
# Passes the task, the table's name and the line of its result, once the work has succeeded.
AFTER_JOB = Failpoint("after a job")

_BACKOFF = Backoff(first_seconds=0.5, seconds_max=10, growth=1.5)
_DEATHS_MAX = 3

logger = logging.getLogger(__name__)


class Jobs(Generic[Opened]):
    """Runs the work of one queue's tasks, and keeps each table open between them."""

    def __init__(
        self,
        publish: Publish,
        redis: Redis,
        queue: str,
        prepare: Callable[[Registration, TableView], Opened],
    ) -> None:
        self.registry, self.wakeups = Registry(redis), Wakeups(publish, redis)
        self.queue, self._prepare = queue, prepare
        self.has_timed_out = False
        self._open: dict[str, tuple[Registration, Opened]] = {}

    def run(self, task: str, name: str, work: Callable[[Opened], str], *more: object) -> str:
        """Return a line for the task's result. Nothing is retried here: beat sends it again."""
        try:
            self.wakeups.note_started(task, self.queue, name, *more)
            if (registration := self.registry.find(name)) is None:
                self._open.pop(name, None)
                return "not registered"
            # A load finds for itself what kills it. Other tasks could only be tried for ever.
            if (
                task in names.MAINTENANCE_TASKS
                and self.registry.count_unfinished(name, task) >= _DEATHS_MAX
            ):
                message = f"{task} keeps being killed; check the maintenance worker's memory."
                self.registry.note_failure(name, task, self.queue, message, is_transient=False)
            try:
                BEFORE_JOB(task, name)
                outcome = work(self.opened(registration))
                AFTER_JOB(task, name, outcome)
            except RedisError:
                raise
            except Exception as error:
                return self._note_error(error, task, name, *more)
            finally:
                if task in names.MAINTENANCE_TASKS:
                    self.registry.note_ended(name, task)
            self.registry.note_success(name, task, self.queue)
        except RedisError as error:
            return Failed(describe_outage(error))
        return outcome

    def opened(self, registration: Registration) -> Opened:
        name = registration.name
        if name not in self._open or self._open[name][0] != registration:
            view = TableView.open(Storage(registration.location))
            self._open[name] = registration, self._prepare(registration, view)
        return self._open[name][1]

    def close_all_but(self, tables: Collection[str]) -> None:
        for name in self._open.keys() - set(tables):
            self._open.pop(name, None)  # Another job's thread may have closed it.

    def _note_error(self, error: Exception, task: str, name: str, *more: object) -> str:
        if not isinstance(error, HeadraceError):
            self._open.pop(name, None)  # It was interrupted at an unknown point.
        if isinstance(error, SoftTimeLimitExceeded):
            self.has_timed_out, message = True, f"{task} ran out of time, and will be tried again."
        elif isinstance(error, HeadraceError):
            message = str(error)
        else:
            message = f"{task} failed with {error!r}; the worker's log has the details."
            logger.error("A task failed.", extra={"table": name, "task": task}, exc_info=error)
        is_transient = not isinstance(error, HeadraceError) or isinstance(
            error, StorageError | ServiceError
        )
        return self.note_failure(task, (name, *more), message, is_transient=is_transient)

    def note_failure(
        self, task: str, arguments: tuple[object, ...], message: str, *, is_transient: bool = True
    ) -> str:
        """Show it in the table's status, and hold the task back for a while."""
        name = str(arguments[0])
        failure = self.registry.note_failure(
            name, task, self.queue, message, is_transient=is_transient
        )
        if failure.times == 1:
            logger.warning(message, extra={"table": name, "task": task})
        self.wakeups.hold_back(task, self.queue, _BACKOFF.seconds(failure.times), *arguments)
        return Failed(message)
