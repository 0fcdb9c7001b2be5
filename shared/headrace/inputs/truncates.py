"""A truncate that a caller asks for, as a batch that can be pushed and fingerprinted."""

from collections.abc import Mapping
from dataclasses import replace

import pyarrow as pa

from headrace.errors import InvalidUsage
from headrace.inputs.batch import Batch, Notation, Operation, Truncation
from headrace.inputs.values.python_values import column_from_values


def truncating_batch(sequence: object = None) -> Batch:
    """`sequence` has a value for each column of the sequence. For one column, the value will do."""
    by_name = {} if sequence is None else {"": sequence}  # A producer does not know the name.
    if isinstance(sequence, Mapping):
        by_name = dict(sequence)
    columns = [column_from_values([value]) for value in by_name.values()]
    is_named = all(isinstance(name, str) for name in by_name) and (by_name or sequence is None)
    if not is_named or any(pa.types.is_nested(column.type) for column in columns):
        raise InvalidUsage(
            f"sequence must be a value, or a dict with one for each column, not {sequence!r}."
        )
    rows = pa.table(columns, names=list(by_name))
    return with_truncation(Batch(rows=rows, operation=Operation.TRUNCATE, notation=Notation.JSON))


def with_truncation(batch: Batch) -> Batch:
    """Mark a batch whose operation is a truncate, as it is after it has been decoded."""
    if batch.operation is not Operation.TRUNCATE:
        return batch
    sequence = batch.rows if batch.rows.num_columns else None
    return replace(batch, truncation=Truncation(sequence=sequence))
