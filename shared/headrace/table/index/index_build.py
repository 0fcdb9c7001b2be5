"""Making index entries from the key columns of data files."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from pyroaring import BitMap

from headrace.delta.actions import DataFile
from headrace.delta.data.parquet import read_data_file
from headrace.delta.vectors import unmasked
from headrace.errors import DuplicateKeys
from headrace.failpoints import Failpoint
from headrace.inputs.values.arrays import are_complete, one_chunk
from headrace.parallel import map_in_threads
from headrace.table.core.identity import identity_columns, row_hashes
from headrace.table.core.view import TableView
from headrace.table.index.index_run import Covered, Entries, SortedEntries
from headrace.table.index.scope import Scope, is_foreign

# Passes a data file, before its keys are read to index them.
BEFORE_INDEXING = Failpoint("before a file is indexed")


def file_entries(view: TableView, rows: pa.Table, left_out: BitMap, number: int = 0) -> Entries:
    """Return the entries of a file's rows, unsorted."""
    definition = view.definition
    schema, key_count = _indexed_columns(view), len(definition.key)
    rows = rows.select(schema.names).cast(schema)
    # Another program's row without a key can match no write.
    kept = unmasked(left_out, len(rows)) & are_complete(rows.columns[:key_count])
    rows = rows if kept.all() else rows.filter(kept)
    return Entries(
        row_hashes(definition, rows)[1],
        np.full(len(rows), number, np.uint32),
        np.flatnonzero(kept).astype(np.uint32),
        [one_chunk(column) for column in rows.columns[len(identity_columns(definition)) :]],
    )


def read_entries(
    view: TableView, scope: Scope, wanted: Sequence[tuple[DataFile, BitMap]]
) -> SortedEntries:
    """Read a shard's keys among these rows of these files."""
    shards, schema = view.definition.shardings[scope.sharding].shards, _indexed_columns(view)

    def read(number: int) -> Entries:
        file, positions = wanted[number]
        BEFORE_INDEXING(file)
        rows = read_data_file(view.storage, file, schema)
        entries = file_entries(view, rows, positions.flip(0, len(rows)), number)
        if is_foreign(view, file.path):
            return entries.where(entries.keys.shards(shards) == scope.shard)
        return entries

    entries = Entries.concatenate(map_in_threads(read, range(len(wanted)))).sorted()
    if not entries.keys.firsts().all():
        raise duplicate_keys(view)
    covered = [Covered(file.path, positions) for file, positions in wanted]
    return SortedEntries(entries, covered, view.snapshot.version)


def _indexed_columns(view: TableView) -> pa.Schema:
    return view.columns([*identity_columns(view.definition), *view.definition.sequence])


def duplicate_keys(view: TableView) -> DuplicateKeys:
    return DuplicateKeys(
        f"Table {view.storage.location} has two rows for one key, written by another program; "
        "keep one with 'headrace repair TABLE' or Table.repair, then write again."
    )
