"""One group's part of some records. Every group reads them all, and keeps its own shards' keys."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from headrace.inputs.batch import Batch, ReplayableRejects
from headrace.inputs.fit.fitting import Changes, Share
from headrace.inputs.fit.subsets import only_rows
from headrace.table.core.definition import Definition
from headrace.table.core.keys import Hashes, hash_keys
from headrace.table.journals.replayable import whole_keys


def only_shards(
    batches: Sequence[Batch],
    changes: Changes,
    hashes: Hashes,
    key_schema: pa.Schema,
    definition: Definition,
    shards: frozenset[int],
) -> tuple[Changes, Hashes]:
    """A reject goes with its key's shard, and one that has no key with shard 0."""
    is_ours = np.zeros(definition.shards, np.bool_)
    is_ours[list(shards)] = True
    kept = is_ours[hashes.shards(definition.shards)]
    kept_before = np.concatenate([[0], np.cumsum(kept)])
    keeps = dict.fromkeys(map(id, changes.rejects), 0 in shards)
    keeps |= {
        id(reject): True for batch in batches if batch.is_ours_alone for reject in batch.unparsed
    }
    misfits = []
    for found in changes.misfits:
        shard = np.zeros(len(found.rejects), np.int64)
        if key_schema:
            is_whole, keys = whole_keys(found.batch, key_schema, definition.roles)
            shard[is_whole] = hash_keys(keys, definition.hash_types).shards(definition.shards)
        keeps.update(zip(map(id, found.rejects), is_ours[shard].tolist(), strict=True))
        if len(rows := np.flatnonzero(is_ours[shard])):
            rejects = [found.rejects[row] for row in rows.tolist()]
            good_before = kept_before[found.good_before[rows]]
            misfits.append(ReplayableRejects(only_rows(found.batch, rows), rejects, good_before))
    counts = np.diff(kept_before[np.cumsum([0, *(share.rows for share in changes.shares)])])
    ours = replace(
        changes,
        rows=changes.rows.filter(kept) if len(kept) else changes.rows,
        deletes=changes.deletes[kept],
        snapshots=None if changes.snapshots is None else changes.snapshots[kept],
        if_stale=None if changes.if_stale is None else changes.if_stale[kept],
        filtered=changes.filtered if 0 in shards else 0,
        given={name: sets[kept] for name, sets in changes.given.items() if not sets[kept].all()},
        rejects=[reject for reject in changes.rejects if keeps[id(reject)]],
        misfits=misfits,
        shares=[
            Share(count, [r for r in share.rejects if keeps[id(r)]], share.nulled_columns)
            for share, count in zip(changes.shares, counts.tolist(), strict=True)
        ],
    )
    return ours, hashes[kept]
