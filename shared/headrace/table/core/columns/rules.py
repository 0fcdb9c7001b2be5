"""A table's definition, with each rule that names a column following a change of the columns."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TypeVar

from headrace.inputs.column_change import ColumnChange
from headrace.inputs.fit.shaping.sql import with_names
from headrace.inputs.learned import Learned
from headrace.inputs.merging import Merging
from headrace.inputs.roles import is_among
from headrace.inputs.shaping import Shaping
from headrace.table.core.definition import Definition

Value = TypeVar("Value")


def rules_after(
    definition: Definition, change: ColumnChange, columns: Collection[str]
) -> Definition:
    """Return a definition that has the new names. `columns` are the table's afterwards."""
    hashed_as = by_column_after(definition.hashed_as, change, columns)
    return replace(
        definition,
        key=roles_after(definition.key, change),
        sequence=roles_after(definition.sequence, change),
        partition_by=roles_after(definition.partition_by, change),
        types=by_column_after(definition.types, change, columns),
        hashed_as={name.lower(): kind for name, kind in hashed_as.items()},
        learned=_learned_after(definition.learned, change),
        shaping=steps_after(definition.shaping, change, columns),
        merging=merging_after(definition.merging, change),
    )


def with_change(definition: Definition, change: ColumnChange, *, forwards: bool) -> Definition:
    """Put a change on record. If it `forwards`, later input may still have the old names."""
    shaping, taken = definition.shaping, change.renamed.values()
    gone = [*change.dropped, *(name for name, new in shaping.former.items() if new is None)]

    def leads_to(column: str | None) -> str | None:
        """A name leads to a dropped column's until another column takes that."""
        if column is None or (is_among(column, gone) and is_among(column, taken)):
            return None
        return change.after(column) or column

    former = {old: leads_to(new) for old, new in shaping.former.items() if not is_among(old, taken)}
    if forwards:
        olds = (name for name in (*change.renamed, *change.dropped) if not is_among(name, taken))
        former |= {name: change.after(name) for name in olds}
    change = replace(change, at_us=max(change.at_us, shaping.named_us + 1))
    changes = (*shaping.column_changes, change)
    return replace(definition, shaping=replace(shaping, former=former, column_changes=changes))


def without_former(definition: Definition, names: Collection[str]) -> Definition:
    """Let these names stand for columns of their own again."""
    shaping = definition.shaping
    former = {old: new for old, new in shaping.former.items() if not is_among(old, names)}
    if former == shaping.former:
        return definition
    return replace(definition, shaping=replace(shaping, former=former))


def roles_after(names: Collection[str], change: ColumnChange) -> list[str]:
    return [change.after(name) or name for name in names]


def by_column_after(
    values: Mapping[str, Value], change: ColumnChange, columns: Collection[str]
) -> dict[str, Value]:
    after = ((change.path_after(name, columns), value) for name, value in values.items())
    return {name: value for name, value in after if name is not None}


def steps_after(shaping: Shaping, change: ColumnChange, columns: Collection[str]) -> Shaping:
    """A step that names a dropped column stays, so that it holds if the column comes back."""

    def sql_after(sql: str) -> str:
        return with_names(sql, lambda name: change.path_after(name, columns) or name)

    rename = dict(zip(shaping.rename, roles_after(shaping.rename.values(), change), strict=True))
    derived = zip(roles_after(shaping.derive, change), shaping.derive.values(), strict=True)
    return replace(
        shaping,
        rename={old: new for old, new in rename.items() if old != new},
        derive={name: sql_after(sql) for name, sql in derived},
        where=shaping.where and sql_after(shaping.where),
        hash=roles_after(shaping.hash, change),
        drop=roles_after(shaping.drop, change),
    )


def merging_after(merging: Merging, change: ColumnChange) -> Merging:
    groups = by_column_after(merging.sequence_groups, change, merging.sequence_groups)
    return replace(
        merging,
        scd2_ignore=change.all_after(merging.scd2_ignore),
        aggregate=by_column_after(merging.aggregate, change, merging.aggregate),
        sequence_groups={name: change.all_after(members) for name, members in groups.items()},
    )


def _learned_after(learned: Learned, change: ColumnChange) -> Learned:
    paths = ((change.after(path[0]), path[1:]) for path in learned.valueless)
    return replace(
        learned,
        source_columns=tuple(sorted(map(str.lower, change.all_after(learned.source_columns)))),
        valueless=tuple(sorted((name, *fields) for name, fields in paths if name is not None)),
    )
