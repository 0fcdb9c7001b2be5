"""What must agree with a commit, beyond its rows.

The state is one small document. It is written first, under a new number, and the commit points to
it with a `txn` action, which every program's checkpoints keep.
"""

import secrets
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Self

from headrace.delta.snapshot import Snapshot
from headrace.delta.storage import Storage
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


@dataclass(frozen=True, kw_only=True)
class State:
    shards: Mapping[int, ShardState] = field(default_factory=dict)
    journals: Mapping[str, list[Segment]] = field(default_factory=dict)
    totals: Mapping[str, Mapping[str, int]] = field(default_factory=dict)  # By source.
    misfits: int = 0  # The number that the next rejected row takes.

    def position(self, shard: int, source: str) -> Position:
        return self.shards.get(shard, ShardState()).positions.get(source, ())

    def advanced(self, shards: range, source: str, to: Position, counts: Mapping[str, int]) -> Self:
        moved = dict(self.shards)
        for shard in shards:
            before = moved.get(shard, ShardState())
            moved[shard] = replace(before, positions={**before.positions, source: to})
        totals = Counter(self.totals.get(source, {})) + Counter(counts)
        return replace(self, shards=moved, totals={**self.totals, source: dict(totals)})

    def with_journal(self, name: str, segments: list[Segment]) -> Self:
        return replace(self, journals={**self.journals, name: segments})

    @classmethod
    def read(cls, storage: Storage, number: int | None) -> Self:
        if number is None:
            return cls()
        fields = decode_document(storage, state_path(number), storage.read(state_path(number)))
        shards = {
            int(shard): ShardState(
                epoch=found["epoch"],
                owner=found["owner"],
                positions={source: tuple(at) for source, at in found["positions"].items()},
            )
            for shard, found in fields["shards"].items()
        }
        journals = {
            name: [Segment(**segment) for segment in segments]
            for name, segments in fields["journals"].items()
        }
        return cls(
            shards=shards, journals=journals, totals=fields["totals"], misfits=fields["misfits"]
        )

    def write(self, storage: Storage, after: int | None) -> int:
        """Store the state under a number above `after` that no other writer has, and return it."""
        generation = ((after or 0) >> _RANDOM_BITS) + 1
        content = encode_document(asdict(self))
        while True:
            number = generation << _RANDOM_BITS | secrets.randbits(_RANDOM_BITS)
            if storage.create(state_path(number), content) is not None:
                return number


def state_number(snapshot: Snapshot) -> int | None:
    number: int | None = snapshot.transactions.get(APPLICATION, {}).get("version")
    return number


def state_path(number: int) -> str:
    return f"{STATE_ROOT}/state/{number:020}.json"
