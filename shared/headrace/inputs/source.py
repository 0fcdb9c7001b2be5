"""An input file, and the pieces in which it is read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from headrace.delta.storage import Storage
from headrace.errors import UnreadableFile
from headrace.inputs.batch import Batch

CHUNK_BYTES = 32 << 20
BYTE_ORDER_MARK = b"\xef\xbb\xbf"


class Offset(NamedTuple):
    """Where reading goes on: a byte of a text file and the lines before it, or a Parquet row."""

    at: int = 0
    lines: int = 0


@dataclass(frozen=True, kw_only=True)
class InputFile:
    storage: Storage
    path: str
    size: int
    origin: str  # What messages call the file.
    format: str = "auto"
    chunk_bytes: int = CHUNK_BYTES
    # Set when the table has decimals, whose digits must not pass through a double.
    exact_numbers: bool = False

    def read(self, start: int, length: int) -> bytes:
        return bytes(self.storage.read_range(self.path, start, min(length, self.size - start)))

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
    while True:
        block = file.read(at, file.chunk_bytes)
        is_last = at + file.chunk_bytes >= file.size
        batch, used = parse(block, lines, is_last)
        if is_last:
            yield Chunk(batch, None)
            return
        if used == 0:
            raise file.unreadable(
                f"has a record of over {file.chunk_bytes:,} bytes at line {lines + 1}; "
                "shorten it, or close its quotes."
            )
        at, lines = at + used, lines + block.count(line_end, 0, used)
        yield Chunk(batch, Offset(at, lines))
