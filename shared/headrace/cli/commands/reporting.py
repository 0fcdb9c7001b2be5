"""Showing the service's events on the terminal."""

from collections.abc import Sequence

from headrace.cli.output import counted, describe_load, note, show_status
from headrace.cli.summary import REJECTS_SHOWN, note_moves, note_nulled, note_rejects
from headrace.service.reporter import LoadNews, Reporter
from headrace.sources.landing.folder import LandingFolder


class TerminalReporter(Reporter):
    """The reporter that writes to standard error."""

    rejects_wanted = REJECTS_SHOWN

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
        note(describe_load(news.counts))

    def waiting(self, files_left: int, *, once: bool) -> None:
        idle = "Finishing maintenance..." if once else "Waiting for files..."
        show_status(f"{counted(files_left, 'file')} to load..." if files_left else idle)

    def stopping(self) -> None:
        show_status("Stopping...")
