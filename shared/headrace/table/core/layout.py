"""Which bucket each row belongs to. Its file's name says so, which no other program rewrites.

A file that several buckets share is named for the first, and has their ranges of rows in a tag. If
that is lost, all its rows count as the first bucket's, which makes no key harder to find.
"""

import re
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from pyroaring import BitMap

from headrace.delta.actions import DataFile
from headrace.delta.snapshot import Snapshot
from headrace.inputs.values.arrays import Integers

_NAME = re.compile(r"(?:^|/)shard(\d+)-bucket(\d+)-([0-9a-f]{32})\.parquet$")
_RANGES_TAG = "headrace.buckets"
_RANGES = re.compile(r"\d{1,9}:\d{1,10}(,\d{1,9}:\d{1,10})+", re.ASCII)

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


# Other programs' files are in no bucket, and nor are those from before a reshard. For compaction,
# they count as this shard's.
FOREIGN = -1
# For compaction, the files that buckets share count as the bucket of this number.
SHARED = -1


@dataclass(frozen=True)
class BucketRanges:
    """The buckets whose rows a file holds, one after another, with the number of rows of each."""

    shard_partition: ShardPartition
    numbers: tuple[int, ...]
    counts: tuple[int, ...]

    @classmethod
    def of(cls, bucket: BucketId, rows: int) -> Self:
        return cls(bucket.shard_partition, (bucket.number,), (rows,))

    @cached_property
    def starts(self) -> list[int]:
        """The first row of each bucket, and then the number of rows."""
        return [0, *accumulate(self.counts)]

    def numbers_at(self, rows: Integers) -> Integers:
        """Return the bucket of each of these rows."""
        return np.array(self.numbers, np.int32).take(
            np.searchsorted(self.starts[1:-1], rows, "right")
        )

    def rows_of(self, numbers: Collection[int]) -> BitMap:
        rows = BitMap()
        for number, span in zip(self.numbers, pairwise(self.starts), strict=True):
            if number in numbers:
                rows.add_range(*span)
        return rows

    def with_counts(self, counts: Sequence[int]) -> Self:
        """Leave out the buckets that then have no row."""
        kept = [position for position, rows in enumerate(counts) if rows > 0]
        numbers = tuple(self.numbers[position] for position in kept)
        return replace(self, numbers=numbers, counts=tuple(counts[position] for position in kept))

    def noted_in(self, file: DataFile) -> DataFile:
        """Tag a file that holds these rows, or only the first of them."""
        if len(self.numbers) == 1:
            return file
        rows = file.rows or 0
        own = self.with_counts([min(stop, rows) - start for start, stop in pairwise(self.starts)])
        tag = ",".join(map("{}:{}".format, own.numbers, own.counts))
        return replace(file, tags={**(file.tags or {}), _RANGES_TAG: tag})


class BucketPart(NamedTuple):
    """What one file holds of a bucket."""

    number: int
    live_rows: int
    masked_rows: int


def has_bucket_name(path: str) -> bool:
    return _NAME.search(path) is not None


def sharding_and_shard(path: str, marks: Sequence[str]) -> tuple[int, int | None]:
    """Return the sharding that a file is named for, by its place in `marks`, and its shard there.

    Another program's file has no shard, and counts as the first sharding's.
    """
    if name := _NAME.search(path):
        for number in reversed(range(len(marks))):
            if name[3].startswith(marks[number]):
                return number, int(name[1])
    return 0, None


def partition_of(values: Mapping[str, str | None]) -> Partition:
    return tuple((name, values[name] or None) for name in sorted(values))


class Layout:
    """The files of each bucket, kept in step with a snapshot.

    A name counts only if its id begins with the table's `mark`. A table that is adopted may hold
    files that another Headrace table named, by another key or number of shards. A reshard changes
    the mark for the same reason.
    """

    def __init__(self, snapshot: Snapshot, mark: str, mask: Callable[[DataFile], BitMap]) -> None:
        self._snapshot, self.mark, self._mask = snapshot, mark, mask
        self._ranges: dict[str, BucketRanges] = {}
        self._changed = snapshot.watch()
        self._bucket_of: dict[str, BucketId] = {}
        self._unsettled: set[BucketId] = set()
        self._files: dict[ShardPartition, dict[int, dict[str, DataFile]]] = {}

    def file_name(self, buckets: BucketRanges | None) -> str:
        """Name a new file of some buckets, or one that holds another program's rows."""
        owner = "part"
        if buckets is not None:
            owner = f"shard{buckets.shard_partition.shard}-bucket{buckets.numbers[0]}"
        return f"{owner}-{self.mark}{uuid.uuid4().hex[len(self.mark) :]}.parquet"

    def shard_of(self, path: str) -> int | None:
        """Return None for a file that may hold keys of any shard."""
        shard, _ = self._named_in(path)
        return None if shard == FOREIGN else shard

    def buckets(self) -> list[BucketId]:
        """Return the buckets that have files, `FOREIGN` and `SHARED` ones too, in order."""
        self._follow()
        ordered = sorted(
            self._files, key=lambda each: ([text or "" for _, text in each.partition], each.shard)
        )
        return [BucketId(each, number) for each in ordered for number in sorted(self._files[each])]

    def files_of(self, bucket: BucketId) -> list[DataFile]:
        """Return the files that hold only rows of this bucket."""
        self._follow()
        return list(self._files.get(bucket.shard_partition, {}).get(bucket.number, {}).values())

    def unsettled(self) -> frozenset[BucketId]:
        """Return the buckets that have changed since they were last settled."""
        self._follow()
        return frozenset(self._unsettled)

    def settle(self, buckets: Iterable[BucketId]) -> None:
        """Note that these buckets need no compaction as they are."""
        self._unsettled.difference_update(buckets)

    def ranges_of(self, file: DataFile) -> BucketRanges:
        """Return the buckets of a live file. Another program's is of the shard `FOREIGN`."""
        self._follow()
        return self._ranges[file.path]

    def bucket_of(self, file: DataFile) -> BucketId:
        self._follow()
        return self._bucket_of[file.path]

    def ranges_for_copy(self, file: DataFile) -> BucketRanges | None:
        """Return what a copy of a file is staged with."""
        ranges = self.ranges_of(file)
        return None if ranges.shard_partition.shard == FOREIGN else ranges

    def parts(self, shard_partition: ShardPartition) -> Iterator[BucketPart]:
        """Yield what each file holds of each bucket. It reads the vectors of shared files."""
        self._follow()
        for number, files in self._files.get(shard_partition, {}).items():
            for file in files.values():
                if number == SHARED:
                    yield from self.parts_of(file)
                else:
                    yield BucketPart(number, file.live_rows, file.masked_rows)

    def parts_of(self, file: DataFile) -> Iterator[BucketPart]:
        ranges, mask = self.ranges_of(file), self._mask(file)
        for number, (start, stop) in zip(ranges.numbers, pairwise(ranges.starts), strict=True):
            masked = mask.range_cardinality(start, stop)
            yield BucketPart(number, stop - start - masked, masked)

    def count_rows(self, shard_partition: ShardPartition) -> dict[int, int]:
        """Return the exact fill of each bucket that has files."""
        counts: dict[int, int] = {}
        for number, rows, _ in self.parts(shard_partition):
            counts[number] = counts.get(number, 0) + rows
        return counts

    def _follow(self) -> None:
        while self._changed:
            path = self._changed.pop()
            file = self._snapshot.files.get(path)
            if file is None:
                self._forget(path)
                continue
            if path not in self._bucket_of:
                self._ranges[path] = ranges = self._read_ranges(file)
                number = SHARED if len(ranges.numbers) > 1 else ranges.numbers[0]
                self._bucket_of[path] = BucketId(ranges.shard_partition, number)
            self._unsettled.add(self._bucket_of[path])
            shard_partition, number = self._bucket_of[path]
            self._files.setdefault(shard_partition, {}).setdefault(number, {})[path] = file

    def _read_ranges(self, file: DataFile) -> BucketRanges:
        shard, number = self._named_in(file.path)
        shard_partition = ShardPartition(shard, partition_of(file.partition_values))
        tag = (file.tags or {}).get(_RANGES_TAG) or ""
        if shard != FOREIGN and _RANGES.fullmatch(tag):
            values = tuple(map(int, tag.replace(":", ",").split(",")))
            if sum(values[1::2]) == file.rows:
                return BucketRanges(shard_partition, values[::2], values[1::2])
        return BucketRanges(shard_partition, (number,), (file.rows or 0,))

    def _named_in(self, path: str) -> tuple[int, int]:
        name = _NAME.search(path)
        is_ours = name is not None and name[3].startswith(self.mark)
        return (int(name[1]), int(name[2])) if name and is_ours else (FOREIGN, 0)

    def _forget(self, path: str) -> None:
        if bucket := self._bucket_of.pop(path, None):
            del self._ranges[path]
            self._unsettled.add(bucket)
            buckets = self._files[bucket.shard_partition]
            del buckets[bucket.number][path]
            if not buckets[bucket.number]:
                del buckets[bucket.number]
            if not buckets:
                del self._files[bucket.shard_partition]
