"""How far a table is behind a topic, in messages and in time."""

import time
from collections.abc import Sequence
from itertools import zip_longest

from headrace.sources.kafka.messages import Messages, Offsets
from headrace.sources.kafka.settings import Topic
from headrace.sources.kafka.status import TopicLag


class Lag:
    """What one consumer knows of a topic's ends, and of the times of its messages."""

    def __init__(self) -> None:
        self.tombstone_seconds: float | None = None
        self._ends: Offsets = ()
        self._looked_at = self._started = time.time()
        self._read_at: dict[int, float] = {}  # By partition, the time of the last message read.
        self._whole_at: dict[int, float] = {}  # When each was last seen to have no more.

    def note_ends(self, ends: Offsets, looked_at: float) -> None:
        self._ends, self._looked_at = ends, looked_at

    def note_read(
        self, topic: Topic, messages: Messages, start: Offsets, *, has_rows: bool
    ) -> list[str]:
        """Return a warning if compaction may have taken tombstones that the table needed."""
        partitions, times = (lasts := messages.lasts()).partitions, lasts.times.tolist()
        self._read_at |= {
            n: ms / 1000 for n, ms in zip(partitions.tolist(), times, strict=True) if ms >= 0
        }
        if not (has_rows and self.tombstone_seconds is not None and len(messages)):
            return []
        has_gaps = sum(messages.after(start)) - sum(start) > len(messages)
        if not has_gaps or time.time() - messages.times.min() / 1000 < self.tombstone_seconds:
            return []
        return [
            f"{topic.origin} is compacted, and the table has been further behind than its "
            "delete.retention.ms, so it may have missed tombstones and kept their rows. To be "
            "sure, read the topic into a new table."
        ]

    def of(self, positions: Sequence[Offsets]) -> TopicLag:
        """The slowest of some shards counts."""
        slowest = map(min, zip_longest(*positions, fillvalue=0))
        offsets = [*slowest, *[0] * len(self._ends)][: len(self._ends)]
        for number, (offset, end) in enumerate(zip(offsets, self._ends, strict=True)):
            if offset >= end:
                self._whole_at[number] = self._looked_at
        known = (
            max(self._whole_at.get(n, 0), self._read_at.get(n, 0)) or self._started
            for n in range(len(self._ends))
        )
        return TopicLag(
            offsets=offsets,
            ends=list(self._ends),
            seconds=max(0.0, time.time() - min(known, default=self._started)),
            tombstone_seconds=self.tombstone_seconds,
        )
