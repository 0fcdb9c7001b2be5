"""The bad rows of a stream, put into the journals a chunk at a time."""

from dataclasses import dataclass

import numpy as np

from headrace.delta.vectors import to_rows
from headrace.inputs.batch import Reject
from headrace.inputs.values.arrays import Integers
from headrace.table.core.journal import REJECTS, REPLAYABLE, Segment
from headrace.table.core.transaction import Transaction
from headrace.table.write.bookkeeping import records_of_rejects
from headrace.table.write.streams.spooled_rows import SpooledRows
from headrace.table.write.streams.survey import Survey

REPORTED_REJECTS_MAX = 10_000


@dataclass(frozen=True, kw_only=True)
class StagedRejects:
    """A stream's rejects. They are numbered in arrival order, from `first`."""

    first: int
    arrival: Integers  # Each one's place in the stream.
    segments: dict[str, list[Segment]]  # By journal.
    reported: list[Reject]  # The first so many.

    @property
    def paths(self) -> list[str]:
        return [segment.path for each in self.segments.values() for segment in each]

    def numbers_at(self, arrival: Integers) -> Integers:
        """Return the number that a reject would have had in each of these records' places."""
        return self.first + self.arrival.searchsorted(arrival)


def stage_rejects(transaction: Transaction, stream: SpooledRows, survey: Survey) -> StagedRejects:
    view = transaction.view
    first = number = view.state.misfits
    segments: dict[str, list[Segment]] = {REJECTS: [], REPLAYABLE: []}
    reported: list[Reject] = []
    arrival = [np.zeros(0, np.int64)]
    for chunk in (chunk for chunk in stream.chunks if survey.bad[chunk]):
        changes = survey.types.fit(stream.batch(stream.read(chunk), chunk.arrival))
        transaction.uploads.finish()  # An upload holds its file's content until it ends.
        for name, records in records_of_rejects(changes, number, view.stamp_ms()).items():
            segments[name] += transaction.stage_segments(name, [records])
        reported += changes.rejects[: REPORTED_REJECTS_MAX - len(reported)]
        arrival.append(chunk.start + to_rows(survey.bad[chunk]).astype(np.int64))
        number += len(changes.rejects)
    transaction.uploads.finish()  # They are read back, to find those that later records overtake.
    return StagedRejects(
        first=first, arrival=np.concatenate(arrival), segments=segments, reported=reported
    )
