"""How many keys each bucket of a shard partition has taken, and when to recount them.

The write path only adds to the counts. A bucket that filled up therefore stays closed, and new keys
go to one file a commit, not to one for each bucket that has lost a row. A refresh reopens buckets.
"""

import math
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field

from headrace.backoff import Backoff
from headrace.options import MINUTE, Options

Counts = Mapping[int, int]  # By bucket number.

_BACKOFF = Backoff(first_seconds=2, seconds_max=30 * MINUTE)


@dataclass(kw_only=True)
class Fill:
    """The key counts of one shard partition's buckets, and the state of their refresh."""

    counts: dict[int, int] = field(default_factory=dict)
    version: int = -1  # Commits up to this one are counted.
    first_counted_at: float | None = None
    refreshed_at: float | None = None
    failures: int = 0
    retry_at: float = 0.0
    # The refresh in flight, and each (version, bucket, keys) that was added since it was requested.
    refresh: str | None = None
    deadline: float = 0.0
    added_since: list[tuple[int, int, int]] = field(default_factory=list)

    def raise_to(self, exact: Counts, version: int, now: float) -> None:
        """Take in what other writers have added, which the log shows."""
        raised = {
            bucket: rows for bucket, rows in exact.items() if rows > self.counts.get(bucket, -1)
        }
        if raised and version >= self.version:
            self.version = version
            self.counts |= raised
        if self.first_counted_at is None:
            self.first_counted_at = now

    def start_from(self, exact: Counts, version: int) -> None:
        self.counts, self.version = dict(exact), version
        self.refresh, self.added_since = None, []  # One in flight may have older counts.

    def add(self, added: Counts, version: int, now: float) -> None:
        """Count a commit's new keys, unless a refresh or a repeat has counted them already."""
        self._give_up_if_late(now)
        if version <= self.version:
            return
        self.version = version
        for bucket, keys in added.items():
            self.counts[bucket] = self.counts.get(bucket, 0) + keys
            if self.refresh is not None:
                self.added_since.append((version, bucket, keys))

    def has_lost_rows(self, exact: Counts) -> bool:
        return any(keys > exact.get(bucket, 0) for bucket, keys in self.counts.items())

    def request(self, now: float, options: Options) -> bool:
        """Begin a refresh, if none is in flight and it is time for one."""
        self._give_up_if_late(now)
        # The last one may have been timed by another host's clock, far ahead of this one.
        since = math.inf if self.refreshed_at is None else abs(now - self.refreshed_at)
        is_early = since < options.min_refresh_interval
        if self.refresh is not None or is_early or self.is_backing_off(now):
            return False
        self.begin(now, options)
        return True

    def is_backing_off(self, now: float) -> bool:
        return 0 < self.retry_at - now <= 2 * _BACKOFF.seconds_max

    def begin(self, now: float, options: Options) -> None:
        """Begin a refresh in place of any that is in flight."""
        self.refresh, self.added_since = uuid.uuid4().hex, []
        self.deadline = now + options.refresh_timeout

    def finish(self, refresh: str, exact: Counts, version: int, now: float) -> bool:
        """Take the exact counts of a version that was read after the refresh began."""
        self._give_up_if_late(now)
        if self.refresh != refresh:
            return False
        self.counts = dict(exact)
        for added_in, bucket, keys in self.added_since:
            if added_in > version:
                self.counts[bucket] = self.counts.get(bucket, 0) + keys
        self.version = max(self.version, version)
        self.refresh, self.added_since = None, []
        self.refreshed_at, self.failures, self.retry_at = now, 0, 0.0
        return True

    def fail(self, refresh: str, now: float) -> None:
        if self.refresh == refresh:
            self.refresh, self.added_since = None, []
            self.failures += 1
            self.retry_at = now + _BACKOFF.seconds(self.failures)

    def _give_up_if_late(self, now: float) -> None:
        if self.refresh is not None and now > self.deadline:
            self.fail(self.refresh, self.deadline)
