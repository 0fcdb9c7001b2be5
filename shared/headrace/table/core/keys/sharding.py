"""How a table's keys are divided, now and before each reshard.

A shard is an equal range of hashes. The shards that a reshard joins may stand at different
positions of a source, so the new shard keeps the seams: it consists of *stripes*, each with its own
positions and floor. Whatever says how far input has come counts stripes: the state, a write and
its records. Files, buckets, indexes and routing count shards. In a table that has had no reshard,
each shard is one stripe.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from headrace.delta.snapshot import NO_VERSION
from headrace.errors import InvalidUsage
from headrace.inputs.values.arrays import Integers
from headrace.stored import Members
from headrace.table.core.keys.hashing import Hashes

SHARDS_MAX = 1024
_END = 1 << 32  # Ranges are of the hashes' top 32 bits.
_RESHARD = Members("shards_before", "mark_before", "after_version", "at_ms", "seams")


def check_shards(shards: object) -> None:
    if type(shards) is not int or not 1 <= shards <= SHARDS_MAX:
        raise InvalidUsage(f"shards must be from 1 to {SHARDS_MAX:,}, not {shards!r}.")


@dataclass(frozen=True, kw_only=True)
class Reshard:
    """What the definition records of one reshard."""

    shards_before: int
    mark_before: str
    after_version: int
    at_ms: int
    seams: tuple[int, ...]  # Where stripes begin inside the new shards.

    @classmethod
    def from_json(cls, stored: dict[str, Any], subject: str) -> Self:
        return cls(**_RESHARD.load(stored | {"seams": tuple(stored["seams"])}, subject))

    def to_json(self) -> dict[str, Any]:
        return _RESHARD.dump(self)


@dataclass(frozen=True)
class Sharding:
    """One division of the hashes into shards, and of those into stripes."""

    shards: int
    mark: str = ""  # Of the files that are named for these shards.
    number: int = 0  # Of the reshards before it.
    after_version: int = NO_VERSION
    seams: tuple[int, ...] = ()

    @cached_property
    def starts(self) -> list[int]:
        """Where each stripe begins."""
        return sorted({*map(self._start, range(self.shards)), *self.seams})

    @property
    def stripes(self) -> int:
        return len(self.starts)

    def stripes_of(self, hashes: Hashes) -> Integers:
        if not self.seams:
            return hashes.shards(self.shards)
        tops = (hashes.high >> np.uint64(32)).view(np.int64)
        return np.searchsorted(self.starts, tops, "right") - 1

    def stripes_in(self, shard: int | None) -> range:
        """None stands for all shards, as it does for a file that is in no bucket."""
        if shard is None:
            return range(self.stripes)
        return self._stripes_between(self._start(shard), self._start(shard + 1))

    def shard_of(self, stripe: int) -> int:
        return self.starts[stripe] * self.shards >> 32

    def shards_meeting(self, other: "Sharding", shard: int) -> range:
        """Return the shards that have keys in common with one of another sharding."""
        first, last = other._start(shard), other._start(shard + 1) - 1
        return range(first * self.shards >> 32, (last * self.shards >> 32) + 1)

    def stripes_meeting(self, other: "Sharding", stripes: Iterable[int]) -> frozenset[int]:
        """Return the stripes that have keys in common with some of another sharding."""
        edges = [*other.starts, _END]
        return frozenset().union(*(self._stripes_between(*edges[n : n + 2]) for n in stripes))

    def stripe_at(self, start: int) -> int:
        return bisect_right(self.starts, start) - 1

    def _stripes_between(self, start: int, stop: int) -> range:
        return range(self.stripe_at(start), bisect_left(self.starts, stop))

    def _start(self, shard: int) -> int:
        return -(-shard * _END // self.shards)
