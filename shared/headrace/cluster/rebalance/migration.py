"""The cluster's one migration: its record in Redis, its lock, and whose turn it is."""

import math
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, Literal, cast

from redis import Redis, RedisError

from headrace.cluster.core import names
from headrace.cluster.core.leases import Lease, lease_holders
from headrace.cluster.core.records import decode_record, encode_record
from headrace.cluster.core.registry import Registry
from headrace.cluster.core.routing import Routing, read_routing, read_routings
from headrace.cluster.core.transport.wakeups import Wakeups
from headrace.cluster.rebalance.planning import Move, Plan
from headrace.errors import MigrationFailed, MigrationRefused, ServiceError
from headrace.failpoints import Failpoint
from headrace.stored import Members

MigrationState = Literal["idle", "running", "completed", "cancelled", "failed"]

# Passes the migration as it is and as it will be, before the change is written to Redis.
BEFORE_CHANGE = Failpoint("before a migration changes")

OUTAGE_SECONDS_MAX = 60  # How long `follow` waits for a Redis that does not answer.
_LOCK_SECONDS = 30
_RECORD_SECONDS = 7 * 86400  # How long a migration that has stopped can be resumed.
_MIGRATION = Members(
    "id", "state", "moves", "completed", "step", "tries", "may_be_fenced", "is_cancelling", "error"
)


class Step(StrEnum):
    """The steps of one move, in order. A move that is undone ends with a rollback instead."""

    EXPORT = "copy out"
    IMPORT = "copy in"
    FENCE = "fence"
    SWEEP = "sweep"
    CLEANUP = "cleanup"
    ROLLBACK = "rollback"


@dataclass(frozen=True, kw_only=True)
class MigrationProgress:
    """How far a migration has got, and how it ended if it has."""

    state: MigrationState = "idle"
    moves: tuple[Move, ...] = ()
    completed: int = 0
    """How many of the moves are done. They run in order."""
    phase: str | None = None
    """Of the move in hand: copy, fence, sweep, cleanup or rollback."""
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class Migration:
    """The stored record of a migration: its moves, and the step that the one in hand is at."""

    id: str = ""
    state: MigrationState = "idle"
    moves: tuple[Move, ...] = ()
    completed: int = 0
    step: Step = Step.EXPORT
    tries: int = 0  # Of the step, since it last got on.
    may_be_fenced: bool = False  # A fence for the move in hand has been asked for.
    is_cancelling: bool = False
    error: str | None = None  # It stops the migration once the move in hand is done or undone.

    @property
    def move(self) -> Move:
        return self.moves[self.completed]

    @property
    def move_id(self) -> str:
        return f"{self.id}-{self.completed:06}"

    @property
    def turn(self) -> tuple[object, ...]:
        return self.id, self.state, self.completed, self.step

    @property
    def progress(self) -> MigrationProgress:
        return MigrationProgress(
            state=self.state,
            moves=self.moves,
            completed=self.completed,
            phase=self.step.split()[0] if self.state == "running" else None,
            error=self.error,
        )

    def at(self, step: Step, error: str | None = None) -> "Migration":
        may_be_fenced = step is Step.FENCE or (self.may_be_fenced and step is not Step.EXPORT)
        return replace(
            self, step=step, tries=0, may_be_fenced=may_be_fenced, error=self.error or error
        )

    def after_move(self, *, is_done: bool) -> "Migration":
        ended = replace(self.at(Step.EXPORT), completed=self.completed + is_done)
        if ended.error:
            return replace(ended, state="failed")
        if ended.completed == len(ended.moves):
            return replace(ended, state="completed")
        return replace(ended, state="cancelled") if ended.is_cancelling or not is_done else ended

    def runner(self, live: Mapping[int, str]) -> int | None:
        """Return the group that runs the step, or None if it falls to the maintenance worker."""
        source, target = self.move.source, self.move.target
        able = [source, target] if self.step in (Step.EXPORT, Step.CLEANUP) else [target, source]
        return next((group for group in able if group in live), None)


def cluster_routing(redis: Redis) -> list[tuple[str, int, int]]:
    tables = Registry(redis).tables()
    return [
        (table.name, shard, group)
        for table, routing in zip(tables, read_routings(redis, tables), strict=True)
        for shard, group in enumerate(routing.owners or table.first_owners)
    ]


class Migrations:
    """Starts, follows, changes and cancels the cluster's one migration."""

    def __init__(self, redis: Redis, wakeups: Wakeups) -> None:
        self._redis, self._wakeups = redis, wakeups

    def read(self) -> Migration:
        return read_migration(self._redis)

    def start(self, plan: Plan) -> Migration:
        state: MigrationState = "running" if plan.moves else "completed"
        migration = Migration(id=uuid.uuid4().hex, state=state, moves=plan.moves)
        with self._locked(migration):
            if tuple(cluster_routing(self._redis)) != plan._routing:
                raise MigrationRefused(
                    "The routing has changed since this plan; calculate it again."
                )
            self._begin(migration)
        if plan._emptied is not None:
            self._redis.sadd(names.EMPTIED, plan._emptied)
        emptied = cast(set[str], self._redis.smembers(names.EMPTIED))
        if opened := [group for group in emptied if int(group) in plan._opened]:
            self._redis.srem(names.EMPTIED, *opened)
        return migration

    def resume(self) -> Migration:
        found = self.read()
        if found.state == "running":
            self.wake()
            return found
        if not (left := found.moves[found.completed :]):
            raise MigrationRefused("There is no migration to resume; plan a new one.")
        migration = Migration(
            id=uuid.uuid4().hex, state="running", moves=found.moves, completed=found.completed
        )
        with self._locked(migration):
            if not {(m.table, m.shard, m.source) for m in left} <= set(
                cluster_routing(self._redis)
            ):
                raise MigrationRefused("The routing has changed since; plan a new migration.")
            self._begin(migration)
        return migration

    def cancel(self) -> Migration:
        found = self.read()
        while found.state == "running" and not found.is_cancelling:
            self.change(found, lambda migration: replace(migration, is_cancelling=True))
            found = self.read()
        return found

    def follow(self, migration: Migration) -> Iterator[MigrationProgress]:
        """Yield each change in its progress, until it stops. Raise if it fails meanwhile."""
        yield (shown := migration.progress)
        answered = time.monotonic()
        while shown.state == "running":
            time.sleep(0.02)
            try:
                found, answered = self.read(), time.monotonic()
            except RedisError as error:
                if time.monotonic() - answered < OUTAGE_SECONDS_MAX:
                    continue
                raise ServiceError(
                    f"Redis has not answered for a minute ({error}). The migration goes on once it "
                    "is back; follow it with 'headrace rebalance --resume'."
                ) from error
            if found.id != migration.id:
                raise MigrationFailed(
                    "Redis has lost the migration, or another has followed it. The moves that "
                    "were completed stand; see 'headrace status', and plan again."
                )
            if found.progress != shown:
                yield (shown := found.progress)
            if found.state == "failed":
                raise MigrationFailed(f"{found.error} The moves before it stand.")

    def change(
        self,
        expected: Migration,
        change: Callable[[Migration], Migration],
        reroute: Callable[[Routing], Routing] | None = None,
    ) -> Migration | None:
        """Change the record, and with it the move's routing, unless it has moved on."""
        key = names.routing_key(expected.move.table)

        def attempt(pipeline: Any) -> Any:
            if (found := read_migration(pipeline)).turn != expected.turn:
                return None
            changed, routing = change(found), read_routing(pipeline, expected.move.table)
            BEFORE_CHANGE(found, changed)
            pipeline.multi()
            _write(pipeline, changed)
            if reroute is not None and routing.owners:
                pipeline.set(key, reroute(routing).to_json(), keepttl=True)
            return changed

        changed = self._redis.transaction(attempt, names.MIGRATION, key, value_from_callable=True)
        return cast(Migration | None, changed)

    def hold_lock(self, migration: Migration) -> bool:
        """Take or renew the lock of a migration, unless it has stopped since it was read."""

        def attempt(pipeline: Any) -> Any:
            found, holder = read_migration(pipeline), pipeline.get(names.MIGRATION_LOCK)
            is_running = (found.id, found.state) == (migration.id, "running")
            if not is_running or holder not in (None, "", migration.id):
                return False
            pipeline.multi()
            pipeline.set(names.MIGRATION_LOCK, migration.id, ex=_LOCK_SECONDS)
            return True

        watched = names.MIGRATION, names.MIGRATION_LOCK
        return bool(self._redis.transaction(attempt, *watched, value_from_callable=True))

    def wake(self) -> None:
        """Send the step that is owed, and renew the lock."""
        migration = self.read()
        if migration.state == "running" and self.hold_lock(migration):
            move = migration.move
            group = migration.runner(lease_holders(self._redis, [move.source, move.target]))
            queue = names.queue_of(group)
            self._wakeups.send(names.MOVE, queue, *_listed(move), migration.step.value)

    @contextmanager
    def _locked(self, migration: Migration) -> Iterator[None]:
        """The lock stays held if the migration is then running."""
        # One that has lost its lock, with no worker or beat to renew it, may be between two steps.
        is_ours = self._lock(migration).hold()
        try:
            if not is_ours or self.read().state == "running":
                raise MigrationRefused(
                    "Another migration is running; wait for it, or 'headrace rebalance --cancel'."
                )
            yield
        except MigrationRefused:
            self._lock(migration).release()
            raise

    def _begin(self, migration: Migration) -> None:
        targets = {move.target for move in migration.moves[migration.completed :]}
        if dead := sorted(targets - lease_holders(self._redis, targets).keys()):
            raise MigrationRefused(
                f"Group {dead[0]} has no live worker; start one with 'headrace worker --group "
                f"{dead[0]}'."
            )
        with self._redis.pipeline() as pipeline:
            _write(pipeline, migration)
            pipeline.execute()
        self.wake()

    def _lock(self, migration: Migration) -> Lease:
        return Lease(self._redis, names.MIGRATION_LOCK, migration.id, _LOCK_SECONDS)


def read_migration(redis: Redis) -> Migration:
    if not (stored := cast(str | None, redis.get(names.MIGRATION))):
        return Migration()
    fields = decode_record(_MIGRATION, stored, "the migration")
    fields["moves"] = tuple(Move(*move) for move in fields["moves"])
    fields["step"] = Step(fields["step"])
    return Migration(**fields)


def last_stopped(redis: Redis) -> tuple[Migration, float]:
    """Return the last migration, and the seconds since it stopped, which are 0 while it runs."""
    if (migration := read_migration(redis)).state == "idle":
        return Migration(state="completed"), math.inf
    left = redis.ttl(names.MIGRATION)
    return migration, _RECORD_SECONDS - left if left >= 0 else 0


def _listed(move: Move) -> tuple[str, int, int, int]:
    """As it is stored, and as its task takes it."""
    return move.table, move.shard, move.source, move.target


def _write(pipeline: Any, migration: Migration) -> None:
    moves = list(map(_listed, migration.moves))
    is_running = migration.state == "running"
    stored = encode_record(_MIGRATION.dump(migration) | {"moves": moves})
    pipeline.set(names.MIGRATION, stored, ex=None if is_running else _RECORD_SECONDS)
    if not is_running:
        pipeline.delete(names.MIGRATION_LOCK)
