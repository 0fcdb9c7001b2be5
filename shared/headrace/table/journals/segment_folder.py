"""A local folder of memory-mapped Arrow files, each made from one segment of a journal.

It is a cache. Processes share it without locks, and any of its files may be deleted at any time.
A file's name holds its checksum, which is checked when it is opened and whenever it has changed.
"""

import hashlib
import logging
import os
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import pyarrow as pa
import xxhash

from headrace.options import HOUR
from headrace.table.core.journal import Segment

_SUFFIX = ".sorted1"  # The format's version: a file of another is never opened.
_UNFINISHED = ".tmp"

logger = logging.getLogger(__name__)


class _Opened(NamedTuple):
    """A segment's batches, with the file that they are mapped from and its size and time."""

    batches: list[pa.RecordBatch]
    path: Path | None = None
    stamp: tuple[int, int] | None = None

    def has_changed(self) -> bool:
        return self.path is not None and _stamp(self.path) not in (None, self.stamp)


class SegmentFolder:
    """The local copies of one journal's large segments."""

    def __init__(self, locate: Callable[[], Path]) -> None:
        """`locate` gives the folder. It is called only when the segments change."""
        self._locate = locate
        self._kept: set[str] | None = None
        self._opened: dict[str, _Opened] = {}

    def keep_only(self, segments: Sequence[Segment]) -> None:
        """Let go of the copies of all other segments, and delete their files."""
        names = set(map(_name_of, segments))
        if names == self._kept:
            return
        self._kept = names
        self._opened = {name: each for name, each in self._opened.items() if name in names}
        for path in _files_in(self._locate()):
            with suppress(OSError):
                if path.suffix == _UNFINISHED:  # It is being written, or its writer died.
                    is_needless = time.time() - path.stat().st_mtime > HOUR
                else:
                    is_needless = path.name.partition(".")[0] not in names
                if is_needless:
                    path.unlink()

    def mapped(
        self, segment: Segment, make: Callable[[], Iterator[pa.RecordBatch]]
    ) -> list[pa.RecordBatch]:
        """Return the batches that `make` yields for a segment, calling it if no file has them."""
        name = _name_of(segment)
        if name not in self._opened or self._opened[name].has_changed():
            self._opened.pop(name, None)
            folder = self._locate()
            self._opened[name] = _open_stored(folder, name) or _store(folder, name, make)
        return self._opened[name].batches


def _name_of(segment: Segment) -> str:
    return PurePosixPath(segment.path).stem


def _files_in(folder: Path) -> list[Path]:
    with suppress(OSError):
        return list(folder.iterdir())
    return []


def _open_stored(folder: Path, name: str) -> _Opened | None:
    for path in _files_in(folder):
        if path.name.startswith(f"{name}.") and path.suffix == _SUFFIX:
            with suppress(OSError):
                stamp = _stamp(path)
                if path.name == _file_name(name, path):
                    return _Opened(_map(path), path, stamp)
                logger.warning("The cache's file %s is damaged, so it is built again.", path)
                path.unlink()
    return None


def _store(folder: Path, name: str, make: Callable[[], Iterator[pa.RecordBatch]]) -> _Opened:
    """Write a file batch by batch, and map it. If the disk fails, keep the batches in memory."""
    batches, unfinished = make(), folder / f"{uuid.uuid4().hex}{_UNFINISHED}"
    first = next(batches)  # A segment that is gone is no failure of this disk.
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        # It needs no fsync: a file that a power cut leaves with holes fails its checksum.
        with pa.OSFile(str(unfinished), "wb") as sink, pa.ipc.new_file(sink, first.schema) as file:
            file.write_batch(first)
            for batch in batches:
                file.write_batch(batch)
        # Files' times are coarse, and any later write must change this one's.
        os.utime(unfinished, (time.time() - 1,) * 2)
        stamp, mapped = _stamp(unfinished), _map(unfinished)
        return _Opened(mapped, unfinished.replace(folder / _file_name(name, unfinished)), stamp)
    except OSError as error:
        logger.warning("Keeping the %s in memory; set HEADRACE_CACHE_DIR: %s", folder.name, error)
        return _Opened(list(make()))
    finally:
        with suppress(OSError):
            unfinished.unlink()


def _file_name(name: str, content: Path) -> str:
    with content.open("rb") as file:
        checksum = hashlib.file_digest(file, xxhash.xxh3_64)
    return f"{name}.{checksum.hexdigest()}{_SUFFIX}"


def _map(path: Path) -> list[pa.RecordBatch]:
    with pa.memory_map(str(path)) as source:
        reader = pa.ipc.open_file(source.read_buffer())
    return [reader.get_batch(number) for number in range(reader.num_record_batches)]


def _stamp(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_size, status.st_mtime_ns
    return None
