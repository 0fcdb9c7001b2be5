"""Reading a logged file as pieces, each of which a commit may end with."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import pyarrow as pa

from headrace.delta.backend import Entry
from headrace.delta.storage import Storage, is_addressable
from headrace.errors import InvalidInput, StorageError, UnreadableFile
from headrace.inputs.batch import Batch, Reject
from headrace.inputs.conform import check_bare_header
from headrace.inputs.formats import read_chunks
from headrace.inputs.source import InputFile, Offset, ReadSettings
from headrace.landing.listing import columns_in
from headrace.landing.outcomes import Fate
from headrace.landing.seen_log import FilePosition


@dataclass(frozen=True, kw_only=True)
class Piece:
    file: Entry
    start: FilePosition
    next_file: FilePosition
    batch: Batch | None = None  # None for a file that is set aside, or not read yet.
    next: Offset | None = None  # Where its file goes on, or None if this ends it.
    fate: Fate = Fate.LOADED
    reason: str | None = None

    @property
    def end(self) -> FilePosition:
        if self.next is None:
            return self.next_file
        return self.start._replace(at=self.next.at, lines=self.next.lines)

    def set_aside(self, reason: str, fate: Fate = Fate.REJECTED) -> Self:
        """Give up on the rest of the file, and keep the reason."""
        named = reason if self.file.path in reason else f"{self.file.path}: {reason}"
        return replace(self, batch=None, next=None, fate=fate, reason=named)

    def to_write(self) -> Batch:
        if self.batch is not None:
            return self.batch
        return Batch(
            rows=pa.table({}), unparsed=[Reject(self.file.path, None, self.reason or "", "")]
        )


def input_file(folder: Storage, entry: Entry, settings: ReadSettings) -> InputFile:
    if not is_addressable(entry.path):
        raise UnreadableFile(f"{entry.path!r} has a name that storage cannot open; rename it.")
    return InputFile(
        storage=folder,
        path=entry.path,
        size=entry.size,
        origin=entry.path,
        settings=settings,
        constants=columns_in(entry.path),
    )


def read_pieces(folder: Storage, unread: Piece, settings: ReadSettings) -> Iterator[Piece]:
    """Yield the rest of a file. The last piece ends it, or sets it aside."""
    entry = unread.file
    failure: Exception = StorageError(f"{entry.path} changed and changed back; reading it again.")
    try:
        offset = Offset(unread.start.at, unread.start.lines)
        for chunk in read_chunks(input_file(folder, entry, settings), offset):
            if folder.stat(entry.path) != entry:
                break
            check_bare_header(chunk.batch, settings.roles)
            piece = replace(unread, batch=chunk.batch, next=chunk.next)
            unread = replace(unread, start=piece.end)
            yield piece
        else:
            return
    except Exception as error:  # A file that changes under its reader can cause any error.
        failure = error
    if change := _what_changed(folder, entry):
        yield unread.set_aside(f"{entry.path} {change}", Fate.SKIPPED)
    elif isinstance(failure, InvalidInput):
        yield unread.set_aside(str(failure))
    else:
        raise failure


def _what_changed(folder: Storage, entry: Entry) -> str | None:
    try:
        if folder.stat(entry.path) == entry:
            return None
    except FileNotFoundError:
        folder.check_reachable()
        return "was removed before it was loaded; it loads if it comes back."
    return "changed before it was loaded, so its new content is loaded instead."
