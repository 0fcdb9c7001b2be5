"""How many keys each bucket has taken.

The write path only adds to these counts. A bucket that filled up therefore stays closed, and new
keys go to one file a commit, not one for each bucket that has lost a row.
"""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from headrace.table.layout import Place

Counts = Mapping[int, int]  # By bucket number.


class FillCounts(Protocol):
    def load(self, exact: Mapping[Place, Counts], version: int) -> Mapping[Place, Counts]:
        """Return the counts of these places, raised to at least the exact ones at a version."""

    def add(self, added: Mapping[Place, Counts], version: int) -> None:
        """Count the keys that a commit brought to each bucket, unless it is counted already."""


@dataclass
class _PlaceCounts:
    version: int = -2  # Commits up to this one are counted.
    counts: dict[int, int] = field(default_factory=dict)


class LocalFillCounts:
    """The counts of a `Table` that works alone."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._places: dict[Place, _PlaceCounts] = {}

    def load(self, exact: Mapping[Place, Counts], version: int) -> Mapping[Place, Counts]:
        with self._lock:
            for place, counts in exact.items():
                known = self._places.setdefault(place, _PlaceCounts())
                if version >= known.version:
                    known.version = version
                    for bucket, rows in counts.items():
                        known.counts[bucket] = max(known.counts.get(bucket, 0), rows)
            return {place: dict(self._places[place].counts) for place in exact}

    def add(self, added: Mapping[Place, Counts], version: int) -> None:
        with self._lock:
            for place, counts in added.items():
                known = self._places.setdefault(place, _PlaceCounts())
                if version > known.version:
                    known.version = version
                    for bucket, rows in counts.items():
                        known.counts[bucket] = known.counts.get(bucket, 0) + rows
