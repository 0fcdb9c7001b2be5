"""An input file, and the pieces in which it is read."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self, TypeVar

import pyarrow as pa

from headrace.delta.schema import nested_types
from headrace.delta.storage import Storage
from headrace.errors import UnreadableFile
from headrace.inputs.batch import Batch
from headrace.inputs.conform import Roles

Item = TypeVar("Item")

HEAD_BYTES = 1 << 20
BYTE_ORDER_MARK = b"\xef\xbb\xbf"


class Offset(NamedTuple):
    """Where reading goes on: a byte of a text file and the lines before it, or a Parquet row."""

    at: int = 0
    lines: int = 0


@dataclass(frozen=True, kw_only=True)
class ReadSettings:
    format: str = "auto"
    chunk_bytes: int = 16 << 20
    commit_bytes: int = 96 << 20  # Chunks are gathered into one commit until they pass this.
    # Set when the table has decimals, whose digits must not pass through a double.
    exact_numbers: bool = False

    def for_table(self, schema: pa.Schema, roles: Roles) -> Self:
        kinds = [*schema.types, *roles.types.values()]
        has_decimals = any(pa.types.is_decimal(part) for k in kinds for part in nested_types(k))
        return replace(self, exact_numbers=has_decimals)


@dataclass(frozen=True, kw_only=True)
class InputFile:
    storage: Storage
    path: str
    size: int
    origin: str  # What messages call the file.
    settings: ReadSettings
    constants: Mapping[str, str | None] = field(default_factory=dict)  # Columns for every row.

    @cached_property
    def _head(self) -> bytes:
        return bytes(self.storage.read_range(self.path, 0, min(self.size, HEAD_BYTES)))

    def read(self, start: int, length: int) -> bytes:
        end = min(start + length, self.size)
        if end <= HEAD_BYTES:  # A small file takes one request, however often it is looked at.
            return self._head[start:end]
        return bytes(self.storage.read_range(self.path, start, end - start))

    def unreadable(self, cause: str) -> UnreadableFile:
        return UnreadableFile(f"{self.origin} {cause}")


@dataclass(frozen=True)
class Chunk:
    batch: Batch
    next: Offset | None  # None at the end of the file.


# Parses the whole records at the start of a block, given the lines before the block and whether
# the file ends with it. Returns them with the number of bytes that they took.
BlockParser = Callable[[bytes, int, bool], tuple[Batch, int]]


def read_blocks(
    file: InputFile, start: Offset, line_end: bytes, parse: BlockParser
) -> Iterator[Chunk]:
    """Read a text file in chunks that end between records."""
    at, lines = start
    chunk_bytes = file.settings.chunk_bytes
    while True:
        block = file.read(at, chunk_bytes)
        is_last = at + chunk_bytes >= file.size
        batch, used = parse(block, lines, is_last)
        if is_last:
            yield Chunk(batch, None)
            return
        if used == 0:
            raise file.unreadable(
                f"has a record of over {chunk_bytes:,} bytes at line {lines + 1}; "
                "shorten it, or close its quotes."
            )
        at, lines = at + used, lines + block.count(line_end, 0, used)
        yield Chunk(batch, Offset(at, lines))


def commit_sized(
    items: Iterable[Item],
    batch_of: Callable[[Item], Batch],
    settings: ReadSettings,
    is_urgent: Callable[[], bool] = lambda: False,
) -> Iterator[list[Item]]:
    """Gather small batches, so that many small files share a commit."""
    group: list[Item] = []
    size = 0
    for item in items:
        group.append(item)
        size += batch_of(item).size
        if size >= settings.commit_bytes or is_urgent():
            yield group
            group, size = [], 0
    if group:
        yield group
