"""Which bucket each data file belongs to. Its name says so, which no other program rewrites."""

import re
import uuid
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from headrace.delta.actions import DataFile
from headrace.delta.snapshot import Snapshot

_NAME = re.compile(r"(?:^|/)shard(\d+)-bucket(\d+)-([0-9a-f]{32})\.parquet$")

# Each partition column with its value, as the log spells it.
Partition = tuple[tuple[str, str | None], ...]


class ShardPartition(NamedTuple):
    """One shard's part of one partition. Each has its own buckets."""

    shard: int
    partition: Partition

    @classmethod
    def from_json(cls, shard: int, partition: Any) -> "ShardPartition":
        return cls(shard, partition_of(dict(partition)))

    def __str__(self) -> str:
        return " ".join(
            [f"shard {self.shard}", *(f"{name}={text}" for name, text in self.partition)]
        )


class BucketId(NamedTuple):
    """A bucket, by its number in its shard partition."""

    shard_partition: ShardPartition
    number: int


# Other programs' files are in no bucket. For compaction, they count as this shard's.
FOREIGN = -1


def has_bucket_name(path: str) -> bool:
    return _NAME.search(path) is not None


def partition_of(values: Mapping[str, str | None]) -> Partition:
    return tuple((name, values[name] or None) for name in sorted(values))


class Layout:
    """The files of each bucket, kept in step with a snapshot.

    A name counts only if its id begins with the table's `mark`. A table that is adopted may hold
    files that another Headrace table named, by another key or number of shards.
    """

    def __init__(self, snapshot: Snapshot, mark: str) -> None:
        self._snapshot, self.mark = snapshot, mark
        self._changed = snapshot.watch()
        self._bucket_of: dict[str, BucketId] = {}
        self._unsettled: set[BucketId] = set()
        self._files: dict[ShardPartition, dict[int, dict[str, DataFile]]] = {}

    def file_name(self, bucket: BucketId | None) -> str:
        """Name a new file of a bucket, or one that holds another program's rows."""
        owner = f"shard{bucket.shard_partition.shard}-bucket{bucket.number}" if bucket else "part"
        return f"{owner}-{self.mark}{uuid.uuid4().hex[len(self.mark) :]}.parquet"

    def shard_of(self, path: str) -> int | None:
        """Return None for a file that may hold keys of any shard."""
        shard, _ = self._named_in(path)
        return None if shard == FOREIGN else shard

    def buckets(self, *, with_foreign: bool = False) -> list[BucketId]:
        """Return the buckets that have files, by partition, shard and number."""
        self._follow()
        ordered = sorted(
            self._files, key=lambda each: ([text or "" for _, text in each.partition], each.shard)
        )
        return [
            BucketId(each, number)
            for each in ordered
            if with_foreign or each.shard != FOREIGN
            for number in sorted(self._files[each])
        ]

    def files_of(self, bucket: BucketId) -> list[DataFile]:
        self._follow()
        return list(self._files.get(bucket.shard_partition, {}).get(bucket.number, {}).values())

    def unsettled(self) -> frozenset[BucketId]:
        """Return the buckets that have changed since they were last settled."""
        self._follow()
        return frozenset(self._unsettled)

    def settle(self, buckets: Iterable[BucketId]) -> None:
        """Note that these buckets need no compaction as they are."""
        self._unsettled.difference_update(buckets)

    def bucket_of(self, path: str) -> BucketId | None:
        self._follow()
        bucket = self._bucket_of.get(path)
        return None if bucket is None or bucket.shard_partition.shard == FOREIGN else bucket

    def count_rows(self, shard_partition: ShardPartition) -> dict[int, int]:
        """Return the exact fill of each bucket that has files."""
        self._follow()
        return {
            number: sum(file.live_rows for file in files.values())
            for number, files in self._files.get(shard_partition, {}).items()
        }

    def _follow(self) -> None:
        while self._changed:
            path = self._changed.pop()
            file = self._snapshot.files.get(path)
            if file is None:
                self._forget(path)
                continue
            if path not in self._bucket_of:
                shard, number = self._named_in(path)
                self._bucket_of[path] = BucketId(
                    ShardPartition(shard, partition_of(file.partition_values)), number
                )
            self._unsettled.add(self._bucket_of[path])
            shard_partition, number = self._bucket_of[path]
            self._files.setdefault(shard_partition, {}).setdefault(number, {})[path] = file

    def _named_in(self, path: str) -> tuple[int, int]:
        name = _NAME.search(path)
        is_ours = name is not None and name[3].startswith(self.mark)
        return (int(name[1]), int(name[2])) if name and is_ours else (FOREIGN, 0)

    def _forget(self, path: str) -> None:
        if bucket := self._bucket_of.pop(path, None):
            self._unsettled.add(bucket)
            buckets = self._files[bucket.shard_partition]
            del buckets[bucket.number][path]
            if not buckets[bucket.number]:
                del buckets[bucket.number]
            if not buckets:
                del self._files[bucket.shard_partition]
