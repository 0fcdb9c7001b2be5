"""Changing columns' types. Not every reader can widen old files, so the files are written again.

That goes in steps, each of which commits a note of its copies, so it survives a crash and fits a
task's time. Writers carry on meanwhile, and one last commit swaps all the files.
"""

import json
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import pyarrow as pa

from headrace.delta.actions import DataFile
from headrace.delta.constraints import TEXT_TYPE
from headrace.delta.parquet import has_columns, read_data_file
from headrace.delta.schema import type_name, type_to_json, without_metadata
from headrace.delta.vectors import unmasked
from headrace.errors import InvalidInput, InvalidUsage, StorageError
from headrace.inputs.batch import Batch, Notation
from headrace.inputs.fit.casting import cast_column
from headrace.inputs.fit.leaves import find_path, leaves_of, with_type_at
from headrace.inputs.fit.periods import period_columns
from headrace.inputs.fit.widening import changed_columns
from headrace.inputs.merging import PERIOD
from headrace.inputs.roles import check_merged_types, is_among
from headrace.inputs.values.arrays import Mask, one_chunk
from headrace.inputs.values.json_values import to_json, to_python
from headrace.inputs.values.kinds import is_moment, is_number
from headrace.inputs.values.names import FieldPath
from headrace.inputs.values.plain_arrays import has_value
from headrace.storage.storage import Uploads
from headrace.table.core import journal
from headrace.table.core.definition import Definition
from headrace.table.core.fence import Preempted
from headrace.table.core.journal import TOMBSTONES
from headrace.table.core.keys import hash_type
from headrace.table.core.state import TableState
from headrace.table.core.transaction import Transaction, transact
from headrace.table.core.view import TableView
from headrace.table.journals import copies, tombstones
from headrace.table.merge.ordering import is_open_text
from headrace.table.write.preparing import Prepared, Shards, Widening, prepare

Fitted = TypeVar("Fitted")

STEP_SECONDS = 10.0
_WIDENINGS_MAX = 2000  # For one write. Each column that cannot widen takes a round of its own.


class WouldLoseValues(InvalidInput):
    """A stored value does not fit the new type."""

    def __init__(self, message: str, column: str = "") -> None:
        super().__init__(message)
        self.column = column


class Paused(Preempted):
    """A step of a widening is committed, and the write that needs it must be tried again."""


@dataclass(frozen=True)
class _Change:
    """The definition and the columns that a table is to have."""

    definition: Definition
    columns: Sequence[pa.Field]  # As they are to be. They may be new.
    # Places that change because they have had no value, unless another program has written one.
    empty: frozenset[FieldPath] = frozenset()
    dropped: Sequence[str] = ()
    nulls_misfits: bool = False
    spells_misfits: bool = False  # A column that becomes text takes any value, in JSON.


def retype(view: TableView, name: str, kind: pa.DataType) -> None:
    """Declare the type of a column, or of a field such as `price.amount`, adding it if need be."""

    def plan() -> _Change:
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
            return _Change(definition, [pa.field(name, kind)] if is_column else [])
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
        return _Change(definition, changed)

    _Retyping(view, plan).run(may_pause=False)


def change_columns(
    view: TableView,
    columns: Sequence[pa.Field],
    dropped: Sequence[str] = (),
    *,
    nulls_misfits: bool = False,
    spells_misfits: bool = False,
) -> None:
    """Add, retype and drop columns in one commit, as a source has. No type is declared by it."""

    def plan() -> _Change:
        stored, definition = {c.name: c for c in view.snapshot.schema}, view.definition
        changed = [c for c in columns if c.name not in stored or stored[c.name].type != c.type]
        for column in (column for column in changed if column.name in stored):
            _check_role(definition, stored[column.name], column.type)
        gone = [name for name in dropped if name in stored]
        valueless = tuple(path for path in definition.learned.valueless if path[0] not in gone)
        definition = replace(definition, learned=replace(definition.learned, valueless=valueless))
        return _Change(definition, changed, frozenset(), gone, nulls_misfits, spells_misfits)

    _Retyping(view, plan).run(may_pause=False)


def widen_and_prepare(
    view: TableView,
    batches: Sequence[Batch],
    shards: Shards = None,
    *,
    may_pause: bool = False,
) -> Prepared:
    """Prepare records, having first committed the wider types that they need.

    Where it may pause, it raises `Paused` after each step of a widening but the last.
    """
    return widen_until_fitted(view, partial(prepare, view, batches, shards), may_pause=may_pause)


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

    def plan() -> _Change:
        if (view.snapshot.schema, view.definition) != (before, definition):
            return _Change(view.definition, [])
        return _Change(replace(definition, learned=learned), columns, empty)

    _Retyping(view, plan).run(may_pause=may_pause)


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


class _Retyping:
    """One change of types. Masked rows are copied too, so a file's latest vector fits its copy."""

    def __init__(self, view: TableView, plan: Callable[[], _Change]) -> None:
        self._view, self._plan = view, plan
        self._target, self._schema = "", view.snapshot.schema
        self._made: dict[str, DataFile] = {}  # The copies that no commit knows, by their original.
        self._change = _Change(view.definition, [])
        self._deadline = 0.0

    def run(self, *, may_pause: bool) -> None:
        while True:
            self._deadline = time.monotonic() + STEP_SECONDS
            self._made = {}
            if transact(self._view, self._attempt):
                return
            if may_pause:
                raise Paused("A column is being widened.")

    def _attempt(self, transaction: Transaction) -> bool:
        """Return whether the change is made."""
        view = self._view
        view.check_writable()
        change, schema = self._plan(), view.snapshot.schema
        typed = {column.name for column in schema if column.type != pa.null()}
        # These describe the old type.
        columns = [without_metadata(c, {"delta.typeChanges", TEXT_TYPE}) for c in change.columns]
        retyped = [column for column in columns if column.name in typed]
        if not (columns or change.dropped) and change.definition == view.definition:
            return True
        files = list(view.snapshot.files.values()) if retyped or change.dropped else []
        if not view.may_mask and any(file.vector for file in files):
            raise InvalidUsage(
                "The table takes no new deletion vectors; first run 'headrace compact --full'."
            )
        self._change = change
        known = self._copy(transaction, files, retyped)
        uploads, state = transaction.uploads, view.state
        if any(file.path not in known for file in files):
            state = copies.with_copies(view, self._target, self._made, uploads)
            copied = [copy.path for copy in self._made.values()]
            transaction.commit("COPY FILES", state=state, keeps=copied)
            return False

        swapped = [file for file in files if known[file.path].path != file.path]
        actions = [replace(known[file.path], vector=file.vector).add() for file in swapped]
        actions += [file.remove(view.now_ms()) for file in swapped]
        if retyped or change.dropped:
            state = copies.without_copies(self._with_tombstones(state, retyped, uploads))
        definition = change.definition
        for column in (column for column in retyped if is_among(column.name, definition.key)):
            if (old := hash_type(schema.field(column.name).type)) != hash_type(column.type):
                definition = definition.with_hash_type(column.name, type_to_json(old))
        is_new = [column.name not in schema.names for column in columns]
        kept = (column for column in schema if column.name not in change.dropped)
        transaction.commit(
            "ADD COLUMNS" if any(is_new) else "CHANGE COLUMN" if columns else "DROP COLUMNS",
            actions,
            schema=pa.schema({column.name: column for column in (*kept, *columns)}.values()),
            state=state,
            definition=definition,
        )
        return True

    def _copy(
        self, transaction: Transaction, files: Sequence[DataFile], columns: Sequence[pa.Field]
    ) -> dict[str, DataFile]:
        """Copy files until the step's time is up. Return every copy that there is of them."""
        view = self._view
        types = [[column.name, type_to_json(column.type)] for column in columns]
        target = json.dumps([*types, *self._change.dropped])
        # A copy has every column, also one that its original lacks and that has been retyped since.
        before, self._schema = self._schema, view.snapshot.schema
        if target != self._target or changed_columns(before, self._schema):
            self._target, self._made = target, {}
        self._made = {
            original: copy
            for original, copy in self._made.items()
            if copy.path == original or transaction.holds(copy.path)
        }
        known = copies.read_copies(view, target) if files else {}
        waiting = [file for file in files if file.path not in known and file.path not in self._made]
        random.shuffle(waiting)  # Several writers may need the same change, and so share the work.
        for file in waiting:
            if self._made and time.monotonic() > self._deadline:
                break
            self._made[file.path] = self._copy_of(transaction, file, columns)
        return known | self._made

    def _copy_of(
        self, transaction: Transaction, file: DataFile, columns: Sequence[pa.Field]
    ) -> DataFile:
        view, definition, change = self._view, self._view.definition, self._change
        names = [*(column.name for column in columns), *change.dropped]
        # The index knows a file by its path, and holds its keys and sequences in their types.
        is_indexed = any(is_among(name, [*definition.key, *definition.sequence]) for name in names)
        is_partition = any(is_among(name, definition.partition_by) for name in names)
        if not (is_indexed or is_partition or has_columns(view.storage, file, names)):
            return file
        # A column of the same name that is added later must not find the old values.
        rows = read_data_file(view.storage, file, view.snapshot.schema).drop_columns(change.dropped)
        live = False if change.nulls_misfits else unmasked(view.mask(file), len(rows))
        for column in columns:
            _check_is_empty(rows.schema.field(column.name), rows[column.name], change.empty)
            old = rows[column.name]
            values = _spelled(old) if change.spells_misfits else _converted(old, column, live)
            rows = rows.set_column(rows.schema.get_field_index(column.name), column, values)
        buckets = view.layout.ranges_for_copy(file)
        return transaction.stage_rows(buckets, rows, file.partition_values, waits=True)

    def _with_tombstones(
        self, state: TableState, columns: Sequence[pa.Field], uploads: Uploads
    ) -> TableState:
        """Tombstones hold their sequences in the columns' types."""
        storage, sequence = self._view.storage, self._view.definition.sequence
        changed = [column for column in columns if is_among(column.name, sequence)]
        if not changed or not (segments := state.segments(TOMBSTONES)):
            return state
        rewritten = []
        for records in (
            r for segment in segments for r in journal.read_in_slices(storage, segment)
        ):
            for column in changed:
                name = tombstones.sequence_name(
                    [*map(str.lower, sequence)].index(column.name.lower())
                )
                values = _converted(records[name], column, True)
                records = records.set_column(records.schema.get_field_index(name), name, values)
            rewritten += journal.write_segment(storage, TOMBSTONES, records, uploads=uploads)
        return state.with_journal(TOMBSTONES, rewritten)


def _check_is_empty(column: pa.Field, cells: pa.ChunkedArray, paths: frozenset[FieldPath]) -> None:
    for leaf in leaves_of(column, one_chunk(cells)) if paths else ():
        if leaf.path in paths and any(map(has_value, leaf.values)):
            raise WouldLoseValues(f"Column {column.name!r} has values already.", column.name)


def _spelled(old: pa.ChunkedArray) -> pa.Array:
    values, misfits = cast_column(old, pa.string(), Notation.TYPED, declared=True)
    if misfits is None:
        return values
    return pa.array([None if v is None else to_json(v) for v in to_python(old)], pa.string())


def _converted(old: pa.ChunkedArray, column: pa.Field, live: Mask | bool) -> pa.Array:
    values, misfits = cast_column(old, column.type, Notation.TYPED, declared=True)
    if misfits is not None and len(lost := old.filter(misfits & live)):
        raise WouldLoseValues(
            f"Column {column.name!r} holds {to_json(to_python(lost[:1])[0])[:60]}, which does not "
            f"fit {type_name(column.type)}; change that row, or choose another type.",
            column.name,
        )
    return values
