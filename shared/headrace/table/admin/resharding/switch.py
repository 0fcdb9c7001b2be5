"""The commits of a reshard: the request that a cluster prepares for, and the switch itself.

The switch rewrites no file. It changes the definition, which every writer follows, and carries each
range of keys' positions and floor over to the stripe that has those keys now.
"""

import secrets
from collections.abc import Sequence
from dataclasses import replace

from headrace.table.core.journal import IDEMPOTENCY, RECEIPTS
from headrace.table.core.keys.sharding import Reshard, Sharding
from headrace.table.core.state import PendingReshard, ShardState, TableState
from headrace.table.core.transaction import Transaction

RESHARD = "RESHARD"
PREPARE_RESHARD = "PREPARE RESHARD"


def commit_pending(transaction: Transaction, pending: PendingReshard | None) -> None:
    transaction.commit(PREPARE_RESHARD, state=replace(transaction.view.state, reshard=pending))


def switch(transaction: Transaction, shards: int, owners: Sequence[int] = ()) -> None:
    """Commit a new number of shards. Without `owners`, a cluster places them as a new table's."""
    view = transaction.view
    state, old = view.state, view.definition.sharding
    seams = tuple(sorted(set(_seams(state, old)).difference(Sharding(shards).starts)))
    record = Reshard(
        shards_before=old.shards,
        mark_before=old.mark,
        after_version=view.snapshot.version,
        at_ms=view.now_ms(),
        seams=seams,
    )
    definition = replace(
        view.definition,
        shards=shards,
        mark=_new_mark(),
        reshards=(*view.definition.reshards, record),
    )
    new = definition.sharding
    # Every epoch is later than all before it, which also tells the new routing from the old.
    epoch = state.last_epoch + 1 if state.last_epoch else 0
    stripes = {
        number: replace(
            state.shard(old.stripe_at(start)),
            epoch=epoch,
            owner=owners[new.shard_of(number)] if owners else None,
        )
        for number, start in enumerate(new.starts)
    }
    written = {number: stripe for number, stripe in stripes.items() if stripe != ShardState()}
    transaction.commit(
        RESHARD, state=replace(state, shards=written, reshard=None), definition=definition
    )


def _seams(state: TableState, old: Sharding) -> list[int]:
    """Return the places where the keys on the two sides may have had different input."""
    # Only groups record a write for some of the stripes, and Redis may have lost it for the rest.
    if state.last_epoch and (state.segments(IDEMPOTENCY) or state.segments(RECEIPTS)):
        return old.starts
    reached = [(each.positions, each.floor) for each in map(state.shard, range(old.stripes))]
    return [old.starts[n] for n in range(1, old.stripes) if reached[n] != reached[n - 1]]


def _new_mark() -> str:
    """A random UUID's thirteenth digit is 4, so no file of the first sharding begins like this."""
    return f"{secrets.token_hex(6)}0"
