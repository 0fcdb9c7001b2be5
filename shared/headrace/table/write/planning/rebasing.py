"""Keeping a write's plan after a race that it lost to commits which changed none of its rows.

A large write takes longer to plan than a step of compaction, or another group's write, takes. If it
planned everything again after each of those, it could lose race after race.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from headrace.table.core.journal import TOMBSTONES
from headrace.table.core.keys.hashing import Hashes
from headrace.table.core.view import TableView
from headrace.table.index.key_index import Found
from headrace.table.journals import erased
from headrace.table.write.planning.plan import WritePlan
from headrace.table.write.preparing import Prepared, Stripes


@dataclass(frozen=True)
class Planned:
    """A plan, with the records and the state of the table that it was made for."""

    plan: WritePlan
    prepared: Prepared
    version: int
    basis: tuple[object, ...]

    @classmethod
    def at(cls, view: TableView, prepared: Prepared, plan: WritePlan) -> Self:
        return cls(plan, prepared, view.snapshot.version, _basis(view))

    def rebased(
        self, view: TableView, prepared: Prepared, find: Callable[[Hashes], Found]
    ) -> WritePlan | None:
        """Return the plan with its old rows where they are now, or None if it no longer holds."""
        if prepared is not self.prepared or _basis(view) != self.basis:
            return None
        if not _are_shards_unchanged(view, self.version, prepared.stripes):
            return None
        plan, files = self.plan, view.snapshot.files
        changed = [n for n, file in enumerate(plan.found.files) if files.get(file.path) != file]
        keys = np.sort(plan.removed[np.isin(plan.found.file[plan.removed], changed)])
        if not len(keys):
            return plan
        if keys[-1] >= len(plan.keys):  # An ended version cannot be found by its key.
            return None
        if ((found := find(plan.keys[keys])).file < 0).any():
            return None
        kept = [(file, rows) for file, rows in plan.replaced if files.get(file.path) == file]
        return replace(plan, replaced=[*kept, *zip(found.files, found.rows, strict=True)])


def _are_shards_unchanged(view: TableView, version: int, stripes: Stripes) -> bool:
    if (paths := view.snapshot.data_changes_since(version)) is None:
        return False
    if stripes is None:
        return not paths
    ours = {None, *map(view.definition.sharding.shard_of, stripes)}
    return ours.isdisjoint(map(view.layout.shard_of, paths))


def _basis(view: TableView) -> tuple[object, ...]:
    """A snapshot is another object once the log has been read afresh, as after a restore."""
    snapshot, state = view.snapshot, view.state
    journals = state.segments(TOMBSTONES), state.segments(erased.JOURNAL)
    return snapshot, snapshot.metadata, journals, state.floors
