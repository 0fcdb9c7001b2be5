"""Log compaction: a Delta checkpoint, with Headrace's own journals folded and expired alongside."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import groupby

from headrace.delta.log.upkeep import write_checkpoint
from headrace.delta.protocol import FILE_RETENTION, interval_seconds
from headrace.options import HOUR
from headrace.table.core import journal
from headrace.table.core.journal import RETENTION_OPTIONS, Segment
from headrace.table.core.transaction import Transaction, transact
from headrace.table.core.view import TableView
from headrace.table.maintenance.vacuum import oldest_kept_version


@dataclass(frozen=True)
class _Fold:
    """Some segments of a journal, and what is to replace them."""

    journal: str
    old: list[Segment]  # Neighbours.
    new: list[Segment]


def is_log_compaction_due(view: TableView) -> bool:
    if view.version is None:
        return False
    return (
        _has_expired_records(view, view.surely_expired_ms)
        or _has_unnoted_leap(view)
        or view.log.has_outgrown_checkpoint(view.options.checkpoint_interval)
    )


def compact_log(view: TableView) -> int | None:
    """Return the version of the checkpoint, or None if the table has no log yet."""

    def checkpoint() -> int | None:
        if view.version is not None:
            view.check_writable()
            theirs = interval_seconds(view.snapshot.configuration, FILE_RETENTION)
            expired_ms = view.expired_ms(max(view.options.history_retention, theirs))
            write_checkpoint(view.log, expired_ms, oldest_kept_version(view))
        return view.version

    if view.at_latest(lambda: _has_unnoted_leap(view)):
        transact(view, lambda transaction: transaction.commit("COMPACT STATE"))
    with Transaction(view) as transaction:
        if folds := view.at_latest(partial(_fold_journals, transaction)):
            transaction.run(partial(_splice, folds))
    return view.at_latest(checkpoint)


def _has_unnoted_leap(view: TableView) -> bool:
    """Until a commit notes the time, a table without writes never comes to believe it."""
    is_new = view.trusted_time().leap_ms not in (None, view.stored_time.leap_ms)
    return is_new and _has_expired_records(view, view.expired_ms)


def _has_expired_records(view: TableView, expired_ms: Callable[[float], int]) -> bool:
    """Records stop counting on time. Their removal may lag a little, so that it is not constant."""
    for name in RETENTION_OPTIONS:
        segments = view.state.segments(name)
        retention = view.journal_retention(name)
        overdue_ms = expired_ms(retention + min(HOUR, max(1, retention / 10)))
        if any(segment.oldest <= overdue_ms for segment in segments):
            return True
    return False


def _fold_journals(transaction: Transaction) -> list[_Fold]:
    view = transaction.view
    view.check_writable()
    folds = []
    for name in RETENTION_OPTIONS.keys() & view.state.journals.keys():
        expired_ms = view.surely_expired_ms(view.journal_retention(name))
        for is_small, neighbours in groupby(view.state.journals[name], lambda s: s.tier == 0):
            alike = list(neighbours)
            for group in [alike] if is_small else [[segment] for segment in alike]:
                if all(segment.newest <= expired_ms for segment in group):
                    folds.append(_Fold(name, group, []))
                elif len(group) > 1 or group[0].oldest <= expired_ms:
                    new = journal.merge(
                        view.storage, name, group, expired_ms, journal.FOLDED, transaction.uploads
                    )
                    folds.append(_Fold(name, group, new))
    return folds


def _splice(folds: list[_Fold], transaction: Transaction) -> None:
    """Put in the folds whose segments are still there, so that a lost race costs no rewrite."""
    state = transaction.view.state
    for fold in folds:
        segments = state.journals[fold.journal]
        start = segments.index(fold.old[0]) if fold.old[0] in segments else len(segments)
        stop = start + len(fold.old)
        if segments[start:stop] == fold.old and all(transaction.holds(s.path) for s in fold.new):
            state = state.with_journal(
                fold.journal, [*segments[:start], *fold.new, *segments[stop:]]
            )
    if state != transaction.view.state:
        transaction.commit("COMPACT STATE", state=state)
