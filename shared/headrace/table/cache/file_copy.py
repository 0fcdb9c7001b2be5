"""One data file's rows as a memory-mapped Arrow file, whose name ends with its checksum."""

import errno
import shutil
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa

from headrace.failpoints import Failpoint
from headrace.inputs.values.arrays import Integers
from headrace.parallel import gather
from headrace.storage.cache_files import Mapped, unfinished_file

# Passes the unfinished file, before each batch of a copy is written to it.
BEFORE_BATCH = Failpoint("before a batch of a copy")
# Passes the copy's path, once rows are taken from it and before they are trusted.
AFTER_TAKE = Failpoint("after rows are taken from a copy")

SUFFIX = ".copy1.arrow"  # The format's version: a copy of another is never opened.
BATCH_BYTES = 16 << 20  # Each batch costs a call to `take`, and is in memory while it is written.
_SPARED_BYTES = 1 << 30  # The table may be on the same disk, and its commits need room.


class FileCopy:
    """A checked copy of all of a file's rows, masked ones too, so that row numbers hold in it."""

    def __init__(self, file: Mapped) -> None:
        self.file, self._batches = file, file.batches()
        self._starts = np.cumsum([0, *map(len, self._batches)])

    @classmethod
    def open(cls, path: Path) -> "FileCopy | None":
        """Map a copy and check all of it. Return None if it is damaged."""
        mapped = Mapped.of(path)
        return cls(mapped) if path.name.endswith(_ending(mapped)) else None

    @classmethod
    def write(
        cls, folder: Path, stem: str, schema: pa.Schema, pieces: Iterable[pa.Table]
    ) -> "FileCopy":
        """Write a copy batch by batch. It gets its name only when it is whole."""
        with unfinished_file(folder) as unfinished:
            with pa.OSFile(str(unfinished), "wb") as sink, pa.ipc.new_file(sink, schema) as writer:
                for some in gather(pieces, lambda piece: piece.nbytes, BATCH_BYTES):
                    batch = pa.concat_tables(some).combine_chunks()
                    BEFORE_BATCH(unfinished)
                    _check_room(folder, batch.nbytes)
                    writer.write_table(batch)
            mapped = Mapped.of_written(unfinished)
            return cls(mapped.renamed(folder / (stem + _ending(mapped))))

    def take(self, columns: list[str], positions: Integers) -> pa.Table | None:
        """Return the rows at these ascending positions, or None if it cannot vouch for them."""
        cuts, pieces = np.searchsorted(positions, self._starts), []
        if cuts[-1] < len(positions):  # Another program's statistics miscounted the rows.
            return None
        # A table's `take` would first join the batches, which reads all of them.
        for n in np.flatnonzero(np.diff(cuts)).tolist():
            own = positions[cuts[n] : cuts[n + 1]] - self._starts[n]
            pieces.append(self._batches[n].select(columns).take(own))
        AFTER_TAKE(self.file.path)
        return None if self.file.has_changed() else pa.Table.from_batches(pieces)


def _check_room(folder: Path, size: int) -> None:
    disk = shutil.disk_usage(folder)
    if disk.free - size < min(_SPARED_BYTES, disk.total // 10):
        raise OSError(errno.ENOSPC, "The disk is nearly full", str(folder))


def _ending(mapped: Mapped) -> str:
    return f"-{mapped.checksum}{SUFFIX}"
