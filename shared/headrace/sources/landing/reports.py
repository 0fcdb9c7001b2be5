"""What happened to each file of a table's landing folders, and queueing files to load again."""

import datetime as dt
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from headrace.errors import InvalidUsage, StorageError
from headrace.sources.landing.exports import Export, find_exports
from headrace.sources.landing.folder import LandingFolder, Listing
from headrace.sources.landing.listing import arrival_order, is_ignored
from headrace.sources.landing.outcomes import FileStatus, Logged
from headrace.sources.landing.polling.poller import log_again, log_export_again
from headrace.storage.backend import FileEntry
from headrace.storage.storage import resolve
from headrace.table.core.view import TableView

logger = logging.getLogger(__name__)

Warn = Callable[[str], None]


@dataclass(frozen=True, kw_only=True)
class LandedFile:
    """A file of a landing folder, and what has become of it."""

    folder: str
    """The landing folder, as an absolute path or a URL."""
    path: str
    """The file's path within that folder."""
    size: int
    """In bytes."""
    modified: dt.datetime
    """The file's modification time, in UTC, to the second."""
    status: Literal["waiting", "loaded", "skipped", "rejected"]
    """It is "rejected" only if the file was refused whole."""
    rows: int = 0
    """The records that were taken from it, without the rejected ones."""
    rejected: int = 0
    """The records of it that the table keeps as rejects."""
    version: int | None = None
    """The table's version that took the last of it."""
    reason: str | None = None
    """Why it is waiting, skipped or rejected."""


def landed_files(
    view: TableView, path: str | None, warn: Warn = logger.warning
) -> list[LandedFile]:
    """Report on all the files, or on the file or subfolder at a path, oldest first.

    `warn` is told of a folder that cannot be listed, whose logged files are still reported.
    """
    files = [file for folder in LandingFolder.all_of(view) for file in _reports(folder, path, warn)]
    return sorted(files, key=lambda file: (file.modified, file.path))


def queue_again(
    view: TableView,
    path: str,
    warn: Warn = logger.warning,
    *,
    force: bool = False,
    how_to_force: str = "pass force=True",
) -> list[str]:
    """Log a file, or a subfolder's files, again as they are now, and return their paths.

    In the mode sync, a file stands for its whole export.
    """
    folders = [f for f in LandingFolder.all_of(view) if any(_reports(f, path, warn))]
    if len(folders) > 1:
        raise InvalidUsage(f"{path} is in several landing folders; give its absolute path.")
    if not folders:
        return []
    (folder,) = folders
    if (sums := view.definition.merging.aggregated("sum")) and not force:
        raise InvalidUsage(
            f"The table sums {sums[0]!r}, so a row that is loaded again counts twice. If that is "
            f"what you want, or no row of {path} was loaded, {how_to_force}."
        )
    is_asked = _asked_for(folder, path)
    if folder.mode == "sync":
        exports = find_exports(folder.folder.list_files(with_markers=True))
        exports = [each for each in exports if any(is_asked(e.path) for e in each.files)]
        for export in exports:
            _check_is_whole(folder, export, force=force, how_to_force=how_to_force)
        for export in exports:
            log_export_again(folder, export.files, force=force)
        return [entry.path for export in exports for entry in export.files]
    entries = sorted((e for e in folder.folder.list_files() if is_asked(e.path)), key=folder.order)
    log_again(folder, entries)
    return [entry.path for entry in entries]


def _check_is_whole(
    folder: LandingFolder, export: Export, *, force: bool, how_to_force: str
) -> None:
    first, latest = export.files[0].path, folder.log.latest
    if reason := export.why_not_whole(folder.storage):
        raise InvalidUsage(f"{first} cannot be synced. {reason}")
    if force or not all(entry in latest for entry in export.files):
        return
    batch, paths = max(latest[e].batch for e in export.files), {e.path for e in export.files}
    if lost := {f.entry.path for f in folder.log.files() if f.batch == batch} - paths:
        raise InvalidUsage(
            f"{first} was loaded with {min(lost)}, which is not in its export now, so its keys "
            f"would be deleted. Put it back, or if the rest is the whole table, {how_to_force}."
        )


def _asked_for(folder: LandingFolder, path: str | None) -> Callable[[str], bool]:
    """The path may be a file or a subfolder, named from the landing folder or from here."""
    if path is None:
        return lambda name: True
    wanted = {f"{name}/" for name in _names_in(folder, path)}
    return lambda name: "./" in wanted or f"{name}/".startswith(tuple(wanted))


def _names_in(folder: LandingFolder, path: str) -> set[str]:
    parent, name = os.path.split(path.rstrip("/"))
    from_here = os.path.relpath(os.path.join(resolve(parent or "."), name), folder.storage.location)
    names = {os.path.normpath(path), from_here}
    return {name for name in names if not os.path.isabs(name) and name.split("/")[0] != ".."}


def _reports(folder: LandingFolder, path: str | None, warn: Warn) -> Iterator[LandedFile]:
    def report(entry: FileEntry, status: FileStatus, reason: str | None) -> LandedFile:
        modified = dt.datetime.fromtimestamp(entry.modified_ns // 10**9, dt.UTC)
        location = folder.storage.location
        return LandedFile(
            folder=location,
            path=entry.path,
            size=entry.size,
            modified=modified,
            status=status.value,
            reason=reason,
        )

    def of_logged(file: Logged) -> LandedFile:
        plain = report(file.entry, folder.log.status_of(file), file.reason)
        return replace(plain, rows=file.rows, rejected=file.rejected, version=file.version)

    try:
        listing = folder.list_files()
    except StorageError as error:
        warn(f"Showing only the files that were logged: {error}")
        listing = Listing()
    found = {entry: of_logged(file) for entry, file in folder.log.latest.items()}
    found |= {
        entry: report(entry, FileStatus.WAITING, "It is not logged yet.") for entry in listing.new
    }
    found |= {
        entry: report(entry, FileStatus.SKIPPED, why) for entry, why in listing.too_old.items()
    }
    found |= {entry: report(entry, FileStatus.WAITING, why) for entry, why in listing.held.items()}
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
