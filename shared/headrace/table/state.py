"""What must agree with a commit, beyond its rows.

The state is one small document. It is written first, under a new number, and the commit points to
it with a `txn` action, which every program's checkpoints keep.
"""

import secrets
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from headrace.delta.snapshot import Snapshot
from headrace.delta.storage import Storage, Uploads
from headrace.table.documents import STATE_ROOT, decode_document, encode_document
from headrace.table.journal import Segment

APPLICATION = "headrace.state"
_RANDOM_BITS = 24

# How far a source has been applied. Only the source knows what the numbers mean.
Position = tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class ShardState:
    epoch: int = 0
    owner: int | None = None
    positions: Mapping[str, Position] = field(default_factory=dict)


_UNWRITTEN = ShardState()


@dataclass(frozen=True, kw_only=True)
class State:
    shards: Mapping[int, ShardState] = field(default_factory=dict)
    journals: Mapping[str, list[Segment]] = field(default_factory=dict)
    totals: Mapping[str, Mapping[str, int]] = field(default_factory=dict)  # By source.
    misfits: int = 0  # The number that the next rejected row takes.

    def shard(self, number: int) -> ShardState:
        return self.shards.get(number, _UNWRITTEN)

    def segments(self, journal: str) -> list[Segment]:
        return self.journals.get(journal, [])

    def position(self, shard: int, source: str) -> Position:
        return self.shard(shard).positions.get(source, ())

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
        fields = decode_document(storage, state_path(number), storage.read(state_path(number)))
        shards: dict[int, ShardState] = {}
        for alike in fields["shards"]:
            positions = {source: tuple(at) for source, at in alike["positions"].items()}
            found = ShardState(epoch=alike["epoch"], owner=alike["owner"], positions=positions)
            shards |= dict.fromkeys(alike["numbers"], found)
        journals = {
            name: [Segment(**segment) for segment in segments]
            for name, segments in fields["journals"].items()
        }
        return cls(
            shards=shards, journals=journals, totals=fields["totals"], misfits=fields["misfits"]
        )

    def write(self, storage: Storage, after: int | None, uploads: Uploads | None) -> int:
        """Store the state under a number above `after` that no other writer has, and return it."""
        generation = ((after or 0) >> _RANDOM_BITS) + 1
        alike: dict[object, dict[str, Any]] = {}
        for shard, found in self.shards.items():
            likeness = found.epoch, found.owner, *found.positions.items()
            alike.setdefault(likeness, {"numbers": [], **vars(found)})["numbers"].append(shard)
        journals = {
            name: [segment._asdict() for segment in segments]
            for name, segments in self.journals.items()
        }
        content = encode_document(
            vars(self) | {"shards": list(alike.values()), "journals": journals}
        )
        number = generation << _RANDOM_BITS | secrets.randbits(_RANDOM_BITS)
        storage.write(state_path(number), content, uploads, is_exclusive=True)
        return number


def state_number(snapshot: Snapshot) -> int | None:
    number: int | None = snapshot.transactions.get(APPLICATION, {}).get("version")
    return number


def state_path(number: int) -> str:
    return f"{STATE_ROOT}/state/{number:020}.json"
