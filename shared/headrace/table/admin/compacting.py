"""A compaction that a user asks for: of the data files, the deletion vectors and the log."""

from pathlib import Path
from typing import NamedTuple

from headrace.table.core.view import TableView
from headrace.table.maintenance.compaction import CompactionResult, compact_all
from headrace.table.maintenance.compaction_policy import Effort
from headrace.table.maintenance.log_compaction import compact_log
from headrace.table.maintenance.vector_rewriting import rewrite_vectors, unportable_files


class CompactionReport(NamedTuple):
    """What each of the three steps did."""

    files: CompactionResult
    vectors_rewritten: int
    version: int | None
    unportable_files: int  # Those whose vectors Trino still cannot read, though nobody chose that.


def compact_now(view: TableView, cache_dir: Path, *, full: bool) -> CompactionReport:
    """Compact all that is worth it or, if `full`, until no row is masked."""
    files = compact_all(view, Effort.FULL if full else Effort.REQUESTED, [cache_dir])
    rewritten = rewrite_vectors(view)
    version = compact_log(view)
    left = 0 if view.options.inline_vectors else len(unportable_files(view))
    return CompactionReport(files, rewritten, version, left)
