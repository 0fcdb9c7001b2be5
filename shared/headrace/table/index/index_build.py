"""Making runs: from the key columns of data files, and from other runs."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyroaring import BitMap

from headrace.delta.actions import DataFile
from headrace.delta.parquet import count_rows, read_data_file
from headrace.delta.vectors import unmasked
from headrace.errors import DuplicateKeys
from headrace.failpoints import Failpoint
from headrace.inputs.values.arrays import Integers, one_chunk, to_mask
from headrace.parallel import map_in_threads
from headrace.table.core.keys import hash_keys
from headrace.table.core.view import TableView
from headrace.table.index.index_folder import IndexFolder, has_shard, table_folder
from headrace.table.index.index_run import Covered, Entries, Run

# Passes a data file, before its keys are read to index them.
BEFORE_INDEXING = Failpoint("before a file is indexed")

# Work on this many entries at a time, whatever the table's size.
STEP_ENTRIES = 1 << 19
# A smaller run stays in memory: a restart reads its files again in milliseconds.
UNSTORED_ENTRIES_MAX = 100_000


def file_entries(view: TableView, rows: pa.Table, mask: BitMap, number: int = 0) -> Entries:
    """Return the entries of a file's unmasked rows, unsorted."""
    definition = view.definition
    schema = view.columns([*definition.key, *definition.sequence])
    rows, key_count = rows.select(schema.names).cast(schema), len(definition.key)
    kept = unmasked(mask, len(rows))
    for column in rows.columns[:key_count]:
        if column.null_count:  # Another program's row without a key can match no write.
            kept &= to_mask(pc.is_valid(column))
    rows = rows if kept.all() else rows.filter(kept)
    return Entries(
        hash_keys(rows.select(range(key_count)), definition.hash_types),
        np.full(len(rows), number, np.uint32),
        np.flatnonzero(kept).astype(np.uint32),
        [one_chunk(column) for column in rows.columns[key_count:]],
    )


def offer_run(
    view: TableView, cache_dirs: Sequence[Path], shard: int, file: DataFile, rows: pa.Table
) -> None:
    """Index a large file that is about to be committed, so that the writer need not stop to."""
    for cache_dir in cache_dirs if len(rows) > UNSTORED_ENTRIES_MAX else ():
        if has_shard(cache_dir, view, shard):
            entries = [file_entries(view, rows, BitMap()).sorted()]
            covered = [Covered(file.path, len(rows), BitMap())]
            folder = IndexFolder(table_folder(cache_dir, view), shard)
            folder.store(covered, entries.copy, view.snapshot.version)


def read_run(view: TableView, shard: int, files: Sequence[DataFile]) -> Run:
    definition = view.definition
    schema = view.columns([*definition.key, *definition.sequence])
    masks = [view.mask(file) for file in files]

    def read_entries(number: int) -> Entries:
        BEFORE_INDEXING(files[number])
        rows = read_data_file(view.storage, files[number], schema)
        entries = file_entries(view, rows, masks[number], number)
        if view.layout.shard_of(files[number].path) is None:
            return entries.where(entries.keys.shards(definition.shards) == shard)
        return entries

    parts = map_in_threads(read_entries, range(len(files)))
    covered = [
        Covered(file.path, len(part), mask)
        for file, part, mask in zip(files, parts, masks, strict=True)
    ]
    entries = _sorted_and_distinct(view, parts)
    return Run(covered, [entries] if len(entries) else [], view.snapshot.version)


class RunMerge:
    """Runs as one, without the entries of files that are gone and of rows that are masked."""

    def __init__(self, view: TableView, runs: Sequence[tuple[Run, Sequence[bool]]]) -> None:
        """Each run comes with which of its files it still serves."""
        self._view = view
        self._sources: list[tuple[Run, Integers]] = []
        self.files: list[Covered] = []
        live = []
        for run, serves in runs:
            numbers = np.full(len(run.files), -1)
            for position in np.flatnonzero(serves).tolist():
                covered = run.files[position]
                file = view.snapshot.files[covered.path]
                mask = view.mask(file)
                numbers[position] = len(self.files)
                rows = count_rows(view.storage, file)
                self.files.append(Covered(file.path, min(covered.entries, rows - len(mask)), mask))
                live.append(unmasked(mask, rows))
            self._sources.append((run, numbers))
        self._first_row = np.cumsum([0, *map(len, live)])
        self._is_live = np.concatenate(live)

    def slices(self) -> Iterator[Entries]:
        stored = [entries for run, _ in self._sources for entries in run.slices]
        if not stored:
            return
        first = min(int(entries.keys.high[0]) for entries in stored)
        last = max(int(entries.keys.high[-1]) for entries in stored)
        step = (last - first) // (sum(map(len, stored)) // STEP_ENTRIES + 1) + 1
        for start in range(first, last + 1, step):
            parts = [
                self._live(entries.renumbered(numbers))
                for run, numbers in self._sources
                for entries in run.between(start, min(start + step - 1, last))
            ]
            if any(map(len, parts)):
                yield _sorted_and_distinct(self._view, parts)

    def _live(self, entries: Entries) -> Entries:
        entries = entries.where(entries.file >= 0)
        return entries.where(self._is_live[self._first_row[entries.file] + entries.row])


def duplicate_keys(view: TableView) -> DuplicateKeys:
    return DuplicateKeys(
        f"Table {view.storage.location} has two rows for one key, written by another program; "
        "keep one with 'headrace repair TABLE' or Table.repair, then write again."
    )


def _sorted_and_distinct(view: TableView, parts: Sequence[Entries]) -> Entries:
    entries = Entries.concatenate(parts).sorted()
    if not entries.keys.firsts().all():
        raise duplicate_keys(view)
    return entries
