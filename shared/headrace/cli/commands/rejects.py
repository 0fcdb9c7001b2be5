"""`headrace rejects`: list what a table did not take, or replay it."""

from dataclasses import asdict

from headrace.cli.output import DONE, DONE_WITH_REJECTS, counted, note, say, say_json
from headrace.cli.summary import note_rejects
from headrace.cli.tables import open_table
from headrace.table.admin.rejects import replay_and_report, stored_rejects
from headrace.table.core.result import COUNTS


def print_rejects(table: str, *, as_json: bool) -> int:
    is_empty = True
    for reject in stored_rejects(open_table(table)):
        is_empty = False
        time = reject.time.isoformat(timespec="seconds")
        if as_json:
            say_json({"time": None, **asdict(reject)} | {"time": time})  # The time comes first.
        else:
            later = " (Its key has been written since.)" if reject.is_overtaken else ""
            say(f"{time}  {reject}{later}  {reject.record}".rstrip())
    if is_empty:
        note("The table has no rejects.")
    return DONE


def replay(table: str, *, as_json: bool) -> int:
    result, rows, files_left = replay_and_report(open_table(table))
    note_rejects(result.rejects, result.rejected)
    if files_left:
        note(
            "A whole file is not replayed; load it again with 'headrace files TABLE PATH --reload'."
            " Nor is a refused push; send it again."
        )
    if as_json:
        say_json({name: getattr(result, name) for name in ("version", *COUNTS)})
    else:
        say(
            f"Replayed {counted(rows, 'row')}: {result.inserted:,} inserted, "
            f"{result.updated:,} updated, {result.deleted:,} deleted, "
            f"{result.stale:,} skipped as stale. {counted(result.rejected, 'reject')} left."
        )
    return DONE_WITH_REJECTS if result.rejected else DONE
