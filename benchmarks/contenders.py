"""Headrace and its peers behind one interface. Each `write` includes the maintenance it makes due.

Each peer comes in every setting worth trying. The first was the quickest over 20 large batches.
"""

from functools import partial
from math import inf
from pathlib import Path

import duckdb
import duckdb_extension_ducklake
import lance
import polars as pl
from deltalake import DeltaTable, write_deltalake

import headrace
from headrace.storage.storage import Storage
from headrace.table.core.view import TableView
from headrace.table.index.index_folder import default_cache_dir
from headrace.table.maintenance.upkeep import Upkeep
from orders import KEY, merge

# A peer compacts after so many batches, and rewrites a file at the share at which Headrace does.
MAINTAINED_BATCHES, DELETED_SHARE = 10, 0.5


class Append:
    """The floor: it keeps no key, and calls no fsync."""

    def __init__(self, folder, orders):
        self.folder = folder
        write_deltalake(folder, orders)
        self._table = DeltaTable(folder)

    def write(self, batch):
        write_deltalake(self._table, batch, mode="append")

    def read(self, columns=None):
        return pl.read_delta(str(self.folder), columns=columns)


class Merge(Append):
    """Each batch rewrites the files that it hits, so its table never wears."""

    def __init__(self, folder, orders, **settings):
        super().__init__(folder, orders)
        self._settings = settings

    def write(self, batch):
        merge(self._table, batch, **self._settings)


class Headrace(Append):
    def __init__(self, folder, orders, **definition):
        self.folder = folder
        self.table = headrace.Table.create(folder, key=KEY, **definition)
        self.table.upsert(orders)

    def write(self, batch):
        self.table.upsert(batch)

    def finish(self):
        (view := TableView.open(Storage(self.folder))).catch_up()
        Upkeep(view, lambda: [default_cache_dir()]).run_after_write(inf)


class DuckLake:
    MERGE = f"""MERGE INTO lake.orders USING batch USING ({KEY})
        WHEN MATCHED THEN UPDATE WHEN NOT MATCHED THEN INSERT"""
    REPLACE = f"""BEGIN; DELETE FROM lake.orders WHERE {KEY} IN (SELECT {KEY} FROM batch);
        INSERT INTO lake.orders FROM batch; COMMIT"""

    def __init__(self, folder, orders, statement, vectors=False):
        self.folder, self._statement, self._batches = folder, statement, 0
        folder.mkdir()
        offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
        self._duckdb = duckdb.connect(config=offline)
        self._duckdb.execute("SET enable_progress_bar = false")
        package = Path(duckdb_extension_ducklake.__file__).parent
        self._duckdb.load_extension(str(next(package.rglob("ducklake.duckdb_extension"))))
        catalog = str(folder / "catalog").replace("'", "''")
        self._duckdb.execute(
            f"ATTACH 'ducklake:{catalog}' AS lake (WRITE_DELETION_VECTORS {vectors})"
        )
        self._duckdb.register("batch", orders).execute("CREATE TABLE lake.orders AS FROM batch")

    def write(self, batch):
        self._duckdb.register("batch", batch).execute(self._statement)
        self._batches += 1
        if self._batches % MAINTAINED_BATCHES == 0:
            self._duckdb.execute(
                f"CALL ducklake_rewrite_data_files('lake', delete_threshold => {DELETED_SHARE});"
                "CALL ducklake_merge_adjacent_files('lake')"
            )

    def read(self, columns=None):
        return self._duckdb.execute(f"SELECT {','.join(columns or '*')} FROM lake.orders").pl()


class Lance:
    def __init__(self, folder, orders, is_indexed):
        self.folder, self._is_indexed, self._batches = folder, is_indexed, 0
        self._dataset = lance.write_dataset(orders, folder)
        if is_indexed:
            self._dataset.create_scalar_index(KEY, "BTREE")

    def write(self, batch):
        merger = self._dataset.merge_insert(KEY)
        merger.when_matched_update_all().when_not_matched_insert_all().execute(batch)
        self._batches += 1
        if self._batches % MAINTAINED_BATCHES == 0:
            self._dataset.optimize.compact_files(materialize_deletions_threshold=DELETED_SHARE)
            if self._is_indexed:
                self._dataset.optimize.optimize_indices()

    def read(self, columns=None):
        return pl.from_arrow(lance.dataset(self.folder).to_table(columns))


PEERS = {
    "DuckLake": {
        "DELETE and INSERT, vectors": partial(DuckLake, statement=DuckLake.REPLACE, vectors=True),
        "MERGE": partial(DuckLake, statement=DuckLake.MERGE),
        "MERGE, vectors": partial(DuckLake, statement=DuckLake.MERGE, vectors=True),
        "DELETE and INSERT": partial(DuckLake, statement=DuckLake.REPLACE),
    },
    "Lance": {
        "no index": partial(Lance, is_indexed=False),
        "B-tree": partial(Lance, is_indexed=True),
    },
    "deltalake MERGE": {"streamed": Merge, "with pruning": partial(Merge, streamed_exec=False)},
}
