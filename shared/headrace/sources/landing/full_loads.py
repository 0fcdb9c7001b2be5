"""AWS DMS's full load, which comes before its changes whatever the files' names and times."""

from collections.abc import Sequence

from headrace.errors import InvalidInput
from headrace.inputs.formats.dms_files import is_full_load
from headrace.options import Options
from headrace.sources.landing.folder_records import read_sources
from headrace.sources.landing.listing import arrival_order
from headrace.sources.landing.outcomes import FileStatus, Logged
from headrace.sources.landing.parts import FilePart
from headrace.sources.landing.seen_log import SeenLog
from headrace.storage.backend import FileEntry
from headrace.table.core.view import TableView


def loading_order(options: Options, entry: FileEntry) -> tuple[bool, int, str]:
    return follows_full_load(options, entry), *arrival_order(entry)


def follows_full_load(options: Options, entry: FileEntry) -> bool:
    return options.format == "dms" and not is_full_load(entry.path)


def has_waiting_full_load(log: SeenLog) -> bool:
    pending = (file for n in range(log.position.batch, log.end) for file in log.batches[n])
    return any(
        is_full_load(f.entry.path) and log.status_of(f) is FileStatus.WAITING for f in pending
    )


def check_not_late(view: TableView, log: SeenLog, parts: Sequence[FilePart]) -> None:
    """Without a sequence, nothing says whether a full load is older than the changes before it."""
    if view.options.format != "dms" or view.definition.sequence:
        return
    loads = [p for p in parts if p.batch is not None and is_full_load(p.file.path)]
    if not loads:
        return
    earlier = [file for file in log.files() if (file.batch, file.number) < loads[-1].start[:2]]
    # Only --reload logs a file again that was loaded or rejected.
    reloaded = {
        file.entry for file in earlier if file.fate in (FileStatus.LOADED, FileStatus.REJECTED)
    }
    if not (unasked := [p for p in loads if not p.start.at and p.file not in reloaded]):
        return
    applied = [
        file
        for file in earlier
        if file.fate in (FileStatus.LOADED, FileStatus.WAITING)
        and (file.batch, file.number) < unasked[-1].start[:2]
    ]
    for record in read_sources(view.storage):
        if record.name != log.source:
            (other := SeenLog(view, record.name)).catch_up()
            applied += [file for file in other.files() if file.rows]
    if changes := next(filter(_is_changes, applied), None):
        raise InvalidInput(
            f"{unasked[-1].file.path} is a full load that came after changes such as "
            f"{changes.entry.path}, so its rows may be older than the table's. Give 'headrace "
            "files TABLE PATH --reload' its folder to load it and then the changes again, or the "
            "file alone if it is the newer."
        )


def _is_changes(file: Logged) -> bool:
    return file.entry.size > 0 and not is_full_load(file.entry.path)
