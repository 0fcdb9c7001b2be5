"""Log compaction: a Delta checkpoint, with Headrace's own journals folded and expired alongside."""

from itertools import groupby

from headrace.delta.log_upkeep import write_checkpoint
from headrace.delta.protocol import check_writable
from headrace.options import HOUR
from headrace.table import journal
from headrace.table.journal import Segment
from headrace.table.store import JOURNALS, TableStore

# A busy writer may win every race. It drops expired segments itself, so there is no need to insist.
_ATTEMPTS_MAX = 5


def is_log_compaction_due(store: TableStore) -> bool:
    if store.version is None:
        return False
    return _has_expired_records(store) or store.log.has_outgrown_checkpoint(
        store.options.checkpoint_interval
    )


def compact_log(store: TableStore) -> int | None:
    """Return the version of the checkpoint, or None if the table has no log yet."""

    def checkpoint() -> int | None:
        if store.version is not None:
            check_writable(store.snapshot, store.storage.location)
            write_checkpoint(store.log, store.expired_ms(store.options.history_retention))
        return store.version

    for _ in range(_ATTEMPTS_MAX):
        if store.at_latest(lambda: _compact_journals(store)):
            break
    return store.at_latest(checkpoint)


def _has_expired_records(store: TableStore) -> bool:
    """Records stop counting on time. Their removal may lag a little, so that it is not constant."""
    for name in JOURNALS:
        segments = store.state.journals.get(name, [])
        retention = store.journal_retention(name)
        overdue_ms = store.expired_ms(retention + min(HOUR, max(1, retention / 10)))
        if any(segment.oldest <= overdue_ms for segment in segments):
            return True
    return False


def _compact_journals(store: TableStore) -> bool:
    check_writable(store.snapshot, store.storage.location)
    state = store.state
    for name in JOURNALS.keys() & state.journals.keys():
        segments = state.journals[name]
        expired_ms = store.expired_ms(store.journal_retention(name))
        kept: list[Segment] = []
        current = (segment for segment in segments if segment.newest > expired_ms)
        for is_small, neighbours in groupby(current, lambda segment: segment.tier == 0):
            alike = list(neighbours)
            for group in [alike] if is_small else [[segment] for segment in alike]:
                if len(group) > 1 or group[0].oldest <= expired_ms:
                    records = journal.read(store.storage, group, expired_ms)
                    group = journal.write_segment(store.storage, name, records)
                kept += group
        state = state.with_journal(name, kept)
    return state == store.state or store.commit("COMPACT STATE", state=state)
