"""`headrace files`: what happened to each file of a table's landing folders."""

import datetime as dt
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace

from headrace.cli.output import DONE, FAILED, counted, note, print_columns, say, say_json
from headrace.cli.tables import open_table
from headrace.errors import InvalidUsage, StorageError
from headrace.sources.landing.folder import LandingFolder, Listing
from headrace.sources.landing.listing import arrival_order, is_ignored
from headrace.sources.landing.outcomes import FileStatus, Logged
from headrace.sources.landing.poller import log_again
from headrace.storage.backend import FileEntry
from headrace.storage.storage import resolve


@dataclass(frozen=True, kw_only=True)
class _Report:
    folder: str
    path: str
    size: int
    modified: str
    status: str
    rows: int = 0
    rejected: int = 0
    version: int | None = None
    reason: str | None = None


def print_files(table: str, path: str | None, *, as_json: bool) -> int:
    reports = [
        report
        for folder in LandingFolder.all_of(open_table(table))
        for report in _reports(folder, path)
    ]
    reports.sort(key=lambda report: (report.modified, report.path))
    if path is not None and not reports:
        note(f"headrace: {path} is not in the table's landing folders, and is not in its seen log.")
        return FAILED
    if as_json:
        for report in reports:
            say_json(asdict(report))
    elif reports:
        has_several = len({report.folder for report in reports}) > 1
        header = ["file", "modified", "status", "rows", "rejected", "version", "reason"]
        print_columns(header, (_cells(report, with_folder=has_several) for report in reports))
    else:
        note("The table has seen no landed files.")
    return DONE


def reload_files(table: str, path: str | None, *, as_json: bool) -> int:
    """Log files again as they are now, whatever their age."""
    if not path:
        raise InvalidUsage("--reload needs the PATH of the file, or subfolder, to load again.")
    queued: list[str] = []
    folders = [f for f in LandingFolder.all_of(open_table(table)) if any(_reports(f, path))]
    if len(folders) > 1:
        raise InvalidUsage(f"{path} is in several landing folders; give its absolute path.")
    for folder in folders:
        is_asked = _asked_for(folder, path)
        entries = sorted(
            (e for e in folder.folder.list_files() if is_asked(e.path)), key=folder.order
        )
        log_again(folder, entries)
        queued += [entry.path for entry in entries]
    if not queued:
        note(f"headrace: {path} is not in the table's landing folders; put it back and touch it.")
        return FAILED
    if as_json:
        say_json({"queued": queued})
    else:
        say(f"Queued {counted(len(queued), 'file')} for the running service, or the next run.")
    return DONE


def _asked_for(folder: LandingFolder, path: str | None) -> Callable[[str], bool]:
    """PATH may be a file or a subfolder, named from the landing folder or from here."""
    if path is None:
        return lambda name: True
    wanted = {f"{name}/" for name in _names_in(folder, path)}
    return lambda name: "./" in wanted or f"{name}/".startswith(tuple(wanted))


def _names_in(folder: LandingFolder, path: str) -> set[str]:
    parent, name = os.path.split(path.rstrip("/"))
    from_here = os.path.relpath(os.path.join(resolve(parent or "."), name), folder.storage.location)
    names = {os.path.normpath(path), from_here}
    return {name for name in names if not os.path.isabs(name) and name.split("/")[0] != ".."}


def _reports(folder: LandingFolder, path: str | None) -> Iterator[_Report]:
    def report(entry: FileEntry, status: FileStatus, reason: str | None) -> _Report:
        modified = dt.datetime.fromtimestamp(entry.modified_ns // 10**9, dt.UTC).isoformat()
        location = folder.storage.location
        return _Report(
            folder=location,
            path=entry.path,
            size=entry.size,
            modified=modified,
            status=status,
            reason=reason,
        )

    def of_logged(file: Logged) -> _Report:
        plain = report(file.entry, folder.log.fate_of(file), file.reason)
        return replace(plain, rows=file.rows, rejected=file.rejected, version=file.version)

    try:
        listing = folder.list_files()
    except StorageError as error:
        note(f"Showing only the files that were logged: {error}")
        listing = Listing()
    found = {entry: of_logged(file) for entry, file in folder.log.latest.items()}
    found |= {
        entry: report(entry, FileStatus.WAITING, "It is not logged yet.") for entry in listing.new
    }
    found |= {
        entry: report(entry, FileStatus.SKIPPED, why) for entry, why in listing.too_old.items()
    }
    is_asked = _asked_for(folder, path)
    yield from (found[entry] for entry in sorted(found, key=arrival_order) if is_asked(entry.path))
    for name in _names_in(folder, path) if path else ():
        if reason := _why_unlisted(folder, name):
            with suppress(FileNotFoundError, StorageError):
                yield report(folder.storage.stat(name), FileStatus.SKIPPED, reason)


def _why_unlisted(folder: LandingFolder, name: str) -> str | None:
    if os.path.isdir(os.path.join(folder.storage.location, name)):
        return None
    if any(map(is_ignored, name.split("/"))):
        return "Its name, or its folder's, marks it as hidden or unfinished."
    return (
        None if folder.folder.matches(name) else f"It does not match the glob {folder.folder.glob}."
    )


def _cells(report: _Report, *, with_folder: bool) -> list[str]:
    numbers = [
        f"{report.rows:,}",
        f"{report.rejected:,}",
        "" if report.version is None else str(report.version),
    ]
    is_read = report.rows or report.status == FileStatus.LOADED
    name = f"{report.folder}/{report.path}" if with_folder else report.path
    return [
        name,
        report.modified,
        report.status,
        *(numbers if is_read else [""] * 3),
        report.reason or "",
    ]
