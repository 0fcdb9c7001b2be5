"""What a topic's consumer says of itself."""

from typing import NamedTuple


class TopicLag(NamedTuple):
    """How far some shards of a table are behind a topic."""

    offsets: list[int]  # By partition, as are the ends.
    ends: list[int]
    seconds: float  # They have every message that is older than this.
    tombstone_seconds: float | None  # For which a compacted topic keeps them.
