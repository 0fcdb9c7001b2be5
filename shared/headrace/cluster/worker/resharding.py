"""A group's part in a reshard: it indexes the keys that it is to have, while its writes go on.

The request, the plan and each group's readiness are commits, so none of them depends on Redis. The
last group to be ready makes the switch.
"""

import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from redis import Redis

from headrace.cluster.core import names
from headrace.cluster.core.agenda import make_due
from headrace.cluster.core.leases import lease_holders
from headrace.cluster.core.mirror import RedisMirror, send_status, stored_routing
from headrace.cluster.core.registry import Registration
from headrace.cluster.core.routing import read_routing
from headrace.cluster.core.transport.wakeups import Wakeups
from headrace.cluster.rebalance.balancing import plan_new_shards
from headrace.cluster.rebalance.migration import read_migration
from headrace.table.admin.resharding.switch import commit_pending, switch
from headrace.table.core.fence import ShardFence
from headrace.table.core.keys.sharding import Sharding
from headrace.table.core.state import PendingReshard
from headrace.table.core.transaction import Transaction, transact
from headrace.table.write.writer import Writer
from headrace.wording import counted

_SLICE_SECONDS = 0.1  # Then the group's writes have a turn.
SIGN_SECONDS = 3  # Between two commits that tell whoever asked that the cluster is at work.

logger = logging.getLogger(__name__)


class Resharder:
    """The part of a group that plans, prepares and completes the reshards of one table."""

    def __init__(
        self,
        redis: Redis,
        wakeups: Wakeups,
        table: Registration,
        group: int,
        writer: Writer,
        fence: ShardFence,
    ) -> None:
        self._redis, self._wakeups, self._table, self._group = redis, wakeups, table, group
        self._view, self._index, self._fence = writer.view, writer.index, fence
        self._seen: tuple[PendingReshard | None, float] = None, 0  # And since when.

    def notice(self) -> None:
        """Act on what a write has seen of a reshard. Beat may be slower, or not be surveying."""
        view, name = self._view, self._table.name
        if view.state.reshard:
            self._wake(names.RESHARD, [self._group])
        if view.definition.reshards and not self._is_routed():
            # This has the registrar look at the table, and place any shard that has no group.
            send_status(self._redis, name, {"definition": view.definition_number})
            self._announce()

    def take_turn(self) -> str:
        """Do a slice of what is owed, and return a line for the task's result."""
        view, deadline = self._view, time.monotonic() + _SLICE_SECONDS
        is_warm = view.at_latest(partial(self._warm, lambda: time.monotonic() > deadline))
        warmed = view.state.reshard if is_warm else None
        before = view.definition.sharding
        outcome = transact(view, partial(self._attempt, warmed))
        if view.definition.sharding != before:
            self._announce()
            shards = counted(view.definition.shards, "shard")
            logger.info("Resharded to %s.", shards, extra={"table": self._table.name})
        elif outcome == "planned" and (pending := view.state.reshard):
            self._wake(names.RESHARD, pending.owners)
        if not is_warm:
            self._wake(names.RESHARD, [self._group])
        return outcome

    def _warm(self, should_pause: Callable[[], bool]) -> bool:
        sharding, shards = self._view.definition.sharding, self._fence.shards()
        if pending := self._view.state.reshard:
            sharding = Sharding(pending.shards)
            shards = [shard for shard, owner in enumerate(pending.owners) if owner == self._group]
        return all(self._index.warm_for(sharding, shard, should_pause) for shard in shards)

    def _attempt(self, warmed: PendingReshard | None, transaction: Transaction) -> str:
        """`warmed` is the plan for which this group's index is ready."""
        if (pending := self._view.state.reshard) is None:
            return "no reshard"
        groups = set(pending.owners)
        if self._is_moving():
            return self._waiting(transaction, pending, "waits for a migration")
        if not groups or groups - lease_holders(self._redis, groups).keys():
            if (owners := self._plan(pending.shards)) == pending.owners:
                return "no group is alive"
            commit_pending(transaction, replace(pending, owners=owners, ready=[]))
            return "planned"
        if self._group not in groups:
            return "has no part"
        if warmed is None or warmed.owners != pending.owners:
            return self._waiting(transaction, pending, "indexing")
        if groups <= {self._group, *pending.ready}:
            switch(transaction, pending.shards, pending.owners)
            return "switched"
        if self._group not in pending.ready:
            commit_pending(transaction, replace(pending, ready=[*pending.ready, self._group]))
        return "ready"

    def _waiting(self, transaction: Transaction, pending: PendingReshard, outcome: str) -> str:
        if self._seen[0] != pending:
            self._seen = pending, time.monotonic()
        elif time.monotonic() > self._seen[1] + SIGN_SECONDS:
            commit_pending(transaction, replace(pending, steps=pending.steps + 1))
        return outcome

    def _is_moving(self) -> bool:
        migration = read_migration(self._redis)
        left = migration.moves[migration.completed :] if migration.state == "running" else ()
        return any(move.table == self._table.name for move in left)

    def _plan(self, shards: int) -> list[int]:
        old, new = self._view.definition.sharding, Sharding(shards)
        owners = stored_routing(self._table, self._view).owners
        met = (old.shards_meeting(new, shard) for shard in range(shards))
        heirs = [owners[each[len(each) // 2]] for each in met]
        return plan_new_shards(self._redis, self._table.name, heirs)

    def _is_routed(self) -> bool:
        routing = read_routing(self._redis, self._table.name)
        return len(routing.owners) == self._view.definition.shards

    def _announce(self) -> None:
        """Route the new shards, if they are placed, and wake their groups."""
        table, view = self._table, self._view
        RedisMirror(self._redis, table, view).send_routing()
        if not self._is_routed():
            return
        groups = set(stored_routing(table, view).owners)
        for task, is_wanted in (
            (names.DRAIN, True),
            (names.LOAD, table.landing),
            (names.CONSUME, table.topics),
        ):
            self._wake(task, groups if is_wanted else ())
        make_due(self._redis, names.POLL, table.name, groups)

    def _wake(self, task: str, groups: Iterable[int]) -> None:
        self._wakeups.wake_groups(task, groups, self._table.name)
