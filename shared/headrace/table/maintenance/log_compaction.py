"""Log compaction: a Delta checkpoint, with Headrace's own journals folded and expired alongside."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby

from headrace.delta.log_upkeep import write_checkpoint
from headrace.delta.protocol import FILE_RETENTION, interval_seconds
from headrace.options import HOUR
from headrace.table.core import journal
from headrace.table.core.journal import RETENTION_OPTIONS, Segment
from headrace.table.core.view import UNCOMMITTED_SECONDS_MAX, TableStore
from headrace.table.maintenance.vacuum import oldest_kept_version


@dataclass(frozen=True)
class _Fold:
    journal: str
    old: list[Segment]  # Neighbours.
    new: list[Segment]


def is_log_compaction_due(store: TableStore) -> bool:
    if store.version is None:
        return False
    return (
        _has_expired_records(store, store.surely_expired_ms)
        or _has_unnoted_leap(store)
        or store.log.has_outgrown_checkpoint(store.options.checkpoint_interval)
    )


def compact_log(store: TableStore) -> int | None:
    """Return the version of the checkpoint, or None if the table has no log yet."""

    def checkpoint() -> int | None:
        if store.version is not None:
            store.check_writable()
            theirs = interval_seconds(store.snapshot.configuration, FILE_RETENTION)
            expired_ms = store.expired_ms(max(store.options.history_retention, theirs))
            write_checkpoint(store.log, expired_ms, oldest_kept_version(store))
        return store.version

    started = store.clock()
    if store.at_latest(lambda: _has_unnoted_leap(store)):
        store.until_committed(lambda: store.commit("COMPACT STATE") or None)
    if folds := store.at_latest(lambda: _fold_journals(store)):
        store.until_committed(lambda: _splice(store, folds, started) or None)
    return store.at_latest(checkpoint)


def _has_unnoted_leap(store: TableStore) -> bool:
    """Until a commit notes the time, a table without writes never comes to believe it."""
    is_new = store.trusted_time().leap_ms not in (None, store.stored_time.leap_ms)
    return is_new and _has_expired_records(store, store.expired_ms)


def _has_expired_records(store: TableStore, expired_ms: Callable[[float], int]) -> bool:
    """Records stop counting on time. Their removal may lag a little, so that it is not constant."""
    for name in RETENTION_OPTIONS:
        segments = store.state.segments(name)
        retention = store.journal_retention(name)
        overdue_ms = expired_ms(retention + min(HOUR, max(1, retention / 10)))
        if any(segment.oldest <= overdue_ms for segment in segments):
            return True
    return False


def _fold_journals(store: TableStore) -> list[_Fold]:
    store.check_writable()
    folds = []
    for name in RETENTION_OPTIONS.keys() & store.state.journals.keys():
        expired_ms = store.surely_expired_ms(store.journal_retention(name))
        for is_small, neighbours in groupby(store.state.journals[name], lambda s: s.tier == 0):
            alike = list(neighbours)
            for group in [alike] if is_small else [[segment] for segment in alike]:
                if all(segment.newest <= expired_ms for segment in group):
                    folds.append(_Fold(name, group, []))
                elif len(group) > 1 or group[0].oldest <= expired_ms:
                    records = journal.read(store.storage, group, expired_ms)
                    new = journal.write_segment(store.storage, name, records, journal.FOLDED)
                    folds.append(_Fold(name, group, new))
    return folds


def _splice(store: TableStore, folds: list[_Fold], started: float) -> bool:
    """Put in the folds whose segments are still there, so that a lost race costs no rewrite."""
    state, unused = store.state, []
    is_fresh = store.clock() - started < UNCOMMITTED_SECONDS_MAX
    for fold in folds:
        segments = state.journals[fold.journal]
        start = segments.index(fold.old[0]) if fold.old[0] in segments else len(segments)
        stop = start + len(fold.old)
        if is_fresh and segments[start:stop] == fold.old:
            state = state.with_journal(
                fold.journal, [*segments[:start], *fold.new, *segments[stop:]]
            )
        else:
            unused += [segment.path for segment in fold.new]
    if state != store.state and not store.commit("COMPACT STATE", state=state):
        return False
    store.storage.delete(unused)
    return True
