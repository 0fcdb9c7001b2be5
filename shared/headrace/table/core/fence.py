"""The fence: which shards a consumer of a source may write, and the epochs that enforce it.

A process begins a new epoch with its first commit to a shard. Whoever comes next does the same, so
a process that was only thought dead finds another epoch than it saw, and commits nothing.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

from headrace.errors import HeadraceError
from headrace.table.core.keys.sharding import Sharding
from headrace.table.core.state import ShardState, TableState
from headrace.table.core.transaction import Transaction, transact
from headrace.table.core.view import TableView


class Preempted(HeadraceError):
    """The table has changed under a write, which committed nothing. Look at the table again."""


class Fenced(Preempted):
    """A shard has passed to another process."""


class PositionMoved(Preempted):
    """What was read from a source is no longer what the table needs next."""


class Resharded(Preempted):
    """The keys are divided differently than when the write chose its shards."""


@dataclass(frozen=True)
class Claim:
    """The stripes that a group's process found to be its own, each with its epoch at the time."""

    group: int
    epochs: Mapping[int, int]
    begun: frozenset[int]  # The stripes whose epoch this process began.
    sharding: Sharding

    def applied_to(self, state: TableState, stripes: Collection[int]) -> TableState:
        """Return the state to commit, unless one of the stripes has been taken since."""
        stripes = self._whole_shards(stripes)
        if any(state.shard(stripe).epoch != self.epochs.get(stripe) for stripe in stripes):
            raise Fenced("A shard is in a later epoch.")
        return state.handed_to(
            self.group, [stripe for stripe in stripes if stripe not in self.begun]
        )

    def after_commit(self, stripes: Collection[int]) -> "Claim":
        stripes = self._whole_shards(stripes)
        raised = {stripe: self.epochs[stripe] + 1 for stripe in stripes if stripe not in self.begun}
        return replace(self, epochs={**self.epochs, **raised}, begun=self.begun.union(stripes))

    def _whole_shards(self, stripes: Collection[int]) -> list[int]:
        """A shard has one owner, so its stripes are taken together."""
        shards = sorted(set(map(self.sharding.shard_of, stripes)))
        return [n for shard in shards for n in self.sharding.stripes_in(shard)]


class ShardFence:
    """One process's standing with the shards of one table."""

    def __init__(self, view: TableView, group: int, routed: Callable[[], Collection[int]]) -> None:
        """`routed` gives the group's shards, or none unless this process holds its lease now."""
        self._view, self._group, self._routed = view, group, routed
        self._begun: dict[int, int] = {}  # Epochs, by stripe.

    def claim(self) -> Claim:
        # The table before the lease: if the lease is lost after this, the epoch rises after it too.
        state, sharding = self._view.state, self._view.definition.sharding
        # Just after a reshard, the routing may still be of the old shards.
        routed = (n for s in self._routed() if s < sharding.shards for n in sharding.stripes_in(s))
        ours = (n for n in routed if state.shard(n).owner in (None, self._group))
        epochs = {stripe: state.shard(stripe).epoch for stripe in sorted(ours)}
        begun = frozenset(n for n, epoch in epochs.items() if self._begun.get(n) == epoch)
        return Claim(self._group, epochs, begun, sharding)

    def stripes(self) -> list[int]:
        return list(self.claim().epochs)

    def shards(self) -> list[int]:
        return sorted(set(map(self._view.definition.sharding.shard_of, self.stripes())))

    def note_committed(self, claim: Claim, stripes: Collection[int]) -> Claim:
        """Remember the epochs that a commit under this claim began. Return the claim after it."""
        claim = claim.after_commit(stripes)
        self._begun.update((stripe, claim.epochs[stripe]) for stripe in claim.begun)
        return claim

    def take_over(self) -> list[int]:
        """Begin the epochs now, for a predecessor that may still be alive."""

        def attempt(transaction: Transaction) -> list[int]:
            claim, before = self.claim(), self._view.state
            if (state := claim.applied_to(before, claim.epochs)) != before:
                transaction.commit("TAKE OVER", state=state)
            self.note_committed(claim, claim.epochs)
            return sorted(set(map(self._view.definition.sharding.shard_of, claim.epochs)))

        return transact(self._view, attempt)


def standing_of(view: TableView, shard: int) -> ShardState:
    """Return a shard's first stripe, whose owner and epoch the others share."""
    return view.state.shard(_stripes_in(view, shard)[0])


def _stripes_in(view: TableView, shard: int) -> range:
    if shard >= view.definition.shards:
        raise Resharded(f"the table has been resharded, and has no shard {shard} now.")
    return view.definition.sharding.stripes_in(shard)


def hand_over(view: TableView, shard: int, target: int, check: Callable[[], None]) -> int:
    """Fence a shard's consumer, and give the shard to a group. Return the new epoch."""

    def attempt(transaction: Transaction) -> None:
        if standing_of(view, shard).owner != target:
            check()
            state = view.state.handed_to(target, _stripes_in(view, shard))
            transaction.commit("MOVE SHARD", state=state)

    transact(view, attempt)
    return standing_of(view, shard).epoch


def keep_with(view: TableView, shard: int, source: int) -> bool:
    """Make a `hand_over` that has stalled lose its race. Return False if it has landed instead."""

    def attempt(transaction: Transaction) -> bool:
        if is_kept := standing_of(view, shard).owner in (None, source):
            state = view.state.handed_to(source, _stripes_in(view, shard))
            transaction.commit("KEEP SHARD", state=state)
        return is_kept

    return transact(view, attempt)
