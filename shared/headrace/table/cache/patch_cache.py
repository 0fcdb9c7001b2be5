"""Where a write reads stored rows: from local copies under `patch_cache`, or else from the table.

Processes share the folder without locks, and any of its files may be deleted at any time. A copy is
named `FILE-SCHEMA-CHECKSUM`, by digests of the data file and of the schema that it was read with.
Data files never change, so a copy that has the right name and checksum is never out of date.
"""

import logging
import os
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import pyarrow as pa
import xxhash
from pyroaring import BitMap

from headrace.delta.actions import DataFile
from headrace.delta.data.decoded_size import BATCH_BYTES_MAX, null_row_bytes
from headrace.delta.data.parquet import (
    count_rows,
    decoded_bytes,
    read_data_file,
    read_rows,
    stream_rows,
)
from headrace.errors import HeadraceError
from headrace.inputs.values.arrays import Integers
from headrace.options import MINUTE
from headrace.parallel import CORES, map_in_threads
from headrace.storage.cache_files import is_abandoned
from headrace.storage.storage import Storage
from headrace.table.cache.file_copy import SUFFIX, FileCopy
from headrace.table.core.view import TableView
from headrace.table.index.index_folder import table_folder

# A write makes and checks copies for this long, which keeps it within a task's time limit.
COPYING_SECONDS_MAX = 10
_REST_SECONDS = MINUTE  # Between tries to copy after a failure, and between routine sweeps.
_MAPPED_MAX = 10_000  # Linux allows a process 65,530 mappings.
_THREADS = min(CORES, 4)  # Each holds a batch twice over.
_NAME = re.compile(r"(?P<file>\w{32})-(?P<schema>\w{32})-\w{16}" + re.escape(SUFFIX))

logger = logging.getLogger(__name__)


class PatchCache:
    """One writer's copies of a table's data files. Trouble with them only costs speed."""

    def __init__(self, view: TableView, cache_dir: Path) -> None:
        self._view, self._cache_dir = view, cache_dir
        self._mapped: dict[str, FileCopy] = {}  # By the digest of their file.
        self._paths: set[str] = set()  # Of the data files that have been mapped since the sweep.
        self._schema = ""  # The digest of the schema that they have.
        self._was_on: bool | None = None
        self._sweep_at = self._retry_at = 0.0

    def drop_unneeded(self) -> None:
        """Delete the copies of files that have left the table, and all if the option is off."""
        is_on, files = self._is_on(), self._view.snapshot.files
        if is_on:
            if time.monotonic() >= self._sweep_at or not self._paths <= files.keys():
                self._sweep(self._folder())
        elif self._was_on is not False:
            self._mapped, self._paths = {}, set()
            shutil.rmtree(self._folder(), ignore_errors=True)
        self._was_on = is_on

    def read(
        self, schema: pa.Schema, columns: Sequence[str], wanted: Sequence[tuple[DataFile, Integers]]
    ) -> list[pa.Table]:
        """Return some of the schema's columns, from each file's rows at ascending positions."""
        chosen = pa.schema(map(schema.field, columns))
        files = [file for file, _ in wanted]
        copies = self._copies(files, schema) if self._is_on() else {}

        def read_one(rows_of: tuple[DataFile, Integers]) -> pa.Table:
            file, positions = rows_of
            if copy := copies.get(file.path):
                with suppress(pa.ArrowException):  # It may have been damaged this very moment.
                    if (rows := copy.take(chosen.names, positions)) is not None:
                        return rows.replace_schema_metadata()
            return read_rows(self._view.storage, file, chosen, positions)

        return map_in_threads(read_one, wanted)

    def _is_on(self) -> bool:
        """Without deletion vectors, a patch replaces each file that it reads."""
        return self._view.options.patch_cache and self._view.may_mask

    def _copies(self, files: Sequence[DataFile], schema: pa.Schema) -> dict[str, FileCopy | None]:
        """Return the copy of each file, by its path. Those that are missing are made first."""
        if (digest := xxhash.xxh3_128_hexdigest(schema.serialize())) != self._schema:
            self._mapped, self._schema = {}, digest
        names = {_digest(file): file for file in files}
        for name in names.keys() & self._mapped.keys():
            if self._mapped[name].file.has_changed():
                del self._mapped[name]
        missing = [name for name in names if name not in self._mapped]
        if missing := missing[: _MAPPED_MAX - len(self._mapped)]:
            folder, deadline = self._folder(), time.monotonic() + COPYING_SECONDS_MAX
            stored = self._sweep(folder, digest)

            def obtain(name: str) -> FileCopy | None:
                if time.monotonic() > deadline:
                    return None
                make = partial(self._make, folder, f"{name}-{digest}", names[name], schema)
                return (_open(stored[name]) if name in stored else None) or make()

            for name, copy in zip(missing, map_in_threads(obtain, missing, _THREADS), strict=True):
                if copy is not None:
                    self._mapped[name] = copy
                    self._paths.add(names[name].path)
        return {file.path: self._mapped.get(name) for name, file in names.items()}

    def _make(self, folder: Path, stem: str, file: DataFile, schema: pa.Schema) -> FileCopy | None:
        if time.monotonic() < self._retry_at:
            return None
        try:
            return FileCopy.write(folder, stem, schema, _pieces(self._view.storage, file, schema))
        except (OSError, MemoryError, pa.ArrowException, HeadraceError) as error:
            # If the table is at fault, and the write needs that part of it, the write says so.
            logger.warning("The patch cache makes no copies for a minute: %s", error)
            self._retry_at = time.monotonic() + _REST_SECONDS
            return None

    def _sweep(self, folder: Path, schema: str | None = None) -> dict[str, Path]:
        """Return the stored copies by their file's digest, having deleted those of no use."""
        files = self._view.snapshot.files
        live = set(map(_digest, files.values()))
        self._mapped = {name: copy for name, copy in self._mapped.items() if name in live}
        self._paths &= files.keys()
        self._sweep_at = time.monotonic() + _REST_SECONDS
        kept: dict[str, Path] = {}
        with suppress(OSError):
            for path in map(folder.joinpath, sorted(os.listdir(folder))):
                with suppress(OSError):
                    if not (name := _NAME.fullmatch(path.name)):
                        if is_abandoned(path):
                            path.unlink()
                    elif name["file"] not in live or schema not in (None, name["schema"]):
                        path.unlink()
                    elif kept.setdefault(name["file"], path) != path and schema:
                        path.unlink()  # Two processes made it at once.
        return kept

    def _folder(self) -> Path:
        return table_folder(self._cache_dir, self._view) / "copies"


def _pieces(storage: Storage, file: DataFile, schema: pa.Schema) -> Iterator[pa.Table]:
    """Yield all of a file's rows. Most files are fresh and small, and quicker to read whole."""
    rows, size = count_rows(storage, file), decoded_bytes(file)
    if size is not None and size + rows * null_row_bytes(schema) <= BATCH_BYTES_MAX:
        yield read_data_file(storage, file, schema)
    else:
        yield from (piece for _, piece in stream_rows(storage, file, schema, BitMap(range(rows))))


def _open(path: Path) -> FileCopy | None:
    with suppress(OSError, MemoryError):
        if copy := FileCopy.open(path):
            return copy
        logger.warning("The patch cache's file %s is damaged, so it is made again.", path)
        path.unlink()
    return None


def _digest(file: DataFile) -> str:
    """Another program may use a path again, and a copy holds the partition's values too."""
    identity = file.path, file.size, file.modified_ms, sorted(file.partition_values.items())
    return xxhash.xxh3_128_hexdigest(ascii(identity).encode())
