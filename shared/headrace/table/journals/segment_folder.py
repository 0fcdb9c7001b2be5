"""A local folder of memory-mapped Arrow files, each made from one segment of a journal.

It is a cache. Processes share it without locks, and any of its files may be deleted at any time.
A file's name holds its checksum, which is checked when it is opened and whenever it has changed.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import pyarrow as pa

from headrace.storage.cache_files import (
    UNFINISHED,
    Mapped,
    changed_in_use,
    is_abandoned,
    unfinished_file,
)
from headrace.table.core.journal import Segment

_SUFFIX = ".sorted1"  # The format's version: a file of another is never opened.

logger = logging.getLogger(__name__)


class _Opened(NamedTuple):
    """A segment's batches, with the file that they are mapped from, if any."""

    batches: list[pa.RecordBatch]
    file: Mapped | None = None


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
                if path.suffix == UNFINISHED:
                    is_needless = is_abandoned(path)
                else:
                    is_needless = path.name.partition(".")[0] not in names
                if is_needless:
                    path.unlink()

    @contextmanager
    def mapped(
        self, segment: Segment, make: Callable[[], Iterator[pa.RecordBatch]]
    ) -> Iterator[list[pa.RecordBatch]]:
        """Yield the batches that `make` yields for a segment, calling it if no file has them."""
        name = _name_of(segment)
        opened = self._opened.pop(name, None)
        if opened is None or (opened.file and opened.file.has_changed()):
            folder = self._locate()
            opened = _open_stored(folder, name) or _store(folder, name, make)
        self._opened[name] = opened
        yield opened.batches
        if opened.file and opened.file.may_be_damaged():
            raise changed_in_use(opened.file.path)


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
                if path.name == _file_name(name, mapped := Mapped.of(path)):
                    return _Opened(mapped.batches(), mapped)
                logger.warning("The cache's file %s is damaged, so it is built again.", path)
                path.unlink()
    return None


def _store(folder: Path, name: str, make: Callable[[], Iterator[pa.RecordBatch]]) -> _Opened:
    """Write a file batch by batch, and map it. If the disk fails, keep the batches in memory."""
    first = next(batches := make())  # A segment that is gone is no failure of this disk.
    try:
        with unfinished_file(folder) as path:
            with pa.OSFile(str(path), "wb") as sink, pa.ipc.new_file(sink, first.schema) as file:
                file.write_batch(first)
                for batch in batches:
                    file.write_batch(batch)
            mapped = Mapped.of_written(path)
            mapped = mapped.renamed(folder / _file_name(name, mapped))
        return _Opened(mapped.batches(), mapped)
    except OSError as error:
        logger.warning("Keeping the %s in memory; set HEADRACE_CACHE_DIR: %s", folder.name, error)
        return _Opened(list(make()))


def _file_name(name: str, mapped: Mapped) -> str:
    return f"{name}.{mapped.checksum}{_SUFFIX}"
