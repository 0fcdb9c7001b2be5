"""CRC-32s of whole files, and of the blocks of data files, which are read in parts.

Parquet's own checksums cover the pages' contents. A flipped bit in a page's header or in the footer
also gives wrong rows, so these cover every byte.
"""

import io
import zlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

BLANK = "00000000"
BLOCK_BYTES = 64 << 10
_UNBLOCKED_BYTES_MAX = 1 << 20  # A smaller file is always read whole.

Span = tuple[int, int]  # A start and a stop, in bytes.


class ChecksumMismatch(ValueError):
    """Stored bytes differ from those that their checksum was made of."""

    def __str__(self) -> str:
        return "it fails its checksum"


@dataclass(frozen=True)
class Seal:
    """A file's checksum of itself: eight hex digits after a marker, which cover all the rest."""

    marker: bytes
    head_bytes: int | None = None  # The marker is the first within so many, or else the last.

    def fill_in(self, content: bytes) -> bytes:
        """Replace the `BLANK` that follows the marker."""
        if (at := self._digits_at(content)) is None:
            return content
        return b"".join([content[:at], _digits(content, at), content[at + len(BLANK) :]])

    def check(self, content: bytes) -> bool:
        """Return whether the content has a seal. Raise if that is broken."""
        at = self._digits_at(content)
        if at is not None and content[at : at + len(BLANK)] != _digits(content, at):
            raise ChecksumMismatch
        return at is not None

    def _digits_at(self, content: bytes) -> int | None:
        at = (
            content.rfind(self.marker)
            if self.head_bytes is None
            else content.find(self.marker, 0, self.head_bytes)
        )
        return None if at < 0 else at + len(self.marker)


def _digits(content: bytes, at: int) -> bytes:
    view = memoryview(content)
    return b"%08x" % zlib.crc32(view[at + len(BLANK) :], zlib.crc32(view[:at]))


COMMIT_KEY = "headraceChecksum"  # In `commitInfo`, which comes first.
COMMIT_SEAL = Seal(f'"{COMMIT_KEY}":"'.encode(), head_bytes=512)
FOOTER_KEY = "headrace.checksum"  # In a Parquet file's metadata.
FOOTER_SEAL = Seal(FOOTER_KEY.encode() + b"\x18\x08")  # Thrift's header for a text of 8 bytes.


def add_block_checksums(file: io.BytesIO) -> str:
    """Put a checksum of each block before the footer, where Parquet allows any bytes.

    Return a summary for the log: where those checksums begin, and a checksum of all from there on.
    The file is changed in place, as a copy would raise compaction's peak of memory by half.
    """
    with file.getbuffer() as parquet:
        if len(parquet) <= _UNBLOCKED_BYTES_MAX:
            return f"0:{zlib.crc32(parquet):08x}"
        start = len(parquet) - 8 - int.from_bytes(parquet[-8:-4], "little")
        tail = _checksums_of_blocks(parquet[:start]).tobytes() + parquet[start:]
    file.seek(start)
    file.write(tail)
    return f"{start}:{zlib.crc32(tail):08x}"


class BlockChecker:
    """Checks the parts of a data file that are about to be decoded, each once."""

    def __init__(self, source: pa.NativeFile, summary: str, size: int) -> None:
        start, _, checksum = summary.partition(":")
        self._source, self._body_bytes = source, int(start)
        tail = source.read_at(size - self._body_bytes, self._body_bytes)
        if f"{zlib.crc32(tail):08x}" != checksum:
            raise ChecksumMismatch
        self._expected = np.frombuffer(tail, "<u4", -(-self._body_bytes // BLOCK_BYTES))
        self._checked: set[int] = set()

    @staticmethod
    def tail_start(summary: str) -> int:
        return int(summary.partition(":")[0])

    def whole_blocks(self, span: Span) -> Span:
        start, stop = span
        stop = max(stop, min(-(-stop // BLOCK_BYTES) * BLOCK_BYTES, self._body_bytes))
        return start // BLOCK_BYTES * BLOCK_BYTES, stop

    def check(self, spans: Iterable[Span]) -> None:
        for start, stop in spans if self._body_bytes else ():
            blocks = range(start // BLOCK_BYTES, -(-stop // BLOCK_BYTES))
            if owed := [block for block in blocks if block not in self._checked]:
                first, end = owed[0], owed[-1] + 1
                length = min(end * BLOCK_BYTES, self._body_bytes) - first * BLOCK_BYTES
                content = memoryview(self._source.read_at(length, first * BLOCK_BYTES))
                if not np.array_equal(_checksums_of_blocks(content), self._expected[first:end]):
                    raise ChecksumMismatch
                self._checked.update(owed)


def _checksums_of_blocks(content: memoryview) -> np.ndarray:
    starts = range(0, len(content), BLOCK_BYTES)
    return np.array([zlib.crc32(content[at : at + BLOCK_BYTES]) for at in starts], "<u4")
