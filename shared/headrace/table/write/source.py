"""The `Source` protocol: where rows come from, in an order that every reader of it agrees on."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeVar

import pyarrow as pa

from headrace.errors import InvalidInput
from headrace.inputs.batch import Batch, Reject
from headrace.table.core.provenance import Provenance
from headrace.table.core.state import Position
from headrace.table.write.crash_guard import CrashGuard
from headrace.table.write.report import Report

Positions = Mapping[int, Position]  # By stripe, which is a shard or a part of one.


@dataclass(frozen=True, kw_only=True)
class Piece:
    """Some records that commit together, and the position after them. A source may subclass it."""

    batch: Batch | None  # None only moves the position.
    end: Positions  # Of the stripes that it is for.
    shards: frozenset[int] | None = None  # The stripes to write, if fewer than in `end`.
    ends_commit: bool = False

    @property
    def is_truncate(self) -> bool:
        """Such a piece is a control event, which has a commit of its own."""
        return self.batch is not None and self.batch.truncation is not None

    @property
    def size(self) -> int:
        return 0 if self.batch is None else self.batch.size


@dataclass(frozen=True, kw_only=True)
class SourceRecords:
    """What a source keeps about a commit. It is stored with the rows, or not at all."""

    journals: Mapping[str, pa.Table] = field(default_factory=dict)  # New records, by journal.
    # For a journal that no option gives a retention: the stamp up to which it may forget.
    # Without one, it keeps every record.
    expired: Mapping[str, int] = field(default_factory=dict)
    counts: Mapping[str, int] = field(default_factory=dict)  # To add to the source's totals.


OwnPiece = TypeVar("OwnPiece", bound=Piece)


class Source(Protocol[OwnPiece]):
    """A landing folder, the inbox, some named files. A subclass needs only `name` and `read`.

    Pieces are committed in the order of `read`, each with its position, and only if the table is
    still at the position before it. So a piece takes effect once, whoever reads it how often, as
    long as the same position always leads to the same records. A truncate is a piece like any
    other, whose batch has a `truncation` in place of records.
    """

    @property
    def name(self) -> str | None:
        """What its positions are stored under, for ever.

        With None, nothing is stored: it takes no fence, and `check` and `records` are not asked.
        """

    def read(self, at: Positions, guard: CrashGuard) -> Iterable[OwnPiece]:
        """Return the next pieces, or none if there are none now. It is called until then.

        A shard that has read nothing is at `()`. Where the shards differ, read for those that are
        furthest behind, as far as the next. The call itself may use the table's view, but what it
        returns is iterated in another thread during commits, and may be closed at any piece.
        """

    def refuse(self, piece: OwnPiece, error: InvalidInput) -> OwnPiece:
        """Return what to commit instead of a piece that the table cannot take, or raise."""
        origin = piece.batch.origin if piece.batch else ""
        kept = Batch(rows=pa.table({}), unparsed=[Reject(origin, None, f"{origin}: {error}", "")])
        return replace(piece, batch=kept)

    def combine(self, pieces: Sequence[OwnPiece]) -> Sequence[OwnPiece]:
        """Return what to write of the pieces that share a commit. It must depend on them alone.

        The position moves past all of them, whatever is left out.
        """
        return pieces

    def check(self, pieces: Sequence[OwnPiece]) -> None:
        """Raise `PositionMoved` to have them read again. It is asked before each attempt."""
        return

    def records(self, pieces: Sequence[OwnPiece], report: Report) -> SourceRecords:
        """Return what is to commit with them. It is asked again after a lost race."""
        return SourceRecords()

    def provenance(self, pieces: Sequence[OwnPiece]) -> Provenance:
        """Say where the pieces of a commit came from, for the table's history."""
        origins = (piece.batch.origin for piece in pieces if piece.batch)
        return Provenance.of_batches(self.name or "files", origins)

    def acknowledge(self, at: Positions) -> None:
        """Let go of what is before these positions, which are durable. It may be told twice."""
        return

    def outline(self, pieces: Sequence[OwnPiece]) -> Any:
        """Describe the pieces of a commit to the other groups, in JSON's types and without rows.

        With None, each group reads them for itself.
        """
        return None

    def from_outline(self, outline: Any, at: Positions) -> Sequence[OwnPiece]:
        """Return what `read` would, with stand-ins for the batches; or none if that is in doubt."""
        return ()

    def rank(self, position: Position) -> Position:
        """Return what orders positions. It is equal for those that lead to the same records."""
        return position
