"""One group's part of some records: those of its stripes' keys."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, compress

import numpy as np
import pyarrow as pa

from headrace.inputs.batch import Batch, ReplayableRejects
from headrace.inputs.fit.fitting import Changes, Share
from headrace.inputs.fit.subsets import only_rows
from headrace.inputs.values.arrays import Integers
from headrace.table.core.definition import Definition
from headrace.table.core.keys.hashing import Hashes, hash_keys
from headrace.table.journals.replayable import whole_keys


def only_stripes(
    batches: Sequence[Batch],
    changes: Changes,
    hashes: Hashes,
    key_schema: pa.Schema,
    definition: Definition,
    stripes: frozenset[int],
) -> tuple[Changes, Hashes]:
    """Keep the records and rejects of some stripes.

    A reject goes with its key's stripe, and one that has no key with stripe 0.
    """
    is_ours = np.isin(np.arange(definition.stripes), list(stripes))
    kept = is_ours[definition.sharding.stripes_of(hashes)]
    kept_before = np.concatenate([[0], np.cumsum(kept)])
    reject_counts = [len(share.rejects) for share in changes.shares]
    keeps = np.repeat([0 in stripes or batch.is_ours_alone for batch in batches], reject_counts)
    keeps = keeps.astype(np.bool_)
    for found in changes.replayable:
        keeps[found.positions] = is_ours[stripes_of(found.batch, key_schema, definition)]
    moved_to = np.cumsum(keeps) - 1
    replayable = [
        ReplayableRejects(
            only_rows(found.batch, rows),
            moved_to[found.positions[rows]],
            kept_before[found.good_before[rows]],
        )
        for found in changes.replayable
        if len(rows := np.flatnonzero(keeps[found.positions]))
    ]
    starts = accumulate(reject_counts, initial=0)
    counts = np.diff(kept_before[np.cumsum([0, *(share.rows for share in changes.shares)])])
    marked = changes.with_marks_of(kept)
    ours = replace(
        marked,
        rows=changes.rows.filter(kept) if len(kept) else changes.rows,
        filtered=changes.filtered if 0 in stripes else 0,
        given={name: sets for name, sets in marked.given.items() if not sets.all()},
        rejects=list(compress(changes.rejects, keeps)),
        replayable=replayable,
        shares=[
            Share(
                count,
                list(compress(share.rejects, keeps[start:])),
                share.nulled_columns,
                share.filtered if 0 in stripes else 0,
            )
            for share, count, start in zip(changes.shares, counts.tolist(), starts, strict=False)
        ],
    )
    return ours, hashes[kept]


def stripes_of(batch: Batch, key_schema: pa.Schema, definition: Definition) -> Integers:
    stripe = np.zeros(len(batch.rows), np.int64)
    if key_schema:
        is_whole, keys = whole_keys(batch, key_schema, definition.roles)
        stripe[is_whole] = definition.sharding.stripes_of(hash_keys(keys, definition.hash_types))
    return stripe
