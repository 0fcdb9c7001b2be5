"""An input file, and the pieces in which it is read."""

import posixpath
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import pyarrow as pa

from headrace.delta.schema import nested_types
from headrace.errors import StorageError, UnreadableFile, is_lack_of_memory
from headrace.inputs.batch import Batch
from headrace.inputs.roles import Roles
from headrace.options import Options
from headrace.progress import READING
from headrace.storage.spool import Spool
from headrace.storage.storage import Storage

HEAD_BYTES = 1 << 20
DECOMPRESSED_BYTES_MAX = 8 << 30  # A task that resumes must first decompress all that came before.
_EXPANSION_MAX = 250  # Ordinary text expands 3 to 30 times.
_EXPANSION_FREE_BYTES = 32 << 20
_FIRST_SPARK_PART = "part-00000"  # Spark writes this part even if it has no rows for it.
_COMPRESSED = (".gz", ".zst", ".bz2")
_SLOW_SECONDS = 10
_MEMBER_SPAN = 1 << 36  # More than any member's offsets, even once its text is UTF-8.


class Offset(NamedTuple):
    """Where reading goes on: a byte of a text file and the lines before it, or else a row.

    In an archive, the high bits of `at` count the members that came before.
    """

    at: int = 0
    lines: int = 0

    def in_member(self, number: int) -> "Offset":
        return Offset(number * _MEMBER_SPAN + self.at, self.lines)

    def split(self) -> tuple[int, "Offset"]:
        """Return the number of an archive's member, from 0, and the offset within it."""
        number, at = divmod(self.at, _MEMBER_SPAN)
        return number, Offset(at, self.lines)

    @property
    def passed(self) -> str:
        """What comes before it, in words that follow "its first"."""
        members, within = self.split()
        rows = f"{within.lines:,} lines" if within.lines else f"{within.at:,} rows"
        whole = "member" if members == 1 else f"{members:,} members"
        return f"{whole} and {rows} of the next" if members else rows


@dataclass(frozen=True, kw_only=True)
class ReadSettings:
    """How files are read: their format, the size of their pieces, and the table they are for."""

    format: str = "auto"
    mode: str = "upsert"  # With "patch", a record changes only the columns that it has.
    has_plain_rows: bool = False  # A record that has a schema is a row, even without its key.
    chunk_bytes: int = 16 << 20
    commit_bytes: int = 96 << 20  # Chunks are gathered into one commit until they pass this.
    options: Options = field(default_factory=Options)
    roles: Roles = field(default_factory=lambda: Roles(key=[]))
    schema: pa.Schema = field(default_factory=lambda: pa.schema([]))

    @cached_property
    def has_decimals(self) -> bool:
        """Their digits must not pass through a double."""
        kinds = [*self.schema.types, *self.roles.types.values()]
        return any(pa.types.is_decimal(part) for kind in kinds for part in nested_types(kind))

    def for_table(self, schema: pa.Schema, roles: Roles, options: Options) -> Self:
        chosen = options.format if self.format == "auto" else self.format
        return replace(self, format=chosen, schema=schema, roles=roles, options=options)


@dataclass(frozen=True, kw_only=True)
class InputFile:
    """A file in some storage, with the settings by which it is read."""

    storage: Storage | Spool
    path: str
    size: int
    origin: str  # What messages call the file.
    settings: ReadSettings
    constants: Mapping[str, str | None] = field(default_factory=dict)  # Columns for every row.
    modified_us: int | None = None
    share_bytes: int | None = None  # For a member, its part of what its archive may expand to.

    @cached_property
    def _head(self) -> bytes:
        return self.storage.read_bytes(self.path, 0, min(self.size, HEAD_BYTES))

    def read(self, start: int, length: int) -> bytes:
        end = min(start + length, self.size)
        if end <= HEAD_BYTES:  # A small file takes one request, however often it is looked at.
            return self._head[start:end]
        return self.storage.read_bytes(self.path, start, end - start)

    @cached_property
    def _first_noted_at(self) -> float:
        return time.monotonic()

    def note_progress(self) -> None:
        """For a reader that cannot pause. Many quick files must not earn a job more time."""
        if time.monotonic() - self._first_noted_at > _SLOW_SECONDS:
            READING.note()

    def unreadable(self, cause: str) -> UnreadableFile:
        return UnreadableFile(f"{self.origin} {cause}")

    def content_bytes_max(self, compressed_bytes: int) -> int:
        if self.share_bytes is not None:
            return self.share_bytes
        allowed = max(_EXPANSION_FREE_BYTES, _EXPANSION_MAX * compressed_bytes)
        return min(DECOMPRESSED_BYTES_MAX, allowed)

    def check_expansion(
        self, content_bytes: int, compressed_bytes: int, fix: str = "decompress it"
    ) -> None:
        if content_bytes > self.content_bytes_max(compressed_bytes):
            raise self.unreadable(f"expands over {_EXPANSION_MAX} times, or past 8 GiB; {fix}.")

    def check_is_not_empty(self) -> None:
        """A copy that failed at its start leaves an empty file, which the text readers accept."""
        name = posixpath.basename(self.path).lower()
        if not self.size and (name.endswith(_COMPRESSED) or not name.startswith(_FIRST_SPARK_PART)):
            raise self.unreadable(
                "has no rows and no bytes, so it seems cut off; export it again, or take it out if "
                "it is meant to be empty."
            )

    def check_memory(self, error: Exception) -> None:
        """Raise if a reader failed for lack of memory. That is no fault of the file's."""
        if is_lack_of_memory(error):
            raise StorageError(
                f"Memory ran out while reading {self.origin}; allow the process more, or write "
                "the file in smaller pieces."
            ) from error


@dataclass(frozen=True)
class Chunk:
    """A piece of a file: its records, and where reading goes on."""

    batch: Batch
    next: Offset | None  # None at the end of the file.
