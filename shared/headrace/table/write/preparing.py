"""The part of a write that needs only the table's schema: casting, hashing and grouping.

It reads no file and commits nothing.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import pyarrow as pa

from headrace.errors import InvalidInput
from headrace.inputs.batch import Batch, Reject
from headrace.inputs.fit.conform import conform
from headrace.inputs.fit.fitting import Changes
from headrace.inputs.fit.widening import changed_columns
from headrace.inputs.values.names import FieldPath
from headrace.table.core.definition import Definition, select_named
from headrace.table.core.keys.hashing import Grouped, Hashes, hash_keys
from headrace.table.core.view import TableView
from headrace.table.write.partition_notice import with_partition_notice
from headrace.table.write.sharing.stripes import only_stripes

Stripes = frozenset[int] | None


@dataclass(frozen=True)
class Prepared:
    """A write's records in the table's types, grouped by key."""

    schema: pa.Schema  # The table's at the time.
    definition: Definition
    stripes: Stripes
    changes: Changes
    grouped: Grouped | None
    all_rejects: Sequence[Reject]  # Those of other stripes too.
    others: dict[frozenset[int], Changes] = field(default_factory=dict)  # To be handed out.

    def is_for(self, view: TableView, stripes: Stripes) -> bool:
        table = view.snapshot.schema, view.definition
        return table == (self.schema, self.definition) and stripes == self.stripes


@dataclass(frozen=True)
class Widening:
    """The wider types that some records need before they can be prepared."""

    before: pa.Schema
    columns: Sequence[pa.Field]
    valueless: Sequence[FieldPath]  # The fields among them that have no value yet.


def prepare(
    view: TableView,
    batches: Sequence[Batch],
    stripes: Stripes = None,
    kept_narrow: frozenset[str] = frozenset(),
    *,
    others: Sequence[frozenset[int]] = (),
) -> Prepared | Widening:
    """Fit the records to the table. Those that do not fit a column `kept_narrow` are rejected.

    `others` has the stripes of each group whose part is wanted too.
    """
    definition = view.definition  # Before its roles, which the writer's thread may change.
    schema = view.snapshot.schema
    changes = conform(batches, schema, replace(view.roles, kept_narrow=kept_narrow))
    if wider := changed_columns(schema, changes.rows.schema):
        return Widening(schema, wider, changes.learned.valueless)
    changes = with_partition_notice(view, changes)
    keys = _keys_of(changes, definition)
    hashes, all_rejects = hash_keys(keys, definition.hash_types), changes.rejects
    split = partial(only_stripes, batches, changes, hashes, keys.schema, definition)
    theirs = {each: split(each)[0] for each in others}
    if stripes is not None and len(stripes) < definition.stripes:
        changes, hashes = split(stripes)
    grouped = Grouped.by_key(hashes) if len(hashes) else None
    return Prepared(schema, definition, stripes, changes, grouped, all_rejects, theirs)


def prepare_ahead(
    view: TableView,
    batches: Sequence[Batch],
    stripes: Stripes = None,
    others: Sequence[frozenset[int]] = (),
) -> Prepared | None:
    """For another thread than the writer's. It leaves whatever is unusual to the writer."""
    with suppress(InvalidInput):
        found = prepare(view, batches, stripes, others=others) if view.snapshot.schema else None
        return found if isinstance(found, Prepared) else None
    return None


def handed_over(
    view: TableView, stripes: Stripes, changes: Changes, all_rejects: Sequence[Reject]
) -> Prepared:
    """Take records that another group has fitted to the table as it is."""
    definition = view.definition
    hashes = hashes_of_keys(definition, changes)
    grouped = Grouped.by_key(hashes) if len(hashes) else None
    return Prepared(view.snapshot.schema, definition, stripes, changes, grouped, all_rejects)


def hashes_of_keys(definition: Definition, changes: Changes) -> Hashes:
    return hash_keys(_keys_of(changes, definition), definition.hash_types)


def _keys_of(changes: Changes, definition: Definition) -> pa.Table:
    """Without records, a table may have no columns yet."""
    return select_named(changes.rows, definition.key if changes.rows.num_columns else [])
