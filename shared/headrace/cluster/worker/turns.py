"""Taking turns in a group's worker, so that no table waits for another's long job.

Celery gives the worker one task at a time. So each job runs in a thread, and its task ends early if
the job is long and another table's task is waiting. A table has only one job at a time.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from celery.exceptions import SoftTimeLimitExceeded
from redis import RedisError

from headrace.cluster.core import names
from headrace.cluster.core.transport.settings import TASK_SECONDS_MAX
from headrace.cluster.core.transport.wakeups import Failed, Wakeups
from headrace.progress import READING

Call = tuple[str, tuple[object, ...]]  # A task and its arguments, of which the table is the first.
ReportFailure = Callable[[str, tuple[object, ...], str], object]

_BACKGROUND_JOBS_MAX = 2  # Each may hold a commit's rows, and those that it has read ahead.
_LOOK_SECONDS = 0.1
_SECONDS_MIN = 1  # Of a turn, because pausing wastes what was read ahead.
_STOP_SECONDS = 5

logger = logging.getLogger(__name__)


@contextmanager
def _starting_a_thread() -> Iterator[None]:
    """A thread that dies at birth, for lack of memory, leaves all of Python's pools locked."""
    try:
        yield
    except (SoftTimeLimitExceeded, MemoryError, RuntimeError):
        try:
            logger.error("No thread can be started, so the worker starts afresh; check its memory.")
        finally:
            os._exit(1)


@dataclass
class Turn:
    """One job's turn at its table."""

    call: Call
    is_suspect: bool = False  # The last process died in this job.
    started: float = field(default_factory=time.monotonic)
    renewed: float | None = None
    is_wanted: bool = False  # Other work waits for it, so it should pause once it has done some.
    must_stop: bool = False  # The worker is stopping.
    is_provisional: bool = False  # It has paused in a sync, which a crash would begin anew.
    deferred: list[Call] = field(default_factory=list)  # The table's tasks that came meanwhile.
    future: "Future[str]" = field(default_factory=Future)

    def should_pause(self, seconds_max: float) -> bool:
        # After a slow reading, which the next turn would have to repeat, it has one more full turn.
        if self.renewed is None and READING.noted_at > self.started:
            self.renewed = time.monotonic()
        if self.renewed is not None:
            return self.must_stop or time.monotonic() - self.renewed > seconds_max
        seconds = time.monotonic() - self.started
        return (
            self.must_stop or seconds > seconds_max or (self.is_wanted and seconds > _SECONDS_MIN)
        )


class Turns:
    """Runs the jobs of one queue. Only the thread that gets Celery's tasks may call it."""

    def __init__(
        self,
        wakeups: Wakeups,
        queue: str,
        report_failure: ReportFailure,
        note_timeout: ReportFailure,
    ) -> None:
        """`report_failure` is told of the jobs that fail once their task has ended."""
        self._wakeups, self._queue = wakeups, queue
        self._report_failure, self._note_timeout = report_failure, note_timeout
        self._pool = ThreadPoolExecutor(_BACKGROUND_JOBS_MAX + 1, "headrace-job")
        self._lock = threading.Lock()
        self._turns: dict[object, Turn] = {}
        self._next: dict[object, set[Call]] = {}  # By table, the tasks that its last job held up.

    def run(
        self, call: Call, job: Callable[[Turn], str], is_suspect: Callable[[], bool] = lambda: False
    ) -> str:
        """Return the job's line. A suspect may crash the worker, so no other job runs beside it."""
        task, (table, *_) = call
        with self._lock:
            if busy := self._turns.get(table):
                busy.deferred += [] if call in busy.deferred else [call]
                busy.is_wanted |= task in names.URGENT_TASKS
                return f"waits for {busy.call[0]}"
            # A job that pauses queues its rest ahead of them, and would hold them up for ever.
            if (held_up := self._next.pop(table, None)) and call not in held_up:
                self._send_again([call])
                return f"waits for {min(task for task, _ in held_up)}"
        if is_alone := is_suspect():
            wait([turn.future for turn in self._want_all()])
        turn = self._turns[table] = Turn(call, is_suspect=is_alone)
        with _starting_a_thread():
            turn.future = self._pool.submit(self._take, turn, job)
        with suppress(SoftTimeLimitExceeded):
            while not wait([turn.future], _LOOK_SECONDS).done:
                if self._is_holding_up_others(turn):
                    if not is_alone and len(self._turns) <= _BACKGROUND_JOBS_MAX:
                        break
                    self._want_all()
        if turn.future.done():
            return turn.future.result()
        self._leave_in_background(turn)
        return "goes on in the background"

    def stop(self) -> None:
        """Give the jobs a moment to end at a commit, so that they leave nothing behind."""
        for turn in (turns := self._want_all()):
            turn.must_stop = True
        wait([turn.future for turn in turns], _STOP_SECONDS)

    def _take(self, turn: Turn, job: Callable[[Turn], str]) -> str:
        try:
            return job(turn)
        finally:
            with self._lock:
                del self._turns[table := turn.call[1][0]]
                self._next[table] = set(turn.deferred) - {turn.call}
                self._send_again(turn.deferred)

    def _send_again(self, calls: Iterable[Call]) -> None:
        with suppress(RedisError):  # Beat sends what is owed too.
            for task, arguments in calls:
                self._wakeups.note_started(task, self._queue, *arguments)
                self._wakeups.send(task, self._queue, *arguments)

    def _want_all(self) -> list[Turn]:
        with self._lock:
            for turn in self._turns.values():
                turn.is_wanted = True
            return list(self._turns.values())

    def _is_holding_up_others(self, turn: Turn) -> bool:
        """The table's own urgent tasks are served by a pause instead."""
        with suppress(RedisError):
            waiting, table = self._wakeups.waiting(self._queue), turn.call[1][0]
            turn.is_wanted |= any(
                task in names.URGENT_TASKS and of == table for task, of in waiting
            )
            return any(of != table for _, of in waiting)
        return False

    def _leave_in_background(self, turn: Turn) -> None:
        """Celery's time limit ends with the task, so a thread stands in for it."""
        task, arguments = turn.call

        def give_up() -> None:
            message = f"{task} ran out of time, so the worker starts afresh."
            logger.error(message, extra={"table": arguments[0], "task": task})
            try:
                if task in names.GROUP_TASKS:  # A migration reports its own failures.
                    self._note_timeout(task, arguments, message)
                self._report_failure(task, arguments, message)
            finally:
                os._exit(1)

        def watch() -> None:
            # A workbook is read whole before its first commit, however long that takes.
            while (
                left := max(turn.started, READING.noted_at) + TASK_SECONDS_MAX - time.monotonic()
            ) > 0:
                if wait([turn.future], left).done:
                    return
            give_up()

        def ended(future: "Future[str]") -> None:
            if isinstance(outcome := future.result(), Failed):
                self._report_failure(task, arguments, outcome)

        with _starting_a_thread():
            threading.Thread(target=watch, name="headrace-watch", daemon=True).start()
        turn.future.add_done_callback(ended)
