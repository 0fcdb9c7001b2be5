"""Which rows cannot be written, and the rejects that say why."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.delta.schema import type_name
from headrace.inputs.batch import Batch, Operation, Reject
from headrace.inputs.roles import Roles, is_among
from headrace.inputs.values.arrays import Integers, Mask, to_mask
from headrace.inputs.values.json_values import to_json, to_python
from headrace.inputs.values.kinds import is_moment
from headrace.inputs.values.plain_arrays import take_plain

_QUOTED_LENGTH_MAX = 60
_MICROSECONDS_OF_YEARS_1_TO_9999 = (-62_135_596_800_000_000, 253_402_300_799_999_999)


def find_faults(
    column: pa.Field, values: pa.Array, misfits: Mask | None, roles: Roles, snapshots: Mask | None
) -> Iterator[tuple[Mask, str]]:
    """Yield rows that cannot be written, each time with words to follow the quoted value."""
    name, kind = column.name, column.type
    if misfits is not None:
        is_full = pa.types.is_decimal(kind) and kind.precision == 38 and not roles.is_fixed(name)
        fix = "; no decimal is wider, but 'headrace alter' can make it a double or a string"
        yield misfits, f"does not fit column {name!r}, of type {type_name(kind)}{fix * is_full}."
    for role, names in (("key", roles.key), ("sequence", roles.sequence)):
        if is_among(name, names) and (values.null_count or pa.types.is_floating(kind)):
            absent = to_mask(pc.is_null(values, nan_is_null=True))
            if role == "sequence" and snapshots is not None:
                absent = absent & ~snapshots
            yield absent, f"is not allowed in the {role} column {name!r}."
    if is_among(name, roles.partition_by):
        if kind == pa.string():
            empty = to_mask(pc.equal(values, ""))
            yield empty, f"would read back as null from the partition column {name!r}; use null."
        elif is_moment(kind):
            micros = values.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
            first, last = _MICROSECONDS_OF_YEARS_1_TO_9999
            outside = to_mask(pc.or_(pc.less(micros, first), pc.greater(micros, last)))
            yield outside, f"is outside the years 1 to 9999 in the partition column {name!r}."


def rejects_for(
    batch: Batch, rows: Integers, source: pa.ChunkedArray, complaint: str
) -> list[Reject]:
    reasons = []
    for value in to_python(take_plain(source, rows)):
        quoted = to_json(value)
        if len(quoted) > _QUOTED_LENGTH_MAX:
            quoted = quoted[:_QUOTED_LENGTH_MAX] + "..."
        reasons.append(f"{quoted} {complaint}")
    return _rejects(batch, rows, reasons)


def refused_rows(batch: Batch) -> dict[int, Reject]:
    """Return the rejects of the rows that have a refusal, by their rows."""
    if batch.refusals is None or not len(rows := np.flatnonzero(batch.refusals.astype(np.bool_))):
        return {}
    rejects = _rejects(batch, rows, list(map(str, batch.refusals[rows])))
    return dict(zip(rows.tolist(), rejects, strict=True))


def _rejects(batch: Batch, rows: Integers, reasons: Sequence[str]) -> list[Reject]:
    names = batch.rows.column_names
    cells = zip(
        *(to_python(take_plain(column, rows)) for column in batch.rows.columns), strict=True
    )
    rejects = []
    for row, (line, text), reason, record in zip(
        rows, batch.locate(rows), reasons, cells, strict=True
    ):
        fields = {
            name: cell
            for name, cell in zip(names, record, strict=True)
            if name not in batch.given or batch.given[name][row]
        }
        operation = (
            Operation.DELETE
            if batch.deletes is not None and batch.deletes[row]
            else batch.operation
        )
        rejects.append(Reject(batch.origin, line, reason, text or to_json(fields), operation))
    return rejects
