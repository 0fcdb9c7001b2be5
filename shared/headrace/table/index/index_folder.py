"""The local folder in which a shard's runs outlive the process, as memory-mapped Arrow files.

It is a cache. Processes share it without locks, and any of its files may be deleted at any time.
A run's name holds its checksum, which is checked when the run is opened, and not at each probe.
"""

import base64
import hashlib
import json
import logging
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash
from pyroaring import BitMap

from headrace.options import DAY, HOUR
from headrace.parallel import CORES, map_in_threads
from headrace.table.core.keys import Hashes
from headrace.table.core.view import TableView
from headrace.table.index.index_run import Covered, Entries, Run

_SUFFIX = ".v2.arrow"  # The format's version: a run of another is never opened.
_NAME = re.compile(r"(?P<version>-?\d+)-[0-9a-f]{32}-(?P<checksum>[0-9a-f]{16})" + _SUFFIX)
_UNUSED_SECONDS_MAX = 30 * DAY
_LOCATION_FILE = "location"
_DISCARDED_FILE = "discarded"

logger = logging.getLogger(__name__)


def default_cache_dir() -> Path:
    if chosen := os.environ.get("HEADRACE_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "headrace")


def table_folder(cache_dir: Path, view: TableView) -> Path:
    """Return the folder for a table's index. Making one clears out those of forgotten tables."""
    folder = _folder_path(cache_dir, view)
    with suppress(OSError):
        if not folder.exists():
            folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            _remove_forgotten(folder.parent)
            folder.mkdir(exist_ok=True)
        (folder / _LOCATION_FILE).write_text(view.storage.location)
    return folder


def has_index(cache_dir: Path, view: TableView) -> bool:
    return os.path.isdir(_folder_path(cache_dir, view))


def has_shard(cache_dir: Path, view: TableView, shard: int) -> bool:
    return IndexFolder(_folder_path(cache_dir, view), shard).path.is_dir()


def drop_shard(cache_dir: Path, view: TableView, shard: int) -> None:
    shutil.rmtree(IndexFolder(_folder_path(cache_dir, view), shard).path, ignore_errors=True)


def discard_index(cache_dir: Path, view: TableView) -> None:
    """Delete a table's runs, and tell the processes that have them mapped to let them go."""
    folder = table_folder(cache_dir, view)
    for run in folder.glob("*/*"):
        run.unlink(missing_ok=True)
    (folder / _DISCARDED_FILE).touch()


def damaged_runs(cache_dir: Path, view: TableView) -> Iterator[Path]:
    for path in sorted(_folder_path(cache_dir, view).glob(f"*/*{_SUFFIX}")):
        with suppress(FileNotFoundError):
            if not _is_sound(path, _mapped(path)):
                yield path


def discarded_at(cache_dir: Path, view: TableView) -> int | None:
    with suppress(OSError):
        return (_folder_path(cache_dir, view) / _DISCARDED_FILE).stat().st_mtime_ns
    return None


def _folder_path(cache_dir: Path, view: TableView) -> Path:
    identity = f"{view.definition.id}{view.definition.mark} {view.storage.location}"
    return cache_dir / "index" / hashlib.sha256(identity.encode()).hexdigest()[:32]


def _remove_forgotten(indexes: Path) -> None:
    for marker in indexes.glob(f"*/{_LOCATION_FILE}"):
        with suppress(OSError):
            location = os.fsdecode(marker.read_bytes())
            is_gone = os.path.isabs(location) and not os.path.exists(location)
            if is_gone or time.time() - marker.stat().st_mtime > _UNUSED_SECONDS_MAX:
                shutil.rmtree(marker.parent)


class IndexFolder:
    """The folder of one shard's stored runs."""

    def __init__(self, of_table: Path, shard: int) -> None:
        self.path = of_table / f"shard{shard}"
        # Each run's size and time when checked.
        self._known: dict[Path, tuple[int, int] | None] = {}

    def discover(self, version: int) -> list[Run]:
        """Open the runs that have appeared since the last call, but for those of later versions."""
        present: set[Path] = set()
        with suppress(OSError):
            present = set(self.path.iterdir())
        self._known = {path: stamp for path, stamp in self._known.items() if path in present}
        wanted = []
        for path in present - self._known.keys():
            if name := _NAME.fullmatch(path.name):
                wanted += [path] if int(name["version"]) <= version else []
                continue
            with suppress(OSError):  # It is being written, or its writer died.
                if time.time() - path.stat().st_mtime > HOUR:
                    path.unlink()
        return [run for run in map_in_threads(self._open, wanted, CORES) if run is not None]

    def store(
        self, files: list[Covered], slices: Callable[[], Iterable[Entries]], version: int
    ) -> Run:
        """Write a run slice by slice, and map it. If the disk fails, keep the run in memory."""
        unfinished = self.path / f"{version}-{uuid.uuid4().hex}.tmp"
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            _write(unfinished, files, iter(slices()), version)
            # Files' times are coarse, and any later write must change this one's.
            os.utime(unfinished, (time.time() - 1,) * 2)
            stamp, content = _stamp(unfinished), _mapped(unfinished)
            name = f"{unfinished.stem}-{xxhash.xxh3_64_hexdigest(content)}{_SUFFIX}"
            path = unfinished.rename(self.path / name)
        except OSError as error:
            logger.warning("Keeping the key index in memory; set HEADRACE_CACHE_DIR: %s", error)
            return Run(files, list(slices()), version)
        finally:
            with suppress(OSError):
                unfinished.unlink()
        self._known[path] = stamp
        return _decode(path, content)

    def has_changed(self, run: Run) -> bool:
        """Say whether a run has been written to since it was checked. This costs one `stat`."""
        if run.path is None or run.path not in self._known:
            return False
        return _stamp(run.path) not in (None, self._known[run.path])

    def is_damaged(self, run: Run) -> bool:
        return not (run.path is None or run.content is None or _is_sound(run.path, run.content))

    def remove(self, run: Run) -> None:
        if run.path is not None:
            with suppress(OSError):
                run.path.unlink()

    def forget(self, run: Run) -> None:
        """Have `discover` check it again."""
        if run.path is not None:
            self._known.pop(run.path, None)

    def _open(self, path: Path) -> Run | None:
        with suppress(OSError):
            stamp, content = _stamp(path), _mapped(path)
            if _is_sound(path, content):
                self._known[path] = stamp
                return _decode(path, content)
            logger.warning("The key index's file %s is damaged, so it is built again.", path)
            path.unlink()
        return None


def _stamp(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_size, status.st_mtime_ns
    return None


def _mapped(path: Path) -> pa.Buffer:
    with pa.memory_map(str(path)) as source:
        return source.read_buffer()


def _is_sound(path: Path, content: pa.Buffer) -> bool:
    name = _NAME.fullmatch(path.name)
    return name is not None and name["checksum"] == xxhash.xxh3_64_hexdigest(content)


def _write(path: Path, files: list[Covered], slices: Iterator[Entries], version: int) -> None:
    covered = [
        [f.path, f.entries, base64.b64encode(f.left_out.serialize()).decode()] for f in files
    ]
    metadata = {"version": str(version), "files": json.dumps(covered)}
    batches = map(_to_batch, slices)
    first = next(batches, pa.record_batch([]))
    # It needs no fsync: a run that a power cut leaves with holes fails its checksum.
    with (
        pa.OSFile(str(path), "wb") as sink,
        pa.ipc.new_file(sink, first.schema.with_metadata(metadata)) as writer,
    ):
        writer.write_batch(first)
        for batch in batches:
            writer.write_batch(batch)


def _to_batch(entries: Entries) -> pa.RecordBatch:
    shard_partitions = [
        column.astype(np.uint32, copy=False) for column in (entries.file, entries.row)
    ]
    columns = [entries.keys.high, entries.keys.low, *shard_partitions, *entries.sequence]
    sequence = [f"sequence_{position}" for position in range(len(entries.sequence))]
    return pa.record_batch(columns, names=["hash_high", "hash_low", "file", "row", *sequence])


def _decode(path: Path, content: pa.Buffer) -> Run:
    reader, slices = pa.ipc.open_file(content), []
    for position in range(reader.num_record_batches):
        if columns := reader.get_batch(position).columns:
            high, low, file, row = (column.to_numpy() for column in columns[:4])
            slices.append(Entries(Hashes(high, low), file, row, columns[4:]))
    files = [
        Covered(name, entries, BitMap.deserialize(base64.b64decode(left_out)))
        for name, entries, left_out in json.loads(reader.schema.metadata[b"files"])
    ]
    return Run(files, slices, int(reader.schema.metadata[b"version"]), path, content)
