"""A write: records, and what must commit with them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import pyarrow as pa

from headrace.inputs.batch import Batch, Reject
from headrace.table.core.fence import ShardFence
from headrace.table.core.result import WriteResult
from headrace.table.core.state import Position
from headrace.table.journals.fingerprint import fingerprint
from headrace.table.journals.replayable import Replay
from headrace.table.write.preparing import Prepared


@dataclass(frozen=True)
class Report:
    """What a write is about to commit."""

    result: WriteResult
    by_batch: Callable[[], list[WriteResult]]
    all_rejects: Sequence[Reject]  # Those of other shards too.


@dataclass(frozen=True)
class SourceJournal:
    """What a source keeps about a write."""

    name: str
    records_for: Callable[[Report], pa.Table]
    expired: int


@dataclass(frozen=True, kw_only=True)
class Progress:
    """The part of a source that a write covers. It commits with the rows, or not at all."""

    source: str
    start: Mapping[int, Position]  # By shard.
    end: Mapping[int, Position]
    fence: ShardFence | None = None
    counts: Mapping[str, int] = field(default_factory=dict)  # To add to the source's totals.
    journals: Sequence[SourceJournal] = ()
    is_current: Callable[[], bool] = lambda: True  # Asked again after each lost race.


@dataclass(frozen=True, kw_only=True)
class Write:
    batches: Sequence[Batch]
    shards: frozenset[int] | None = None  # Only their keys are written.
    idempotency_key: str | None = None
    progress: Progress | None = None
    replay: Replay | None = None
    prepared: Prepared | None = None  # It is used only if it is still right.

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.batches)
