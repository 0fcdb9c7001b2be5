"""Reading the files of a logged batch as pieces, each of which a commit may end with."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Self

import pyarrow as pa

from headrace.delta.storage import Entry, Storage, is_addressable
from headrace.errors import InvalidInput, UnreadableFile
from headrace.inputs.batch import Batch, Reject
from headrace.inputs.formats import read_chunks
from headrace.inputs.source import InputFile, Offset, ReadSettings
from headrace.landing.folder import FilePosition


class Fate(StrEnum):
    LOADED = "loaded"
    SKIPPED = "skipped"
    REJECTED = "rejected"


@dataclass(frozen=True, kw_only=True)
class Piece:
    file: Entry
    batch: Batch
    next: Offset | None  # Where its file goes on, or None if this ends it.
    next_file: FilePosition
    position: FilePosition  # Of the file.
    fate: Fate = Fate.LOADED

    @property
    def end(self) -> FilePosition:
        if self.next is None:
            return self.next_file
        return self.position._replace(at=self.next.at, lines=self.next.lines)

    def set_aside(self, reason: str, fate: Fate = Fate.REJECTED) -> Self:
        """Give up on the rest of the file, and keep the reason."""
        batch = Batch(rows=pa.table({}), unparsed=[Reject(self.file.path, None, reason, "")])
        return replace(self, batch=batch, next=None, fate=fate)

    def noting_partial_load(self, committed: FilePosition) -> Self:
        (reject,) = self.batch.unparsed
        if (
            committed[:2] != self.position[:2]
            or not committed.at
            or reject.reason.endswith(" loaded.)")
        ):
            return self
        part = f"{committed.lines:,} lines" if committed.lines else f"{committed.at:,} rows"
        return self.set_aside(f"{reject.reason} (Its first {part} are loaded.)", self.fate)


def read_pieces(
    folder: Storage, files: Sequence[Entry], start: FilePosition, settings: ReadSettings
) -> Iterator[Piece]:
    """Yield the rest of the batch that `start` is in."""
    for number in range(start.file, len(files)):
        is_last = number + 1 == len(files)
        blank = Piece(
            file=files[number],
            batch=Batch(rows=pa.table({})),
            next=None,
            position=FilePosition(start.batch, number),
            next_file=FilePosition(start.batch + 1)
            if is_last
            else FilePosition(start.batch, number + 1),
        )
        offset = Offset(start.at, start.lines) if number == start.file else Offset()
        yield from _read_file(folder, blank, offset, settings)


def _read_file(
    folder: Storage, blank: Piece, offset: Offset, settings: ReadSettings
) -> Iterator[Piece]:
    entry = blank.file
    file = InputFile(
        storage=folder, path=entry.path, size=entry.size, origin=entry.path, settings=settings
    )
    failure = None
    try:
        if not is_addressable(entry.path):
            raise UnreadableFile(f"{entry.path!r} has a name that storage cannot open; rename it.")
        for chunk in read_chunks(file, offset):
            if folder.stat(entry.path) != entry:
                break
            yield replace(blank, batch=chunk.batch, next=chunk.next)
        else:
            return
    except Exception as error:  # A file that changes under its reader can cause any error.
        failure = error
    if change := _what_changed(folder, entry):
        yield blank.set_aside(f"{entry.path} {change}", Fate.SKIPPED)
    elif isinstance(failure, InvalidInput):
        yield blank.set_aside(str(failure))
    else:
        raise failure or InterruptedError(f"{entry.path} changed and changed back.")


def _what_changed(folder: Storage, entry: Entry) -> str | None:
    try:
        if folder.stat(entry.path) == entry:
            return None
    except FileNotFoundError:
        folder.check_reachable()
        return "was removed before it was loaded; put it back with a new modification time."
    return "changed before it was loaded, so its new content is loaded instead."
