"""Decoding a source once for all the groups of a table.

The first group to reach new input is its reader. It hands each other group that group's records
just before it commits its own. A handoff only saves work: a group that finds none for its position,
or none that suits, reads the source itself. Positions and fences are checked as for any commit.
"""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, suppress
from enum import Enum, auto
from typing import Generic, Protocol

from headrace.errors import InvalidInput
from headrace.inputs.batch import Batch
from headrace.table.core.state import Position
from headrace.table.core.view import TableView
from headrace.table.write.preparing import Prepared, Stripes, handed_over, prepare
from headrace.table.write.sharing.handoff import Handoff, describe
from headrace.table.write.source import OwnPiece, Positions, Source


class Exchange(Protocol):
    """Where the groups of one table meet over one source. Handoffs are kept by their rank."""

    @property
    def others(self) -> Sequence[frozenset[int]]:
        """The shards of each other group."""

    def begin_reading(self) -> bool:
        """Become the one reader, or stay it. Return False if another group is."""

    def end_reading(self) -> None: ...

    def wake_others(self) -> None: ...

    def give(self, shards: frozenset[int], rank: Position, handoff: Handoff) -> None:
        """Leave a handoff, unless too many are waiting, and wake its group."""

    def ranks(self, shards: frozenset[int], start: Position) -> Collection[Position]:
        """Return those of the handoffs that are waiting, having deleted the ones before `start`."""

    def take(self, shards: frozenset[int], rank: Position) -> Handoff | None: ...

    def committing(self) -> AbstractContextManager[object]:
        """Wait a moment for a turn to commit."""


class Role(Enum):
    """What a group does when there is no handoff for it."""

    READS_FOR_ALL = auto()
    CATCHES_UP = auto()  # Other groups are past this input, so it reads for itself.
    WAITS = auto()  # The reader wakes it.


class Relay(Generic[OwnPiece]):
    """One group's dealings with the others, during one call of `ingest`."""

    def __init__(self, view: TableView, source: Source[OwnPiece], exchange: Exchange) -> None:
        self._view, self._source, self.exchange = view, source, exchange
        self.role = Role.WAITS
        self._stops: set[Position] = set()
        self._refused: Position | None = None

    @property
    def others(self) -> Sequence[frozenset[int]]:
        """The groups to prepare records for."""
        return self.exchange.others if self.role is Role.READS_FOR_ALL else ()

    def receive(self, at: Positions) -> tuple[Sequence[OwnPiece], Prepared] | None:
        """Return the next commit if another group has decoded it. Otherwise `role` is set."""
        view, source, stripes = self._view, self._source, frozenset(at)
        start, *later = sorted({source.rank(position) for position in at.values()})
        positions = (
            view.state.position(n, source.name or "") for n in range(view.definition.stripes)
        )
        ahead = {rank for rank in map(source.rank, positions) if rank > start}
        waiting = self.exchange.ranks(stripes, start)
        self.role = Role.CATCHES_UP if ahead else Role.WAITS
        if ahead:
            self.exchange.end_reading()
        elif start not in waiting or start == self._refused:
            self.role = Role.READS_FOR_ALL if self.exchange.begin_reading() else Role.WAITS
            waiting = self.exchange.ranks(stripes, start)  # The last reader may just have left one.
        self._stops = ahead.union(waiting) - {start}
        if later or start not in waiting or start == self._refused:
            return None
        handoff = self.exchange.take(stripes, start)
        if handoff and handoff.suits(view) and (pieces := source.from_outline(handoff.outline, at)):
            return pieces, handed_over(view, stripes, handoff.changes, handoff.all_rejects)
        self.refuse(at)
        return self.receive(at)

    def refuse(self, at: Positions) -> None:
        """Pass over the handoff at these positions."""
        self._refused = min(map(self._source.rank, at.values()))

    def rejoins_after(self, piece: OwnPiece) -> bool:
        """Say whether a group that is catching up may find a handoff after this piece."""
        ranks = map(self._source.rank, piece.end.values())
        return self.role is Role.CATCHES_UP and not self._stops.isdisjoint(ranks)

    def hand_out(
        self,
        at: Positions,
        pieces: Sequence[OwnPiece],
        records: tuple[Sequence[Batch], Stripes],
        prepared: Prepared | None,
    ) -> Prepared | None:
        """Give the other groups their part of the next commit. Return this group's."""
        view, (batches, stripes) = self._view, records
        if not (self.others and batches) or (outline := self._source.outline(pieces)) is None:
            return prepared
        if not (prepared and prepared.is_for(view, stripes)):
            prepared = None
            with suppress(InvalidInput):  # The writer meets it again, and deals with it.
                found = prepare(view, batches, stripes, others=self.others)
                prepared = found if isinstance(found, Prepared) else None
        if prepared is not None and self.exchange.begin_reading():
            start = min(map(self._source.rank, at.values()))
            while prepared.others:
                theirs, changes = prepared.others.popitem()
                handoff = Handoff(
                    outline=outline,
                    schema=prepared.schema,
                    definition=describe(prepared.definition),
                    changes=changes,
                    all_rejects=prepared.all_rejects,
                )
                self.exchange.give(theirs, start, handoff)
        return prepared
