"""A table of the source as its catalog describes it, and which changes of that need a new copy.

The stream says nothing of most changes to a table's definition, so the catalog is compared with
what it was. Whatever may have changed a row without a message needs a copy.
"""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from headrace.sources.postgres.settings import TableName

_TEXT_OIDS = {25, 1043}  # text and varchar, between which a column changes without a rewrite.


class Column(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A column that the publication sends."""

    number: int
    name: str
    type_oid: int
    base: str  # The built-in type behind its domains and its array, or "text" for any other.
    modifier: int  # The base's.
    is_array: bool
    labels: dict[int, str]  # Of an enum, by their oids.
    makeup: str  # A digest of the enums and composite types that are nested in it.

    def has_type(self, oid: int) -> bool:
        return oid == self.type_oid or {oid, self.type_oid} == _TEXT_OIDS


class Heap(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Where rows are stored: a table itself, or one of its partitions."""

    oid: int
    sql: str  # Its quoted name.
    filenode: int  # A rewrite or a truncate changes it.
    attached: str  # The transactions that made it a partition.


class Relation(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A table at one moment."""

    oid: int
    name: TableName
    columns: list[Column]
    key: list[str]
    key_constraint: int
    is_partitioned: bool
    heaps: list[Heap]
    last_number: int  # Of any column that it has ever had.
    columns_stamp: str  # It changes with any change of a column's definition.
    defaulted: list[str]  # The columns that were added with a value for the rows of the time.
    membership: str  # It changes if the table has left the publication. Empty if it is not in it.
    listing: int | None  # The oid of the entry that names it, if the publication has one.


def why_copy(before: Relation, now: Relation, is_empty: Callable[[Heap], bool]) -> str | None:
    """Return None if the stream has told, or will tell, of every row that has changed."""
    if before.oid != now.oid:
        return "it was made anew"
    if before.membership != now.membership:
        return "its publication has changed"
    if (before.key, before.key_constraint) != (now.key, now.key_constraint):
        return "its primary key has changed"
    return _why_columns(before, now) or _why_heaps(before, now, is_empty)


def with_names_of(before: Relation, now: Relation) -> Relation | None:
    """Return a relation as it was, but with its columns' later names, if that makes a change.

    It does not if one of them has taken the name of a column that was dropped.
    """
    later = {column.number: column.name for column in now.columns}
    names = {column.name: later.get(column.number, column.name) for column in before.columns}
    is_same = all(old == new for old, new in names.items())
    if before.oid != now.oid or is_same or len(set(names.values())) < len(names):
        return None
    return replace(
        before,
        columns=[replace(column, name=names[column.name]) for column in before.columns],
        key=[names.get(name, name) for name in before.key],
        defaulted=[names.get(name, name) for name in before.defaulted],
    )


def has_only_gained(before: Relation, now: Relation) -> bool:
    """Say whether a change from before still means the same, in any column that it has."""
    names = [(column.number, column.name) for column in now.columns[: len(before.columns)]]
    return keeps_types(before, now) and names == [(c.number, c.name) for c in before.columns]


def keeps_types(before: Relation, now: Relation) -> bool:
    """Say whether it is the same table, with the same key, and no column has another type."""
    by_number = {column.number: column for column in now.columns}
    kept = ((old, by_number[old.number]) for old in before.columns if old.number in by_number)
    is_same = (before.oid, before.key_constraint) == (now.oid, now.key_constraint)
    return is_same and not any(_why_retyped(old, new) for old, new in kept)


def _why_retyped(old: Column, new: Column) -> str | None:
    is_resized = old.base == "numeric" and new.modifier != old.modifier
    if not old.has_type(new.type_oid) or is_resized or new.makeup != old.makeup:
        return f"the type of {old.name!r} has changed"
    if not old.labels.items() <= new.labels.items():
        return f"a label of {old.name!r} was renamed"
    return None


def _why_columns(before: Relation, now: Relation) -> str | None:
    by_number = {column.number: column for column in now.columns}
    for old in before.columns:
        if (new := by_number.pop(old.number, None)) is None:
            return f"the column {old.name!r} was dropped"
        if new.name != old.name:
            return f"the column {old.name!r} was renamed"
        if reason := _why_retyped(old, new):
            return reason
    for new in by_number.values():
        if new.name in now.defaulted or new.number <= before.last_number:
            return f"the column {new.name!r} was added with values"
    if by_number and len(by_number) < now.last_number - before.last_number:
        return "columns have come and gone"
    return None


def _why_heaps(before: Relation, now: Relation, is_empty: Callable[[Heap], bool]) -> str | None:
    by_oid = {heap.oid: heap for heap in now.heaps}
    # Otherwise a new file is that of a truncate, which is sent, or of a vacuum.
    may_hide_changes = (
        now.is_partitioned or now.listing is None or before.columns_stamp != now.columns_stamp
    )
    for old in before.heaps:
        if (new := by_oid.pop(old.oid, None)) is None or new.attached != old.attached:
            return "a partition was detached or dropped"
        if new.filenode != old.filenode and may_hide_changes:
            return "it was rewritten, or a partition was truncated"
    return None if all(map(is_empty, by_oid.values())) else "it has a new partition with rows"
