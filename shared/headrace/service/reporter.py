"""How the service tells its caller what is happening. It prints nothing itself."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from headrace.inputs.batch import Reject
    from headrace.sources.landing.folder import LandingFolder
    from headrace.sources.postgres.status import MirroredStatus


@dataclass(frozen=True, kw_only=True)
class LoadNews:
    """What a table's landing folders have added to it since the last report."""

    counts: Counter[str]
    reject_count: int  # Rejected records, and files that were rejected or skipped.
    first_rejects: Sequence["Reject"]
    nulled_columns: Sequence[str]
    notices: Sequence[str]


class Reporter:
    """The listener to a service's events. This one ignores them all; a subclass shows them."""

    rejects_wanted = 0  # How many rejects each `LoadNews` is to quote.

    def note(self, message: str) -> None:
        """Something has happened that the user should read, such as a restart or a warning."""

    def attaching(self, folders: Sequence["LandingFolder"]) -> None:
        """These folders are about to feed a table. Each knows whether it has moved."""

    def skipping(self, path: str, reason: str, others: int) -> None:
        """This file is too old to load, and so are some others."""

    def loaded(self, news: LoadNews) -> None:
        """The workers have committed more files."""

    def waiting(self, files_left: int, *, once: bool) -> None:
        """The load goes on. With no files left, `once` waits only for pushes and maintenance."""

    def consuming(self, messages_left: int) -> None:
        """A topic is being read. Only with `once` is it known how much is left."""

    def copying(self, tables: Sequence["MirroredStatus"]) -> None:
        """These tables of a mirror are being copied, or wait for that. There may be none."""

    def stopping(self) -> None:
        """The load has ended, and its processes are about to be stopped."""


class Troubles:
    """Troubles that last, of which a reporter is told once each, and again only if one returns."""

    def __init__(self, reporter: Reporter, label: str = "Retrying") -> None:
        self._reporter, self._label = reporter, label
        self._told: dict[str, None] = {}

    def update(self, messages: Iterable[str]) -> None:
        """These are all that there are now."""
        earlier, self._told = self._told, dict.fromkeys(messages)
        for message in self._told:
            if message not in earlier:
                self._reporter.note(f"{self._label}: {message}")
