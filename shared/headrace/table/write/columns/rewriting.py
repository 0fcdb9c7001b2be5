"""Giving a table other columns. Not every reader can widen old files, or find a column under
another name, so the files are written again.

That goes in steps, each of which commits a note of its copies, so it survives a crash and fits a
task's time. Writers carry on meanwhile, and one last commit swaps all the files.
"""

import json
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import pyarrow as pa

from headrace.delta.actions import Action, DataFile
from headrace.delta.column_mapping import is_mapped
from headrace.delta.constraints import TEXT_TYPE
from headrace.delta.data.parquet import has_columns, read_data_file
from headrace.delta.row_tracking import hidden_columns, schema_for_copies
from headrace.delta.schema import type_to_json, without_metadata
from headrace.delta.vectors import unmasked
from headrace.errors import InvalidUsage
from headrace.inputs.column_change import ColumnChange
from headrace.inputs.fit.widening import changed_columns
from headrace.inputs.roles import is_among
from headrace.inputs.values.names import FieldPath
from headrace.table.core.columns.rules import with_change
from headrace.table.core.definition import Definition
from headrace.table.core.fence import Preempted
from headrace.table.core.keys.hashing import hash_type
from headrace.table.core.transaction import Transaction, transact
from headrace.table.core.view import TableView
from headrace.table.journals import copies
from headrace.table.write.columns.journals import journals_after
from headrace.table.write.columns.values import check_is_empty, converted, spelled

STEP_SECONDS = 10.0

OnProgress = Callable[[int, int], None]  # It is passed the files that are done, and all of them.


class Paused(Preempted):
    """A step of a widening is committed, and the write that needs it must be tried again."""


@dataclass(frozen=True)
class Target:
    """The definition and the columns that a table is to have."""

    definition: Definition
    columns: Sequence[pa.Field] = ()  # As they are to be, under their old names. They may be new.
    # Places that change because they have had no value, unless another program has written one.
    empty: frozenset[FieldPath] = frozenset()
    names: ColumnChange = field(default_factory=ColumnChange)  # Spelled as in the schema.
    forwards: bool = False  # Later input may still have the old names.
    nulls_misfits: bool = False
    spells_misfits: bool = False  # A column that becomes text takes any value, in JSON.


def schema_after(schema: pa.Schema, names: ColumnChange) -> pa.Schema:
    kept = (column for column in schema if column.name not in names.dropped)
    return pa.schema(c.with_name(names.renamed.get(c.name, c.name)) for c in kept)


def needs_copy(view: TableView, file: DataFile, names: Sequence[str]) -> bool:
    """Say whether a file must be written again when some columns change."""
    # The index knows a file by its path, and holds its keys and sequences in their types.
    is_fixed = any(map(view.definition.roles.is_fixed, names))
    return is_fixed or has_columns(view.storage, file, names)


def names_in_files(view: TableView, names: ColumnChange) -> list[str]:
    """Return the names that data files may no longer have as they are.

    A column that takes one of them later must not find the old values.
    """
    if is_mapped(view.snapshot):
        return []
    return [*names.renamed, *names.renamed.values(), *names.dropped]


class Rewriting:
    """One change of columns. Masked rows are copied too, so a file's latest vector fits a copy."""

    def __init__(
        self, view: TableView, plan: Callable[[], Target], on_progress: OnProgress | None = None
    ) -> None:
        self._view, self._plan, self._on_progress = view, plan, on_progress
        self._label, self._schema, self._named_us = "", view.snapshot.schema, 0
        self._made: dict[str, DataFile] = {}  # The copies that no commit knows, by their original.
        self._target = Target(view.definition)
        self._deadline = 0.0

    def run(self, *, may_pause: bool = False) -> list[DataFile]:
        """Return the files that it has replaced."""
        while True:
            self._deadline = time.monotonic() + STEP_SECONDS
            self._made = {}
            if (replaced := transact(self._view, self._attempt)) is not None:
                return replaced
            if may_pause:
                raise Paused("A column is being widened.")

    def _attempt(self, transaction: Transaction) -> list[DataFile] | None:
        """Return None if there are more steps to come."""
        view = self._view
        view.check_writable()
        self._target = target = self._plan()
        typed = {column.name for column in view.snapshot.schema if column.type != pa.null()}
        # These describe the old type.
        columns = [without_metadata(c, {"delta.typeChanges", TEXT_TYPE}) for c in target.columns]
        retyped = [column for column in columns if column.name in typed]
        if not (columns or target.names) and target.definition == view.definition:
            return []
        rewrites = bool(retyped or names_in_files(view, target.names))
        files = list(view.snapshot.files.values()) if rewrites else []
        check_may_copy(view, files)
        known = self._copy(transaction, files, retyped)
        if any(file.path not in known for file in files):
            state = copies.with_copies(transaction, self._label, self._made)
            copied = [copy.path for copy in self._made.values()]
            transaction.commit("COPY FILES", state=state, keeps=copied)
            return None

        swapped = [file for file in files if known[file.path].path != file.path]
        changes_values = bool(retyped)
        actions = [
            replace(known[file.path], vector=file.vector).add(data_change=changes_values)
            for file in swapped
        ]
        actions += [file.remove(view.now_ms(), data_change=changes_values) for file in swapped]
        self._commit(transaction, actions, columns, retyped)
        return swapped

    def _commit(
        self,
        transaction: Transaction,
        actions: Sequence[Action],
        columns: Sequence[pa.Field],
        retyped: Sequence[pa.Field],
    ) -> None:
        view, target = self._view, self._target
        schema, state, names = view.snapshot.schema, view.state, target.names
        definition = target.definition
        if retyped or names:
            state = journals_after(view, definition, retyped, names, transaction.uploads)
        for column in (column for column in retyped if is_among(column.name, definition.key)):
            if (old := hash_type(schema.field(column.name).type)) != hash_type(column.type):
                definition = definition.with_hash_type(column.name, type_to_json(old))
        if names:
            version = None if is_mapped(view.snapshot) else view.snapshot.version + 1
            stamped = replace(names, at_us=time.time_ns() // 1000, version=version)
            definition = with_change(definition, stamped, forwards=target.forwards)
        operation = "RENAME COLUMN" if names.renamed else "DROP COLUMNS"
        if columns:
            is_new = any(column.name not in schema.names for column in columns)
            operation = "ADD COLUMNS" if is_new else "CHANGE COLUMN"
        by_name = {column.name: column for column in (*schema, *columns)}
        transaction.commit(
            operation,
            actions,
            schema=schema_after(pa.schema(by_name.values()), names),
            state=state,
            definition=definition,
            renamed=names.renamed,
        )

    def _copy(
        self, transaction: Transaction, files: Sequence[DataFile], columns: Sequence[pa.Field]
    ) -> dict[str, DataFile]:
        """Copy files until the step's time is up. Return every copy that there is of them."""
        view, names = self._view, self._target.names
        types = [[column.name, type_to_json(column.type)] for column in columns]
        renames = [dict(sorted(names.renamed.items()))] if names.renamed else []
        # A copy holds good for one mapping, and one state of row tracking.
        form = [mapping.schema_json] if (mapping := view.snapshot.mapping) else []
        form += [column.name for column in hidden_columns(view.snapshot)]
        label = json.dumps([*types, *sorted(names.dropped), *renames, *form])
        # A copy has every column, also one that its original lacks and that has changed since.
        before, self._schema = self._schema, view.snapshot.schema
        named_before, self._named_us = self._named_us, view.definition.shaping.named_us
        is_outdated = named_before != self._named_us or changed_columns(before, self._schema)
        if label != self._label or is_outdated:
            self._label, self._made = label, {}
        self._made = {
            original: copy
            for original, copy in self._made.items()
            if copy.path == original or transaction.holds(copy.path)
        }
        known = copies.read_copies(view, label) if files else {}
        waiting = [file for file in files if file.path not in known and file.path not in self._made]
        random.shuffle(waiting)  # Several writers may need the same change, and so share the work.
        for done, file in enumerate(waiting, len(files) - len(waiting)):
            if self._made and time.monotonic() > self._deadline:
                break
            if self._on_progress:
                self._on_progress(done, len(files))
            self._made[file.path] = self._copy_of(transaction, file, columns)
        return known | self._made

    def _copy_of(
        self, transaction: Transaction, file: DataFile, columns: Sequence[pa.Field]
    ) -> DataFile:
        view, target = self._view, self._target
        names = [*(column.name for column in columns), *names_in_files(view, target.names)]
        if not needs_copy(view, file, names):
            return file
        kept = (c for c in schema_for_copies(view.snapshot) if c.name not in target.names.dropped)
        rows = read_data_file(view.storage, file, pa.schema(kept))
        live = False if target.nulls_misfits else unmasked(view.mask(file), len(rows))
        for column in columns:
            check_is_empty(rows.schema.field(column.name), rows[column.name], target.empty)
            old = rows[column.name]
            values = spelled(old) if target.spells_misfits else converted(old, column, live)
            rows = rows.set_column(rows.schema.get_field_index(column.name), column, values)
        buckets, renamed = view.layout.ranges_for_copy(file), target.names.renamed
        return transaction.stage_rows(
            buckets, rows, file.partition_values, waits=True, renamed=renamed
        )


def check_may_copy(view: TableView, files: Sequence[DataFile]) -> None:
    if not view.may_mask and any(file.vector for file in files):
        raise InvalidUsage(
            "The table takes no new deletion vectors; first run 'headrace compact --full'."
        )
