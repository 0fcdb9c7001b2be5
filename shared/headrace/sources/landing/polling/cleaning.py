"""`clean_source`: archiving or deleting a file whose rows are committed."""

import uuid
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePosixPath

from headrace.storage.backend import FileEntry
from headrace.storage.storage import Storage

ARCHIVE = "_archive"


def clean(folder: Storage, entry: FileEntry, how: str) -> None:
    path = PurePosixPath(entry.path)
    if how == "archive":
        aside = _free_name(folder, ARCHIVE / path)
    else:
        aside = str(path.with_name(f".{uuid.uuid4().hex}.deleting"))
    with suppress(FileNotFoundError):
        if folder.stat(entry.path) != entry:
            return
        # A producer may replace the file at any moment. Moving it first shows which one was taken.
        folder.move(entry.path, aside)
        if folder.is_local and folder.stat(aside) != replace(entry, path=aside):
            folder.move(aside, _free_name(folder, path))
        elif how == "delete":
            folder.delete([aside])


def _free_name(folder: Storage, wanted: PurePosixPath) -> str:
    if folder.etag(str(wanted)) is None:
        return str(wanted)
    stem, dot, suffixes = wanted.name.partition(".")
    return str(wanted.with_name(f"{stem}-{uuid.uuid4().hex[:8]}{dot}{suffixes}"))
