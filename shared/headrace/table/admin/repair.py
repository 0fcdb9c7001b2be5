"""Finding the duplicate and null keys that other programs have written, and taking them out."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from headrace.delta.actions import DataFile
from headrace.delta.data.parquet import read_data_file, read_rows
from headrace.delta.row_tracking import schema_for_copies
from headrace.delta.vectors import to_bitmap, unmasked
from headrace.inputs.batch import Reject
from headrace.inputs.values.arrays import Integers, Mask, groups_of, one_chunk
from headrace.inputs.values.json_values import to_json, to_records
from headrace.parallel import map_in_threads
from headrace.table.core.identity import identity_columns, row_hashes
from headrace.table.core.journal import REJECTS
from headrace.table.core.keys.hashing import Hashes
from headrace.table.core.transaction import Transaction, transact
from headrace.table.core.view import TableView
from headrace.table.journals import rejects
from headrace.table.merge.ordering import ranks
from headrace.table.write.staged_files import StagedFiles


@dataclass(frozen=True, kw_only=True)
class RepairResult:
    """The rows that were taken out. The table keeps them as rejects."""

    duplicate_rows: int = 0
    null_key_rows: int = 0


@dataclass(frozen=True)
class Faults:
    """The rows whose key is null, or is also another row's."""

    files: list[DataFile]
    file: Integers
    row: Integers
    key: Integers  # A number for each key that is doubled, and -1 for none.

    @property
    def counts(self) -> RepairResult:
        doubled = self.key[self.key >= 0]
        return RepairResult(
            duplicate_rows=len(doubled) - len(np.unique(doubled)),
            null_key_rows=len(self.key) - len(doubled),
        )

    def read(self, view: TableView, schema: pa.Schema) -> pa.Table:
        parts = (
            read_rows(view.storage, self.files[number], schema, self.row[members])
            for number, members in groups_of(self.file)
        )
        return pa.concat_tables(parts)


def find_faults(view: TableView) -> Faults:
    """Read every key. The faults are in the order in which their files were written."""
    files = sorted(view.snapshot.files.values(), key=lambda file: file.modified_ms)
    schema = view.columns(identity_columns(view.definition))

    def read_keys(file: DataFile) -> tuple[Integers, Mask, Hashes]:
        keys = read_data_file(view.storage, file, schema)
        live = unmasked(view.mask(file), len(keys))
        has_key, hashes = row_hashes(view.definition, keys.filter(live))
        return np.flatnonzero(live).astype(np.uint32), has_key, hashes

    found = map_in_threads(read_keys, files)
    has_key = np.concatenate([np.zeros(0, np.bool_), *(mask for _, mask, _ in found)])
    ordered, order = Hashes.concatenate([hashes for *_, hashes in found]).sort()
    firsts = ordered.firsts()
    doubled = np.flatnonzero(~(firsts & np.roll(firsts, -1)))
    key = np.where(has_key, -2, -1)
    key[np.flatnonzero(has_key)[order[doubled]]] = np.cumsum(firsts[doubled])
    faulty = np.flatnonzero(key > -2)
    file = np.cumsum([len(rows) for rows, *_ in found]).searchsorted(faulty, "right")
    row = np.concatenate([np.zeros(0, np.uint32), *(rows for rows, *_ in found)])
    return Faults(files, file, row[faulty], key[faulty])


def repair(view: TableView) -> RepairResult:
    """Keep each key's row with the highest sequence, or else the one in the newest file."""

    def attempt(transaction: Transaction) -> RepairResult:
        view.check_writable()
        if view.version is None or not len((faults := find_faults(view)).key):
            return RepairResult()
        copies = faults.read(view, schema_for_copies(view.snapshot))
        rows = copies.select(range(len(view.snapshot.schema)))
        kept = _winners(view, faults, rows)
        replaced = [
            (faults.files[n], to_bitmap(faults.row[own])) for n, own in groups_of(faults.file)
        ]
        written = StagedFiles(transaction).stage([], replaced)
        # The winners are written again, or the change feed would show their keys as only deleted.
        for number, members in groups_of(faults.file[kept]):
            partition = faults.files[number].partition_values
            written.actions.append(
                transaction.stage_rows(None, copies.take(kept[members]), partition).add()
            )
        lost = np.delete(np.arange(len(rows)), kept)
        records = rejects.reject_records(list(_as_rejects(faults, rows, lost)), {}, view.stamp_ms())
        state = transaction.with_records(view.state, REJECTS, records)
        transaction.commit("DELETE", written.actions, state=state)
        return faults.counts

    return transact(view, attempt)


def _winners(view: TableView, faults: Faults, rows: pa.Table) -> Integers:
    names = view.columns(view.definition.sequence).names
    rank = ranks(view.definition, names, [one_chunk(rows[n]) for n in names], faults.key + 1)
    order = np.argsort(rank, kind="stable")
    key = faults.key[order]
    winners: Integers = np.sort(order[(key >= 0) & (np.diff(key, append=-2) != 0)])
    return winners


def _as_rejects(faults: Faults, rows: pa.Table, lost: Integers) -> Iterator[Reject]:
    for at, record in zip(lost.tolist(), to_records(rows.take(lost)), strict=True):
        cause = "its key is null" if faults.key[at] < 0 else "another row has its key"
        origin, line = faults.files[faults.file[at]].path, int(faults.row[at]) + 1
        yield Reject(origin, line, f"A repair took it out, because {cause}.", to_json(record))
