"""Evaluating an expression on some rows, in groups whose inputs have the same types."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, islice

import numpy as np
import polars as pl
import pyarrow as pa

from headrace.delta.schema import type_name
from headrace.inputs.fit.shaping.columns import Part
from headrace.inputs.fit.shaping.programs import (
    ERRORS,
    FAULTS,
    OTHER_FAULT,
    Program,
    Typed,
    compiled,
    spelling_of,
)
from headrace.inputs.fit.shaping.readings import Cells, Input, possible_types, spelling
from headrace.inputs.fit.shaping.sql import Expression
from headrace.inputs.values.arrays import Integers, groups_of
from headrace.inputs.values.plain_arrays import simplify

_READINGS_TRIED_MAX = 1000

Choices = tuple[tuple[tuple[pa.DataType, ...], bool, bool], ...]  # As in `Typed`, by input.


@dataclass
class Outcome:
    """The results of the rows on which an expression works, and why it fails on the others."""

    parts: list[Part] = field(default_factory=list)
    failures: list[tuple[Integers, str]] = field(default_factory=list)


def evaluate(
    expression: Expression, inputs: Sequence[Input], rows: Integers, wanted: str
) -> Outcome:
    outcome = Outcome()
    for is_thorough in (False, True):
        again = [rows[:0]]
        cells = [
            [c for c in each.take(rows).cells(is_thorough=is_thorough) if len(c.rows)]
            for each in inputs
        ]
        for group, chosen in _groups(cells, len(rows)):
            if misfit := next((each.misfit for each in chosen if each.misfit), None):
                outcome.failures.append((rows[group], misfit))
                continue
            choices = tuple(
                (tuple(r.type for r in c.readings), c.is_loose, c.is_text) for c in chosen
            )
            found = _choose(expression, choices, wanted, is_thorough)
            if not isinstance(found, str):
                program, ranks = found
                frame = _frame(expression, program, ranks, chosen, group)
                _run(program, frame, rows[group], outcome)
            elif is_thorough:
                outcome.failures.append((rows[group], found))
            else:
                again.append(rows[group])
        if not len(rows := np.sort(np.concatenate(again))):
            break
    return outcome


def mismatch(expression: Expression, choices: Choices, wanted: str) -> str | None:
    """Say why an expression can take none of some types."""
    return found if isinstance(found := _choose(expression, choices, wanted, True), str) else None


def result_type(expression: Expression, kinds: Sequence[pa.DataType]) -> pa.DataType:
    """Return the type of the results for inputs of these types, or null if it takes none such."""
    choices = tuple(
        (possible_types(kind, is_declared=False), False, kind == pa.string()) for kind in kinds
    )
    wanted = "text" if set(kinds) == {pa.string()} else ""
    if isinstance(found := _choose(expression, choices, wanted, True), str):
        return pa.null()
    (program, ranks), row = found, np.arange(1)
    cells = [
        Cells(row, [pa.nulls(1, kind) for kind in readings], pa.nulls(1, readings[0]))
        for readings, *_ in choices
    ]
    values = program.run(_frame(expression, program, ranks, cells, row)).to_series()
    return simplify(values.to_arrow()).type


def _groups(cells: Sequence[Sequence[Cells]], count: int) -> Iterator[tuple[Integers, list[Cells]]]:
    labels = np.zeros((len(cells), count), np.int16)
    combined: Integers = np.zeros(count, np.int64)
    for own, kinds in zip(labels, cells, strict=True):
        for number, each in enumerate(kinds[1:], 1):
            own[each.rows] = number
        if kinds[1:]:
            combined = combined * len(kinds) + own
            combined = (np.cumsum(np.bincount(combined) > 0) - 1)[combined]
    for _, group in groups_of(combined):
        yield group, [kinds[own[group[0]]] for own, kinds in zip(labels, cells, strict=True)]


@lru_cache(maxsize=4096)
def _choose(
    expression: Expression, choices: Choices, wanted: str, is_thorough: bool
) -> tuple[Program, tuple[int, ...]] | str:
    """Return the program for the earliest readings that it can take, or else why there is none."""
    counts, first = [len(kinds) for kinds, *_ in choices], ""
    in_order = chain.from_iterable(_ranks(counts, total) for total in range(sum(counts) + 1))
    for ranks in islice(in_order, _READINGS_TRIED_MAX if is_thorough else 1):
        types = tuple(
            Typed(_dtype(kinds[rank]), is_loose, is_text)
            for (kinds, is_loose, is_text), rank in zip(choices, ranks, strict=True)
        )
        if not isinstance(found := compiled(expression, types, wanted), str):
            return found, ranks
        first = first or found
    typed = zip(expression.inputs, (kinds[0] for kinds, *_ in choices), strict=True)
    named = ", ".join(f"{n!r} is {type_name(kind)}" for n, kind in typed if kind != pa.null())
    return f"{first} ({named})" if named else first


def _ranks(counts: Sequence[int], total: int) -> Iterator[tuple[int, ...]]:
    if not counts:
        yield from [()] if total == 0 else []
    elif total <= sum(counts) - len(counts):
        for rank in range(min(counts[0], total + 1)):
            yield from ((rank, *rest) for rest in _ranks(counts[1:], total - rank))


@lru_cache(maxsize=256)
def _dtype(kind: pa.DataType) -> pl.DataType:
    return pl.Series(pa.nulls(0, kind)).dtype


def _frame(
    expression: Expression,
    program: Program,
    ranks: Sequence[int],
    chosen: Sequence[Cells],
    group: Integers,
) -> pl.DataFrame:
    columns = {spelling_of(""): pa.nulls(len(group))}  # A frame without columns has no rows.
    for name, cells, rank in zip(expression.inputs, chosen, ranks, strict=True):
        values, is_whole = cells.readings[rank], len(cells.rows) == len(group)
        positions = np.arange(len(group)) if is_whole else cells.rows.searchsorted(group)
        columns[name] = values if is_whole else values.take(positions)
        if name in program.spelled:
            columns[spelling_of(name)] = spelling(cells, positions)
    return pl.DataFrame([pl.Series(name, values) for name, values in columns.items()])


def _run(program: Program, frame: pl.DataFrame, rows: Integers, outcome: Outcome) -> None:
    try:
        values, faults = program.run(frame).get_columns()
    except ERRORS:
        # A program marks the faults that it can foresee. The rare others are found by halving.
        if len(rows) == 1 or frame.n_unique() == 1:
            outcome.failures.append((rows, FAULTS[OTHER_FAULT]))
        else:
            half = len(rows) // 2
            _run(program, frame[:half], rows[:half], outcome)
            _run(program, frame[half:], rows[half:], outcome)
        return
    if faults.null_count() < len(rows):
        codes = faults.fill_null(len(FAULTS)).to_numpy()
        found = (each for each in groups_of(codes) if each[0] < len(FAULTS))
        outcome.failures += [(rows[own], FAULTS[code]) for code, own in found]
        rows, values = rows[codes == len(FAULTS)], values.filter(faults.is_null())
    outcome.parts.append(Part(rows, simplify(values.to_arrow())))
