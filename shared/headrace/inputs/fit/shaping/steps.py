"""Applying a table's steps to a write's batches, once each."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from headrace.errors import InvalidInput, MissingColumn, did_you_mean, first_line
from headrace.inputs.batch import Batch, Operation
from headrace.inputs.fit.feed_rows import with_feed_changes
from headrace.inputs.fit.shaping.columns import Part, joined, parts_of, text_of
from headrace.inputs.fit.shaping.dependencies import key_inputs, steps_to_finish
from headrace.inputs.fit.shaping.deriving import Deriver
from headrace.inputs.fit.shaping.hashing import check_key, hashed
from headrace.inputs.fit.shaping.keyless import KeylessRows
from headrace.inputs.fit.shaping.old_names import (
    notices_of_old_names,
    with_first_names,
    with_todays_names,
)
from headrace.inputs.fit.shaping.renaming import renamed
from headrace.inputs.fit.shaping.shaped_columns import ShapedColumns
from headrace.inputs.fit.shaping.sql import parse
from headrace.inputs.roles import COLUMNS_MAX, Roles, check_columns, is_among
from headrace.inputs.shaping import Refusal, Unfinished
from headrace.inputs.values.arrays import Mask, Objects, groups_of

_TOTALS_DELETED = (
    "A record that where leaves out deletes its key's row, with its totals. To pass over such "
    "records instead, derive null for them, as in --derive 'n=CASE WHEN ... THEN n END'."
)
_NO_COLUMNS = pa.schema([])
_NOT_REPLAYABLE = " A replay cannot finish it, as {}; send it again."


def shape_batches(batches: Sequence[Batch], schema: pa.Schema, roles: Roles) -> list[Batch]:
    """Return the batches as the table takes them, with the changes of any feed among them."""
    if any(len(batch.rows) for batch in batches):
        check_key(roles.shaping)
    keyless, shaped = KeylessRows(schema, roles), []
    for given in batches:
        try:
            batch = with_todays_names(given, roles.shaping)
            if batch.is_shaped:
                shaped.append(_resumed(batch, schema, roles))
            else:
                shaped.append(keyless.without(_shaped(batch, schema, roles)))
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
            cause = type(error).__name__ if roles.shaping.secrets else first_line(error)
            raise InvalidInput(
                f"{given.origin or 'The batch'} has a column that cannot be shaped ({cause}); "
                "cast it."
            ) from error
    return shaped


def check_names(batch: Batch, roles: Roles) -> None:
    """Raise if a header without rows lacks what the key and the sequence are made from."""
    names = batch.rows.column_names
    if roles.shaping.renames:
        names = list(dict.fromkeys(map(roles.shaping.renamed, names)))
    if roles.shaping.derive and not all(is_among(name, names) for name in roles.key):
        inputs = [name for name in key_inputs(roles) if "." not in name]
        roles = replace(roles, key=inputs)
    sequence = [name for name in roles.sequence if not is_among(name, roles.shaping.derive)]
    _check_columns(names, replace(roles, sequence=sequence), batch.origin)


def without_secrets(batch: Batch, roles: Roles) -> Batch:
    """Return what tells a batch from another, with nothing from which to guess a secret.

    It does not depend on the table's types or names, which may change before a write is repeated.
    """
    shaping = roles.shaping
    if not shaping.secrets or not len(batch.rows) or batch.operation is Operation.TRUNCATE:
        return batch
    check_key(shaping)
    _check_columns(batch.rows.column_names, Roles(key=()), batch.origin)
    # A column that the table has dropped since is no secret, and was a part of the first digest.
    former = {old: new for old, new in shaping.former.items() if new}
    roles = Roles(key=roles.key, sequence=roles.sequence, shaping=replace(shaping, former=former))
    columns = ShapedColumns(renamed(batch, shaping), _NO_COLUMNS, roles, None)
    left_out = Deriver(columns, _NO_COLUMNS, roles, checks_names=False).run()
    for name in shaping.derive:  # Each chunk of a stream must have the same columns and types.
        values = columns.values(name)
        parts = [] if values is None else list(parts_of(values))
        texts = (
            p if pa.types.is_nested(p.values.type) else Part(p.rows, text_of(p.values))
            for p in parts
        )
        columns.set(name, joined(texts, columns.count))
    _hash(columns, roles, None)
    columns.drop()
    batch = with_first_names(columns.batch, shaping)
    return replace(batch, rows=batch.rows.append_column("\x01", pa.array(left_out)))


def _shaped(batch: Batch, schema: pa.Schema, roles: Roles) -> Batch:
    batch = replace(batch, is_shaped=True)
    if not len(batch.rows):
        return replace(batch, rows=pa.table({}), given={}, types={})
    _check_columns(batch.rows.column_names, replace(roles, key=(), sequence=()), batch.origin)
    notices = notices_of_old_names(batch, roles.shaping)
    batch = renamed(batch, roles.shaping)
    batch = with_feed_changes(batch, schema, replace(roles, key=key_inputs(roles)))
    file = batch.origin if batch.modified_us is not None else None
    columns = ShapedColumns(batch, schema, roles, file)
    notices += _unmatched_secrets(columns, schema, roles)
    if_left_out = _notices_of_where(columns, roles)
    batch = _run(columns, Deriver(columns, schema, roles), roles, None)
    _check_columns(batch.rows.column_names, roles, batch.origin)
    notices += if_left_out if batch.left_out is not None else []
    return replace(batch, notices=[*batch.notices, *notices]) if notices else batch


def _notices_of_where(columns: ShapedColumns, roles: Roles) -> list[str]:
    """Return what to say if rows are left out, as their deletes may come as a surprise."""
    read = parse(roles.shaping.where).columns if roles.shaping.where else []
    notices = [
        f"Records without {name!r}, which where reads, are left out, and their keys are deleted."
        for name in read
        if columns.name_of(name) is None and not is_among(name, roles.shaping.derive)
    ]
    if roles.merging.aggregate and not all(is_among(name, roles.key) for name in read):
        notices.append(_TOTALS_DELETED)
    return notices


def _resumed(batch: Batch, schema: pa.Schema, roles: Roles) -> Batch:
    """Try the expressions that failed on stored rejects again, as they are now."""
    shaping, present = roles.shaping, {name.lower() for name in batch.rows.column_names}
    due: dict[str, Mask] = {}
    refusals, file = batch.refusals, None
    if refusals is not None:
        alike: dict[Unfinished, list[int]] = {}
        for row in np.flatnonzero(refusals.astype(np.bool_)).tolist():
            if isinstance(found := refusals[row], Refusal) and found.is_stored and found.unfinished:
                alike.setdefault(found.unfinished, []).append(row)
        refusals = refusals.copy()
        for unfinished, rows in alike.items():
            if (steps := steps_to_finish(shaping, unfinished, present)) is not None:
                refusals[rows], file = None, unfinished.file
                for step in steps:
                    due.setdefault(step, np.zeros(len(batch.rows), np.bool_))[rows] = True
        batch = replace(batch, refusals=refusals)
    if not due and not any(name.lower() in present for name in shaping.unstored):
        return batch
    columns = ShapedColumns(batch, schema, roles, file)
    return _run(columns, Deriver(columns, schema, roles, due=due, checks_names=False), roles, due)


def _run(
    columns: ShapedColumns, deriver: Deriver, roles: Roles, due: Mapping[str, Mask] | None
) -> Batch:
    left_out = deriver.run()
    unhashed = _hash(columns, roles, due)
    columns.drop()
    batch, deletes = columns.finished(), columns.deletes | left_out

    # A delete needs only its key and its sequence, and a row that is left out only if it has a key.
    def matters(name: str, rows: Mask) -> Mask:
        if is_among(name, roles.key):
            return rows & ~left_out
        return rows if is_among(name, roles.sequence) else rows & ~deletes

    refusals = batch.refusals
    failed = {step: matters(step, rows) for step, rows in deriver.failed.items()}
    if any(rows.any() for rows in failed.values()):
        refusals = _with_failures(refusals, deriver, failed, columns, roles)
    for name, rows in unhashed.items():
        if (rows := matters(name, rows)).any():
            refusals = np.full(columns.count, None) if refusals is None else refusals.copy()
            reason = f"Its {name!r} has no text to hash; send it again as text, a number or a time."
            refusals[rows] = Refusal(reason).boxed()
    if not left_out.any():
        return replace(batch, refusals=refusals)
    left_out = left_out if batch.left_out is None else left_out | batch.left_out
    return replace(batch, refusals=refusals, deletes=deletes, left_out=left_out)


def _hash(columns: ShapedColumns, roles: Roles, due: Mapping[str, Mask] | None) -> dict[str, Mask]:
    """Return the rows that cannot be hashed, by column."""
    unhashed = {}
    for name in roles.shaping.hash:
        rows = np.ones(columns.count, np.bool_) if due is None else due.get(name.lower())
        if rows is None or not columns.has(name) or (values := columns.values(name)) is None:
            continue
        digests, lacks_text = hashed(values)
        if not rows.all():
            digests = joined([*parts_of(digests, rows), *parts_of(values, ~rows)], columns.count)
        columns.set(name, digests)
        unhashed[name] = lacks_text & rows
    return unhashed


def _with_failures(
    earlier: Objects | None,
    deriver: Deriver,
    failed: Mapping[str, Mask],
    columns: ShapedColumns,
    roles: Roles,
) -> Objects:
    refusals = np.full(columns.count, None) if earlier is None else earlier.copy()
    rows = np.flatnonzero(np.logical_or.reduce([*failed.values()]) & ~refusals.astype(np.bool_))
    labels = deriver.causes[rows]
    for fails in deriver.failed.values():
        labels = np.unique(2 * labels + fails[rows], return_inverse=True)[1]
    present = {name.lower() for name in columns.batch.rows.column_names}
    for _, alike in groups_of(labels):
        row = rows[alike[0]]
        reason = deriver.reasons[deriver.causes[row]]
        steps = tuple(step for step, fails in deriver.failed.items() if fails[row])
        unfinished = Unfinished(steps, tuple(sorted(roles.shaping.secrets)), columns.file)
        if any(is_among(step, roles.key) for step in steps):
            # Without its key, nothing would note that a later record has overtaken it.
            refusal = Refusal.of(reason + _NOT_REPLAYABLE.format("it has no key"), None)
        elif steps_to_finish(roles.shaping, unfinished, present) is None:
            why = "that needs a value which is not kept"
            refusal = Refusal.of(reason + _NOT_REPLAYABLE.format(why), unfinished)
        else:
            refusal = Refusal.of(reason, unfinished)
        refusals[rows[alike]] = refusal.boxed()
    return refusals


def _unmatched_secrets(columns: ShapedColumns, schema: pa.Schema, roles: Roles) -> list[str]:
    """A misspelt name here would store the very column that it was to keep out."""
    shaping, notices, given = roles.shaping, [], columns.batch.rows.column_names
    known = shaping.secrets.union(name.lower() for name in (*schema.names, *shaping.former))
    others = [name for name in given if name.lower() not in known]
    is_patch = bool(schema) and columns.batch.operation is Operation.PATCH
    for step, names in (("hash", shaping.hash), ("drop", shaping.drop)):
        for name in (n for n in names if not columns.has(n) and not is_among(n, shaping.derive)):
            if _is_field(columns, name):
                raise InvalidInput(
                    f"{name!r} is a field, and {step} takes only whole columns; derive the fields "
                    f"to keep, and drop {name.partition('.')[0]!r}."
                )
            fix = did_you_mean(name, others)
            may_leak = fix or (others and not (is_patch and step == "drop"))
            if (
                may_leak
                and not is_among(name, [*schema.names, *shaping.former])
                and not columns.deletes.all()
            ):
                fix = fix or "check its spelling."
                notices.append(f"The input has no column {name!r} to {step}; {fix}")
    return notices


def _is_field(columns: ShapedColumns, name: str) -> bool:
    root = columns.values(name.partition(".")[0])
    return root is not None and any(pa.types.is_nested(p.values.type) for p in parts_of(root))


def _check_columns(names: Sequence[str], roles: Roles, origin: str) -> None:
    """Where a file has no header, the names that an error would list are its first row."""
    try:
        check_columns(names, roles, origin, first=False)
    except MissingColumn as error:
        message, has_list, _ = str(error).partition("; its columns are ")
        if has_list and roles.shaping.secrets:
            raise MissingColumn(f"{message}; add it, or check the header.") from None
        raise
    except InvalidInput:
        if roles.shaping.secrets and len(names) <= COLUMNS_MAX:
            subject = origin or "The batch"
            raise InvalidInput(
                f"{subject} has two columns of one name; check its header."
            ) from None
        raise
