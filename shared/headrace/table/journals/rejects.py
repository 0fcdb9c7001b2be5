"""The journal of records and files that were not applied."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa

from headrace.inputs.batch import Reject
from headrace.storage.storage import Storage
from headrace.table.core import journal
from headrace.table.core.journal import REJECTS, TIME, Segment, SegmentCache
from headrace.table.core.result import REJECT, reject_from_json
from headrace.table.core.state import TableState
from headrace.table.journals.replayable import ReplayStatus, ReplayStatuses

_TEXT_FIELDS = [name for name in REJECT.names if name != "line"]


class Kept(NamedTuple):
    """A reject as the journal has it."""

    at_ms: int
    reject: Reject
    number: int | None  # Among the replayable rejects, if it is one.
    is_overtaken: bool


def reject_records(rejects: Sequence[Reject], numbers: Mapping[int, int], now_ms: int) -> pa.Table:
    """`numbers` has the number of each reject that can be replayed, by its place in `rejects`."""
    stored = list(map(REJECT.dump, rejects))
    return pa.table(
        {
            TIME: pa.repeat(now_ms, len(rejects)),
            "misfit": pa.array(map(numbers.get, range(len(rejects))), pa.int64()),
            "line": pa.array([reject.line for reject in rejects], pa.int64()),
            **{name: [_storable(fields[name]) for fields in stored] for name in _TEXT_FIELDS},
        }
    )


def read_rejects(storage: Storage, state: TableState, after_ms: int) -> Iterator[Kept]:
    """Yield the rejects that have not been replayed, oldest first."""
    statuses = ReplayStatuses(storage)
    for segment in state.segments(REJECTS):
        if segment.newest > after_ms:
            for records in journal.read(storage, [segment], after_ms).to_batches(10_000):
                theirs = statuses.of(state, records["misfit"].fill_null(-1).to_numpy())
                for record, status in zip(records.to_pylist(), theirs.tolist(), strict=True):
                    if status != ReplayStatus.REPLAYED:
                        at_ms, number = record.pop(TIME), record.pop("misfit")
                        yield Kept(
                            at_ms, reject_from_json(record), number, status != ReplayStatus.WAITING
                        )


class RejectCounter:
    """A counter of a table's rejects, which reads each segment of the journal only once."""

    def __init__(self, storage: Storage) -> None:
        self._statuses = ReplayStatuses(storage)
        self._cache = SegmentCache(storage, lambda records: records.select([TIME, "misfit"]))

    def count(self, state: TableState, after_ms: int) -> int:
        """Return how many `read_rejects` would yield."""
        total = 0
        for records in self._cache.newest_first(state.segments(REJECTS), after_ms):
            statuses = self._statuses.of(state, records["misfit"].fill_null(-1).to_numpy())
            total += int(
                ((statuses != ReplayStatus.REPLAYED) & (records[TIME].to_numpy() > after_ms)).sum()
            )
        return total


def latest_rejects(
    storage: Storage, segments: Sequence[Segment], count: int, limit: int
) -> list[Reject]:
    """Return the first `limit` of the last `count` rejects."""
    start, held = len(segments), 0
    while start and held < count:
        start, held = start - 1, held + segments[start - 1].rows
    if not held:
        return []
    records = journal.read(storage, segments[start:], 0).slice(max(0, held - count), limit)
    return list(map(reject_from_json, records.drop_columns([TIME, "misfit"]).to_pylist()))


def _storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
