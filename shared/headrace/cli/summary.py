"""How a load ends: its rejects, its summary and its exit status."""

from collections.abc import Mapping, Sequence

from headrace.cli.output import DONE, DONE_WITH_REJECTS, describe_load, note, say, say_json
from headrace.inputs.batch import Reject
from headrace.table.result import COUNTS
from headrace.table.store import TableStore

REJECTS_SHOWN = 5
FILE_COUNTS = ("files_loaded", "files_skipped", "files_rejected")


def note_rejects(first: Sequence[Reject], count: int) -> None:
    for reject in first[:REJECTS_SHOWN]:
        note(str(reject))
    if count > REJECTS_SHOWN:
        note(f"... and {count - REJECTS_SHOWN:,} more; 'headrace rejects TABLE' lists them all.")


def summarise(store: TableStore, totals: Mapping[str, int], *, as_json: bool) -> int:
    if as_json:
        counts = {name: totals.get(name, 0) for name in (*FILE_COUNTS, *COUNTS)}
        say_json({"table": store.storage.location, "version": store.version, **counts})
    else:
        state = "has no rows yet" if store.version is None else f"is at version {store.version}"
        say(f"{describe_load(totals)} The table {state}.")
    return DONE_WITH_REJECTS if totals.get("rejected") or totals.get("files_rejected") else DONE
