"""The maintenance that a table is owed, and doing it where there is no service."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from headrace.table.core.layout import BucketId
from headrace.table.core.view import TableView
from headrace.table.maintenance.compaction import CompactionResult, compact_step
from headrace.table.maintenance.compaction_policy import Effort, due_buckets
from headrace.table.maintenance.log_compaction import compact_log, is_log_compaction_due
from headrace.table.maintenance.vacuum import VacuumSchedule, vacuum

_RETRY_SECONDS = 60
_VACUUM_SECONDS_MAX = 10
# Opening a file takes as long as rewriting so many rows, and a step's commit as so many files.
ROWS_A_FILE = 1000
_FILES_A_STEP = 10

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DueMaintenance:
    """The maintenance that a table needs now. It is false if there is none."""

    compactions: list[BucketId]
    checkpoint: bool
    vacuum: bool

    def __bool__(self) -> bool:
        return bool(self.compactions) or self.checkpoint or self.vacuum


class Upkeep:
    """Each step first checks that it is still due, so a second request for it costs nothing."""

    def __init__(self, view: TableView, cache_dirs: Callable[[], Sequence[Path]] = list) -> None:
        """`cache_dirs` gives those of the writers on this machine, for whom compaction indexes."""
        self.view, self._cache_dirs = view, cache_dirs
        self._vacuums = VacuumSchedule(view)
        self._retry_at: dict[str, float] = {}

    def owed(self) -> DueMaintenance:
        return self.view.at_latest(self._owed_as_last_seen)

    def _owed_as_last_seen(self) -> DueMaintenance:
        view = self.view
        return DueMaintenance(
            due_buckets(view), is_log_compaction_due(view), self._vacuums.is_due()
        )

    def compact(self, first: BucketId | None = None) -> str:
        """Other buckets that are due share the commit if they fit, so as to race writers less."""
        due = self.owed().compactions
        if first is not None:
            due = [first, *(bucket for bucket in due if bucket != first)] if first in due else []
        done = self._compact(due)
        return f"{done.files_removed} files into {done.files_added}, {done.rows_rewritten:,} rows"

    def checkpoint(self) -> str:
        return f"version {compact_log(self.view)}" if self.owed().checkpoint else "not due"

    def vacuum(self) -> str:
        if not self.owed().vacuum:
            return "not due"
        done = vacuum(self.view, is_routine=True, seconds_max=_VACUUM_SECONDS_MAX)
        return f"{len(done.paths):,} files"

    def run_after_write(self, rows: float) -> None:
        """Do what is due, starting no step of compaction once so many rows have been rewritten."""
        with self._resting_after_failure("maintenance"):
            owed = self._owed_as_last_seen()
            with self._resting_after_failure("compaction"):
                while owed.compactions and rows > 0 and self._is_rested("compaction"):
                    done = self._compact(owed.compactions)
                    rows -= done.rows_rewritten + ROWS_A_FILE * (done.files_removed + _FILES_A_STEP)
                    owed = self.owed()
            with self._resting_after_failure("checkpoint"):
                if owed.checkpoint and self._is_rested("checkpoint"):
                    self.checkpoint()
            with self._resting_after_failure("vacuum"):
                if owed.vacuum and self._is_rested("vacuum"):
                    self.vacuum()

    def _compact(self, buckets: Sequence[BucketId]) -> CompactionResult:
        return compact_step(self.view, buckets, Effort.ROUTINE, self._cache_dirs())

    def _is_rested(self, step: str) -> bool:
        return time.monotonic() >= self._retry_at.get(step, 0)

    @contextmanager
    def _resting_after_failure(self, step: str) -> Iterator[None]:
        """The write has succeeded, so its caller must not see an error."""
        try:
            yield
        except Exception as error:
            logger.warning("The write succeeded, but the %s after it failed: %s", step, error)
            self._retry_at[step] = time.monotonic() + _RETRY_SECONDS
