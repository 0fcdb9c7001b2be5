"""Fitting a write's batches to a table's columns, one after another."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.errors import BadRows, InvalidInput, first_line
from headrace.inputs.batch import (
    Batch,
    Operation,
    Reject,
    ReplayableRejects,
    count_from_one,
)
from headrace.inputs.fit.casting import recast
from headrace.inputs.fit.feed_rows import with_feed_changes
from headrace.inputs.fit.fitting import Changes, Share, fit_batch
from headrace.inputs.fit.growth import THREADED_ROWS_MIN
from headrace.inputs.fit.periods import for_history, with_period
from headrace.inputs.fit.shaping.steps import check_names, shape_batches
from headrace.inputs.fit.shaping.withholding import without_secret_text
from headrace.inputs.roles import Roles

_SAMPLE_ROWS = 1000
_MOSTLY_BAD_ROWS_MIN = 101


class _SpoilsEarlierRows(Exception):
    """A later batch has widened a column to a type that does not hold an earlier one's value."""

    def __init__(self, column: str) -> None:
        super().__init__(column)
        self.column = column


def conform(batches: Sequence[Batch], schema: pa.Schema, roles: Roles) -> Changes:
    """The result's schema is the given one, with what the good records add to it or widen."""
    own = roles.merging.without_period(schema)
    batches, roles = shaped(batches, own, roles)
    # Only now, because a sync looks for keys in the text of the lines that were not parsed.
    batches = [without_secret_text(batch, roles.shaping) for batch in batches]
    while True:
        try:
            if not roles.merging.scd2:
                return _conform(batches, own, roles)
            changes = _conform([for_history(batch, roles) for batch in batches], own, roles)
            return replace(changes, rows=with_period(changes.rows, schema, roles.sequence))
        except _SpoilsEarlierRows as found:
            roles = replace(roles, kept_narrow=roles.kept_narrow | {found.column})


def shaped(batches: Sequence[Batch], schema: pa.Schema, roles: Roles) -> tuple[list[Batch], Roles]:
    """Do all that comes before fitting. Each row is then one good record or one parsed reject.

    Doing it again, also to some of the rows, changes nothing.
    """
    batches, roles = _settled(batches, schema, roles)
    if roles.shaping:
        return shape_batches(batches, schema, roles), roles
    return [with_feed_changes(batch, schema, roles) for batch in batches], roles


def check_batches(
    batches: Sequence[Batch], schema: pa.Schema, roles: Roles
) -> tuple[pa.Schema, Roles]:
    """Raise if a table could not take some batch at all, judging by its first rows.

    Return the schema and roles to check the next batches against.
    """
    for batch in batches:
        check_bare_header(batch, roles)
    batches, roles = _settled(batches, schema, roles)
    samples = (replace(b, locate=count_from_one, starts_file=False, unparsed=()) for b in batches)
    changes = conform([sample.head(_SAMPLE_ROWS) for sample in samples], schema, roles)
    return changes.rows.schema, replace(roles, learned=changes.learned)


def check_bare_header(batch: Batch, roles: Roles) -> None:
    """A batch without rows is never fitted, so nothing else would notice that it lacks the key."""
    if len(batch.rows) == 0 and batch.rows.num_columns:
        check_names(batch, roles)


def _settled(
    batches: Sequence[Batch], schema: pa.Schema, roles: Roles
) -> tuple[list[Batch], Roles]:
    settled, learned = [], roles.learned
    for batch in batches:
        if settle := batch.settle:
            batch, learned = settle(replace(batch, settle=None), schema, learned)
        settled.append(batch)
    return settled, replace(roles, learned=learned)


def _conform(batches: Sequence[Batch], schema: pa.Schema, roles: Roles) -> Changes:
    parts = []
    rejects: list[Reject] = []
    replayable: list[ReplayableRejects] = []
    shares: list[Share] = []
    good = 0
    nulled: dict[str, None] = {}
    for _, alike in groupby(batches, _likeness):
        for part, fitted in _fit_alike(list(alike), schema, roles):
            shares += [
                Share(
                    len(b.rows if fitted[1:] else part.rows),
                    part.rejects,
                    part.nulled_columns,
                    b.filtered,
                )
                for b in fitted
            ]
            replayable += [
                ReplayableRejects(m.batch, m.positions + len(rejects), m.good_before + good)
                for m in part.replayable
            ]
            rejects += part.rejects
            good += len(part.rows)
            if len(part.rows):
                parts.append((part, fitted[0].operation))
                schema, roles = part.rows.schema, replace(roles, learned=part.learned)
                nulled |= dict.fromkeys(part.nulled_columns)
    given = {}
    if any(part.given or operation is Operation.PATCH for part, operation in parts):
        for name in schema.names:
            sets = np.concatenate(
                [p.given.get(name, p.deletes | (op is not Operation.PATCH)) for p, op in parts]
            )
            if not sets.all():
                given[name] = sets
    notices = [notice for batch in batches for notice in batch.notices]
    notices += [notice for part, _ in parts for notice in part.notices]
    return Changes(
        rows=pa.concat_tables(
            [_with_schema(p.rows, schema) for p, _ in parts] or [schema.empty_table()]
        ),
        deletes=np.concatenate([np.zeros(0, np.bool_), *(part.deletes for part, _ in parts)]),
        given=given,
        rejects=rejects,
        replayable=replayable,
        shares=shares,
        nulled_columns=list(nulled),
        snapshots=_joined([(len(p.rows), p.snapshots) for p, _ in parts], False),
        if_stale=_joined([(len(p.rows), p.if_stale) for p, _ in parts], None),
        left_out=_joined([(len(p.rows), p.left_out) for p, _ in parts], False),
        times=_joined([(len(p.rows), p.times) for p, _ in parts], -1),
        filtered=sum(batch.filtered for batch in batches),
        notices=list(dict.fromkeys(notices)),
        learned=roles.learned,
    )


def _joined(parts: Sequence[tuple[int, Any]], blank: object) -> Any:
    """Join arrays, each given after its length, of which some or all may be None."""
    if all(part is None for _, part in parts):
        return None
    return np.concatenate([np.full(n, blank) if part is None else part for n, part in parts])


def _likeness(batch: Batch) -> object:
    is_plain = not (batch.given or batch.marks() or batch.unparsed or batch.types)
    if not is_plain or not 0 < len(batch.rows) <= THREADED_ROWS_MIN:
        return object()
    return batch.rows.schema, batch.operation, batch.notation, batch.from_path, batch.locale


def _fit_alike(
    batches: Sequence[Batch], schema: pa.Schema, roles: Roles
) -> Iterator[tuple[Changes, Sequence[Batch]]]:
    """Small files cost by their number, so cast them as one where that makes no difference."""
    first = batches[0]
    if len(batches) == 1:
        yield _fit_one(first, schema, roles), batches
        return
    if schema:  # Otherwise the first of them must set the types.
        rows = pa.concat_tables(batch.rows for batch in batches)
        with suppress(InvalidInput):
            part = _fit_one(
                replace(
                    first,
                    rows=rows,
                    locate=count_from_one,
                    remake=None,
                    locale=replace(first.locale, may_guess=False),
                ),
                schema,
                roles,
            )
            if not part.rejects and part.rows.schema == schema:
                yield part, batches
                return
    for half in (batches[: len(batches) // 2], batches[len(batches) // 2 :]):
        for part, fitted in _fit_alike(half, schema, roles):
            if len(part.rows):
                schema, roles = part.rows.schema, replace(roles, learned=part.learned)
            yield part, fitted


def _fit_one(batch: Batch, schema: pa.Schema, roles: Roles) -> Changes:
    subject = batch.origin or "The batch"
    try:
        part = fit_batch(batch, schema, roles) if len(batch.rows) else _conform([], schema, roles)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
        cause = first_line(error)
        raise InvalidInput(
            f"{subject} has a column that cannot be converted ({cause}); cast it."
        ) from error
    part = _with_unparsed(part, batch.unparsed)
    if batch.place:
        part = replace(part, rejects=list(map(batch.place, part.rejects)))
    rejects = part.rejects
    total = len(rejects) + len(part.rows)
    if batch.starts_file and total >= _MOSTLY_BAD_ROWS_MIN and 2 * len(rejects) > total:
        raise InvalidInput(
            f"{subject} is not loaded, because {len(rejects):,} of its first {total:,} rows are "
            f"bad, such as line {rejects[0].line}: {rejects[0].reason}"
        )
    if batch.is_strict and rejects:
        raise bad_rows(rejects[0], len(rejects))
    return part


def bad_rows(first: Reject, count: int) -> BadRows:
    """Return the error of a strict write that has so many bad rows."""
    others = f" {count - 1:,} more are bad too." if count > 1 else ""
    return BadRows(
        f"{replace(first, origin='')}{others} Nothing was written: correct the rows, or "
        'pass on_bad_rows="reject" to write the good ones.'
    )


def _with_unparsed(part: Changes, unparsed: Sequence[Reject]) -> Changes:
    """Add the records that could not be parsed, and put all the rejects in their lines' order."""
    if not (rejects := [*unparsed, *part.rejects]):
        return part
    order = np.argsort([reject.line or 0 for reject in rejects], kind="stable")
    moved_to = np.argsort(order)[len(unparsed) :]
    return replace(
        part,
        rejects=[rejects[position] for position in order.tolist()],
        replayable=[
            replace(found, positions=moved_to[found.positions]) for found in part.replayable
        ],
    )


def _with_schema(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    """Give earlier rows the columns, fields and types that later ones brought."""
    if rows.schema == schema:
        return rows
    typed = {column.name for column in rows.schema if not pa.types.is_null(column.type)}
    arrays = []
    for column in schema:
        values = pa.nulls(len(rows), column.type)
        if column.name in typed:
            values, lost = recast(rows[column.name], column.type)
            if lost is not None:
                raise _SpoilsEarlierRows(column.name)
        arrays.append(values)
    return pa.Table.from_arrays(arrays, schema=schema)
