"""Which rows a truncate takes. Most files go whole, by their names and statistics alone."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
from pyroaring import BitMap

from headrace.delta.actions import DataFile
from headrace.delta.column_mapping import physical_name
from headrace.delta.data.parquet import read_data_file
from headrace.delta.vectors import to_bitmap
from headrace.inputs.values.arrays import Integers, Mask
from headrace.table.core.keys.hashing import hashes_of
from headrace.table.core.state import Floor
from headrace.table.core.view import TableView
from headrace.table.write.truncation.floors import compare, compare_floors, stripes_by_floor


@dataclass(frozen=True)
class Reach:
    """What a truncate takes of the table, at its view's version."""

    view: TableView
    floor: Floor  # Its sequence. Without one, it takes every row.
    stripes: frozenset[int]  # Those that have not had a later truncate.
    # Those that have had this one. It takes only the rows that tie with it, which came again too.
    repeats: frozenset[int]

    @classmethod
    def of(cls, view: TableView, floor: Floor, stripes: frozenset[int]) -> Self:
        repeats: frozenset[int] = frozenset()
        for stored, alike in stripes_by_floor(view, stripes).items():
            if floor and stored:
                order = compare_floors(view, floor, stored)
                stripes = stripes.difference(alike if order.is_before[0] else ())
                repeats = repeats.union(alike if order.is_equal[0] else ())
        return cls(view, floor, stripes, repeats)

    @property
    def is_everything(self) -> bool:
        return not self.floor and len(self.stripes) == self.view.definition.stripes

    def files(self) -> list[DataFile]:
        """Return the files that may hold rows of its stripes."""
        files, shard_of = self.view.snapshot.files, self.view.layout.shard_of
        shards = map(self.view.definition.sharding.shard_of, self.stripes)
        ours = {None, *shards} if self.stripes else set()
        return [file for path, file in files.items() if shard_of(path) in ours]

    def takes_whole(self, file: DataFile) -> bool:
        """Say so if that is plain without reading the file."""
        stripes = frozenset(self._stripes_in(file))
        if not (stripes <= self.stripes and stripes.isdisjoint(self.repeats)):
            return False
        return not self.floor or self._is_all_before(file)

    def rows_of(self, file: DataFile) -> BitMap:
        """Read a file's keys or sequences, and return the live rows that are taken."""
        view, definition = self.view, self.view.definition
        stripe, sequences = self.stripes_of_rows(file), None
        if self.floor:
            sequences = read_data_file(view.storage, file, view.columns(definition.sequence))
        return to_bitmap(np.flatnonzero(self.takes(stripe, sequences))) - view.mask(file)

    def takes(self, stripe: Integers, sequences: pa.Table | None) -> Mask:
        """Judge rows by their stripes and, if it has a sequence, by theirs."""
        is_taken: Mask = np.isin(stripe, list(self.stripes))
        if self.floor and sequences is not None:
            # A snapshot's rows have no sequence, and only their arrival says that they are older.
            order = compare(self.view.definition, sequences, self.floor)
            is_older = (order.is_before | order.is_null) & ~np.isin(stripe, list(self.repeats))
            is_taken &= order.is_equal | is_older
        return is_taken

    def stripes_of_rows(self, file: DataFile) -> Integers:
        """Return each row's stripe. Another program's row that has no key counts as stripe 0's."""
        view, definition = self.view, self.view.definition
        if len(stripes := self._stripes_in(file)) == 1:
            return np.full(file.rows or 0, stripes[0])
        keys = read_data_file(view.storage, file, view.columns(definition.key))
        has_key, hashes = hashes_of(keys, definition.hash_types)
        stripe = np.zeros(len(keys), np.int64)
        stripe[has_key] = definition.sharding.stripes_of(hashes)
        return stripe

    def _stripes_in(self, file: DataFile) -> range:
        return self.view.definition.sharding.stripes_in(self.view.layout.shard_of(file.path))

    def _is_all_before(self, file: DataFile) -> bool:
        """Only the statistics of integers are exact."""
        first = self.view.columns(self.view.definition.sequence)[0]
        name = physical_name(first)
        if pa.types.is_integer(first.type):
            with suppress(ValueError, LookupError, TypeError):
                stats = json.loads(file.stats or "")
                if stats["nullCount"][name] == file.rows and not file.vector:
                    return True
                return bool(stats["maxValues"][name] < int(self.floor[0]))
        return False
