"""A write: records, and what must commit with them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from headrace.inputs.batch import Batch, Truncation
from headrace.inputs.roles import Roles
from headrace.table.core.fence import Claim, PositionMoved, Resharded
from headrace.table.core.keys.sharding import Sharding
from headrace.table.core.provenance import Provenance
from headrace.table.core.state import TableState
from headrace.table.core.view import TableView
from headrace.table.journals.fingerprint import KeptFingerprint, fingerprint
from headrace.table.journals.replayable import Replay
from headrace.table.write.preparing import Prepared
from headrace.table.write.source import Piece, Positions, Source
from headrace.table.write.streams.spooled_rows import SpooledRows


@dataclass(frozen=True, kw_only=True)
class Progress:
    """The part of a source that a write covers. It commits with the rows, or not at all."""

    source: Source[Any]
    name: str
    pieces: Sequence[Piece]
    start: Positions
    end: Positions
    claim: Claim | None = None

    def claimed(self, view: TableView) -> TableState:
        """Return the state to commit on, or raise `Preempted`.

        Delta does not deduplicate on `txn`, so each shard takes only what comes next.
        """
        self._check_positions(view.state)
        self.source.check(self.pieces)
        self._check_positions(state := view.state)  # The source may have caught up further.
        return self.claim.applied_to(state, self.start) if self.claim else state

    def _check_positions(self, state: TableState) -> None:
        if any(state.position(stripe, self.name) != at for stripe, at in self.start.items()):
            raise PositionMoved(f"Another writer has read on in {self.name}.")


@dataclass(frozen=True, kw_only=True)
class Write:
    """Batches that take effect in one commit, in order."""

    batches: Sequence[Batch]
    stream: SpooledRows | None = None  # In their place. Only an idempotency key goes with it.
    stripes: frozenset[int] | None = None  # Only these stripes' keys are written.
    sharding: Sharding | None = None  # Whose stripes those and the progress count, if it matters.
    idempotency_key: str | None = None
    progress: Progress | None = None
    provenance: Provenance = field(default_factory=Provenance)
    replay: Replay | None = None
    prepared: Prepared | None = None  # Of these batches and stripes. It is used unless outdated.
    is_handed_over: bool = False  # The batches are stand-ins, so it cannot be prepared again.
    commit_lock: Callable[[], AbstractContextManager[object]] | None = None  # It only saves races.
    precondition: Callable[[], object] | None = None  # Called before each attempt. It may raise.

    @property
    def truncation(self) -> Truncation | None:
        if len(self.batches) > 1 and any(batch.truncation for batch in self.batches):
            raise ValueError("A truncate must be written by itself.")
        return self.batches[0].truncation if self.batches else None

    def claimed(self, view: TableView) -> TableState:
        """Return the state to commit on, or raise `Preempted`."""
        self.check_sharding(view)
        state = self.progress.claimed(view) if self.progress else view.state
        self.check_sharding(view)  # The source may have caught up further.
        return state

    def check_sharding(self, view: TableView) -> None:
        if self.sharding not in (None, view.definition.sharding):
            raise Resharded("The table has been resharded since the records were read.")

    def fingerprint(self, roles: Roles) -> str:
        if self.stream:
            return self.stream.fingerprint(roles)
        return self._fingerprint.under(roles.shaping, lambda: fingerprint(self.batches, roles))

    @cached_property
    def _fingerprint(self) -> KeptFingerprint:
        return KeptFingerprint()
