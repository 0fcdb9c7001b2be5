"""Choosing a bucket for each row: an update stays where it is, and a new key takes what is open."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from headrace.delta.actions import DataFile
from headrace.delta.partitions import value_to_text
from headrace.inputs.values.arrays import Integers, groups_of, one_chunk
from headrace.options import Options
from headrace.table.buckets.fill import Counts
from headrace.table.buckets.fill_counts import FillCounts
from headrace.table.core.layout import ShardPartition, partition_of
from headrace.table.core.view import TableView


@dataclass(frozen=True)
class Assignment:
    """The bucket that each row of a write goes to, and what that adds to the fills."""

    shard_partitions: list[ShardPartition]
    code: Integers  # For each row, a number in `shard_partitions`.
    number: Integers  # For each row, its bucket's number there.
    added: dict[ShardPartition, dict[int, int]]  # The keys that are new to each bucket.
    nearly_full: set[ShardPartition]  # Where a new key asks for a refresh.

    def rows_by_bucket(self) -> dict[ShardPartition, dict[int, Integers]]:
        label = self.number
        if len(self.shard_partitions) > 1:
            label = _densify(self.code * (int(label.max()) + 1) + label)
        rows: dict[ShardPartition, dict[int, Integers]] = {}
        for _, members in groups_of(label):
            shard_partition = self.shard_partitions[self.code[members[0]]]
            rows.setdefault(shard_partition, {})[int(self.number[members[0]])] = members
        return rows


def assign_buckets(
    view: TableView,
    fill_counts: FillCounts,
    partition_columns: pa.Table,
    shard: Integers,
    old_files: Sequence[DataFile],
    old_file: Integers,
    old_row: Integers,
) -> Assignment:
    """For each row, `old_file` and `old_row` say where its key is now. A new key's file is -1."""
    shard_partitions, new_code = _group_by_shard_partition(partition_columns, shard)
    codes = {found: code for code, found in enumerate(shard_partitions)}

    # The extra item at the end of both is what -1 selects.
    old_code, old_number = np.full((2, len(old_files) + 1), -1, np.int32)
    shared = {}
    for position, ranges in enumerate(map(view.layout.ranges_of, old_files)):
        old_code[position] = codes.get(ranges.shard_partition, -1)
        if len(ranges.numbers) == 1:
            old_number[position] = ranges.numbers[0]
        else:
            shared[position] = ranges
    number = old_number[old_file]
    if shared:
        rows = np.flatnonzero((number < 0) & (old_file >= 0))
        for position, members in groups_of(old_file[rows]):
            number[rows[members]] = shared[position].numbers_at(old_row[rows[members]])
    arriving = np.flatnonzero(old_code[old_file] != new_code)

    newcomers = {
        shard_partitions[code]: arriving[rows] for code, rows in groups_of(new_code[arriving])
    }
    fills = fill_counts.load(newcomers)
    added = {}
    for found, rows in newcomers.items():
        added[found] = share_out(len(rows), fills[found], view.options)
        number[rows] = np.repeat(list(added[found]), list(added[found].values()))
    nearly_full = {
        found for found in added if _is_nearly_full(added[found], fills[found], view.options)
    }
    return Assignment(shard_partitions, new_code, number, added, nearly_full)


def _is_nearly_full(shares: Counts, fills: Counts, options: Options) -> bool:
    """Say whether a new key found its bucket within the threshold, or found them all full."""
    mark = options.target_row_num - options.empty_bucket_threshold
    return options.empty_bucket_threshold >= 0 and any(
        fills.get(bucket, 0) + keys > mark or (bucket > 0 and bucket not in fills)
        for bucket, keys in shares.items()
    )


def share_out(keys: int, fills: Counts, options: Options) -> dict[int, int]:
    """Fill the open buckets in order, then new ones, and at the cap the emptiest."""
    shares: dict[int, int] = {}
    number = 0
    while keys and (options.max_buckets is None or number < options.max_buckets):
        if share := min(keys, max(0, options.target_row_num - fills.get(number, 0))):
            shares[number] = share
            keys -= share
        number += 1
    if keys:
        levels = [fills.get(bucket, 0) + shares.get(bucket, 0) for bucket in range(number)]
        for bucket, extra in enumerate(_level_up(levels, keys)):
            if extra:
                shares[bucket] = shares.get(bucket, 0) + extra
    return shares


def _level_up(levels: Sequence[int], keys: int) -> list[int]:
    """Return what each bucket gets if every key in turn goes to the emptiest."""

    def needed(height: int) -> int:
        return sum(max(0, height - level) for level in levels)

    height = bisect_right(range(max(levels) + keys + 1), keys, key=needed) - 1
    extras = [max(0, height - level) for level in levels]
    lowest = [bucket for bucket, level in enumerate(levels) if level <= height]
    for bucket in lowest[: keys - sum(extras)]:
        extras[bucket] += 1
    return extras


def _group_by_shard_partition(
    columns: pa.Table, shard: Integers
) -> tuple[list[ShardPartition], Integers]:
    """Return the rows' distinct shard partitions, and each row's code: its number among them."""
    code = shard
    for column in columns.columns:
        if not pa.types.is_null(column.type):
            encoded = one_chunk(column).dictionary_encode(null_encoding="encode")
            code = _densify(code * len(encoded.dictionary) + encoded.indices.to_numpy())
    code = _densify(code)
    examples = np.zeros(code.max(initial=-1) + 1, np.int64)
    examples[code] = np.arange(len(code))
    values = columns.take(examples).to_pylist() if columns.num_columns else [{}] * len(examples)
    shard_partitions = [
        ShardPartition(
            int(number), partition_of({name: value_to_text(v) for name, v in example.items()})
        )
        for number, example in zip(shard[examples], values, strict=True)
    ]
    return shard_partitions, code


def _densify(code: Integers) -> Integers:
    """Renumber codes from 0, without gaps."""
    if not code.any():
        return code
    return np.asarray(pa.array(code).dictionary_encode().indices, np.int64)
