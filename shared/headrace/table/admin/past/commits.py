"""A table's commits as its log describes them, whichever program wrote them."""

import datetime as dt
import json
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, Literal

from headrace.delta.actions import Action
from headrace.delta.log.listing import LogListing, commit_path
from headrace.delta.log.log import read_commit
from headrace.errors import InvalidUsage, VersionNotFound
from headrace.table.core.provenance import METRICS, ROW_INPUTS
from headrace.table.core.view import TableView

# What Spark and deltalake call these counts in other operations than MERGE.
_OTHER_METRICS = {
    "inserted": ("num_target_rows_inserted",),
    "updated": ("numUpdatedRows", "num_target_rows_updated", "num_updated_rows"),
    "deleted": ("numDeletedRows", "num_target_rows_deleted", "num_deleted_rows"),
}
_WRITTEN_METRICS = ("numOutputRows", "num_added_rows")
_EPOCH = dt.datetime.fromtimestamp(0, dt.UTC)


@dataclass(frozen=True, kw_only=True)
class HistoryEntry:
    """A commit, or what it did to one row. A count is None where the commit does not give it."""

    version: int
    time: dt.datetime
    """As the writer's clock had it, in UTC."""
    operation: str
    """As Delta names it, such as "MERGE", "OPTIMIZE" or "RESTORE"."""
    user: str | None = None
    """The account of the process that wrote it."""
    source: str | None = None
    """A landing folder, a topic, "files", "pushes", "postgres" or "library"; or another program."""
    inputs: tuple[str, ...] = ()
    """The first 1,000 files, pushes or ranges of offsets that it took; or the row's own one."""
    input_count: int = 0
    """How many of those there are in all."""
    inserted: int | None = None
    updated: int | None = None
    deleted: int | None = None
    stale: int | None = None
    absent: int | None = None
    rejected: int | None = None
    filtered: int | None = None
    change: Literal["snapshot", "insert", "update", "delete"] | None = None
    """In a row's history. "snapshot" is the row as the oldest version that is kept has it."""
    row: dict[str, Any] | None = None
    """In a row's history: the row after the change, or the one that was deleted."""


def commits(view: TableView) -> Iterator[HistoryEntry]:
    """Yield the commits that the log still has, newest first."""
    with suppress(FileNotFoundError):  # Vacuum is taking the oldest.
        yield from view.storage.map(partial(_entry_at, view), _versions(view)[::-1])


def entry_of(view: TableView, version: int, actions: Sequence[Action]) -> HistoryEntry:
    info = _info_in(actions)
    parameters, inputs = _members(info, "operationParameters"), tuple[str, ...]()
    with suppress(ValueError, TypeError):
        inputs = tuple(map(str, json.loads(parameters.get("inputs", "[]"))))
    engine = info.get("engineInfo") or info.get("clientVersion")
    source = parameters.get("source", None if "headraceChecksum" in info else engine)
    counts: dict[str, Any] = _counts(info)
    return HistoryEntry(
        version=version,
        time=_time_of(view, version, info),
        operation=str(info.get("operation") or "UNKNOWN"),
        user=info.get("userName"),
        source=source and str(source),
        inputs=inputs,
        input_count=_whole(parameters.get("numInputs")) or len(inputs),
        **counts,
    )


def version_at(view: TableView, time: str | dt.datetime) -> int:
    """Return the version that was the latest at a time. One without a zone is in UTC."""
    try:
        moment = time if isinstance(time, dt.datetime) else dt.datetime.fromisoformat(time)
    except (ValueError, TypeError):
        raise InvalidUsage(f"Give a time such as 2026-03-01T09:00:00Z, not {time!r}.") from None
    moment = moment.replace(tzinfo=moment.tzinfo or dt.UTC)
    if moment.timestamp() > view.clock():
        raise InvalidUsage(
            f"{moment.isoformat()} is still to come; check its zone, which is UTC unless given."
        )
    versions = _versions(view)
    if earlier := bisect_right(versions, moment, key=lambda n: _entry_at(view, n).time):
        return versions[earlier - 1]
    raise VersionNotFound(
        f"Table {view.storage.location} has no version as old as {moment.isoformat()}; "
        "'headrace history' lists those that it has."
    )


def input_of(actions: Sequence[Action], path: str, row: int) -> int | None:
    """Return which of a commit's inputs a row of one of its new files came from, if it says."""
    runs = _members(_info_in(actions), ROW_INPUTS).get(path, [])
    for number, end in zip(runs[::2], accumulate(runs[1::2]), strict=True):
        if row < end:
            return None if number < 0 else int(number)
    return None


def _versions(view: TableView) -> list[int]:
    listing = LogListing.read(view.storage)
    return listing.commits[bisect_left(listing.commits, listing.oldest) :]


def _info_in(actions: Sequence[Action]) -> Action:
    return next((action["commitInfo"] for action in actions if "commitInfo" in action), {})


def _entry_at(view: TableView, version: int) -> HistoryEntry:
    return entry_of(view, version, read_commit(view.storage, version))


def _time_of(view: TableView, version: int, info: Action) -> dt.datetime:
    with suppress(TypeError, OverflowError):
        stamp: Any = info.get("inCommitTimestamp", info.get("timestamp"))
        return _EPOCH + dt.timedelta(milliseconds=stamp)
    # A checkpoint may stand without its commit, and then the version has no time of its own.
    with suppress(FileNotFoundError):
        modified_ms = view.storage.stat(commit_path(version)).modified_ns // 10**6
        return _EPOCH + dt.timedelta(milliseconds=modified_ms)
    return _EPOCH


def _counts(info: Action) -> dict[str, int | None]:
    metrics, counts = _members(info, "operationMetrics"), {}
    is_append = _members(info, "operationParameters").get("mode") in ("Append", "ErrorIfExists")
    for name, metric in METRICS.items():
        names = [metric, *_OTHER_METRICS.get(name, ())]
        names += _WRITTEN_METRICS if name == "inserted" and is_append else ()
        counts[name] = next((_whole(metrics[each]) for each in names if each in metrics), None)
    return counts


def _members(info: Action, name: str) -> Mapping[str, Any]:
    """The protocol lets a writer put anything in `commitInfo`."""
    return found if isinstance(found := info.get(name), dict) else {}


def _whole(value: object) -> int | None:
    return int(str(value)) if str(value).isdecimal() else None
