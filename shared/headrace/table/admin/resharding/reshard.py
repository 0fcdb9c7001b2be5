"""A reshard as a user asks for it. Every step is in the table, so asking again goes on with it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from headrace.backoff import wait_while_moving
from headrace.errors import HeadraceError
from headrace.failpoints import Failpoint
from headrace.table.admin.resharding.rebucketing import rebucket
from headrace.table.admin.resharding.switch import commit_pending, switch
from headrace.table.core.fence import standing_of
from headrace.table.core.keys.sharding import check_shards
from headrace.table.core.state import PendingReshard
from headrace.table.core.transaction import Transaction, transact
from headrace.table.core.view import TableView
from headrace.wording import counted

# Passes the request, at each look at a cluster's progress. True ends the wait for it.
AWAITING_GROUPS = Failpoint("awaiting the groups")

PATIENCE_SECONDS = 10  # A cluster that shows no progress for so long is taken to be down.
_LOOK_SECONDS, _REMOTE_LOOK_SECONDS = 0.05, 0.5


@dataclass(frozen=True, kw_only=True)
class ReshardResult:
    """What a reshard did. It changes no row."""

    shards_before: int
    """The number of shards when it was called, which is `shards` if the switch was made before."""
    shards: int
    """The number of shards now."""
    groups: tuple[int, ...]
    """The groups that have the shards, as far as a cluster has placed them."""
    rows_moved: int
    """The rows that it rewrote into the new shards' buckets. Writes move the others."""
    version: int | None
    """The table's version at the end; None while the table has no columns."""


def reshard(
    view: TableView,
    shards: int,
    cache_dir: Path,
    *,
    rewrite: bool = True,
    show: Callable[[str], None] = lambda line: None,
) -> ReshardResult:
    """Switch to a number of shards and, with `rewrite`, then move the rows into their buckets."""
    check_shards(shards)
    before = transact(view, partial(_ask, shards))
    _await_groups(view, shards, show)
    transact(view, partial(_switch_alone, shards))
    moved = rebucket(view, cache_dir, show) if rewrite and view.definition.reshards else 0
    owners = {standing_of(view, shard).owner for shard in range(view.definition.shards)}
    return ReshardResult(
        shards_before=before,
        shards=shards,
        groups=tuple(sorted(owner for owner in owners if owner is not None)),
        rows_moved=moved,
        version=view.version,
    )


def _ask(shards: int, transaction: Transaction) -> int:
    """Return the number of shards so far. A request takes the place of any that is waiting."""
    view = transaction.view
    before, pending = view.definition.shards, view.state.reshard
    if shards == before:
        if pending:
            commit_pending(transaction, None)
    elif all(stripe.owner is None for stripe in view.state.shards.values()):
        switch(transaction, shards)  # Writers that are no group's have nothing to prepare.
    elif pending is None or pending.shards != shards:
        commit_pending(transaction, PendingReshard(shards=shards))
    return before


def _await_groups(view: TableView, shards: int, show: Callable[[str], None]) -> None:
    shown = None

    def request() -> PendingReshard | None:
        nonlocal shown
        pending = view.at_latest(lambda: view.state.reshard)
        if pending is None or pending.shards != shards:
            return None
        if pending != shown:
            shown, groups = pending, counted(len({*pending.owners}), "group")
            show(
                f"Indexing the new shards' keys, {len(pending.ready)} of {groups} ready."
                if pending.owners
                else "Waiting for the cluster to place the new shards."
            )
        return None if AWAITING_GROUPS(pending) else pending

    pause_seconds = _LOOK_SECONDS if view.storage.is_local else _REMOTE_LOOK_SECONDS
    wait_while_moving(request, PATIENCE_SECONDS, pause_seconds)


def _switch_alone(shards: int, transaction: Transaction) -> None:
    """Do what no cluster has done. That is as safe, but a group may then have to index first."""
    view = transaction.view
    if view.definition.shards == shards:
        return
    if (pending := view.state.reshard) is None or pending.shards != shards:
        raise HeadraceError(
            f"Another reshard of {view.storage.location} has taken this one's place; let it end, "
            "and reshard again if you still want to."
        )
    switch(transaction, shards)
