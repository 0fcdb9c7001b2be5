"""What a table has learned from its input, so that later input is read the same way."""

from dataclasses import dataclass
from typing import Any, Self

from headrace.stored import Members

_MEMBERS = Members(
    "decimal_separator",
    "date_order",
    "source_tables",
    "source_columns",
    "valueless",
    "has_other_keys",
    "column_ids",
)


@dataclass(frozen=True, kw_only=True)
class Learned:
    """What earlier input showed about a table's spellings, source tables and inferred types.

    It commits with the rows that showed it, as a part of the table's definition.
    """

    decimal_separator: str | None = None  # "." or ","
    date_order: str | None = None
    source_tables: tuple[str, ...] = ()  # Those whose Debezium events the table takes.
    source_columns: tuple[str, ...] = ()  # Theirs, by which another source table joins them.
    # The paths of the columns, fields and elements that have a type but have had no value.
    valueless: tuple[tuple[str, ...], ...] = ()
    has_other_keys: bool = False  # A message's plain key has differed from its row's.
    # With column mapping, each column's id, physical name and name. They show others' renames.
    column_ids: tuple[tuple[int, str, str], ...] = ()

    @classmethod
    def from_json(cls, stored: dict[str, Any], subject: str) -> Self:
        return cls(**{name: _frozen(v) for name, v in _MEMBERS.load(stored, subject).items()})

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in _MEMBERS.dump(self).items() if value}


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
