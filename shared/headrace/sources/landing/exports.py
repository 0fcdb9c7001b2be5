"""Which files of a landing folder in the mode sync make one export, and whether that is whole."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate

from headrace.sources.landing.listing import MARKER, arrival_order, is_ignored, is_unfinished
from headrace.storage.backend import FileEntry
from headrace.storage.storage import Storage

_PART_PREFIX = "part-"  # Spark's, Flink's and Hive's name for one file of several.


@dataclass(frozen=True)
class Export:
    """A whole table as it has landed: one file, or all the files under a folder."""

    prefix: str | None  # Its folder with a slash, empty for the landing folder. None for a file.
    marker: FileEntry | None
    files: list[FileEntry] = field(default_factory=list, compare=False)  # By path.
    unfinished: list[FileEntry] = field(default_factory=list, compare=False)  # Such as a.csv.tmp.

    @property
    def newest(self) -> FileEntry:
        """The file whose place it takes in the order of loading."""
        return max(self.files, key=arrival_order)

    def has_place_for(self, path: str) -> bool:
        """Say whether a file at a path would be one of this export's."""
        return path == self.files[0].path if self.prefix is None else path.startswith(self.prefix)

    def why_not_whole(self, storage: Storage) -> str | None:
        """A copy may keep the files' own times, so what counts is when each came here."""
        if self.prefix is None:
            return None
        if self.marker is None:
            return f"Its export is not whole until there is a file {self.prefix}{MARKER}."
        last = max(self.files, key=storage.last_touched)
        if storage.last_touched(last) > storage.last_touched(self.marker):
            return (
                f"{self.marker.path} is older than {last.path}, so the export may not be whole; "
                "write or touch it last."
            )
        return self.why_part_is_missing(storage)

    def why_part_is_missing(self, storage: Storage) -> str | None:
        """Name a part that listings pass over, and whose keys a sync would therefore delete."""
        if self.unfinished:
            return (
                f"{self.unfinished[0].path} is named as unfinished, so the export may not be "
                "whole; finish it, or take it out."
            )
        if self.prefix is not None and (link := _broken_link(storage, self.prefix)):
            return (
                f"{link} is a link that leads nowhere, so the export is not whole; mend it, or "
                "take it out."
            )
        return None


def find_exports(entries: Iterable[FileEntry]) -> list[Export]:
    """Group a listing that has the markers too. The shallowest marker above a file counts."""
    ordered = sorted(entries, key=lambda entry: entry.path)
    markers = {e.path.removesuffix(MARKER): e for e in ordered if _name(e) == MARKER}
    exports: dict[str, Export] = {}
    for entry in (entry for entry in ordered if not is_marker(entry)):
        prefix = _prefix_of(entry.path, markers)
        blank = Export(prefix, None if prefix is None else markers.get(prefix))
        exports.setdefault(entry.path if prefix is None else prefix, blank).files.append(entry)
    for entry in (entry for entry in ordered if is_unfinished(_name(entry))):
        if (prefix := _prefix_of(entry.path, markers)) in exports:
            exports[prefix].unfinished.append(entry)
    return sorted(exports.values(), key=lambda export: arrival_order(export.newest))


def is_marker(entry: FileEntry) -> bool:
    """Say whether a file only tells of its export, as `_SUCCESS` and an unfinished part do."""
    return _name(entry) == MARKER or is_unfinished(_name(entry))


def _name(entry: FileEntry) -> str:
    return entry.path.rpartition("/")[2]


def _broken_link(storage: Storage, prefix: str) -> str | None:
    for folder, folders, names in (
        os.walk(f"{storage.location}/{prefix}") if storage.is_local else ()
    ):
        folders[:] = sorted(name for name in folders if not is_ignored(name))
        for path in (os.path.join(folder, name) for name in sorted(names) if not is_ignored(name)):
            if os.path.islink(path) and not os.path.exists(path):
                return os.path.relpath(path, storage.location)
    return None


def _prefix_of(path: str, markers: Mapping[str, FileEntry]) -> str | None:
    above = list(_prefixes(path))
    if marked := [prefix for prefix in above if prefix in markers]:
        return marked[0]
    # Folders such as region=eu are partitions of the export that holds them.
    named = [prefix for prefix in above[1:] if "=" not in prefix]
    if named or above[1:]:
        return named[-1] if named else above[1]
    return "" if path.startswith(_PART_PREFIX) else None


def _prefixes(path: str) -> Iterator[str]:
    return accumulate((f"{name}/" for name in path.split("/")[:-1]), initial="")
