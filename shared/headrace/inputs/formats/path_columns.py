"""The columns that a file gets from its folders, such as `day=2026-03-25`."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from headrace.inputs.batch import Batch, Notation
from headrace.inputs.fit.casting import cast_column
from headrace.inputs.fit.markers import position_of
from headrace.inputs.formats.input_file import InputFile
from headrace.inputs.roles import is_among
from headrace.inputs.values.arrays import one_chunk
from headrace.inputs.values.plain_arrays import take_plain
from headrace.inputs.values.python_values import unite


def with_constants(batch: Batch, file: InputFile) -> Batch:
    """Trim the names, and add the folders' columns. One that the file has itself wins."""
    names = [name.strip() for name in batch.rows.column_names]
    if not file.constants and names == batch.rows.column_names:
        return batch
    rows = batch.rows.rename_columns(names)
    added = set()
    for name, text in file.constants.items():
        if rows.num_columns and not is_among(name, rows.column_names):
            rows = rows.append_column(name, pa.repeat(pa.scalar(text, pa.string()), len(rows)))
            added.add(name)
    batch = replace(batch, rows=rows, from_path=frozenset(added))
    return _with_constants_where_missing(batch, file) if file.settings.mode == "patch" else batch


def _with_constants_where_missing(batch: Batch, file: InputFile) -> Batch:
    """A patch that lacks a folder's column gets it, whatever the rest of its chunk has."""
    for name, text in file.constants.items():
        position = position_of(name, batch)
        if position is None or (own := batch.rows.column_names[position]) not in batch.given:
            continue
        has, lacks = np.flatnonzero(batch.given[own]), np.flatnonzero(~batch.given[own])
        cells = take_plain(batch.rows.column(position), has)
        constant = pa.repeat(pa.scalar(text, pa.string()), len(lacks))
        if pa.types.is_integer(cells.type):  # As in month=01, which JSON's text cannot be.
            spelled = pa.chunked_array([constant])
            number, misfits = cast_column(spelled, cells.type, Notation.CSV, declared=True)
            constant = one_chunk(number) if misfits is None else constant
        filled = unite([(has, cells), (lacks, constant)], len(batch.rows))
        batch = replace(
            batch,
            rows=batch.rows.set_column(position, own, filled),
            given={n: sets for n, sets in batch.given.items() if n.lower() != own.lower()},
            remake=None,
        )
    return batch
