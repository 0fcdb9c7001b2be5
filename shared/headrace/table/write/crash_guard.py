"""The crash guard, which finds the input that kills its worker.

A load leaves a local marker, which only a crash leaves behind. After one, pieces are read singly,
with a strike against each until it has been decoded. So a death in the middle of a commit, or of
another piece, is never blamed on sound input.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol, TypeVar

from headrace.errors import FetchFailed, InvalidInput, StorageError
from headrace.inputs.batch import Batch
from headrace.inputs.fit.conform import conform
from headrace.inputs.fit.shaping.hashing import HashKeyError
from headrace.table.core.view import TableView

_STRIKES_MAX = 3
FATAL = f"stopped the worker {_STRIKES_MAX} times"  # What is said of input that is given up.
LOADING, DRAINING = "loading", "draining"  # The folders of the markers, for files and for pushes.


class _HasBatch(Protocol):
    """Whatever a source decodes its input into."""

    @property
    def batch(self) -> Batch | None: ...


Decoded = TypeVar("Decoded", bound=_HasBatch)


class CrashGuard:
    """Counts, across restarts, how often decoding each piece of one source has been fatal."""

    def __init__(self, view: TableView, marker: Path | None) -> None:
        """Without a marker it is never careful."""
        self._view, self._marker = view, marker
        self._strikes: Counter[str] = Counter()
        self.is_careful = False  # The last load ended in a crash, so nothing is read ahead.

    @contextmanager
    def loading(self) -> Iterator[None]:
        if self._marker is None:
            yield
            return
        self.is_careful = self._marker.exists()
        self._strikes = Counter()
        with suppress(OSError, ValueError):
            self._strikes = Counter(json.loads(self._marker.read_text()))
        self._store()
        try:
            yield
        except BaseException as error:
            if not self.is_careful and _is_no_inputs_fault(error):
                self._forget()
            raise
        self._forget()

    def decode(self, label: str, read: Callable[[], Decoded]) -> Decoded | None:
        """Return a piece, or None without reading it if that has been fatal too often."""
        if not self.is_careful:
            return read()
        if self._strikes[label] >= _STRIKES_MAX:
            return None
        self._strikes[label] += 1
        self._store()
        try:
            piece = read()
            with suppress(InvalidInput):  # Casting is part of reading, and can kill too.
                batches = [] if piece.batch is None else [piece.batch]
                conform(batches, self._view.snapshot.schema, self._view.roles)
        except BaseException as error:
            if _is_no_inputs_fault(error):
                self._strikes[label] -= 1
                self._store()
            raise
        del self._strikes[label]
        self._store()
        return piece

    def _store(self) -> None:
        if self._marker is None:
            return
        with suppress(OSError):  # A full disk must not stop the load as well.
            self._marker.parent.mkdir(0o700, parents=True, exist_ok=True)
            staged = self._marker.with_suffix(".tmp")
            staged.write_text(json.dumps(self._strikes))
            staged.replace(self._marker)

    def _forget(self) -> None:
        with suppress(OSError):
            if self._marker is not None:
                self._marker.unlink()


def crash_marker(local_dir: Path, folder: str, table_id: str) -> Path:
    return local_dir / folder / f"{table_id}.json"


def _is_no_inputs_fault(error: BaseException) -> bool:
    cause = error.__cause__ if isinstance(error, FetchFailed) else error
    return isinstance(cause, StorageError | HashKeyError | SystemExit | KeyboardInterrupt)
