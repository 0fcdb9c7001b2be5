"""Copying a shard's key index from one machine to another, through the table's storage.

Both sides work a part at a time, so that their writes go on in between. The copy is only a cache:
whatever fails to arrive is rebuilt from the key columns.
"""

import os
import zlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from headrace.errors import CorruptTable
from headrace.storage.storage import Storage
from headrace.table.core.documents import STATE_ROOT, document, encode_document
from headrace.table.index.scope import FOLDER_NAME

FOLDER = f"{STATE_ROOT}/moves"
PART_BYTES = 8 << 20


class Export:
    """A copy of a shard's runs that is on its way to the table's storage.

    It holds the runs open, because the writer deletes each one that it merges.
    """

    def __init__(self, storage: Storage, move: str, runs: Sequence[Path]) -> None:
        self._storage, self.move = storage, move
        with ExitStack() as files:
            self._unsent = [files.enter_context(run.open("rb")) for run in runs]
            self.close = files.pop_all().close
        self._checksums: dict[str, list[int]] = {run.name: [] for run in runs}
        self._folders = {run.name: run.parent.name for run in runs}
        self.sent_bytes = 0

    def send(self, should_pause: Callable[[], bool]) -> bool:
        """Return False if it paused first."""
        while self._unsent:
            name = Path(self._unsent[0].name).name
            number = len(self._checksums[name])
            if not (content := os.pread(self._unsent[0].fileno(), PART_BYTES, number * PART_BYTES)):
                del self._unsent[0]
                continue
            self._storage.write(f"{FOLDER}/{self.move}-{name}-{number}", content)
            self._checksums[name].append(zlib.crc32(content))
            self.sent_bytes += len(content)
            if should_pause():
                return False
        manifest = {"runs": self._checksums, "folders": self._folders}
        self._storage.replace(_manifest(self.move), encode_document(manifest))
        return True


def receive(
    storage: Storage, move: str, folder: Path, should_pause: Callable[[], bool]
) -> int | None:
    """Return the bytes of the runs that have arrived, or None if it paused first.

    `folder` is the shard's. The runs of a shard from before a reshard go to that one's, beside it.
    """
    try:
        with document(storage, _manifest(move)) as manifest:
            runs = manifest["runs"]
            named = manifest.get("folders", {})
    except (FileNotFoundError, CorruptTable):
        return 0
    paths = {
        name: folder.with_name(own) / Path(name).name
        for name in runs
        if FOLDER_NAME.fullmatch(own := named.get(name, folder.name))
    }
    folder.mkdir(0o700, parents=True, exist_ok=True)
    for name, run in paths.items():
        checksums = runs[name]
        run.parent.mkdir(0o700, exist_ok=True)
        unfinished, damaged = run.with_suffix(".tmp"), run.with_suffix(".damaged")
        if run.exists() or damaged.exists():
            continue
        with unfinished.open("ab") as file:
            file.truncate(file.tell() // PART_BYTES * PART_BYTES)
            for number in range(file.seek(0, os.SEEK_END) // PART_BYTES, len(checksums)):
                content = b""
                with suppress(FileNotFoundError):
                    content = storage.read(f"{FOLDER}/{move}-{name}-{number}")
                if not content or zlib.crc32(content) != checksums[number]:
                    run = damaged
                    break
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
                if number + 1 < len(checksums) and should_pause():
                    return None
        unfinished.rename(run)
    for damaged in folder.parent.glob("shard*/*.damaged"):
        damaged.unlink()
    return sum(run.stat().st_size for run in paths.values() if run.exists())


def clear(storage: Storage) -> None:
    storage.delete([f"{FOLDER}/{name}" for name in storage.names(FOLDER)])


def _manifest(move: str) -> str:
    return f"{FOLDER}/{move}-manifest.json"
