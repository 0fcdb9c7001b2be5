"""Finding what a table holds for some keys: where their rows are, their cells and their past."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa

from headrace.errors import StorageError
from headrace.inputs.fit.casting import recast
from headrace.inputs.values.arrays import Integers, one_chunk, to_mask
from headrace.table.cache.patch_cache import PatchCache
from headrace.table.cache.purging import purge_cache
from headrace.table.core.definition import select_named
from headrace.table.core.documents import last_erasure
from headrace.table.core.keys.hashing import Hashes, hash_keys
from headrace.table.core.view import TableView
from headrace.table.index.key_index import Found, KeyIndex
from headrace.table.journals import tombstones
from headrace.table.journals.erased import ErasedKeys
from headrace.table.merge.protocol import Absorbed, Past, StoredRows, Wanted

_NO_CELLS = pa.table({})


class Lookup:
    """One writer's key index, tombstones and patch cache."""

    def __init__(self, view: TableView, cache_dir: Path) -> None:
        self.view, self.index = view, KeyIndex(view, cache_dir)
        self._cache = PatchCache(view, cache_dir)
        self._tombstones = tombstones.Tombstones(view, cache_dir)
        self.erased, self._cache_dir = ErasedKeys(view), cache_dir
        self._erasure: int | None = None  # The last that the cache has been cleared of.

    def find(self, keys: Hashes) -> Found:
        """Look up the keys' rows, and the sequences of their rows or their tombstones."""
        if (erasure := last_erasure(self.view.snapshot)) != self._erasure:
            with suppress(StorageError):  # Trouble with a cache must stop no write.
                purge_cache(self.view, self._cache_dir)
                self._erasure = erasure
        found, definition = self.index.find(keys), self.view.definition
        if definition.sequence and not definition.merging.scd2:
            found.sequences.extend(self._tombstones.find(keys, np.flatnonzero(found.file < 0)))
        return found

    def read(
        self, keys: Hashes, found: Found, schema: pa.Schema, wanted: Wanted | None
    ) -> tuple[StoredRows, Found]:
        """Return what a rule wants, and `found` with the ended versions among that."""
        self._cache.drop_unneeded()
        if wanted is None:
            return StoredRows(_NO_CELLS, np.broadcast_to(-1, len(found.file))), found
        if wanted.past is None:
            return self._cells(found, wanted.keys, schema, wanted), found
        found, key = self.index.with_ended_versions(found, keys, wanted.past)
        ended = len(keys) + np.arange(len(key))
        stored = self._cells(found, np.concatenate([wanted.keys, ended]), schema, wanted)
        # The index has matched only half of each hash.
        definition = self.view.definition
        theirs = select_named(stored.rows, definition.key)
        hashes = hash_keys(theirs.take(stored.position[ended]), definition.hash_types)
        is_own = ~hashes.differs_from(keys[key])
        past = Past(ended[is_own], key[is_own], self._absorbed(keys, wanted.past, schema))
        return stored._replace(past=past), found

    def _cells(self, found: Found, rows: Integers, schema: pa.Schema, wanted: Wanted) -> StoredRows:
        groups = found.in_stored_order(rows)
        places = [(file, found.row[own]) for file, own in groups]
        if mapping := self.view.snapshot.mapping:  # A column may have been replaced by its like.
            schema = mapping.identified(schema)
        pieces = self._cache.read(schema, wanted.columns, places)
        position = np.full(len(found.file), -1)
        position[np.concatenate([rows[:0], *(own for _, own in groups)])] = np.arange(len(rows))
        nothing = pa.schema(map(schema.field, wanted.columns)).empty_table()
        return StoredRows(pa.concat_tables(pieces or [nothing]), position)

    def _absorbed(self, keys: Hashes, wanted: Integers, schema: pa.Schema) -> Absorbed:
        """The columns may have been added or retyped since a record was stored."""
        found = self._tombstones.find_all(keys, wanted)
        cells = {}
        for name, field in tombstones.absorbed_columns(self.view.definition, schema).items():
            parts = [pa.nulls(0, field.type)]
            for _, records in found:
                old = records[name] if name in records.schema.names else pa.nulls(len(records))
                parts.append(one_chunk(recast(old, field.type)[0]))
            cells[field.name] = pa.concat_arrays(parts)
        deletes = [to_mask(records[tombstones.IS_DELETE]) for _, records in found]
        return Absorbed(
            np.concatenate([wanted[:0], *(key for key, _ in found)]),
            np.concatenate([np.zeros(0, np.bool_), *deletes]),
            cells,
        )
