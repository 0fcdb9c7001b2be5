"""Checking that the versions of a table with `scd2` neither overlap nor are empty."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from headrace.delta.data.parquet import read_data_file
from headrace.delta.vectors import unmasked
from headrace.inputs.merging import END_AT, PERIOD, START_AT
from headrace.inputs.values.arrays import to_mask
from headrace.inputs.values.json_values import to_json, to_records
from headrace.table.core.identity import period_parts
from headrace.table.core.keys.hashing import Grouped, hash_keys
from headrace.table.core.view import TableView
from headrace.table.merge.ordering import ranks


def history_problems(view: TableView) -> Iterator[str]:
    """The files must be readable, and every row must have a key."""
    definition = view.definition
    if not (definition.merging.scd2 and view.snapshot.files):
        return
    columns = view.columns([*definition.key, *PERIOD])
    parts = ((f, read_data_file(view.storage, f, columns)) for f in view.snapshot.files.values())
    rows = pa.concat_tables(part.filter(unmasked(view.mask(f), len(part))) for f, part in parts)
    keys = rows.drop_columns(list(PERIOD))
    key = Grouped.by_key(hash_keys(keys)).key_of_records()
    edges = zip(period_parts(rows[START_AT]), period_parts(rows[END_AT]), strict=True)
    names, places = definition.sequence or [START_AT], list(map(pa.concat_arrays, edges))
    start, end = np.split(ranks(definition, names, places, np.tile(key, 2)), 2)
    end[to_mask(rows[END_AT].is_null())] = 2 * len(rows)
    order = np.argsort(start)
    is_wrong = start >= end
    is_wrong[order[:-1]] |= (np.diff(key[order]) == 0) & (end[order[:-1]] > start[order[1:]])
    if is_wrong.any():
        example = to_json(next(to_records(keys.filter(is_wrong))))
        yield (
            f"{int(is_wrong.sum()):,} versions are empty or overlap the next, such as one of "
            f"{example}; correct them with the program that wrote them."
        )
