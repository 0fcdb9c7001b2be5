"""The rejects that a table keeps, as its user sees them: listing them, and replaying them."""

import datetime as dt
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from headrace.inputs.batch import Reject
from headrace.table.admin.replay import replay_rejects
from headrace.table.core.result import WriteResult
from headrace.table.core.view import TableView
from headrace.table.journals.rejects import Kept, read_rejects
from headrace.table.standalone import StandaloneWriter

_REJECTS_RETURNED_MAX = 100


@dataclass(frozen=True, slots=True, kw_only=True)
class StoredReject(Reject):
    """A `Reject` that the table keeps, until it is replayed or `reject_retention` has passed."""

    time: dt.datetime
    """When it was rejected, in UTC."""
    is_overtaken: bool
    """Its key has been written since, so a replay will not put it over the newer row."""


class Replayed(NamedTuple):
    """What a replay did. The result's rejects are those that are left."""

    result: WriteResult
    rows: int  # All that were replayed, whatever their effect.
    files_left: int  # The rejects that are whole files, which a replay cannot take.


def stored_rejects(view: TableView) -> Iterator[StoredReject]:
    """Yield the rejects that have not been replayed, oldest first."""
    for at_ms, reject, _, is_overtaken in _kept(view):
        yield StoredReject(
            reject.origin,
            reject.line,
            reject.reason,
            reject.record,
            reject.operation,
            time=dt.datetime.fromtimestamp(at_ms / 1000, dt.UTC),
            is_overtaken=is_overtaken,
        )


def replay_and_report(view: TableView) -> Replayed:
    """Write the rejected rows that fit now, and say why the first of the others still do not."""
    totals, reasons = replay_rejects(StandaloneWriter(view))
    first: list[Reject] = []
    left = files = 0
    for _, reject, number, _ in _kept(view):
        left, files = left + 1, files + (reject.line is None)
        if len(first) < _REJECTS_RETURNED_MAX:
            if number is not None and number in reasons:
                reject = replace(reject, reason=reasons[number])
            first.append(reject)
    result = WriteResult(
        version=view.version,
        inserted=totals["inserted"],
        updated=totals["updated"],
        deleted=totals["deleted"],
        stale=totals["stale"],
        absent=totals["absent"],
        filtered=totals["filtered"],
        rejected=left,
        rejects=tuple(first),
    )
    return Replayed(result, totals.total(), files)


def _kept(view: TableView) -> Iterator[Kept]:
    state = view.at_latest(lambda: view.state)
    return read_rejects(view.storage, state, view.expired_ms(view.options.reject_retention))
