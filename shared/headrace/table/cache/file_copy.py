"""One data file's rows as a memory-mapped Arrow file, whose name ends with its checksum."""

import errno
import os
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash

from headrace.failpoints import Failpoint
from headrace.inputs.values.arrays import Integers

# Passes the unfinished file, before each batch of a copy is written to it.
BEFORE_BATCH = Failpoint("before a batch of a copy")
# Passes the copy's path, once rows are taken from it and before they are trusted.
AFTER_TAKE = Failpoint("after rows are taken from a copy")

SUFFIX = ".copy1.arrow"  # The format's version: a copy of another is never opened.
BATCH_BYTES = 16 << 20  # Each batch costs a call to `take`, and is in memory while it is written.
_SPARED_BYTES = 1 << 30  # The table may be on the same disk, and its commits need room.

Stamp = tuple[int, int, int]


class FileCopy:
    """A checked copy of all of a file's rows, masked ones too, so that row numbers hold in it."""

    def __init__(self, path: Path, stamp: Stamp, content: pa.Buffer) -> None:
        self.path, self._stamp = path, stamp
        reader = pa.ipc.open_file(content)
        self._batches = [reader.get_batch(n) for n in range(reader.num_record_batches)]
        self._starts = np.cumsum([0, *map(len, self._batches)])

    @classmethod
    def open(cls, path: Path) -> "FileCopy | None":
        """Map a copy and check all of it. Return None if it is damaged."""
        stamp, content = _stamp(path), _mapped(path)
        return cls(path, stamp, content) if path.name.endswith(_ending(content)) else None

    @classmethod
    def write(
        cls, folder: Path, stem: str, schema: pa.Schema, pieces: Iterable[pa.Table]
    ) -> "FileCopy":
        """Write a copy batch by batch. It gets its name only when it is whole."""
        unfinished = folder / f"{uuid.uuid4().hex}.tmp"
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            # It needs no fsync: a copy that a power cut leaves with holes fails its checksum.
            with pa.OSFile(str(unfinished), "wb") as sink, pa.ipc.new_file(sink, schema) as writer:
                for batch in _joined(pieces):
                    BEFORE_BATCH(unfinished)
                    _check_room(folder, batch.nbytes)
                    writer.write_table(batch)
            # Files' times are coarse, and any later write must change this one's.
            os.utime(unfinished, (time.time() - 1,) * 2)
            stamp, content = _stamp(unfinished), _mapped(unfinished)
            return cls(unfinished.rename(folder / (stem + _ending(content))), stamp, content)
        finally:
            with suppress(OSError):
                unfinished.unlink()

    def has_changed(self) -> bool:
        """Say whether it was written to or deleted since it was checked. This costs one `stat`."""
        with suppress(OSError):
            return _stamp(self.path) != self._stamp
        return True

    def take(self, columns: list[str], positions: Integers) -> pa.Table | None:
        """Return the rows at these ascending positions, or None if it cannot vouch for them."""
        cuts, pieces = np.searchsorted(positions, self._starts), []
        if cuts[-1] < len(positions):  # Another program's statistics miscounted the rows.
            return None
        # A table's `take` would first join the batches, which reads all of them.
        for n in np.flatnonzero(np.diff(cuts)).tolist():
            own = positions[cuts[n] : cuts[n + 1]] - self._starts[n]
            pieces.append(self._batches[n].select(columns).take(own))
        AFTER_TAKE(self.path)
        return None if self.has_changed() else pa.Table.from_batches(pieces)


def _joined(pieces: Iterable[pa.Table]) -> Iterator[pa.Table]:
    held: list[pa.Table] = []
    size = 0
    for piece in pieces:
        held.append(piece)
        size += piece.nbytes
        if size >= BATCH_BYTES:
            yield pa.concat_tables(held).combine_chunks()
            held, size = [], 0
    if held:
        yield pa.concat_tables(held).combine_chunks()


def _check_room(folder: Path, size: int) -> None:
    disk = shutil.disk_usage(folder)
    if disk.free - size < min(_SPARED_BYTES, disk.total // 10):
        raise OSError(errno.ENOSPC, "The disk is nearly full", str(folder))


def _ending(content: pa.Buffer) -> str:
    return f"-{xxhash.xxh3_64_hexdigest(content)}{SUFFIX}"


def _stamp(path: Path) -> Stamp:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _mapped(path: Path) -> pa.Buffer:
    with pa.memory_map(str(path)) as source:
        return source.read_buffer()
