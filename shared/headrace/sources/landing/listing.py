"""Which files of a landing folder count, and what their paths say."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Self
from urllib.parse import unquote

from headrace.delta.partitions import NULL_LABEL
from headrace.errors import StorageError
from headrace.storage.backend import FileEntry
from headrace.storage.storage import Storage

MARKER = "_SUCCESS"  # It says that its folder holds a whole export.
_IGNORED_PREFIXES = (".", "_", "~$", "lost+found")
_UNFINISHED_SUFFIXES = (".tmp", ".part", ".crdownload", "._copying_")
_IGNORED_SUFFIXES = (*_UNFINISHED_SUFFIXES, "_$folder$")


@dataclass(frozen=True)
class Folder:
    """A landing folder's location, and the pattern that its files must match."""

    storage: Storage
    glob: str | None = None
    link: str | None = None  # The path that it was named by, if that leads through a symbolic link.
    mode: str | None = None  # Without one, it keeps the mode that it was last run with.

    @classmethod
    def from_argument(cls, argument: str, glob: str | None, mode: str | None = None) -> Self:
        """Take `in/**/*.csv` as a folder and a pattern, unless a folder really has that name."""
        pattern = re.fullmatch(r"((?:[^*?]*/)?)([^/]*[*?].*)", argument, re.DOTALL)
        if pattern is not None and not os.path.isdir(argument):
            argument, glob = pattern[1] or ".", "/" + pattern[2]
        storage, named = Storage(argument), os.path.abspath(os.path.expanduser(argument))
        is_linked = named != storage.location == os.path.realpath(named)
        return cls(storage, glob, named if is_linked else None, mode)

    @property
    def repointed_to(self) -> str | None:
        """Where its link leads now, if that is elsewhere."""
        now = self.link and os.path.realpath(self.link)
        return None if now == self.storage.location else now

    def as_resolved_in(self, running: Iterable["Folder"]) -> Self:
        """Return it with the target that its link had, if that link is already being loaded."""
        for other in running:
            if other.link == (self.link or self.storage.location):
                return replace(self, storage=other.storage, link=other.link)
        return self

    def list_files(self, *, with_markers: bool = False) -> list[FileEntry]:
        """The markers say whether an export is whole: `_SUCCESS`, and files such as `a.csv.tmp`."""

        def is_skipped(name: str) -> bool:
            is_marker = with_markers and (name == MARKER or is_unfinished(name))
            return is_ignored(name) and not is_marker

        def is_wanted(path: str) -> bool:
            *folders, name = path.split("/")
            if any(map(is_ignored, folders)):
                return False
            is_to_match = is_unfinished(name) and self.matches(path.rpartition(".")[0])
            return name == MARKER or is_to_match or self.matches(path)

        try:
            entries = self.storage.walk(skip=is_skipped, follow_links=True)
        except FileNotFoundError:
            raise StorageError(
                f"The landing folder {self.storage.location} does not exist; create it, or check "
                "the path."
            ) from None
        wanted = is_wanted if with_markers else self.matches
        return [entry for entry in entries if wanted(entry.path)]

    def look_at(self, paths: Iterable[str]) -> list[FileEntry] | None:
        """Return those of a local folder's paths that are its files, or None if one is a folder."""
        entries = []
        for path in (path for path in paths if not is_ignored(os.path.basename(path))):
            if os.path.isdir(location := f"{self.storage.location}/{path}"):
                return None
            if os.path.isfile(location) and self.matches(path):
                with suppress(FileNotFoundError):
                    entries.append(self.storage.stat(path))
        return entries

    def matches(self, path: str) -> bool:
        """A pattern without a slash is for names at any depth. `**` stands for any folders."""
        if self.glob is None:
            return True
        patterns = self.glob.lstrip("/").split("/") if "/" in self.glob else ["**", self.glob]
        return _matches(path.split("/"), patterns)


def is_ignored(name: str) -> bool:
    if name in (".", ".."):  # In an object's key these hide nothing, so the file gets its reject.
        return False
    return name.startswith(_IGNORED_PREFIXES) or name.lower().endswith(_IGNORED_SUFFIXES)


def is_unfinished(name: str) -> bool:
    """Say whether a file is named as one that is still being written, and is not hidden."""
    return name.lower().endswith(_UNFINISHED_SUFFIXES) and not name.startswith(_IGNORED_PREFIXES)


def arrival_order(entry: FileEntry) -> tuple[int, str]:
    return entry.modified_ns, entry.path


def columns_in(path: str) -> dict[str, str | None]:
    """Return the columns that `name=value` folders give to a file's rows."""
    pairs = (folder.partition("=") for folder in path.split("/")[:-1])
    return {
        unquote(name): None if value in ("", NULL_LABEL) else unquote(value)
        for name, is_pair, value in pairs
        if name and is_pair
    }


def _matches(names: list[str], patterns: list[str]) -> bool:
    if not names or not patterns:
        return not names and not patterns
    if patterns[0] == "**":
        return patterns == ["**"] or any(
            _matches(names[n:], patterns[1:]) for n in range(len(names))
        )
    return fnmatchcase(names[0], patterns[0]) and _matches(names[1:], patterns[1:])
