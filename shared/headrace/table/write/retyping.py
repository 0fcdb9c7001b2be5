"""Changing columns' types, as a user declares them, as a source has them, or as records need."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import pyarrow as pa

from headrace.delta.schema import type_name, type_to_json
from headrace.errors import InvalidUsage, StorageError
from headrace.inputs.batch import Batch
from headrace.inputs.column_change import ColumnChange
from headrace.inputs.fit.leaves import find_path, leaves_of, with_type_at
from headrace.inputs.fit.periods import period_columns
from headrace.inputs.merging import PERIOD
from headrace.inputs.roles import check_merged_types, is_among
from headrace.inputs.values.kinds import is_moment, is_number
from headrace.table.core.columns.rules import without_former
from headrace.table.core.definition import Definition
from headrace.table.core.view import TableView
from headrace.table.merge.ordering import is_open_text
from headrace.table.write.columns.rewriting import OnProgress, Rewriting, Target
from headrace.table.write.columns.values import WouldLoseValues
from headrace.table.write.preparing import Prepared, Stripes, Widening, prepare

Fitted = TypeVar("Fitted")

_WIDENINGS_MAX = 2000  # For one write. Each column that cannot widen takes a round of its own.


def retype(
    view: TableView, name: str, kind: pa.DataType, on_progress: OnProgress | None = None
) -> None:
    """Declare the type of a column, or of a field such as `price.amount`, adding it if need be."""

    def plan() -> Target:
        schema = view.snapshot.schema
        path = find_path(schema, name) or (name,)
        _check_merging(view.definition, path[0], kind if len(path) == 1 else None)
        declared = ".".join(path) if path[1:] else name
        definition = view.definition.with_type(declared, type_to_json(kind))
        if path[0] not in schema.names:
            # It may be a field of a column that has yet to show its fields.
            waiting = [path[0] for path in definition.learned.valueless if path[1:]]
            waiting += [column.name for column in schema if column.type == pa.null()]
            is_column = schema and not is_among(name.partition(".")[0], waiting)
            definition = without_former(definition, [name])
            return Target(definition, [pa.field(name, kind)] if is_column else [])
        old = schema.field(path[0])
        new = old.with_type(with_type_at(old.type, path[1:], kind))
        if path[1:] and is_among(old.name, definition.types):
            definition = view.definition.with_type(old.name, type_to_json(new.type))
        _check_role(view.definition, old, new.type)
        changed = [new] if new != old else []
        if definition.merging.scd2 and is_among(old.name, definition.sequence):
            _check_keeps_order(view, old, new.type)
            after = schema.set(schema.get_field_index(old.name), new)
            changed += period_columns(after, definition.sequence) if changed else []
        return Target(definition, changed)

    Rewriting(view, plan, on_progress).run()


def change_columns(
    view: TableView,
    columns: Sequence[pa.Field],
    dropped: Sequence[str] = (),
    *,
    nulls_misfits: bool = False,
    spells_misfits: bool = False,
) -> None:
    """Add, retype and drop columns in one commit, as a source has. No type is declared by it."""

    def plan() -> Target:
        stored, definition = {c.name: c for c in view.snapshot.schema}, view.definition
        changed = [c for c in columns if c.name not in stored or stored[c.name].type != c.type]
        for column in (column for column in changed if column.name in stored):
            _check_role(definition, stored[column.name], column.type)
        gone = [name for name in dropped if name in stored]
        valueless = tuple(path for path in definition.learned.valueless if path[0] not in gone)
        definition = replace(definition, learned=replace(definition.learned, valueless=valueless))
        return Target(
            definition,
            changed,
            names=ColumnChange(dropped=gone),
            nulls_misfits=nulls_misfits,
            spells_misfits=spells_misfits,
        )

    Rewriting(view, plan).run()


def widen_and_prepare(
    view: TableView,
    batches: Sequence[Batch],
    stripes: Stripes = None,
    *,
    may_pause: bool = False,
) -> Prepared:
    """Prepare records, having first committed the wider types that they need.

    Where it may pause, it raises `Paused` after each step of a widening but the last.
    """
    return widen_until_fitted(view, partial(prepare, view, batches, stripes), may_pause=may_pause)


def widen_until_fitted(
    view: TableView, fit: Callable[[frozenset[str]], Fitted | Widening], *, may_pause: bool
) -> Fitted:
    """Commit the wider types that `fit` asks for. It is told which columns must stay narrow."""
    kept_narrow: frozenset[str] = frozenset()
    for _ in range(_WIDENINGS_MAX):
        found = fit(kept_narrow)
        if not isinstance(found, Widening):
            return found
        if not _may_rewrite(view):
            kept_narrow |= {column.name for column in found.columns}
            continue
        try:
            _widen(view, found, may_pause=may_pause)
        except WouldLoseValues as error:
            kept_narrow |= {error.column}
    raise StorageError(
        f"The columns of {view.storage.location} keep changing, so nothing was written; try "
        "again, or declare their types."
    )


def _may_rewrite(view: TableView) -> bool:
    files, most = view.snapshot.files.values(), view.options.widen_max_rows
    if not view.may_mask and any(file.vector for file in files):
        return False
    return most is None or sum(file.rows or 0 for file in files) <= most


def _widen(view: TableView, widening: Widening, *, may_pause: bool) -> None:
    """Give inferred columns wider types, unless the table has changed since they were found."""
    before, columns, valueless = widening.before, widening.columns, widening.valueless
    definition, names = view.definition, {column.name for column in columns}
    waiting = set(definition.learned.valueless)
    kinds = {leaf.path: leaf.type for column in columns for leaf in leaves_of(column)}
    old = (leaf for name in names for leaf in leaves_of(before.field(name)))
    empty = frozenset(leaf.path for leaf in old if kinds.get(leaf.path) != leaf.type) & waiting
    waiting.update(path for path in valueless if path[0] in names)
    learned = replace(definition.learned, valueless=tuple(sorted(waiting)))

    def plan() -> Target:
        if (view.snapshot.schema, view.definition) != (before, definition):
            return Target(view.definition, [])
        return Target(replace(definition, learned=learned), columns, empty)

    Rewriting(view, plan).run(may_pause=may_pause)


def _check_merging(definition: Definition, name: str, kind: pa.DataType | None) -> None:
    if definition.merging.scd2 and is_among(name, PERIOD):
        raise InvalidUsage(f"{name} has the type of the table's sequence, so change that instead.")
    if kind is not None:
        check_merged_types({name: kind}, definition.merging)


def _check_keeps_order(view: TableView, old: pa.Field, new: pa.DataType) -> None:
    """A history's versions were cut by its sequence's order, so under another they overlap."""
    definition = view.definition
    if is_open_text(definition, old.name, old.type):
        # It is compared by what it spells, which declaring it to be text would end.
        keeps_order = new != pa.string()
    else:
        is_alike = any(test(old.type) and test(new) for test in (is_number, is_moment))
        keeps_order = is_alike or old.type in (new, pa.null())
    has_values = view.snapshot.files and (old.name,) not in definition.learned.valueless
    if has_values and not keeps_order:
        raise InvalidUsage(
            f"{old.name!r} is the sequence of a history, and as {type_name(new)} it could put the "
            "versions in another order; choose a type of numbers for numbers, or of times for "
            "times, or load a new table."
        )


def _check_role(definition: Definition, old: pa.Field, new: pa.DataType) -> None:
    def is_exact(kind: pa.DataType) -> bool:
        return bool(pa.types.is_integer(kind) or pa.types.is_decimal(kind))

    if old.type in (new, pa.null()):
        return
    if is_among(old.name, definition.partition_by):
        scales = {getattr(kind, "scale", 0) if is_exact(kind) else None for kind in (old.type, new)}
        if len(scales) > 1 or None in scales:
            raise InvalidUsage(
                f"The type of {old.name!r}, a partition column, cannot change, other than to hold "
                "larger or smaller numbers."
            )
    is_alike = any(test(old.type) and test(new) for test in (is_exact, is_moment))
    if is_among(old.name, definition.key) and not is_alike:
        raise InvalidUsage(
            f"The type of {old.name!r}, a key column, cannot change, other than among integers and "
            "decimals, or among dates and timestamps."
        )
