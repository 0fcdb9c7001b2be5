"""Running one step of a move. Before the fence a failure undoes the move; after it, finishes it."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from redis import Redis, RedisError

from headrace.cluster.core import names
from headrace.cluster.core.agenda import make_due, make_poll_due
from headrace.cluster.core.leases import lease_holders
from headrace.cluster.core.mirror import stored_routing
from headrace.cluster.core.registry import Registration, Registry
from headrace.cluster.core.routing import Routing
from headrace.cluster.core.transport.connection import describe_outage
from headrace.cluster.core.transport.wakeups import Failed, Wakeups
from headrace.cluster.rebalance.migration import Migration, Migrations, Step
from headrace.cluster.rebalance.planning import Move
from headrace.errors import HeadraceError, MigrationFailed, TableNotFound
from headrace.failpoints import Failpoint
from headrace.table.core.fence import Fenced, hand_over, keep_with, standing_of
from headrace.table.core.view import TableView
from headrace.table.index import index_copy
from headrace.table.index.key_index import KeyIndex

Open = Callable[[Registration], tuple[TableView, KeyIndex | None]]

# Passes the move and the step, when the task for it arrives. True leaves the step for a later task.
STEP_ARRIVED = Failpoint("a step's task has arrived")
# Passes the migration, before the work of its step. An error counts as a failed try.
BEFORE_STEP = Failpoint("before a move's step")

_SLICE_SECONDS = 0.1  # A step then lets the group's writes have a turn.
_TRIES_MAX = 3
_RETURN_SECONDS = 3  # When Redis comes back, workers take a moment to hold their leases again.

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Task:
    """What one run of a step works with."""

    migration: Migration
    table: Registration
    view: TableView
    index: KeyIndex | None
    should_pause: Callable[[], bool]

    def warm(self) -> bool:
        index, shard = self.index, self.migration.move.shard
        return index is None or self.view.at_latest(lambda: index.warm(shard, self.should_pause))


class Mover:
    """A worker's part in a migration: it runs the steps that fall to its group."""

    def __init__(self, redis: Redis, wakeups: Wakeups, group: int | None, open_table: Open) -> None:
        """The group is None in the maintenance worker, which stands in when no other can."""
        self._redis, self._wakeups, self._group, self._open = redis, wakeups, group, open_table
        self._queue = names.queue_of(group)
        self._migrations = Migrations(redis, wakeups)
        self._export: index_copy.Export | None = None
        self._received: tuple[str, int] | None = None  # A move, and the bytes of its copy.
        self._missed: tuple[object, float] | None = None  # A turn, and since when it has no target.

    def run(self, table: str, shard: int, source: int, target: int, step: str) -> str:
        try:
            outcome = self._run(Move(table, shard, source, target), step)
            self._wakeups.note_started(names.MOVE, self._queue, table, shard, source, target, step)
            if outcome is not None:
                self._migrations.wake()
        except RedisError as error:
            return Failed(describe_outage(error))
        return outcome or "not due"

    def _run(self, move: Move, step: str) -> str | None:
        if STEP_ARRIVED(move, step):
            return None
        found = self._migrations.read()
        if found.state != "running" or (found.move, found.step) != (move, step):
            return None
        live = lease_holders(self._redis, [move.source, move.target])
        if found.runner(live) != self._group or not self._migrations.hold_lock(found):
            return None
        if move.target not in live and step != Step.ROLLBACK and self._may_return(found):
            return None
        # Counted first, so that a step which kills its process is given up too.
        if not (
            migration := self._migrations.change(found, lambda m: replace(m, tries=m.tries + 1))
        ):
            return None
        if migration.tries > _TRIES_MAX:
            return self._give_up(migration, "its worker keeps dying; see that worker's log.")
        try:
            BEFORE_STEP(migration)
            return self._step(migration)
        except RedisError:
            raise
        except Exception as error:
            cause = str(error) if isinstance(error, HeadraceError) else repr(error)
            logger.warning("A move's %s failed: %s", step, cause, extra={"table": move.table})
            if migration.tries < _TRIES_MAX and not isinstance(error, MigrationFailed):
                return None  # Beat sends it again, which gives the cause a moment to pass.
            return self._give_up(migration, cause)

    def _may_return(self, migration: Migration) -> bool:
        if self._missed is None or self._missed[0] != migration.move_id:
            self._missed = migration.move_id, time.monotonic()
        return time.monotonic() < self._missed[1] + _RETURN_SECONDS

    def _step(self, migration: Migration) -> str:
        if (table := Registry(self._redis).find(migration.move.table)) is None:
            raise TableNotFound("the cluster no longer serves the table.")
        step, deadline = migration.step, time.monotonic() + _SLICE_SECONDS
        if migration.is_cancelling and step in (Step.EXPORT, Step.IMPORT):
            return self._go_to(migration, Step.ROLLBACK, "cancelled")
        if step in (Step.IMPORT, Step.FENCE) and self._group != migration.move.target:
            raise MigrationFailed(f"group {migration.move.target} has no live worker; start one.")
        task = _Task(migration, table, *self._open(table), lambda: time.monotonic() > deadline)
        if task.view.at_latest(lambda: _is_outdated(migration.move, task.view)):
            return self._abandon(task)
        return {
            Step.EXPORT: self._copy_out,
            Step.IMPORT: self._copy_in,
            Step.FENCE: self._fence,
            Step.SWEEP: self._sweep,
            Step.CLEANUP: self._clean_up,
            Step.ROLLBACK: self._roll_back,
        }[step](task)

    def _copy_out(self, task: _Task) -> str:
        migration, move = task.migration, task.migration.move
        if self._group != move.source or task.index is None:
            return self._go_to(migration, Step.IMPORT, "the source is down, so the target rebuilds")
        if self._export is None or self._export.move != migration.move_id:
            self.let_go()
            if not task.warm():
                return self._go_to(migration, Step.EXPORT, "indexing")
            runs = task.index.run_files(move.shard)
            self._export = index_copy.Export(task.view.storage, migration.move_id, runs)
        is_done = self._export.send(task.should_pause)
        outcome = f"sent {self._export.sent_bytes:,} bytes"
        if is_done:
            self.let_go()
        return self._go_to(migration, Step.IMPORT if is_done else Step.EXPORT, outcome)

    def _copy_in(self, task: _Task) -> str:
        migration, shard = task.migration, task.migration.move.shard
        if task.index and (self._received is None or self._received[0] != migration.move_id):
            task.index.forget(shard)
            folder = task.index.folder(shard).path
            size = index_copy.receive(
                task.view.storage, migration.move_id, folder, task.should_pause
            )
            if size is None:
                return self._go_to(migration, Step.IMPORT, "receiving")
            self._received = migration.move_id, size
        if not (task.warm() and self._received):
            return self._go_to(migration, Step.IMPORT, "catching up")
        outcome = f"received {self._received[1]:,} bytes, caught up to version {task.view.version}"
        return self._go_to(migration, Step.FENCE, outcome)

    def _fence(self, task: _Task) -> str:
        migration, move = task.migration, task.migration.move

        def check() -> None:
            found = self._migrations.read()
            if found.turn != migration.turn or found.is_cancelling:
                raise Fenced

        task.warm()  # The less is left for the sweep, the shorter the shard's writes wait.
        try:
            epoch = hand_over(task.view, move.shard, move.target, check)
        except Fenced:
            return self._go_to(migration, Step.ROLLBACK, "cancelled")
        self._flip(task)
        return f"epoch {epoch}"

    def _flip(self, task: _Task) -> None:
        fenced, shard = stored_routing(task.table, task.view), task.migration.move.shard
        self._migrations.change(
            task.migration,
            lambda migration: migration.at(Step.SWEEP),
            lambda routing: replace(routing.merged_with(fenced), sweeping=shard),
        )

    def _sweep(self, task: _Task) -> str:
        if self._group == task.migration.move.target and not task.warm():
            return self._go_to(task.migration, Step.SWEEP, "catching up")
        self._go_to(task.migration, Step.CLEANUP)
        self._wakeups.wake_groups(names.DRAIN, [task.migration.move.target], task.table.name)
        return f"caught up to version {task.view.version}"

    def _clean_up(self, task: _Task) -> str:
        move = task.migration.move
        if task.index is not None and self._group == move.source:
            task.index.drop([move.shard])
        index_copy.clear(task.view.storage)
        self._end(task.migration, is_done=True)
        logger.info("Moved %s.", move, extra={"table": move.table})
        return "moved"

    def _roll_back(self, task: _Task) -> str:
        move, view = task.migration.move, task.view
        if task.migration.may_be_fenced and not keep_with(view, move.shard, move.source):
            self._flip(task)
            return "the fence had landed, so the move goes on"
        if task.index is not None and self._group == move.target:
            task.index.drop([move.shard])
        index_copy.clear(view.storage)
        self._end(task.migration, is_done=False)
        return "undone"

    def _abandon(self, task: _Task) -> str:
        migration = task.migration
        error = f"{migration.move.table} has been resharded since the plan; plan a new migration."
        self.let_go()
        index_copy.clear(task.view.storage)
        self._migrations.change(migration, lambda found: found, _not_sweeping)
        self._end(migration, is_done=False, error=error)
        return Failed(error)

    def _give_up(self, migration: Migration, cause: str) -> str:
        error = f"Moving {migration.move} failed in its {migration.step}: {cause}"
        if migration.step in (Step.CLEANUP, Step.ROLLBACK):
            self._end(migration, is_done=migration.step == Step.CLEANUP, error=error)
            return Failed(error)
        step = Step.CLEANUP if migration.step == Step.SWEEP else Step.ROLLBACK
        return self._go_to(migration, step, Failed(error), error)

    def _go_to(
        self, migration: Migration, step: Step, outcome: str = "", error: str | None = None
    ) -> str:
        if step is Step.ROLLBACK:
            self.let_go()
        reroute = _not_sweeping if step is Step.CLEANUP else None
        self._migrations.change(migration, lambda found: found.at(step, error), reroute)
        return outcome

    def _end(self, migration: Migration, *, is_done: bool, error: str | None = None) -> None:
        self._migrations.change(
            migration, lambda found: found.at(found.step, error).after_move(is_done=is_done)
        )
        # Whatever this step could not reach, such as a dead group's disk, is tidied from there.
        move = migration.move
        if error or self._group != (move.source if is_done else move.target):
            make_due(self._redis, names.RECONCILE, move.table, [move.source, move.target])
        # The target may have files to load, or the folders to watch.
        make_poll_due(self._redis, move.table)

    def let_go(self) -> None:
        """Close the runs that an export holds open."""
        if self._export is not None:
            self._export.close()
            self._export = None


def _is_outdated(move: Move, view: TableView) -> bool:
    """After a reshard, a move stands only if its number is still that of one of its source's."""
    if not view.definition.reshards:
        return False
    is_gone = move.shard >= view.definition.shards
    return is_gone or standing_of(view, move.shard).owner not in (None, move.source, move.target)


def _not_sweeping(routing: Routing) -> Routing:
    return replace(routing, sweeping=None)
