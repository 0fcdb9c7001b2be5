"""`headrace history` and `restore`."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from itertools import islice

from headrace.cli.keys import key_of
from headrace.cli.output import DONE, FAILED, note, print_columns, say, say_json, show_status
from headrace.cli.tables import open_table
from headrace.inputs.values.json_values import to_json
from headrace.sources.postgres.chunks import positions_of
from headrace.table.admin.past.commits import HistoryEntry, commits
from headrace.table.admin.past.restoring import chosen_version, restore
from headrace.table.admin.past.row_history import row_history
from headrace.table.core.provenance import METRICS
from headrace.table.reading import stored_keys

_INPUTS_SHOWN = 3


def print_history(table: str, key: Sequence[str], limit: int | None, *, as_json: bool) -> int:
    view = open_table(table)
    view.catch_up()
    entries: Iterable[HistoryEntry] = commits(view)
    if key:
        keys = stored_keys(view, [key_of(view, key, "history")])
        entries = view.at_latest(lambda: row_history(view, keys, show_status))
        show_status("")
        if not entries:
            note(f"headrace: No version that is kept has the key {' '.join(key)}.")
            return FAILED
    entries = islice(entries, limit)
    if as_json:
        for entry in entries:
            fields = asdict(entry) | {"time": _time(entry)}
            say(to_json({n: v for n, v in fields.items() if key or n not in ("change", "row")}))
    elif key:
        rows = ([*_start(e), e.change or "", _origin(e), to_json(e.row)] for e in entries)
        print_columns(["version", "time", "user", "change", "from", "row"], rows)
    else:
        rows = ([*_start(e), e.operation, _counts(e), _origin(e)] for e in entries)
        print_columns(["version", "time", "user", "operation", "rows", "from"], rows)
    return DONE


def restore_table(
    table: str, version: int | None, timestamp: str | None, *, dry_run: bool, as_json: bool
) -> int:
    view = open_table(table)
    version = chosen_version(view, version, timestamp)
    done = restore(view, version, dry_run=dry_run, on_progress=show_status)
    show_status("")
    counts = {"inserted": done.inserted, "updated": done.updated, "deleted": done.deleted}
    if as_json:
        say_json({"version": done.version, "restored": version, **counts, "dry_run": dry_run})
    else:
        what = (
            f"the rows of version {version}: {', '.join(f'{n:,} {w}' for w, n in counts.items())}"
        )
        say(f"Would restore {what}." if dry_run else f"Restored {what}, in version {done.version}.")
    if positions_of(view):
        note("The table is a mirror, and a restore makes it differ from its source.")
    return DONE


def _start(entry: HistoryEntry) -> list[str]:
    return [str(entry.version), _time(entry), entry.user or ""]


def _time(entry: HistoryEntry) -> str:
    return entry.time.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _counts(entry: HistoryEntry) -> str:
    return ", ".join(f"{count:,} {name}" for name in METRICS if (count := getattr(entry, name)))


def _origin(entry: HistoryEntry) -> str:
    shown = list(entry.inputs[:_INPUTS_SHOWN])
    if more := entry.input_count - len(shown):
        shown.append(f"and {more:,} more")
    return ": ".join(filter(None, [entry.source, "; ".join(shown)]))
