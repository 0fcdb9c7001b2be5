"""The aggregate functions, and the records that would make a sum overflow."""

import decimal
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.delta.schema import type_name
from headrace.inputs.values.arrays import Integers, one_chunk, to_indices
from headrace.inputs.values.plain_arrays import are_given
from headrace.table.merge.combine.lives import Lives

# The order of their values makes no difference, so a stale record counts too.
ORDERLESS = ("sum", "min", "max")
_EXACT = decimal.Context(prec=80)


def aggregate(function: str, values: pa.Array, lives: Lives) -> pa.Array:
    """Return a function's result for each life, given a value for each event."""
    counts = are_given(values)  # A NaN would spoil a sum for good.
    if function not in ORDERLESS or not counts.any():
        choose = lives.first if function == "first" else lives.last
        return values.take(to_indices(choose(counts & lives.is_fresh)))
    if function == "sum" and not pa.types.is_decimal(values.type):
        numbers = values.filter(counts).to_numpy()
        totals = np.zeros(len(lives.starts), numbers.dtype)
        # This adds in order, so floats round as they would if each record came alone.
        np.add.at(totals, lives.life[counts], numbers)
        return pa.array(totals, mask=lives.last(counts) < 0)
    cells = pa.table({"life": lives.life, "value": values}).filter(counts)
    found = cells.group_by("life", use_threads=False).aggregate([("value", function)])
    position = np.full(len(lives.starts), -1)
    position[found["life"].to_numpy()] = np.arange(len(found))
    return one_chunk(found[f"value_{function}"]).cast(values.type).take(to_indices(position))


def overflows(sums: Mapping[str, pa.Array], lives: Lives) -> Iterator[tuple[int, str]]:
    """Yield each event that a sum could not take, with the reason. The others are added up."""
    sums = {name: values for name, values in sums.items() if values.null_count < len(values)}
    limits = {name: _limits(values.type) for name, values in sums.items()}
    is_near = np.zeros(len(lives.starts), np.bool_)
    with np.errstate(over="ignore"):
        for name, values in sums.items():
            sizes = np.abs(values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))
            sizes = lives.reduce(np.add, np.where(np.isnan(sizes), 0, sizes))
            is_near |= sizes > 0.99 * float(limits[name][1])
    events: Integers = np.flatnonzero(is_near[lives.life])
    cells = {name: values.take(events).to_pylist() for name, values in sums.items()}
    totals: dict[str, Any] = {}
    for number, event in enumerate(events.tolist()):
        if event == lives.starts[lives.life[event]]:
            totals = dict.fromkeys(sums, 0)
        given = {name: own[number] for name, own in cells.items()}
        with decimal.localcontext(_EXACT):
            after = {n: totals[n] + v for n, v in given.items() if v is not None and v == v}
        beyond = [n for n, total in after.items() if not limits[n][0] <= total <= limits[n][1]]
        if not beyond or lives.is_stored[event]:
            totals |= after
        else:
            name = beyond[0]
            yield (
                event,
                f"Adding {given[name]} would overflow the sum in column {name!r}, of type "
                f"{type_name(sums[name].type)}; correct it, or widen the column with 'headrace "
                "alter' and replay it.",
            )


def _limits(kind: pa.DataType) -> tuple[Any, Any]:
    if pa.types.is_decimal(kind):
        most = decimal.Decimal((0, (9,) * kind.precision, -kind.scale))
        return most.copy_negate(), most
    if pa.types.is_floating(kind):
        largest = float(np.finfo(np.float64 if kind == pa.float64() else np.float32).max)
        return -largest, largest
    return -(2 ** (kind.bit_width - 1)), 2 ** (kind.bit_width - 1) - 1
