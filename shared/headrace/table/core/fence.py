"""The fence: which shards a consumer of a source may write, and the epochs that enforce it.

A process begins a new epoch with its first commit to a shard. Whoever comes next does the same, so
a process that was only thought dead finds another epoch than it saw, and commits nothing.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

from headrace.errors import HeadraceError
from headrace.table.core.state import TableState
from headrace.table.core.transaction import Transaction, transact
from headrace.table.core.view import TableView


class Preempted(HeadraceError):
    """The table has changed under a write, which committed nothing. Look at the table again."""


class Fenced(Preempted):
    """A shard has passed to another process."""


class PositionMoved(Preempted):
    """What was read from a source is no longer what the table needs next."""


@dataclass(frozen=True)
class Claim:
    """The shards that a group's process found to be its own, each with its epoch at the time."""

    group: int
    epochs: Mapping[int, int]
    begun: frozenset[int]  # The shards whose epoch this process began.

    def applied_to(self, state: TableState, shards: Collection[int]) -> TableState:
        """Return the state to commit, unless one of the shards has been taken since."""
        if any(state.shard(shard).epoch != self.epochs.get(shard) for shard in shards):
            raise Fenced("A shard is in a later epoch.")
        return state.handed_to(self.group, [shard for shard in shards if shard not in self.begun])

    def after_commit(self, shards: Collection[int]) -> "Claim":
        raised = {shard: self.epochs[shard] + 1 for shard in shards if shard not in self.begun}
        return replace(self, epochs={**self.epochs, **raised}, begun=self.begun.union(shards))


class ShardFence:
    """One process's standing with the shards of one table."""

    def __init__(self, view: TableView, group: int, routed: Callable[[], Collection[int]]) -> None:
        """`routed` gives the group's shards, or none unless this process holds its lease now."""
        self._view, self._group, self._routed = view, group, routed
        self._begun: dict[int, int] = {}  # Epochs, by shard.

    def claim(self) -> Claim:
        # The table before the lease: if the lease is lost after this, the epoch rises after it too.
        state = self._view.state
        ours = (n for n in self._routed() if state.shard(n).owner in (None, self._group))
        epochs = {shard: state.shard(shard).epoch for shard in sorted(ours)}
        begun = frozenset(n for n, epoch in epochs.items() if self._begun.get(n) == epoch)
        return Claim(self._group, epochs, begun)

    def shards(self) -> list[int]:
        return list(self.claim().epochs)

    def note_committed(self, claim: Claim, shards: Collection[int]) -> Claim:
        """Remember the epochs that a commit under this claim began. Return the claim after it."""
        claim = claim.after_commit(shards)
        self._begun.update((shard, claim.epochs[shard]) for shard in shards)
        return claim

    def take_over(self) -> list[int]:
        """Begin the epochs now, for a predecessor that may still be alive."""

        def attempt(transaction: Transaction) -> list[int]:
            claim, before = self.claim(), self._view.state
            if (state := claim.applied_to(before, claim.epochs)) != before:
                transaction.commit("TAKE OVER", state=state)
            return list(self.note_committed(claim, claim.epochs).epochs)

        return transact(self._view, attempt)


def hand_over(view: TableView, shard: int, target: int, check: Callable[[], None]) -> int:
    """Fence a shard's consumer, and give the shard to a group. Return the new epoch."""

    def attempt(transaction: Transaction) -> None:
        if view.state.shard(shard).owner != target:
            check()
            transaction.commit("MOVE SHARD", state=view.state.handed_to(target, [shard]))

    transact(view, attempt)
    return view.state.shard(shard).epoch


def keep_with(view: TableView, shard: int, source: int) -> bool:
    """Make a `hand_over` that has stalled lose its race. Return False if it has landed instead."""

    def attempt(transaction: Transaction) -> bool:
        if is_kept := view.state.shard(shard).owner in (None, source):
            transaction.commit("KEEP SHARD", state=view.state.handed_to(source, [shard]))
        return is_kept

    return transact(view, attempt)
