"""How a table merges records with its rows, as its user declared it. `table/merge` does it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import pyarrow as pa

from headrace.stored import Members

START_AT, END_AT = "__START_AT", "__END_AT"
PERIOD = (START_AT, END_AT)
FUNCTIONS = ("sum", "min", "max", "first", "last_non_null")
_MEMBERS = Members("scd2", "scd2_ignore", "aggregate", "sequence_groups")


@dataclass(frozen=True, kw_only=True)
class Merging:
    """What a table does other than replace a key's row. It is fixed when the table is created."""

    scd2: bool = False
    scd2_ignore: Sequence[str] = field(default_factory=list)
    aggregate: Mapping[str, str] = field(default_factory=dict)  # A function for each column.
    sequence_groups: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.scd2 or self.scd2_ignore or self.combines)

    @property
    def combines(self) -> bool:
        """Whether some cells of a record count even after a newer one."""
        return bool(self.aggregate or self.sequence_groups)

    def left_alone(self, given: Collection[str]) -> set[str]:
        """Return the columns that an upsert with only these does not null. All in lower case."""
        groups = (
            [sequence, *columns]
            for sequence, columns in self.sequence_groups.items()
            if sequence.lower() not in given
        )
        return {name.lower() for names in (self.aggregate, *groups) for name in names}

    def aggregated(self, *functions: str) -> list[str]:
        return [name for name, function in self.aggregate.items() if function in functions]

    def without_period(self, schema: pa.Schema) -> pa.Schema:
        """Return the columns that records give, which are all but a history's own two."""
        return pa.schema(c for c in schema if c.name not in PERIOD) if self.scd2 else schema

    @classmethod
    def from_json(cls, stored: dict[str, Any], subject: str) -> Self:
        return cls(**_MEMBERS.load(stored, subject))

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in _MEMBERS.dump(self).items() if value}
