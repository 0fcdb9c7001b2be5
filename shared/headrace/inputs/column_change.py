"""Renames and drops of a table's columns, by which an old name leads to today's column."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from headrace.stored import Members

_MEMBERS = Members("renamed", "dropped", "at_us", "version")


@dataclass(frozen=True, kw_only=True)
class ColumnChange:
    """What one commit did to the columns' names. It did all at once, so two may have swapped."""

    renamed: Mapping[str, str] = field(default_factory=dict)
    dropped: Sequence[str] = field(default_factory=list)
    at_us: int = 0  # It rises from each change of a table to the next.
    version: int | None = None  # None in a table with column mapping, whose ids say as much.

    def __bool__(self) -> bool:
        return bool(self.renamed or self.dropped)

    @property
    def reused(self) -> list[str]:
        """The names that pass from one column to another."""
        return [new for new in self.renamed.values() if self.after(new) != new]

    def after(self, name: str) -> str | None:
        """Return what a column is called afterwards, or None if it is dropped."""
        if name.lower() in map(str.lower, self.dropped):
            return None
        return next((new for old, new in self.renamed.items() if old.lower() == name.lower()), name)

    def path_after(self, path: str, columns: Collection[str]) -> str | None:
        """As `after`, also for a field such as `address.city`. `columns` may have dots too."""
        root, dot, rest = path.partition(".")
        if not dot or path.lower() in map(str.lower, [*columns, *self.renamed, *self.dropped]):
            return self.after(path)
        return (new := self.after(root)) and f"{new}.{rest}"

    def all_after(self, names: Iterable[str]) -> list[str]:
        return [new for name in names if (new := self.after(name)) is not None]

    @classmethod
    def from_json(cls, stored: dict[str, Any], subject: str) -> Self:
        return cls(**_MEMBERS.load(stored, subject))

    def to_json(self) -> dict[str, Any]:
        return _MEMBERS.dump(self)


def name_after(changes: Iterable[ColumnChange], name: str) -> str | None:
    """Return what a column is called after some changes, or None if one has dropped it."""
    for change in changes:
        if (new := change.after(name)) is None:
            return None
        name = new
    return name
