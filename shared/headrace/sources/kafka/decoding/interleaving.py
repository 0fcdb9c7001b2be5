"""Making one batch of several, in the order of their messages."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.inputs.batch import Batch, Located, Notation, Operation
from headrace.inputs.formats.debezium.values.mixed import Member, assemble
from headrace.inputs.values.arrays import Integers, Mask, groups_of, one_chunk

_BLANKS = {"deletes": False, "snapshots": False, "if_stale": None}


def interleaved(parts: Sequence[Batch], operation: Operation) -> Batch:
    """Each part has `numbers`. Of two schemas' types, that of the later part counts."""
    if len(parts) == 1:
        return parts[0]
    counts = [len(part.rows) for part in parts]
    numbers = np.concatenate([np.zeros(0, np.int64), *(np.asarray(p.numbers) for p in parts)])
    order, count = np.argsort(numbers, kind="stable"), len(numbers)
    labels = np.repeat(np.arange(len(parts)), counts)[order]
    own_rows = order - np.cumsum([0, *counts])[labels]
    places = dict(groups_of(labels))

    spellings: dict[str, str] = {}
    pieces: dict[str, list[Member]] = {}
    given: dict[str, Mask] = {}
    types: dict[str, pa.DataType] = {}
    for label, rows in sorted(places.items(), key=lambda pair: pair[1][0]):
        part = parts[label]
        for own, values in zip(part.rows.column_names, part.rows.columns, strict=True):
            name = spellings.setdefault(own.lower(), own)
            pieces.setdefault(name, []).append((rows, one_chunk(values)))
            is_whole = np.full(count, operation is Operation.UPSERT)
            given.setdefault(name, is_whole)[rows] = part.given.get(own, True)
        types |= {n: kind for n, kind in part.types.items() if types.get(n) != pa.string()}
    marks: dict[str, Any] = {}
    for name, blank in _BLANKS.items():
        for label, rows in places.items():
            if (values := getattr(parts[label], name)) is not None:
                marks.setdefault(name, np.full(count, blank))[rows] = values

    def locate(rows: Integers) -> Located:
        found: dict[int, tuple[int, str | None]] = {}
        for label, own in groups_of(labels[rows]):
            found.update(zip(own.tolist(), parts[label].locate(own_rows[rows[own]]), strict=True))
        return [found[place] for place in range(len(rows))]

    columns = {name: assemble(own, count) for name, own in pieces.items()}
    return Batch(
        rows=pa.table(columns or {"": pa.nulls(count)}),
        operation=operation,
        notation=Notation.JSON,
        types=types,
        given={name: sets for name, sets in given.items() if not sets.all()},
        numbers=numbers[order],
        locate=locate,
        unparsed=[reject for part in parts for reject in part.unparsed],
        filtered=sum(part.filtered for part in parts),
        notices=[notice for part in parts for notice in part.notices],
        **marks,
    )
