"""How a table shapes each record on load, as its user declared it. `fit/shaping` does it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from headrace.inputs.column_change import ColumnChange
from headrace.stored import Members

STEPS = ("rename", "derive", "where", "hash", "drop")
FILE = "_file"  # In an expression, the path of the record's file.
WHERE = ""  # The name of `where` among those of the derived columns, none of which is empty.
_MEMBERS = Members(*STEPS, "hash_key_check", "former", "column_changes")


@dataclass(frozen=True, kw_only=True)
class Shaping:
    """The steps, in the order in which they are applied, and the names that columns once had."""

    rename: Mapping[str, str] = field(default_factory=dict)
    derive: Mapping[str, str] = field(default_factory=dict)  # Each may read those before it.
    where: str | None = None
    hash: Sequence[str] = field(default_factory=list)
    drop: Sequence[str] = field(default_factory=list)
    hash_key_check: str | None = None  # It tells one key from another, and does not give it away.
    # Names that input may still have: each with its column's name today, or None if that is gone.
    # They are apart from `rename` and `drop`, because a declaration replaces those whole.
    former: Mapping[str, str | None] = field(default_factory=dict)
    column_changes: Sequence[ColumnChange] = ()  # Oldest first.

    def __bool__(self) -> bool:
        return any(getattr(self, step) for step in STEPS) or bool(self.column_changes)

    @cached_property
    def renames(self) -> Mapping[str, str]:
        """`rename`, and then the former names that it leaves alone."""
        taken = {old.lower() for old in self.rename}
        former = {old: new for old, new in self.former.items() if new and old.lower() not in taken}
        return {**self.rename, **former}

    @cached_property
    def unstored(self) -> Sequence[str]:
        """`drop`, and the columns that the table has dropped."""
        return [*self.drop, *(name for name, new in self.former.items() if new is None)]

    @property
    def named_us(self) -> int:
        """Since when the columns have had their names, or 0 if they always have."""
        return self.column_changes[-1].at_us if self.column_changes else 0

    @property
    def secrets(self) -> frozenset[str]:
        """The columns whose values must not reach the table's folder, in lower case."""
        return frozenset(name.lower() for name in (*self.hash, *self.drop))

    @property
    def expressions(self) -> dict[str, str]:
        """Each derived column's SQL by its name in lower case, and then that of `WHERE`."""
        derived = {name.lower(): sql for name, sql in self.derive.items()}
        return derived | ({WHERE: self.where} if self.where else {})

    def renamed(self, name: str) -> str:
        """Return what the table calls a column of its input. Spaces must not hide a secret."""
        bare = name.strip()
        own = bare if bare != name and bare.lower() in self.secrets else name
        return next((new for old, new in self.renames.items() if old.lower() == bare.lower()), own)

    def spellings(self, name: str) -> list[str]:
        """Return all that an input may call a column of the table."""
        return [name, *(old for old, new in self.renames.items() if new.lower() == name.lower())]

    def aliases(self, name: str) -> list[str]:
        """Return a name of the input, and all others that its column has had in the table."""
        today = {old.lower(): new for old, new in self.former.items()}.get(name.lower()) or name
        olds = [old for old, new in self.former.items() if new and new.lower() == today.lower()]
        return list(dict.fromkeys([name, today, *olds]))

    def with_old_names(self, schema: pa.Schema) -> pa.Schema:
        """Return a table's columns under every name that an input may give them."""
        if not self.renames:
            return schema
        return pa.schema(c.with_name(name) for c in schema for name in self.spellings(c.name))

    @classmethod
    def from_json(cls, stored: dict[str, Any], subject: str) -> Self:
        changes = (ColumnChange.from_json(c, subject) for c in stored.get("column_changes", ()))
        nested = {"derive": dict(stored.get("derive", ())), "column_changes": tuple(changes)}
        return cls(**_MEMBERS.load(stored | nested, subject))

    def to_json(self) -> dict[str, Any]:
        # JSON's objects have no order.
        stored = _MEMBERS.dump(self) | {"derive": [list(pair) for pair in self.derive.items()]}
        stored["column_changes"] = [change.to_json() for change in self.column_changes]
        return {name: value for name, value in stored.items() if value}


class Unfinished(NamedTuple):
    """What a replay needs to finish shaping a row on which an expression has failed."""

    steps: tuple[str, ...]  # As in `Shaping.expressions`. The row has the results of the others.
    lost: tuple[str, ...]  # The columns that it has lost to `hash` and `drop`.
    file: str | None


class Refusal(str):
    """The reason for which shaping rejects a row, with what is left to do if that can be done."""

    unfinished: Unfinished | None = None
    is_stored: bool = False  # It was read back, so the table's shaping may have changed since.

    @classmethod
    def of(cls, reason: str, unfinished: Unfinished | None, *, is_stored: bool = False) -> Self:
        refusal = cls(reason)
        refusal.unfinished, refusal.is_stored = unfinished, is_stored
        return refusal

    def boxed(self) -> npt.NDArray[np.object_]:
        """Return what to assign to rows of an array, as NumPy would make plain text of this."""
        box = np.empty(1, object)
        box[0] = self
        return box
