"""`headrace upsert`: files into a table, in this process."""

import os
from collections.abc import Mapping, Sequence

from headrace.cli.output import describe_load, show_status
from headrace.cli.summary import note_nulled, note_rejects, note_unused_flags, summarise
from headrace.declaration import Declaration
from headrace.errors import InvalidUsage
from headrace.sources.loading import load
from headrace.table.core.result import counts_of


def upsert_files(
    table: str, paths: Sequence[str], flags: Declaration, *, force: bool, as_json: bool
) -> int:
    if os.path.isfile(table):
        raise InvalidUsage(
            f"{table} is a file, and the table comes first: headrace upsert TABLE FILE..."
        )
    view, result, files, messages = load(
        table, paths, flags, _show_progress, force=force, how_to_force="add --force"
    )
    show_status("")
    note_rejects(result.rejects, result.rejected)
    note_nulled(result.nulled_columns)
    note_unused_flags(view, flags.types)
    read = {"files_loaded": files} if messages is None else {"messages": messages}
    return summarise(view, {**counts_of(result), **read}, as_json=as_json)


def _show_progress(totals: Mapping[str, int]) -> None:
    show_status(describe_load(totals) if totals else "Checking the files...")
