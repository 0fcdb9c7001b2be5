"""A dispatcher: one table's place in a subscription."""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import takewhile

from headrace.errors import StorageError
from headrace.feed.commits import Commit, CommitReader
from headrace.feed.ledger import Ledger
from headrace.feed.scanning import Scanned, Scanner
from headrace.table.core.subscriptions import FeedPosition, Subscribed
from headrace.table.core.view import TableView
from headrace.table.reading import check_is_not_live

_READ_AHEAD_COMMITS = 256
_POLL_SECONDS_LEAST, _POLL_SECONDS_MOST = 0.05, 0.5
_STALL_SECONDS_MAX = 30

logger = logging.getLogger(__name__)


class Dispatcher:
    """One table's part of a subscription: the commits that it has yet to scan and deliver."""

    def __init__(
        self,
        table: str,
        view: TableView,
        name: str | None,
        start: Subscribed,
        clock: Callable[[], float],
        *,
        follow: bool,
        before_images: bool,
    ) -> None:
        self.table, self._clock = table, clock
        self.position, latest = start.position, view.snapshot.version  # What is scanned next.
        self._storage = view.storage
        self.ledger = Ledger(view.storage, name, start.position)
        self.scanner = Scanner(view.storage, before_images=before_images)
        self._reader = CommitReader(view, start.position, clock)
        self._last = math.inf if follow else latest
        self.pending = deque([self._reader.as_snapshot()] if start.position.is_snapshot else [])
        # An earlier run may have delivered as far as this, so no syncpoint can be true before it.
        self.reached = latest if start.reached is None else start.reached
        self.undelivered: deque[float] = deque()  # The commit times of its buffered batches.
        self.read_through = -math.inf  # It knows of every commit that was made before this time.
        self.needs_bytes = 1
        self._poll_at, self._poll_seconds = -math.inf, _POLL_SECONDS_LEAST
        self._failures, self._stalled_until = 0, -math.inf

    @property
    def is_done(self) -> bool:
        return not self.pending and self._reader.version >= self._last

    @property
    def last_read(self) -> tuple[int, int] | None:
        return self._reader.last_read

    @property
    def is_stalled(self) -> bool:
        return self._failures > 0

    @property
    def may_try(self) -> bool:
        return not 0 < self._stalled_until - self._clock() <= _STALL_SECONDS_MAX

    @property
    def is_midway(self) -> bool:
        """Say whether it is at no whole version."""
        return self.position != FeedPosition(self.position.version)

    @property
    def sent_time(self) -> float | None:
        """The time of its next change to deliver, so that an empty stretch is crossed at once."""
        if self.undelivered:
            return self.undelivered[0]
        return self.pending[0].time if self.pending and not self.is_stalled else None

    def poll(self, *, at_once: bool = False) -> None:
        now = self._clock()
        room = min(_READ_AHEAD_COMMITS - len(self.pending), self._last - self._reader.version)
        is_early = not at_once and 0 < self._poll_at - now <= _POLL_SECONDS_MOST
        if (
            room <= 0
            or is_early
            or not self.may_try
            or len(self.pending) > _READ_AHEAD_COMMITS // 2
        ):
            return
        self.pending += (commits := self._reader.read(int(room)))
        if not self.pending:
            self._failures = 0
        slower = min(2 * self._poll_seconds, _POLL_SECONDS_MOST)
        self._poll_seconds = _POLL_SECONDS_LEAST if commits else slower
        if len(commits) < room:
            self.read_through, self._poll_at = now, now + self._poll_seconds

    def has_met(self, time: float) -> bool:
        if self.pending:
            return self.pending[0].time > time and not self.is_midway
        return self.is_done or self.read_through >= time

    def owes_schema(self) -> bool:
        return self.pending[0].changes_schema and not self.position.has_schema

    def note_schema_sent(self) -> FeedPosition:
        self.position = self.position._replace(has_schema=True)
        return self.position

    def due(self, until: float) -> list[Commit]:
        """Return the commits that one scan may take. A change of schema is a barrier."""
        first, *later = self.pending
        if first.changes_schema or self.is_midway:
            return [first]
        return [first, *takewhile(lambda c: c.time <= until and not c.changes_schema, later)]

    def estimate(self, commits: list[Commit]) -> float:
        with self._explaining_lost_files():
            return sum(map(self.scanner.estimate, commits))

    def scan(self, commits: list[Commit], size: int) -> list[Scanned]:
        with self._explaining_lost_files():
            scanned = self.scanner.scan(commits, self.position.keys_done, size)
        self._failures, self.needs_bytes = 0, 1
        return scanned

    @contextmanager
    def _explaining_lost_files(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            check_is_not_live(self._storage, error)
            raise self._reader.expired(self.position.version) from error

    def note_scanned(self, scanned: Scanned) -> FeedPosition:
        if scanned.keys_done is None:
            self.position = FeedPosition(self.pending.popleft().version + 1)
        else:
            self.position = self.position._replace(keys_done=scanned.keys_done)
        return self.position

    def stall(self, error: StorageError) -> None:
        if not self._failures:
            logger.warning("The feed of %s is waiting for its storage: %s", self.table, error)
        self._failures += 1
        self._stalled_until = self._clock() + min(self._failures / 2, _STALL_SECONDS_MAX)
