"""Finding, adding and refusing the columns of a batch that has yet to be shaped."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from headrace.inputs.batch import Batch
from headrace.inputs.fit.shaping.dependencies import inputs_of
from headrace.inputs.formats.debezium.event_roles import EventRoles
from headrace.inputs.formats.debezium.values.mixed import are_present
from headrace.inputs.formats.input_file import ReadSettings
from headrace.inputs.values.arrays import Mask, one_chunk
from headrace.sources.kafka.decoding.metadata import NAMES


def inputs_of_values(settings: ReadSettings, columns: Sequence[str]) -> list[str]:
    """Return what some columns are made from, other than a message's metadata."""
    shaping = settings.roles.shaping
    names = dict.fromkeys(each for column in columns for each in inputs_of(shaping, column))
    return [name for name in names if not {*map(str.lower, shaping.spellings(name))} & {*NAMES}]


def key_inputs(settings: ReadSettings) -> list[str]:
    return [name for name in inputs_of_values(settings, settings.roles.key) if "." not in name]


def spelling(batch: Batch, wanted: str, roles: EventRoles) -> str:
    return next((n for n in batch.rows.column_names if roles.result(n) == wanted.lower()), wanted)


def have(batch: Batch, name: str) -> Mask:
    if name not in batch.rows.column_names:
        return np.zeros(len(batch.rows), np.bool_)
    return are_present(one_chunk(batch.rows[name]))


def with_column(batch: Batch, name: str, values: pa.Array, kind: pa.DataType | None) -> Batch:
    rows, names = batch.rows, [each.lower() for each in batch.rows.column_names]
    if name.lower() in names:
        rows = rows.set_column(names.index(name.lower()), name, values)
    else:
        rows = rows.append_column(name, values)
    return replace(
        batch,
        rows=rows,
        remake=None,
        types={**batch.types, name: kind} if kind else batch.types,
        given={own: sets for own, sets in batch.given.items() if own.lower() != name.lower()},
    )


def refusing(batch: Batch, rows: Mask, reason: str) -> Batch:
    """A row keeps its first reason."""
    if not rows.any():
        return batch
    refusals = np.full(len(rows), None) if batch.refusals is None else batch.refusals.copy()
    refusals[rows & ~refusals.astype(np.bool_)] = reason
    return replace(batch, refusals=refusals)
