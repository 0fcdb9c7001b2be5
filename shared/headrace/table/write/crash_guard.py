"""Finding the file that kills its worker.

A load leaves a local marker, which only a crash leaves behind. After one, files are read singly,
with a strike against each chunk until it has been decoded. So a death in the middle of a commit, or
of another file, is never blamed on a sound file.
"""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from headrace.errors import FetchFailed, StorageError

STRIKES_MAX = 3


class CrashGuard:
    def __init__(self, marker: Path) -> None:
        self._marker = marker
        self._strikes: Counter[str] = Counter()

    @contextmanager
    def loading(self) -> Iterator[bool]:
        """Yield whether the last load ended in a crash."""
        has_crashed = self._marker.exists()
        self._strikes = Counter()
        with suppress(OSError, ValueError):
            self._strikes = Counter(json.loads(self._marker.read_text()))
        self._store()
        try:
            yield has_crashed
        except BaseException as error:
            if not has_crashed and _is_no_files_fault(error):
                self._forget()
            raise
        self._forget()

    def is_guilty(self, chunk: str) -> bool:
        return self._strikes[chunk] >= STRIKES_MAX

    @contextmanager
    def decoding(self, chunk: str) -> Iterator[None]:
        self._strikes[chunk] += 1
        self._store()
        try:
            yield
        except BaseException as error:
            if _is_no_files_fault(error):
                self._strikes[chunk] -= 1
                self._store()
            raise
        del self._strikes[chunk]
        self._store()

    def _store(self) -> None:
        with suppress(OSError):  # A full disk must not stop the load as well.
            self._marker.parent.mkdir(0o700, parents=True, exist_ok=True)
            staged = self._marker.with_suffix(".tmp")
            staged.write_text(json.dumps(self._strikes))
            staged.replace(self._marker)

    def _forget(self) -> None:
        with suppress(OSError):
            self._marker.unlink()


def _is_no_files_fault(error: BaseException) -> bool:
    cause = error.__cause__ if isinstance(error, FetchFailed) else error
    return isinstance(cause, StorageError | SystemExit | KeyboardInterrupt)
