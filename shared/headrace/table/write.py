"""A write: records, and what must commit with them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import pyarrow as pa

from headrace.errors import HeadraceError
from headrace.inputs.batch import Batch
from headrace.table import idempotency
from headrace.table.misfits import Replay
from headrace.table.preparing import Prepared
from headrace.table.result import WriteResult
from headrace.table.state import Position


class PositionMoved(HeadraceError):
    """Another writer has applied this part of the source. Read on from the stored position."""


@dataclass(frozen=True)
class SourceJournal:
    """What a source keeps about a write, in a journal of its own that only it expires."""

    name: str
    records_for: Callable[[WriteResult], pa.Table]
    expired: int


@dataclass(frozen=True, kw_only=True)
class Progress:
    """The part of a source that a write covers. It commits with the rows, or not at all."""

    source: str
    start: Position
    end: Position
    counts: Mapping[str, int] = field(default_factory=dict)  # To add to the source's totals.
    journal: SourceJournal | None = None


@dataclass(frozen=True, kw_only=True)
class Write:
    batches: Sequence[Batch]
    rejects_bad_rows: bool = False
    idempotency_key: str | None = None
    progress: Progress | None = None
    replay: Replay | None = None
    prepared: Prepared | None = None  # It is used only if it is still right.

    @cached_property
    def fingerprint(self) -> str:
        return idempotency.fingerprint(self.batches)
