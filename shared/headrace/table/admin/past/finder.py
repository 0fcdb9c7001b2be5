"""Finding some keys' rows in data files of any version, which the key index does not know."""

from collections.abc import Sequence

import numpy as np
from pyroaring import BitMap

from headrace.delta.actions import DataFile
from headrace.delta.data.parquet import read_data_file
from headrace.delta.vectors import to_bitmap
from headrace.parallel import map_in_threads
from headrace.table.admin.past.columns import PastColumns
from headrace.table.core.keys.hashing import Hashes, hashes_of
from headrace.table.core.view import TableView


class KeyFinder:
    """A search for some keys, which reads the key columns of each file only once."""

    def __init__(self, view: TableView, keys: Hashes) -> None:
        self._view, (self._keys, _) = view, keys.sort()
        self._found: dict[str, BitMap | None] = {}

    def holders(
        self, files: Sequence[DataFile], columns: PastColumns
    ) -> list[tuple[DataFile, BitMap]]:
        """Return the files that have rows of the keys, with those rows, masked or not."""
        found = zip(files, map_in_threads(lambda f: self.rows_in(f, columns), files), strict=True)
        return [(file, rows) for file, rows in found if rows]

    def present_holders(self) -> list[tuple[DataFile, BitMap]]:
        """As `holders`, for the files of the view's version."""
        snapshot = self._view.snapshot
        return self.holders(list(snapshot.files.values()), PastColumns.of(self._view, snapshot))

    def live_rows(self) -> list[tuple[DataFile, BitMap]]:
        """As `present_holders`, without the rows that are masked."""
        found = self.present_holders()
        return [(file, live) for file, rows in found if (live := rows - self._view.mask(file))]

    def rows_in(self, file: DataFile, columns: PastColumns) -> BitMap | None:
        """Return None for a file that does not have the key's columns."""
        if file.path not in self._found:
            self._found[file.path] = self._search(file, columns)
        return self._found[file.path]

    def _search(self, file: DataFile, columns: PastColumns) -> BitMap | None:
        view = self._view
        key = view.columns(view.definition.key)
        if not columns.has(key.names):
            return None
        stored = read_data_file(view.storage, file, columns.stored(key))
        keys = columns.as_today(stored, key, is_exact=False)
        has_key, hashes = hashes_of(keys, view.definition.hash_types)
        if len(keys) and not len(hashes):
            return None
        return to_bitmap(np.flatnonzero(has_key)[self._keys.find_all(hashes)[0]])
