"""The local folder in which a shard's runs and forwardings outlive the process, memory-mapped.

It is a cache. Processes share it without locks, and any of its files may be deleted at any time.
A file's name holds its checksum, which is checked when it is opened, and not at each probe.
"""

import hashlib
import logging
import os
import re
import shutil
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa

from headrace.options import DAY
from headrace.parallel import CORES, map_in_threads
from headrace.storage.cache_files import (
    Mapped,
    Stamp,
    checksum_of,
    is_abandoned,
    stamp_of,
    unfinished_file,
)
from headrace.table.core.view import TableView
from headrace.table.index import index_file
from headrace.table.index.forwarding import Forwarding
from headrace.table.index.index_run import Draft, Run
from headrace.table.index.scope import FOLDER_NAME, Scope

Stored = Run | Forwarding

_FORMAT = "v3"  # A file of another format is never opened.
_NAME = re.compile(
    rf"(?P<version>-?\d+)-[0-9a-f]{{32}}-(?P<checksum>[0-9a-f]{{16}})\.{_FORMAT}\.(run|forwarding)"
)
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


def offer_forwarding(
    cache_dirs: Sequence[Path], view: TableView, shard: int, make: Callable[[], Forwarding]
) -> None:
    """Leave a compaction's map for the writers that have stored an index of the shard."""
    name = Scope.current(view.definition, shard).folder_name(view.definition)
    folders = [IndexFolder(_folder_path(cache_dir, view) / name) for cache_dir in cache_dirs]
    if folders := [folder for folder in folders if folder.path.is_dir()]:
        forwarding = make()
        for folder in folders:
            folder.store_forwarding(forwarding)


def in_memory(draft: Draft) -> Generator[None, None, Run]:
    """Make a run that is not stored, pausing between slices."""
    slices, words = [], 0
    for some in draft.slices():
        slices.append(some)
        if (words := words + len(some.words)) < draft.directory.size:
            yield
    return Run.of(draft, slices)


def to_the_end(steps: Generator[None, None, Run]) -> Run:
    while True:
        try:
            next(steps)
        except StopIteration as end:
            run: Run = end.value
            return run


def drop_shard(cache_dir: Path, view: TableView, scope: Scope) -> None:
    folder = _folder_path(cache_dir, view) / scope.folder_name(view.definition)
    shutil.rmtree(folder, ignore_errors=True)


def drop_sharding(cache_dir: Path, view: TableView, number: int) -> None:
    mark = view.definition.shardings[number].mark if number else None
    with suppress(OSError):
        for folder in _folder_path(cache_dir, view).iterdir():
            if (name := FOLDER_NAME.fullmatch(folder.name)) and name["mark"] == mark:
                shutil.rmtree(folder, ignore_errors=True)


def discard_index(cache_dir: Path, view: TableView) -> None:
    """Delete a table's runs, and tell the processes that have them mapped to let them go."""
    folder = table_folder(cache_dir, view)
    for run in folder.glob("*/*"):
        run.unlink(missing_ok=True)
    (folder / _DISCARDED_FILE).touch()


def damaged_runs(cache_dir: Path, view: TableView) -> Iterator[Path]:
    for path in sorted(_folder_path(cache_dir, view).glob(f"shard*/*.{_FORMAT}.*")):
        with suppress(FileNotFoundError):
            if _NAME.fullmatch(path.name) and not _is_sound(path, Mapped.of(path).checksum):
                yield path


def discarded_at(cache_dir: Path, view: TableView) -> int | None:
    with suppress(OSError):
        return (_folder_path(cache_dir, view) / _DISCARDED_FILE).stat().st_mtime_ns
    return None


def _folder_path(cache_dir: Path, view: TableView) -> Path:
    identity = f"{view.definition.id}{view.definition.shardings[0].mark} {view.storage.location}"
    return cache_dir / "index" / hashlib.sha256(identity.encode()).hexdigest()[:32]


def _remove_forgotten(indexes: Path) -> None:
    for marker in indexes.glob(f"*/{_LOCATION_FILE}"):
        with suppress(OSError):
            location = os.fsdecode(marker.read_bytes())
            is_gone = os.path.isabs(location) and not os.path.exists(location)
            if is_gone or time.time() - marker.stat().st_mtime > _UNUSED_SECONDS_MAX:
                shutil.rmtree(marker.parent)


class IndexFolder:
    """The folder of one shard's stored runs and forwardings."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._known: dict[Path, Stamp | None] = {}  # As each was when it was checked.
        self._writing: set[Path] = set()

    def discover(self, version: int) -> list[Stored]:
        """Open the files that have appeared since the last call, except those of later versions."""
        present: set[Path] = set()
        with suppress(OSError):
            present = set(self.path.iterdir())
        self._known = {path: stamp for path, stamp in self._known.items() if path in present}
        wanted = []
        for path in present - self._known.keys() - self._writing:
            if name := _NAME.fullmatch(path.name):
                wanted += [path] if int(name["version"]) <= version else []
                continue
            with suppress(OSError):
                if is_abandoned(path):
                    path.unlink()
        return [run for run in map_in_threads(self._open, wanted, CORES) if run is not None]

    def storing(self, draft: Draft) -> Generator[None, None, Run]:
        """Write a run, pausing between slices, and map it. If the disk fails, keep it in memory."""
        # Another process may have cleared away the file of a merge that had paused for long.
        for is_last_try in (False, True):
            with self._unfinished(warns=is_last_try) as unfinished:
                yield from index_file.write_run(unfinished, draft)
                return index_file.read_run(*self._finish(unfinished, draft.version, "run"))
        return (yield from in_memory(draft))

    def store_forwarding(self, forwarding: Forwarding) -> None:
        """If the disk fails, the writer reads the new files instead."""
        with self._unfinished(warns=False) as unfinished:
            index_file.write_forwarding(unfinished, forwarding)
            self._finish(unfinished, forwarding.version, "forwarding")

    @contextmanager
    def _unfinished(self, *, warns: bool) -> Iterator[Path]:
        with unfinished_file(self.path) as unfinished:
            self._writing.add(unfinished)
            try:
                yield unfinished
            except OSError as error:
                if warns:
                    logger.warning(
                        "Keeping the key index in memory; set HEADRACE_CACHE_DIR: %s", error
                    )
            finally:
                self._writing.discard(unfinished)

    def _finish(self, unfinished: Path, version: int, kind: str) -> tuple[Path, pa.Buffer]:
        written = Mapped.of_written(unfinished)
        name = f"{version}-{unfinished.stem}-{written.checksum}.{_FORMAT}.{kind}"
        path, content, _, stamp = written.renamed(self.path / name)
        self._known[path] = stamp
        return path, content

    def has_changed(self, run: Stored) -> bool:
        """Say whether a run has been written to since it was checked. This costs one `stat`."""
        if run.path is None or run.path not in self._known:
            return False
        if (stamp := stamp_of(run.path)) is None and self._known[run.path] is not None:
            # Another process may have deleted it for its damage. Nobody can write to it any more.
            if self.is_damaged(run):
                return True
            self._known[run.path] = None
        return stamp != self._known[run.path]

    def is_damaged(self, run: Stored) -> bool:
        if run.path is None or run.content is None:
            return False
        return not _is_sound(run.path, checksum_of(run.content))

    def remove(self, run: Stored) -> None:
        if run.path is not None:
            with suppress(OSError):
                run.path.unlink()

    def forget(self, run: Stored) -> None:
        """Have `discover` check it again."""
        if run.path is not None:
            self._known.pop(run.path, None)

    def _open(self, path: Path) -> Stored | None:
        with suppress(OSError):
            _, content, checksum, stamp = Mapped.of(path)
            if _is_sound(path, checksum):
                self._known[path] = stamp
                read = index_file.read_run if path.suffix == ".run" else index_file.read_forwarding
                return read(path, content)
            logger.warning("The key index's file %s is damaged, so it is built again.", path)
            path.unlink()
        return None


def _is_sound(path: Path, checksum: str) -> bool:
    name = _NAME.fullmatch(path.name)
    return name is not None and name["checksum"] == checksum
