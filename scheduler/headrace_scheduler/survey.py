"""What maintenance is due. It is read from the tables, so a second beat is harmless."""

import random
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from redis import Redis

from headrace.cluster.core import names
from headrace.cluster.core.mirror import RedisMirror
from headrace.cluster.core.registry import REGISTRATION_SECONDS, Registration
from headrace.cluster.core.routing import read_routing
from headrace.cluster.core.transport.settings import REMOTE_REST_SECONDS
from headrace.cluster.core.transport.wakeups import Publish
from headrace.cluster.rebalance.balancing import open_groups
from headrace.cluster.worker.jobs import Jobs
from headrace.cluster.worker.maintenance import Maintained
from headrace.errors import HeadraceError
from headrace.sources.landing.seen_log import due_seen_logs
from headrace.table.admin.resharding.rebucketing import unbucketed_files
from headrace.table.core.subscriptions import has_subscriptions
from headrace.table.core.view import TableView

# Each round sends only the most pressing, so that one table cannot fill the queue.
_TASKS_PER_KIND_MAX = 16
_QUEUE_LENGTH_MAX = 300  # Redis searches the queue for each task that is sent.
# A quiet table is checked for news, and is surveyed whole for what comes with time alone. Between
# two of either it rests for a share of the time that it has been quiet.
_CHECK_SHARE, _CHECK_SECONDS_MAX, _REMOTE_CHECK_SECONDS_MAX = 0.1, 2, 30
_SURVEY_SHARE, _SURVEY_SECONDS_MAX = 0.5, 300


@dataclass
class _Rest:
    """When a table is next looked at. The times are monotonic."""

    table: Registration
    quiet_since: float
    view: TableView | None = None  # None until a survey has succeeded.
    checked: float = 0
    surveyed: float = 0
    unbucketed: int = 0  # Of a table that has been resharded, the files that are in no bucket.


class Survey:
    """Beat's round of the tables, which mirrors each to Redis and sends its due maintenance."""

    def __init__(self, publish: Publish, redis: Redis) -> None:
        def prepare(table: Registration, view: TableView) -> tuple[RedisMirror, Maintained]:
            return RedisMirror(redis, table, view), Maintained.open(redis, table.name, view)

        self._redis, self._jobs = redis, Jobs(publish, redis, names.BEAT, prepare)
        self._rests: dict[str, _Rest] = {}
        self._room = 0  # In the queue, for this round's tasks.
        self._rounds_key, self._rounds = names.rounds_key(uuid.uuid4().hex), 0

    def wake_maintenance(self) -> int:
        """Return the number of tables."""
        tables = self._jobs.registry.tables()
        listed = [table.name for table in tables]
        failing = self._jobs.registry.with_failures(listed)
        rests = {} if self._has_redis_forgotten() else self._rests
        self._jobs.close_all_but(listed)
        self._rests = {
            table.name: rest if rest and rest.table == table else _Rest(table, time.monotonic())
            for table, rest in zip(tables, map(rests.get, listed), strict=True)
        }
        self._room = _QUEUE_LENGTH_MAX - self._redis.llen(names.MAINTENANCE_QUEUE)
        due = [n for n, rest in self._rests.items() if _is_due(rest, is_failing=n in failing)]
        for name in random.sample(due, len(due)):  # So that no table always finds the queue full.
            rest = self._rests[name]
            rest.view, rest.surveyed = None, time.monotonic()
            self._jobs.run(names.SURVEY, name, partial(self._wake, name, rest))
        return len(tables)

    def _has_redis_forgotten(self) -> bool:
        """After a rollback, Redis may have an old routing for a table that has no news."""
        with self._redis.pipeline() as pipeline:
            pipeline.incr(self._rounds_key)
            pipeline.expire(self._rounds_key, 4 * REGISTRATION_SECONDS)
            expected, self._rounds = self._rounds + 1, int(pipeline.execute()[0])
        return self._rounds != expected

    def _wake(self, name: str, rest: _Rest, opened: tuple[RedisMirror, Maintained]) -> str:
        due: set[tuple[str, str]] = set()

        def send(task: str, *arguments: object) -> None:
            due.add((task, names.MAINTENANCE_QUEUE))
            self._room -= 1
            if self._room >= 0:
                self._jobs.wakeups.send(task, names.MAINTENANCE_QUEUE, name, *arguments)

        mirror, table = opened
        view, before = table.upkeep.view, table.upkeep.view.snapshot.version
        mirror.send()
        mirrored = view.snapshot.version
        for shard, partition in table.refresher.request_scheduled()[:_TASKS_PER_KIND_MAX]:
            send(names.REFRESH, shard, dict(partition))
        owed = table.upkeep.owed()
        if owed.checkpoint:
            send(names.CHECKPOINT)
        if due_seen_logs(view):
            send(names.COMPACT_SEEN_LOG)
        if owed.vacuum:
            send(names.VACUUM)
        for (shard, partition), bucket in owed.compactions[:_TASKS_PER_KIND_MAX]:
            send(names.COMPACT, shard, dict(partition), bucket)
        is_resharding = self._wake_resharders(name, rest, view)
        if self._jobs.registry.failures(name):
            if table.refresher.is_backing_off():
                due.add((names.REFRESH, names.MAINTENANCE_QUEUE))
            self._jobs.registry.withdraw_failures(name, names.MAINTENANCE_TASKS, due)
        if due or is_resharding or not before == mirrored == view.snapshot.version:
            rest.quiet_since = time.monotonic()
        rest.view = view
        return "surveyed"

    def _wake_resharders(self, name: str, rest: _Rest, view: TableView) -> bool:
        """Groups index ahead of a reshard, and after it as rows move into the new buckets."""
        before = rest.unbucketed
        rest.unbucketed = len(unbucketed_files(view)) if view.definition.reshards else 0
        if is_due := bool(view.state.reshard) or rest.unbucketed < before:
            groups = open_groups(self._redis, read_routing(self._redis, name).owners)
            self._jobs.wakeups.wake_groups(names.RESHARD, groups, name)
        return is_due


def _is_due(rest: _Rest, *, is_failing: bool) -> bool:
    now, view = time.monotonic(), rest.view
    quiet, is_remote = 0 if is_failing else now - rest.quiet_since, "://" in rest.table.location
    seconds_max = _REMOTE_CHECK_SECONDS_MAX if is_remote else _CHECK_SECONDS_MAX
    seconds = max(min(quiet * _CHECK_SHARE, seconds_max), REMOTE_REST_SECONDS * is_remote)
    if now < rest.checked + seconds:
        return False
    rest.checked = now
    if view is None or now >= rest.surveyed + min(quiet * _SURVEY_SHARE, _SURVEY_SECONDS_MAX):
        return True
    with suppress(HeadraceError):  # The survey reports it.
        # A subscription moves on without a commit.
        return view.log.has_news() or has_subscriptions(view.storage)
    return True
