"""The local folder in which a shard's runs outlive the process, as memory-mapped Arrow files.

It is a cache. Processes share it without locks, and any of its files may be deleted at any time.
"""

import base64
import hashlib
import json
import logging
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyroaring import BitMap

from headrace.options import DAY, HOUR
from headrace.table.index_run import Covered, Entries, Run
from headrace.table.keys import Hashes
from headrace.table.store import TableStore

_SUFFIX = ".v1.arrow"  # The format's version: a run of another is never opened.
_UNUSED_SECONDS_MAX = 30 * DAY
_LOCATION_FILE = "location"
_DISCARDED_FILE = "discarded"

logger = logging.getLogger(__name__)


def default_cache_dir() -> Path:
    if chosen := os.environ.get("HEADRACE_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "headrace")


def table_folder(cache_dir: Path, store: TableStore) -> Path:
    """Return the folder for a table's index. Making one clears out those of forgotten tables."""
    folder = _folder_path(cache_dir, store)
    with suppress(OSError):
        if not folder.exists():
            folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            _remove_forgotten(folder.parent)
            folder.mkdir(exist_ok=True)
        (folder / _LOCATION_FILE).write_text(store.storage.location)
    return folder


def has_index(cache_dir: Path, store: TableStore) -> bool:
    return os.path.isdir(_folder_path(cache_dir, store))


def has_shard(cache_dir: Path, store: TableStore, shard: int) -> bool:
    return IndexFolder(_folder_path(cache_dir, store), shard).path.is_dir()


def drop_shard(cache_dir: Path, store: TableStore, shard: int) -> None:
    shutil.rmtree(IndexFolder(_folder_path(cache_dir, store), shard).path, ignore_errors=True)


def discard_index(cache_dir: Path, store: TableStore) -> None:
    """Delete a table's runs, and tell the processes that have them mapped to let them go."""
    folder = table_folder(cache_dir, store)
    for run in folder.glob("*/*"):
        run.unlink(missing_ok=True)
    (folder / _DISCARDED_FILE).touch()


def discarded_at(cache_dir: Path, store: TableStore) -> int | None:
    with suppress(OSError):
        return (_folder_path(cache_dir, store) / _DISCARDED_FILE).stat().st_mtime_ns
    return None


def _folder_path(cache_dir: Path, store: TableStore) -> Path:
    identity = f"{store.definition.id} {store.storage.location}"
    return cache_dir / "index" / hashlib.sha256(identity.encode()).hexdigest()[:32]


def _remove_forgotten(indexes: Path) -> None:
    for marker in indexes.glob(f"*/{_LOCATION_FILE}"):
        with suppress(OSError):
            location = marker.read_text()
            is_gone = os.path.isabs(location) and not os.path.exists(location)
            if is_gone or time.time() - marker.stat().st_mtime > _UNUSED_SECONDS_MAX:
                shutil.rmtree(marker.parent)


class IndexFolder:
    def __init__(self, of_table: Path, shard: int) -> None:
        self.path = of_table / f"shard{shard}"
        self._known: set[Path] = set()

    def discover(self, version: int) -> list[Run]:
        """Open the runs that have appeared since the last call, but for those of later versions."""
        present: set[Path] = set()
        with suppress(OSError):
            present = set(self.path.iterdir())
        runs = []
        self._known &= present
        for path in present - self._known:
            try:
                if not path.name.endswith(_SUFFIX):
                    # It is being written, or its writer died.
                    if time.time() - path.stat().st_mtime > HOUR:
                        path.unlink()
                elif (run := _open(path)).version <= version:
                    runs.append(run)
                    self._known.add(path)
            except (OSError, pa.ArrowException, ValueError, KeyError, TypeError):
                with suppress(OSError):
                    path.unlink()
        return runs

    def store(
        self, files: list[Covered], slices: Callable[[], Iterable[Entries]], version: int
    ) -> Run:
        """Write a run slice by slice, and map it. If the disk fails, keep the run in memory."""
        path = self.path / f"{uuid.uuid4().hex}{_SUFFIX}"
        unfinished = path.with_suffix(".tmp")
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            _write(unfinished, files, iter(slices()), version)
            run = _open(unfinished)
            run.path = unfinished.rename(path)
        except OSError as error:
            logger.warning("Keeping the key index in memory; set HEADRACE_CACHE_DIR: %s", error)
            return Run(files, list(slices()), version)
        finally:
            with suppress(OSError):
                unfinished.unlink()
        self._known.add(path)
        return run

    def remove(self, run: Run) -> None:
        if run.path is not None:
            with suppress(OSError):
                run.path.unlink()


def _write(path: Path, files: list[Covered], slices: Iterator[Entries], version: int) -> None:
    covered = [
        [f.path, f.entries, base64.b64encode(f.left_out.serialize()).decode()] for f in files
    ]
    metadata = {"version": str(version), "files": json.dumps(covered)}
    batches = map(_to_batch, slices)
    first = next(batches, pa.record_batch([]))
    with pa.OSFile(str(path), "wb") as sink:
        with pa.ipc.new_file(sink, first.schema.with_metadata(metadata)) as writer:
            writer.write_batch(first)
            for batch in batches:
                writer.write_batch(batch)
        # A run with holes after a power cut would hide keys, and so duplicate them.
        os.fsync(sink.fileno())


def _to_batch(entries: Entries) -> pa.RecordBatch:
    places = [column.astype(np.uint32, copy=False) for column in (entries.file, entries.row)]
    columns = [entries.keys.high, entries.keys.low, *places, *entries.sequence]
    sequence = [f"sequence_{position}" for position in range(len(entries.sequence))]
    return pa.record_batch(columns, names=["hash_high", "hash_low", "file", "row", *sequence])


def _open(path: Path) -> Run:
    with pa.memory_map(str(path)) as source:
        reader = pa.ipc.open_file(source)
        slices = []
        for position in range(reader.num_record_batches):
            if columns := reader.get_batch(position).columns:
                high, low, file, row = (column.to_numpy() for column in columns[:4])
                slices.append(Entries(Hashes(high, low), file, row, columns[4:]))
    files = [
        Covered(name, entries, BitMap.deserialize(base64.b64decode(left_out)))
        for name, entries, left_out in json.loads(reader.schema.metadata[b"files"])
    ]
    return Run(files, slices, int(reader.schema.metadata[b"version"]), path)
