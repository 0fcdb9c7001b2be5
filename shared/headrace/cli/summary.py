"""How a load ends: its rejects, its summary and its exit status."""

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from headrace.cli.output import DONE, DONE_WITH_REJECTS, describe_load, note, say, say_json
from headrace.inputs.batch import Reject
from headrace.inputs.fit.leaves import leaves_of
from headrace.inputs.roles import is_among
from headrace.table.core.result import COUNTS, RARE_COUNTS
from headrace.table.core.view import TableView

if TYPE_CHECKING:
    from headrace.sources.landing.folder import LandingFolder

REJECTS_SHOWN = 5
FILE_COUNTS = ("files_loaded", "files_skipped", "files_rejected")


def note_rejects(first: Sequence[Reject], count: int) -> None:
    for reject in first[:REJECTS_SHOWN]:
        note(str(reject))
    if count > REJECTS_SHOWN:
        note(f"... and {count - REJECTS_SHOWN:,} more; 'headrace rejects TABLE' lists them all.")


def note_moves(folders: Sequence["LandingFolder"]) -> None:
    for folder in folders:
        if earlier := folder.moved_from:
            note(f"{folder.storage.location} was at {earlier}; its files do not load again.")


def note_nulled(columns: Collection[str]) -> None:
    if columns:
        note(f"Columns were missing, so the rows written have null there: {', '.join(columns)}.")


def note_unused_flags(view: TableView, declared: Collection[str]) -> None:
    present = {name.lower() for name in view.snapshot.schema.names}
    if present and (unused := unknown_columns(view, declared)):
        note(f"--type names a column that no file has had yet: {', '.join(unused)}.")
    marker = (view.options.delete_when or "").partition("=")[0].strip()
    shaping = view.definition.shaping
    known = present | shaping.secrets | {name.lower() for name in shaping.unstored}
    if present and marker and shaping.renamed(marker).lower() not in known:
        note(f"--delete-when names a column that the table's rows do not have: {marker}.")


def unknown_columns(view: TableView, names: Collection[str]) -> list[str]:
    """Return those of some names that are neither a column nor a field within one."""
    schema = view.snapshot.schema
    leaves = [leaf for column in schema for leaf in leaves_of(column)] if names else []
    return [
        name
        for name in names
        if not (is_among(name, schema.names) or any(leaf.is_named_in([name]) for leaf in leaves))
    ]


def summarise(view: TableView, totals: Mapping[str, int], *, as_json: bool) -> int:
    if as_json:
        counts = {name: totals.get(name, 0) for name in (*FILE_COUNTS, *COUNTS)}
        counts |= {name: totals[name] for name in RARE_COUNTS if totals.get(name)}
        counts |= {"messages": totals["messages"]} if "messages" in totals else {}
        say_json({"table": view.storage.location, "version": view.version, **counts})
    else:
        state = "has no rows yet" if view.version is None else f"is at version {view.version}"
        say(f"{describe_load(totals)} The table {state}.")
    return DONE_WITH_REJECTS if totals.get("rejected") or totals.get("files_rejected") else DONE
