"""Giving a batch's columns the table's names."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from headrace.inputs.batch import Batch, Operation
from headrace.inputs.fit.shaping.columns import Part, joined, parts_of
from headrace.inputs.roles import is_among
from headrace.inputs.shaping import Refusal, Shaping
from headrace.inputs.values.arrays import Mask, to_mask


def renamed(batch: Batch, shaping: Shaping) -> Batch:
    """Records may differ in which name they use, but one that has a value for two is refused."""
    names = batch.rows.column_names
    new = [shaping.renamed(name) for name in names]
    if new == names:
        return batch
    # As without a rename, a column of the file itself wins over one from its path.
    own = {shaping.renamed(name).lower() for name in names if name not in batch.from_path}
    beaten = [name for name in batch.from_path if shaping.renamed(name).lower() in own]
    rows, doubles = _renamed_table(batch.rows.drop_columns(beaten), shaping)
    refusals = batch.refusals
    for name, is_double in doubles.items():
        if is_double.any():
            refusals = np.full(len(rows), None) if refusals is None else refusals.copy()
            olds = " and ".join(
                repr(n) for n in names if shaping.renamed(n).lower() == name.lower()
            )
            reason = f"It has {olds}, which are renamed to one column; send it again with one."
            refusals[is_double] = Refusal(reason).boxed()
    given = {}
    for name in rows.column_names:
        olds_given = [
            batch.given.get(n) for n in names if shaping.renamed(n).lower() == name.lower()
        ]
        if masks := [mask for mask in olds_given if mask is not None]:
            is_all = len(masks) < len(olds_given) and batch.operation is Operation.PATCH
            given[name] = np.logical_or.reduce(masks) | is_all
    remake = batch.remake
    return replace(
        batch,
        rows=rows,
        given=given,
        refusals=refusals,
        types={shaping.renamed(name): kind for name, kind in batch.types.items()},
        from_path=frozenset(shaping.renamed(n) for n in batch.from_path if n not in beaten),
        remake=remake and (lambda some: _renamed_table(remake(some), shaping)[0]),
    )


def _renamed_table(rows: pa.Table, shaping: Shaping) -> tuple[pa.Table, dict[str, Mask]]:
    """Return the table, and for each column that had several names the rows that used two."""
    targets = {name.lower(): name for name in (*shaping.hash, *shaping.renames.values())}
    positions: dict[str | int, list[int]] = {}
    for position, name in enumerate(rows.column_names):
        positions.setdefault(targets.get(shaping.renamed(name).lower(), position), []).append(
            position
        )
    fields, columns, doubles = [], [], {}
    for target, alike in positions.items():
        field, column = rows.schema[alike[0]], rows.column(alike[0])
        name = target if isinstance(target, str) and alike[1:] else shaping.renamed(field.name)
        if alike[1:]:
            parts = [
                Part(part.rows[to_mask(part.values.is_valid())], part.values.drop_null())
                for position in alike
                for part in parts_of(rows.column(position))
            ]
            uses = np.bincount(np.concatenate([p.rows for p in parts]), minlength=len(rows))
            doubles[name] = uses > 1
            single = (Part(r[uses[r] == 1], values.filter(uses[r] == 1)) for r, values in parts)
            column = joined(single, len(rows))
        fields.append(field.with_name(name).with_type(column.type))
        columns.append(column)
    return pa.Table.from_arrays(columns, schema=pa.schema(fields)), doubles


def without_notes(batch: Batch, dropped: Sequence[str]) -> Batch:
    """Return a batch that says nothing of some columns. The caller takes them out of its rows."""
    return replace(
        batch,
        types={name: kind for name, kind in batch.types.items() if not is_among(name, dropped)},
        given={name: sets for name, sets in batch.given.items() if not is_among(name, dropped)},
        from_path=frozenset(name for name in batch.from_path if not is_among(name, dropped)),
    )
