"""`headrace rejects`: list what a table did not take, or replay it."""

import datetime as dt
from collections.abc import Iterator
from dataclasses import asdict, replace

from headrace.cli.output import DONE, DONE_WITH_REJECTS, counted, note, say, say_json
from headrace.cli.summary import REJECTS_SHOWN, note_rejects
from headrace.cli.tables import open_table
from headrace.inputs.batch import Reject
from headrace.table.admin.replay import replay_rejects
from headrace.table.core.result import COUNTS
from headrace.table.core.view import TableView
from headrace.table.journals.rejects import Kept, read_rejects
from headrace.table.standalone import StandaloneWriter


def print_rejects(table: str, *, as_json: bool) -> int:
    is_empty = True
    for at_ms, reject, _, is_overtaken in _kept(open_table(table)):
        is_empty = False
        time = dt.datetime.fromtimestamp(at_ms / 1000, dt.UTC).isoformat(timespec="seconds")
        if as_json:
            say_json({"time": time, **asdict(reject), "is_overtaken": is_overtaken})
        else:
            later = " (Its key has been written since.)" if is_overtaken else ""
            say(f"{time}  {reject}{later}  {reject.record}".rstrip())
    if is_empty:
        note("The table has no rejects.")
    return DONE


def replay(table: str, *, as_json: bool) -> int:
    view = open_table(table)
    totals, reasons = replay_rejects(StandaloneWriter(view))
    shown: list[Reject] = []
    left = files = 0
    for _, reject, misfit, _ in _kept(view):
        left, files = left + 1, files + (reject.line is None)
        if len(shown) < REJECTS_SHOWN:
            has_new_reason = misfit is not None and misfit in reasons
            shown.append(replace(reject, reason=reasons[misfit or 0]) if has_new_reason else reject)
    note_rejects(shown, left)
    if files:
        note(
            "A whole file is not replayed; load it again with 'headrace files TABLE PATH --reload'."
        )
    if as_json:
        counts = {name: totals[name] for name in COUNTS}
        say_json({"version": view.version, **counts, "rejected": left})
    else:
        say(
            f"Replayed {counted(totals.total(), 'row')}: {totals['inserted']:,} inserted, "
            f"{totals['updated']:,} updated, {totals['deleted']:,} deleted, "
            f"{totals['stale']:,} skipped as stale. {counted(left, 'reject')} left."
        )
    return DONE_WITH_REJECTS if left else DONE


def _kept(view: TableView) -> Iterator[Kept]:
    state = view.at_latest(lambda: view.state)
    return read_rejects(view.storage, state, view.expired_ms(view.options.reject_retention))
