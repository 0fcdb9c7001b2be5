"""How a table shapes each record on load, as its user declared it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from headrace.stored import Members

_MEMBERS = Members("rename", "derive", "where", "hash", "drop")


@dataclass(frozen=True, kw_only=True)
class Shaping:
    """The steps, in the order in which they are applied."""

    rename: Mapping[str, str] = field(default_factory=dict)
    derive: Mapping[str, str] = field(default_factory=dict)
    where: str | None = None
    hash: Sequence[str] = field(default_factory=list)
    drop: Sequence[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.to_json())

    def renamed(self, name: str) -> str:
        """Return what the table calls a column of its input."""
        return next((new for old, new in self.rename.items() if old.lower() == name.lower()), name)

    @classmethod
    def from_json(cls, stored: dict[str, Any], subject: str) -> Self:
        return cls(**_MEMBERS.load(stored, subject))

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in _MEMBERS.dump(self).items() if value}
