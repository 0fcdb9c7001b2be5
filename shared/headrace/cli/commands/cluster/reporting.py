"""Showing the service's events on the terminal."""

import sys
import time
from collections.abc import Sequence

from headrace.cli.output import counted, describe_load, note, show_status
from headrace.cli.summary import REJECTS_SHOWN, note_moves, note_nulled, note_rejects
from headrace.service.reporter import LoadNews, Reporter
from headrace.sources.landing.folder import LandingFolder
from headrace.sources.postgres.status import MirroredStatus

_PROGRESS_SECONDS = 5  # Between two lines, where one cannot replace the other.


class TerminalReporter(Reporter):
    """The reporter that writes to standard error."""

    rejects_wanted = REJECTS_SHOWN

    def __init__(self, *, once: bool = False) -> None:
        # A summary follows `once`, and would only repeat a load's one line of progress.
        self._holds_first_line = once
        self._held_line: str | None = None
        self._copies_told = time.monotonic()

    def note(self, message: str) -> None:
        note(message)

    def attaching(self, folders: Sequence[LandingFolder]) -> None:
        note_moves(folders)

    def skipping(self, path: str, reason: str, others: int) -> None:
        also = f" So are {counted(others, 'other')}; 'headrace files TABLE' lists them."
        note(f"Skipping {path}. {reason}{also if others else ''}")

    def loaded(self, news: LoadNews) -> None:
        note_rejects(news.first_rejects, news.reject_count)
        note_nulled(news.nulled_columns)
        for notice in news.notices:
            note(notice)
        line = describe_load(news.counts)
        if self._holds_first_line:
            self._holds_first_line, self._held_line = False, line
            return
        for each in filter(None, [self._held_line, line]):
            note(each)
        self._held_line = None

    def waiting(self, files_left: int, *, once: bool) -> None:
        idle = "Finishing maintenance..." if once else "Waiting for files..."
        show_status(f"{counted(files_left, 'file')} to load..." if files_left else idle)

    def consuming(self, messages_left: int) -> None:
        left = f"{counted(messages_left, 'message')} to read..."
        show_status(left if messages_left else "Waiting for messages...")

    def copying(self, tables: Sequence[MirroredStatus]) -> None:
        running = [table for table in tables if table.state == "copying"]
        if not running:
            self._copies_told = time.monotonic()
            return show_status("")
        each = (f"{t.name} {t.copied_share:.0%} ({counted(t.copied_rows, 'row')})" for t in running)
        waiting = f", then {len(tables) - len(running):,} more" * (len(tables) > len(running))
        line = f"Copying {', '.join(each)}{waiting}..."
        if not sys.stderr.isatty() and time.monotonic() > self._copies_told + _PROGRESS_SECONDS:
            self._copies_told = time.monotonic()
            note(line)
        return show_status(line)

    def stopping(self) -> None:
        show_status("Stopping...")
