"""Which files of a landing folder count, in which order, and when they are ready."""

import hashlib
import os
from collections.abc import Iterator, Sequence

from headrace.delta.storage import Entry, Storage
from headrace.errors import StorageError
from headrace.options import Options

_IGNORED_PREFIXES = (".", "_", "~$", "lost+found")
_IGNORED_SUFFIXES = (".tmp", ".part", ".crdownload", "._copying_")


def source_name(folder: Storage) -> str:
    """Name a folder in the table's state. A folder that moves is a new source."""
    return "landing/" + hashlib.sha256(os.fsencode(folder.location)).hexdigest()[:16]


def is_ignored(name: str) -> bool:
    return name.startswith(_IGNORED_PREFIXES) or name.lower().endswith(_IGNORED_SUFFIXES)


def list_files(folder: Storage) -> list[Entry]:
    """Return the folder's files in arrival order."""
    try:
        entries = folder.walk(skip=is_ignored, follow_links=True)
    except FileNotFoundError:
        raise StorageError(
            f"The landing folder {folder.location} does not exist; create it, or check the path."
        ) from None
    return sorted(entries, key=lambda entry: (entry.modified_ns, entry.path))


class Settling:
    """Holds files back until they have stopped changing."""

    def __init__(self, folder: Storage) -> None:
        self._folder = folder
        self._first_seen: dict[Entry, float] = {}

    def ready(self, unseen: Sequence[Entry], now: float, settle_seconds: float) -> Sequence[Entry]:
        """Return the files before the first unsettled one, which none may overtake."""
        self._first_seen = {entry: self._first_seen.get(entry, now) for entry in unseen}
        for position, entry in enumerate(unseen):
            # Watching a file settles it even if its clock runs ahead of ours.
            quiet_since = min(self._first_seen[entry], self._folder.last_touched(entry))
            if now - quiet_since < settle_seconds:
                return unseen[:position]
        return unseen


def split_into_batches(files: Sequence[Entry], options: Options) -> Iterator[list[Entry]]:
    batch: list[Entry] = []
    size = 0
    for entry in files:
        is_full = len(batch) >= options.max_files_per_batch
        if batch and (is_full or size + entry.size > options.max_bytes_per_batch):
            yield batch
            batch, size = [], 0
        batch.append(entry)
        size += entry.size
    if batch:
        yield batch
