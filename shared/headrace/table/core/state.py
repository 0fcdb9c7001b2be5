"""What must agree with a commit, beyond its rows. It is one small document, behind a pointer."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from headrace.storage.storage import Storage
from headrace.stored import Members
from headrace.table.core.documents import STATE, document
from headrace.table.core.journal import Segment
from headrace.table.core.trusted_time import TrustedTime

_MEMBERS = Members("shards", "journals", "totals", "misfits", "time", "reshard")
_RESHARD_MEMBERS = Members("shards", "owners", "ready", "steps")
_SHARD_MEMBERS = Members("epoch", "owner", "positions", "floor")
_SEGMENT_MEMBERS = Members("path", "rows", "size", "oldest", "newest")
_TIME_MEMBERS = Members("at_ms", "leap_ms")

# How far a source has been applied. Only the source knows what the numbers mean.
Position = tuple[int, ...]
# The sequence of a truncate, with each column's value as text. It is empty where there is none.
Floor = tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class ShardState:
    """Who may write a shard, how far it has read each source, and which records are too old."""

    epoch: int = 0
    owner: int | None = None
    positions: Mapping[str, Position] = field(default_factory=dict)
    floor: Floor = ()


_UNWRITTEN = ShardState()


@dataclass(frozen=True, kw_only=True)
class PendingReshard:
    """A reshard that is asked for, and how far a cluster's groups are with their key indexes."""

    shards: int
    owners: list[int] = field(default_factory=list)  # By new shard, once a group has planned them.
    ready: list[int] = field(default_factory=list)  # Groups.
    steps: int = 0  # A group that is at work raises it every few seconds.


@dataclass(frozen=True, kw_only=True)
class TableState:
    """The shards' positions and the journals' segments at one version."""

    shards: Mapping[int, ShardState] = field(default_factory=dict)  # By stripe. See `Sharding`.
    journals: Mapping[str, list[Segment]] = field(default_factory=dict)
    totals: Mapping[str, Mapping[str, int]] = field(default_factory=dict)  # By source.
    misfits: int = 0  # The number that the next rejected row takes.
    time: TrustedTime | None = None
    reshard: PendingReshard | None = None

    def shard(self, number: int) -> ShardState:
        return self.shards.get(number, _UNWRITTEN)

    def segments(self, journal: str) -> list[Segment]:
        return self.journals.get(journal, [])

    def position(self, shard: int, source: str) -> Position:
        return self.shard(shard).positions.get(source, ())

    @property
    def last_epoch(self) -> int:
        """It is 0 if no cluster has ever written the table."""
        return max((shard.epoch for shard in self.shards.values()), default=0)

    @property
    def floors(self) -> dict[int, Floor]:
        return {number: shard.floor for number, shard in self.shards.items() if shard.floor}

    def with_floor(self, shards: Iterable[int], floor: Floor) -> Self:
        changed = {
            n: replace(self.shard(n), floor=floor) for n in shards if self.shard(n).floor != floor
        }
        return replace(self, shards={**self.shards, **changed})

    def advanced(self, source: str, to: Mapping[int, Position], counts: Mapping[str, int]) -> Self:
        moved = dict(self.shards)
        for shard, position in to.items():
            before = self.shard(shard)
            positions = {**before.positions, source: position}
            moved[shard] = replace(before, positions=positions)
        totals = Counter(self.totals.get(source, {})) + Counter(counts)
        return replace(self, shards=moved, totals={**self.totals, source: dict(totals)})

    def handed_to(self, owner: int, shards: Iterable[int]) -> Self:
        """Begin a new epoch for these shards, in which no earlier consumer can commit."""
        handed = {
            shard: replace(self.shard(shard), owner=owner, epoch=self.shard(shard).epoch + 1)
            for shard in shards
        }
        return replace(self, shards={**self.shards, **handed})

    def with_journal(self, name: str, segments: list[Segment]) -> Self:
        return replace(self, journals={**self.journals, name: segments})

    @classmethod
    def read(cls, storage: Storage, number: int | None) -> Self:
        if number is None:
            return cls()
        subject = f"{storage.location}/{STATE.path(number)}"
        with document(storage, STATE.path(number)) as stored:
            found = _MEMBERS.load(stored, subject)
            shards: dict[int, ShardState] = {}
            found["shards"] = shards
            for alike in stored["shards"]:
                numbers = alike.pop("numbers")
                alike["positions"] = {name: tuple(at) for name, at in alike["positions"].items()}
                alike["floor"] = tuple(alike.get("floor", ()))
                shards |= dict.fromkeys(numbers, ShardState(**_SHARD_MEMBERS.load(alike, subject)))
            found["journals"] = {
                name: [Segment(**_SEGMENT_MEMBERS.load(segment, subject)) for segment in segments]
                for name, segments in stored["journals"].items()
            }
            if time := stored.get("time"):
                found["time"] = TrustedTime(**_TIME_MEMBERS.load(time, subject))
            if pending := stored.get("reshard"):
                found["reshard"] = PendingReshard(**_RESHARD_MEMBERS.load(pending, subject))
            return cls(**found)

    def to_json(self) -> dict[str, Any]:
        alike: dict[object, dict[str, Any]] = {}
        for shard, found in self.shards.items():
            likeness = found.epoch, found.owner, found.floor, *found.positions.items()
            stored = alike.setdefault(likeness, {"numbers": [], **_SHARD_MEMBERS.dump(found)})
            stored["numbers"].append(shard)
            if not found.floor:  # A release that knows no floors refuses only a table with one.
                stored.pop("floor", None)
        whole = _MEMBERS.dump(self)
        if pending := whole.pop("reshard"):
            whole["reshard"] = _RESHARD_MEMBERS.dump(pending)
        return whole | {
            "shards": list(alike.values()),
            "journals": {
                name: list(map(_SEGMENT_MEMBERS.dump, segments))
                for name, segments in self.journals.items()
            },
            "time": self.time and _TIME_MEMBERS.dump(self.time),
        }
