"""Which shards a consumer of a source may write, and the epochs that fence it.

A process begins a new epoch with its first commit to a shard. Whoever comes next does the same, so
a process that was only thought dead finds another epoch than it saw, and commits nothing.
"""

from collections.abc import Callable, Collection

from headrace.errors import HeadraceError
from headrace.table.core.state import TableState
from headrace.table.core.view import TableView


class Overtaken(HeadraceError):
    """Another writer has done this work, or has taken over. Look at the table again."""


class ShardFence:
    def __init__(self, view: TableView, group: int, routed: Callable[[], Collection[int]]) -> None:
        """`routed` gives the group's shards, or none unless this process holds its lease now."""
        self._view, self._group, self._routed = view, group, routed
        self._seen: dict[int, int] = {}  # Epochs, by shard.
        self._begun: dict[int, int] = {}

    def shards(self) -> list[int]:
        # The table before the lease: if the lease is lost after this, the epoch rises after it too.
        state = self._view.state
        ours = (n for n in self._routed() if state.shard(n).owner in (None, self._group))
        self._seen = {shard: state.shard(shard).epoch for shard in sorted(ours)}
        return list(self._seen)

    def claimed(self, state: TableState, shards: Collection[int]) -> TableState:
        """Return the state to commit, unless one of the shards has been taken since `shards`."""
        if any(state.shard(shard).epoch != self._seen.get(shard) for shard in shards):
            raise Overtaken("A shard is in a later epoch.")
        return state.handed_to(
            self._group, [n for n in shards if self._begun.get(n) != self._seen[n]]
        )

    def note_committed(self, state: TableState, shards: Collection[int]) -> None:
        for shard in shards:
            self._seen[shard] = self._begun[shard] = state.shard(shard).epoch

    def take_over(self) -> list[int]:
        """Begin the epochs now, for a predecessor that may still be alive."""
        view = self._view

        def attempt() -> list[int] | None:
            shards = self.shards()
            state = self.claimed(view.state, shards)
            if state != view.state and not view.commit("TAKE OVER", state=state):
                return None
            self.note_committed(state, shards)
            return shards

        return view.until_committed(attempt)


def hand_over(view: TableView, shard: int, target: int, check: Callable[[], None]) -> int:
    """Fence a shard's consumer, and give the shard to a group. Return the new epoch."""

    def attempt() -> bool | None:
        if view.state.shard(shard).owner == target:
            return True
        check()
        return view.commit("MOVE SHARD", state=view.state.handed_to(target, [shard])) or None

    view.until_committed(attempt)
    return view.state.shard(shard).epoch


def keep_with(view: TableView, shard: int, source: int) -> bool:
    """Make a `hand_over` that has stalled lose its race. Return False if it has landed instead."""

    def attempt() -> bool | None:
        if view.state.shard(shard).owner not in (None, source):
            return False
        return view.commit("KEEP SHARD", state=view.state.handed_to(source, [shard])) or None

    return view.until_committed(attempt)
