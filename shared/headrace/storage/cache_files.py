"""Files of a local cache: memory-mapped, named by their checksums, and shared without locks.

None needs an fsync, because a file that a power cut leaves with holes fails its checksum.
"""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Self

import pyarrow as pa
import xxhash

from headrace.errors import StorageError
from headrace.options import HOUR

UNFINISHED = ".tmp"

Stamp = tuple[int, int, int]  # Inode, size and time. It changes with any write or replacement.


class Mapped(NamedTuple):
    """A file's content, with its checksum and the stamp that the file had before it was read."""

    path: Path
    content: pa.Buffer
    checksum: str
    stamp: Stamp | None

    @classmethod
    def of(cls, path: Path) -> Self:
        stamp = stamp_of(path)
        with pa.memory_map(str(path)) as source:
            content = source.read_buffer()
        return cls(path, content, checksum_of(content), stamp)

    @classmethod
    def of_written(cls, path: Path) -> Self:
        # Files' times are coarse, and any later write must change this one's.
        os.utime(path, (time.time() - 1,) * 2)
        return cls.of(path)

    def renamed(self, path: Path) -> Self:
        """Give the file its name, in place of any file that has it."""
        return self._replace(path=self.path.replace(path))

    def has_changed(self) -> bool:
        """Say whether it was written to, replaced or deleted since. This costs one `stat`."""
        return stamp_of(self.path) != self.stamp

    def may_be_damaged(self) -> bool:
        """As `has_changed`, but a file that has lost its name is judged by its checksum."""
        if (stamp := stamp_of(self.path)) == self.stamp:
            return False
        is_same_file = stamp and self.stamp and stamp[0] == self.stamp[0]
        # That one is not read again, because it may have been cut short.
        return bool(is_same_file) or checksum_of(self.content) != self.checksum

    def batches(self) -> list[pa.RecordBatch]:
        """Return the batches of an Arrow file."""
        reader = pa.ipc.open_file(self.content)
        return [reader.get_batch(number) for number in range(reader.num_record_batches)]


def checksum_of(content: pa.Buffer) -> str:
    return xxhash.xxh3_64_hexdigest(content)


def stamp_of(path: Path) -> Stamp | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


def changed_in_use(path: Path | None) -> StorageError:
    return StorageError(
        f"The cache's file {path} changed while it was being read, so nothing was written; try "
        "again, and keep other programs out of its folder."
    )


@contextmanager
def unfinished_file(folder: Path) -> Iterator[Path]:
    """Yield a new path to write to. The file is deleted afterwards, unless it was renamed."""
    path, process = folder / f"{uuid.uuid4().hex}{UNFINISHED}", os.getpid()
    with suppress(OSError):  # Writing the file reports it.
        folder.mkdir(0o700, parents=True, exist_ok=True)
    try:
        yield path
    finally:
        if os.getpid() == process:  # A forked child drops the work that it has inherited.
            with suppress(OSError):
                path.unlink()


def is_abandoned(unfinished: Path) -> bool:
    """Say whether its writer must have died."""
    return time.time() - unfinished.stat().st_mtime > HOUR
