"""Reading a logged file in parts, each of which a commit may end with."""

import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from typing import Any, Self

import pyarrow as pa

from headrace.errors import InvalidInput, StorageError, UnreadableFile
from headrace.inputs.batch import Batch, Reject
from headrace.inputs.fit.conform import check_bare_header
from headrace.inputs.formats.input_file import InputFile, Offset, ReadSettings
from headrace.inputs.formats.readers import read_chunks
from headrace.sources.landing.listing import columns_in, is_ignored
from headrace.sources.landing.outcomes import FileStatus
from headrace.sources.landing.seen_log import FilePosition
from headrace.storage.backend import FileEntry
from headrace.storage.storage import Storage, is_addressable_file

_OTHERS_TRIED_MAX = 100


@dataclass(frozen=True, kw_only=True)
class FilePart:
    """Some of a logged file, or the whole of it before it is read."""

    file: FileEntry
    start: FilePosition
    next_file: FilePosition
    batch: Batch | None = None  # None for a file that is set aside, or not read yet.
    next: Offset | None = None  # Where its file goes on, or None if this ends it.
    fate: FileStatus = FileStatus.LOADED
    reason: str | None = None

    @property
    def end(self) -> FilePosition:
        if self.next is None:
            return self.next_file
        return self.start._replace(at=self.next.at, lines=self.next.lines)

    def set_aside(self, reason: str, fate: FileStatus = FileStatus.REJECTED) -> Self:
        """Give up on the rest of the file, and keep the reason."""
        named = reason if self.file.path in reason else f"{self.file.path}: {reason}"
        return replace(self, batch=None, next=None, fate=fate, reason=named)

    def outline(self) -> list[Any]:
        """Return all but its records, of which it gives the number."""
        count = None if self.batch is None else len(self.batch.rows) + len(self.batch.unparsed)
        offset = None if self.next is None else [self.next.at, self.next.lines]
        return [
            astuple(self.file),
            self.start,
            self.next_file,
            count,
            offset,
            self.fate,
            self.reason,
        ]

    @classmethod
    def from_outline(cls, outline: Sequence[Any]) -> Self:
        file, start, next_file, count, offset, fate, reason = outline
        return cls(
            file=FileEntry(*file),
            start=FilePosition(*start),
            next_file=FilePosition(*next_file),
            batch=None if count is None else Batch(rows=pa.table({"": pa.nulls(count)})),
            next=None if offset is None else Offset(*offset),
            fate=FileStatus(fate),
            reason=reason,
        )

    def to_write(self) -> Batch:
        if self.batch is not None:
            return self.batch
        return Batch(
            rows=pa.table({}), unparsed=[Reject(self.file.path, None, self.reason or "", "")]
        )


def input_file(folder: Storage, entry: FileEntry, settings: ReadSettings) -> InputFile:
    """Return a file that storage is willing to open."""
    if refusal := _odd_name(entry) or _forbidden_alone(folder, entry):
        raise UnreadableFile(refusal)
    return _unchecked_file(folder, entry, settings)


def _unchecked_file(folder: Storage, entry: FileEntry, settings: ReadSettings) -> InputFile:
    return InputFile(
        storage=folder,
        path=entry.path,
        size=entry.size,
        origin=entry.path,
        settings=settings,
        constants=columns_in(entry.path),
        modified_us=entry.modified_ns // 1000,
    )


def read_parts(folder: Storage, unread: FilePart, settings: ReadSettings) -> Iterator[FilePart]:
    """Yield the rest of a file. The last part ends it, or sets it aside."""
    entry = unread.file
    if refusal := _odd_name(entry):
        yield unread.set_aside(refusal)
        return
    failure: Exception = StorageError(f"{entry.path} changed and changed back; reading it again.")
    try:
        offset = Offset(unread.start.at, unread.start.lines)
        for chunk in read_chunks(_unchecked_file(folder, entry, settings), offset):
            if folder.stat(entry.path) != entry:
                break
            check_bare_header(chunk.batch, settings.roles)
            part = replace(unread, batch=chunk.batch, next=chunk.next)
            unread = replace(unread, start=part.end)
            yield part
        else:
            return
    except Exception as error:  # A file that changes under its reader can cause any error.
        failure = error
    if refusal := _forbidden_alone(folder, entry):
        yield unread.set_aside(refusal)
    elif change := what_changed(folder, entry):
        # Were it only skipped, each listing would log it again.
        if folder.is_listed(entry) and what_changed(folder, entry):
            yield unread.set_aside("storage lists it, but has no such file; upload it again.")
        else:
            yield unread.set_aside(f"{entry.path} {change}", FileStatus.SKIPPED)
    elif isinstance(failure, InvalidInput):
        yield unread.set_aside(str(failure))
    else:
        raise failure


def what_changed(folder: Storage, entry: FileEntry) -> str | None:
    try:
        if folder.stat(entry.path) == entry:
            return None
    except FileNotFoundError:
        folder.check_reachable()
        return "was removed before it was loaded; it loads if it comes back."
    return "changed before it was loaded, so its new content is loaded instead."


def _odd_name(entry: FileEntry) -> str | None:
    if is_addressable_file(entry.path):
        return None
    return f"{entry.path!r} has a name that storage cannot open; rename it."


def _forbidden_alone(folder: Storage, entry: FileEntry) -> str | None:
    """Bad credentials get a 403 too. The object is at fault only if another one can be read."""
    if folder.is_local or not _is_forbidden(folder, entry):
        return None
    listed = folder.walk(is_ignored, follow_links=True)
    others = [e for e in listed if e.size and e.path != entry.path and not _odd_name(e)]
    for other in random.sample(others, min(len(others), _OTHERS_TRIED_MAX)):
        if _is_forbidden(folder, other) is False:
            # The credentials may have been mended in the meantime.
            reason = "may not be read with these credentials (403); change that, then --reload it."
            return f"{entry.path} {reason}" if _is_forbidden(folder, entry) else None
    return None


def _is_forbidden(folder: Storage, entry: FileEntry) -> bool | None:
    """Return None for a file that is gone."""
    with suppress(FileNotFoundError):
        try:
            folder.read_range(entry.path, 0, min(folder.stat(entry.path).size, 1))
        except StorageError as error:
            if not isinstance(error.__cause__, PermissionError):
                raise
            return True
        return False
    return None
