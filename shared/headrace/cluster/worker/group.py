"""A group: the one process that writes its shards, and holds their key indexes."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

from redis import RedisError

from headrace.cluster.core import names
from headrace.cluster.core.agenda import Agenda
from headrace.cluster.core.fills import RedisFillStore
from headrace.cluster.core.leases import redis_time
from headrace.cluster.core.load import note_load
from headrace.cluster.core.mirror import send_status, stored_status
from headrace.cluster.core.registry import Registration
from headrace.cluster.core.routing import Routing, read_routing
from headrace.cluster.core.transport.connection import connect, reporting_outages
from headrace.cluster.core.transport.settings import (
    REMOTE_REST_SECONDS,
    STEP_SECONDS,
    embedded_url,
    group_cache_dir,
)
from headrace.cluster.core.transport.wakeups import Failed, publisher
from headrace.cluster.inbox.chunks import RedisChunkQueue
from headrace.cluster.inbox.inbox import Inbox
from headrace.cluster.inbox.producing import ServedTable
from headrace.cluster.inbox.source import COMMIT_BYTES, InboxSource
from headrace.cluster.inbox.syncing import SYNCING, Syncer, SyncOutcome
from headrace.cluster.rebalance.migration import read_migration
from headrace.cluster.rebalance.mover import Mover
from headrace.cluster.worker.consuming import Consumers
from headrace.cluster.worker.deaths import Deaths
from headrace.cluster.worker.erasures import Erasures
from headrace.cluster.worker.exchange import Member, RedisExchange
from headrace.cluster.worker.jobs import Jobs
from headrace.cluster.worker.resharding import Resharder
from headrace.cluster.worker.turns import ReportFailure, Turn, Turns
from headrace.errors import InvalidInput, InvalidUsage, TableNotFound
from headrace.inputs.batch import Notation, Operation
from headrace.inputs.formats.input_file import ReadSettings
from headrace.sources.landing.export_source import COMPARING
from headrace.sources.landing.folder import LandingFolder
from headrace.sources.landing.listing import Folder
from headrace.sources.landing.loader import Loader
from headrace.sources.landing.polling.health import FolderHealth
from headrace.sources.landing.polling.poller import Poller
from headrace.sources.landing.polling.watcher import FolderWatcher
from headrace.sources.postgres.chunks import POLICY, ChunkSource
from headrace.storage.storage import Storage
from headrace.table.buckets.fill_counts import FillCounts
from headrace.table.core.fence import ShardFence
from headrace.table.core.layout import ShardPartition
from headrace.table.core.view import TableView
from headrace.table.index import index_copy
from headrace.table.index.key_index import KeyIndex
from headrace.table.write.crash_guard import DRAINING, LOADING, crash_marker
from headrace.table.write.ingest import IngestPolicy, ingest
from headrace.table.write.writer import Writer

DRAIN_SECONDS = 0.25  # Then the group's other tables have a turn.
_CONSUME_RESEND_SECONDS = 2  # If a turn at a topic dies, beat sends another after this long.
_CRASH_MARKERS = {names.LOAD: [LOADING, COMPARING], names.DRAIN: [DRAINING, SYNCING]}
# A Redis that was rolled back may have forgotten a move, and says nothing. That leaves only debris,
# so with many tables each is looked at less often.
_RECONCILED_SECONDS_MIN, _RECONCILED_SECONDS_A_TABLE = 60, 2

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Served:
    """What a group keeps open for one table."""

    writer: Writer
    fence: ShardFence
    folders: list[LandingFolder]
    poller: Poller
    loader: Loader
    inbox: InboxSource
    syncer: Syncer
    consumers: Consumers
    resharder: Resharder


class Group:
    """The work behind a group's tasks. Each returns a line for the task's result."""

    def __init__(
        self,
        url: str,
        state_dir: Path,
        number: int,
        holder: str,
        *,
        has_ousted: bool,
        report_failure: ReportFailure = lambda task, arguments, message: None,
    ) -> None:
        """`has_ousted` says that the lease came from a worker that may only be frozen."""
        self._number, self._holder, self._has_ousted = number, holder, has_ousted
        self._queue, self._cache_dir = names.group_queue(number), group_cache_dir(state_dir, number)
        self._redis, self._binary_redis = connect(url), connect(url, as_text=False)
        self._jobs = Jobs(publisher(url), self._redis, self._queue, self._serve)
        self._wakeups = self._jobs.wakeups
        self._turns = Turns(self._wakeups, self._queue, report_failure, self._jobs.note_failure)
        self._deaths = Deaths(self._jobs.registry, self._queue)
        self._has_run: set[tuple[str, str]] = set()
        self._polls, self._watcher = Agenda(self._redis, names.POLL, holder), FolderWatcher()
        is_embedded = url == embedded_url(state_dir)
        self._erasures = Erasures(self._binary_redis, self._cache_dir, is_embedded=is_embedded)
        self._mover = Mover(self._redis, self._wakeups, number, self._open_to_move)

    def stop(self) -> None:
        self._turns.stop()
        self._deaths.note_stop()

    def poll(self, name: str) -> str:
        def work(table: _Served, turn: Turn) -> str:
            self._polls.postpone(name, STEP_SECONDS)  # So that no second one is sent meanwhile.
            if table.poller.health.is_new:
                missing = stored_status(self._redis, name).get("missing_columns", [])
                table.poller.health.resume(missing)
            try:
                logged = table.poller.poll(partial(turn.should_pause, STEP_SECONDS))
            finally:
                # Listing a large folder must leave most of the time for loading.
                if (seconds := time.monotonic() - turn.started) > 0.1:
                    self._wakeups.hold_back(
                        names.POLL, self._queue, min(4 * seconds, STEP_SECONDS), name
                    )
                self._wake_loaders(name, table)
            self._polls.postpone(name, rest := table.poller.rest_seconds(), unless_due=True)
            self._send_health(name, table.poller.health, rest)
            return f"{logged} new files"

        return self._run(names.POLL, name, work)

    def load(self, name: str) -> str:
        def work(table: _Served, turn: Turn) -> str:
            exchange_for = partial(self._exchange, names.LOAD, name, table)
            commits = table.loader.load(partial(turn.should_pause, STEP_SECONDS), exchange_for)
            turn.is_provisional = table.loader.is_syncing and not commits
            if commits or table.loader.is_syncing:
                self._wake_loaders(name, table)
            return f"{commits} commits"

        return self._run(names.LOAD, name, work)

    def drain(self, name: str) -> str:
        def work(table: _Served, turn: Turn) -> str:
            marker = crash_marker(self._cache_dir, DRAINING, table.writer.view.definition.id)
            policy = IngestPolicy(
                commit_bytes=COMMIT_BYTES, crash_marker=marker, keeps_read_ahead=True
            )
            should_pause = partial(turn.should_pause, DRAIN_SECONDS)
            exchange = self._exchange(names.DRAIN, name, table, table.inbox.name)
            has_chunks_left = self._apply_chunks(name, table, turn)
            done = ingest(table.inbox, table.writer, table.fence, policy, should_pause, exchange)
            if done.has_paused or has_chunks_left:
                self._wakeups.send(names.DRAIN, self._queue, name)
            elif self._sync(name, table, turn) is SyncOutcome.DONE:
                done.pieces += 1
            return f"{done.pieces} pushes"

        return self._run(names.DRAIN, name, work)

    def consume(self, name: str) -> str:
        def work(table: _Served, turn: Turn) -> str:
            agenda = Agenda(self._redis, names.CONSUME, self._holder)
            agenda.postpone(name, _CONSUME_RESEND_SECONDS)
            done = table.consumers.consume(partial(turn.should_pause, STEP_SECONDS))
            # A rest makes for fewer and larger commits, but a backlog has no need of one.
            if done.has_paused or done.pieces > 1:
                self._wakeups.send(names.CONSUME, self._queue, name)
            agenda.postpone(name, 0 if table.writer.view.storage.is_local else REMOTE_REST_SECONDS)
            return f"{done.commits} commits"

        return self._run(names.CONSUME, name, work)

    def move(self, name: str, shard: int, source: int, target: int, step: str) -> str:
        arguments = name, shard, source, target, step
        return self._turns.run((names.MOVE, arguments), lambda turn: self._mover.run(*arguments))

    def reshard(self, name: str) -> str:
        return self._run(names.RESHARD, name, lambda table, turn: table.resharder.take_turn())

    def accept(
        self,
        operation: str,
        task_id: str,
        name: str,
        rows: Any,
        /,
        *,
        idempotency_key: str | None = None,
        on_bad_rows: str = "reject",  # No receipt would tell the sender of a bad row.
        **others: object,
    ) -> str:
        """Put a push task's rows in the inbox. After a `ServiceError`, try again."""
        try:
            with reporting_outages():
                if others:
                    raise InvalidUsage(
                        f"There is no keyword {min(others)!r}; use idempotency_key or on_bad_rows."
                    )
                receipt = ServedTable(self._binary_redis, self._wakeups, name).push(
                    Operation(operation),
                    rows,
                    idempotency_key=task_id if idempotency_key is None else idempotency_key,
                    on_bad_rows=on_bad_rows,
                    wait_seconds=0,
                    notation=Notation.JSON,
                )
        except (InvalidInput, InvalidUsage, TableNotFound) as error:
            logger.warning("Task %s is refused: %s", task_id, error, extra={"table": name})
            raise
        return f"accepted as push {receipt.id}"

    def reconcile(self, name: str) -> str:
        """Fence an ousted worker, and delete what a move that was cut off has left."""

        def work(table: _Served, turn: Turn) -> str:
            agenda = Agenda(self._redis, names.RECONCILE, self._holder)
            self._jobs.close_all_but(served := cast(set[str], self._redis.smembers(names.TABLES)))
            seconds = _RECONCILED_SECONDS_A_TABLE * len(served)
            agenda.postpone(name, STEP_SECONDS)
            view = table.writer.view
            ours = (
                table.fence.take_over() if self._has_ousted else view.at_latest(table.fence.shards)
            )
            self._erasures.follow(name, view)
            routing, migration = read_routing(self._redis, name), read_migration(self._redis)
            is_moving = migration.state == "running" and migration.move.table == name
            others = {n for n, owner in enumerate(routing.owners) if owner != self._number}
            syncs = table.loader.is_syncing or any(f.mode == "sync" for f in table.folders)
            # It compares and writes every shard's part of an export, or of a pushed sync.
            if (syncs or table.syncer.has_synced) and 0 in ours:
                others = set()
            # Around a reshard, the routing does not say which keys it is about to have.
            if view.state.reshard or len(routing.owners) != view.definition.shards:
                others = set()
            table.writer.index.drop(others - ({migration.move.shard} if is_moving else set()))
            if migration.state != "running":
                self._mover.let_go()
                index_copy.clear(view.storage)
            agenda.postpone(name, max(seconds, _RECONCILED_SECONDS_MIN), unless_due=True)
            return f"{len(ours)} shards"

        return self._run(names.RECONCILE, name, work)

    def _run(self, task: str, name: str, work: Callable[[_Served, Turn], str]) -> str:
        is_write = task in (names.LOAD, names.DRAIN, names.CONSUME)

        def work_and_notice(turn: Turn, table: _Served) -> str:
            outcome = work(table, turn)
            if is_write:
                table.resharder.notice()
            return outcome

        def job(turn: Turn) -> str:
            if turn.is_suspect:
                self._deaths.note_crash(task, name)
            outcome = self._jobs.run(task, name, partial(work_and_notice, turn))
            self._deaths.note_turn(task, name, is_provisional=turn.is_provisional)
            if is_write and not isinstance(outcome, Failed):
                with suppress(RedisError):
                    note_load(self._redis, name, time.monotonic() - turn.started)
            return outcome

        def has_crashed() -> bool:
            if (task, name) in self._has_run:  # Then an error has left any marker, and no crash.
                return False
            self._has_run.add((task, name))
            with suppress(RedisError):
                if task in _CRASH_MARKERS and (table := self._jobs.registry.find(name)):
                    return any(
                        crash_marker(self._cache_dir, folder, table.table_id).exists()
                        for folder in _CRASH_MARKERS[task]
                    )
            return False

        return self._turns.run((task, (name,)), job, has_crashed)

    def _apply_chunks(self, name: str, table: _Served, turn: Turn) -> bool:
        """Commit what a mirror's reader has queued. Return whether it paused first."""
        queue, writer = RedisChunkQueue(self._binary_redis, self._wakeups, name), table.writer
        if not queue.spans():
            return False
        # The reader has written the copy, so the first change may find no index at all.
        for shard in writer.view.at_latest(table.fence.shards):
            warm = partial(writer.index.warm, shard, partial(turn.should_pause, STEP_SECONDS))
            if not writer.view.at_latest(warm):
                return True
        source = ChunkSource(queue, writer.view)
        should_pause = partial(turn.should_pause, DRAIN_SECONDS)
        return ingest(source, writer, table.fence, POLICY, should_pause).has_paused

    def _sync(self, name: str, table: _Served, turn: Turn) -> SyncOutcome:
        """Take a turn at a pushed sync, and wake the groups that can go on after it."""
        outcome = table.syncer.take_turn(partial(turn.should_pause, STEP_SECONDS))
        turn.is_provisional = outcome is SyncOutcome.PAUSED
        if outcome is not SyncOutcome.NOT_DUE:
            owners = read_routing(self._redis, name).owners
            woken = {
                SyncOutcome.NOT_OURS: {owners[0]} - {self._number},
                SyncOutcome.PAUSED: {self._number},
                SyncOutcome.DONE: set(owners),
            }
            self._wakeups.wake_groups(names.DRAIN, woken[outcome], name)
        return outcome

    def _exchange(self, task: str, name: str, table: _Served, source: str) -> RedisExchange | None:
        def wake(group: int) -> None:
            self._wakeups.send(task, names.group_queue(group), name)

        routing, view = read_routing(self._redis, name), table.writer.view
        if len(set(routing.owners)) < 2 or len(routing.owners) != view.definition.shards:
            return None
        member = Member(self._number, self._holder, routing)
        return RedisExchange(self._redis, view, source, member, wake)

    def _wake_loaders(self, name: str, table: _Served) -> None:
        behind, owners = table.loader.shards_behind(), read_routing(self._redis, name).owners
        groups = (owner for shard, owner in enumerate(owners) if shard in behind)
        self._wakeups.wake_groups(names.LOAD, groups, name)
        logs = [folder.log for folder in table.folders if folder.log.waiting]
        nexts = (log.batches[log.position.batch][log.position.file] for log in logs)
        status = {
            "files": sum(log.waiting for log in logs),
            "oldest_file_ms": min((file.entry.modified_ns // 10**6 for file in nexts), default=0),
        }
        send_status(self._redis, name, status)

    def _send_health(self, name: str, health: FolderHealth, rest_seconds: float) -> None:
        now, unlogged = redis_time(self._redis), health.unlogged_seconds
        status = {
            "listed": now,
            "unlogged_since": None if unlogged is None else now - unlogged,
            "listing_due": now + rest_seconds,
            "rejected_files": health.rejected_files,
            "missing_columns": health.missing_columns,
        }
        send_status(self._redis, name, status)

    def _routed(self, name: str) -> list[int]:
        keys = names.lease_key(self._number), names.routing_key(name)
        holder, routing = cast(list[str | None], self._redis.mget(keys))
        return (
            Routing.from_json(routing).writable_by(self._number) if holder == self._holder else []
        )

    def _open_to_move(self, registration: Registration) -> tuple[TableView, KeyIndex]:
        writer = self._jobs.opened(registration).writer
        return writer.view, writer.index

    def _serve(self, registration: Registration, view: TableView) -> _Served:
        name, local_dir = registration.name, self._cache_dir
        folders = LandingFolder.of(
            view, [Folder(Storage(at), glob) for at, glob in registration.landing.items()]
        )

        def start_refresh(shard_partition: ShardPartition) -> None:
            with suppress(RedisError):  # Beat sends what is still requested.
                arguments = name, shard_partition.shard, dict(shard_partition.partition)
                self._wakeups.send(names.REFRESH, names.MAINTENANCE_QUEUE, *arguments)

        def ask_for_poll() -> None:
            with reporting_outages():
                # First, so that the poll which answers it comes after.
                now, status = redis_time(self._redis), stored_status(self._redis, name)
                is_ours = read_routing(self._redis, name).poller == self._number
                if is_ours and status.get("listing_due", now) > now:
                    send_status(self._redis, name, {"listing_due": now})
                self._polls.make_due(name)

        fill_counts = FillCounts(view, RedisFillStore(self._redis, name), start_refresh)
        writer = Writer(view, local_dir, fill_counts)
        fence = ShardFence(view, self._number, lambda: self._routed(name))
        loader = Loader(folders, writer, ReadSettings(format=registration.format), local_dir, fence)
        inbox = InboxSource(Inbox(self._binary_redis, name), writer)
        poller = Poller(folders, partial(self._watcher.subscribe, wake=ask_for_poll))
        syncer = Syncer(inbox, writer, fence, local_dir)
        consumers = Consumers(self._redis, registration, self._number, writer, fence)
        resharder = Resharder(self._redis, self._wakeups, registration, self._number, writer, fence)
        return _Served(writer, fence, folders, poller, loader, inbox, syncer, consumers, resharder)
