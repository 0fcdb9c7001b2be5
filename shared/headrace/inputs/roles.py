"""What a table demands of the columns that it is given."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from headrace.delta.constraints import Constraints
from headrace.delta.partitions import can_partition_by
from headrace.delta.schema import type_name
from headrace.errors import InvalidInput, MissingColumn, did_you_mean
from headrace.inputs.learned import Learned
from headrace.inputs.merging import Merging
from headrace.inputs.shaping import Shaping
from headrace.wording import listed

COLUMNS_MAX = 5_000


@dataclass(frozen=True, kw_only=True)
class Roles:
    """The columns that a table treats specially. Delta ignores the case of names, and so do we."""

    key: Sequence[str]
    sequence: Sequence[str] = ()
    partition_by: Sequence[str] = ()
    types: Mapping[str, pa.DataType] = field(default_factory=dict)  # Those that the user declared.
    constraints: Constraints = field(default_factory=dict)
    takes_new_columns: bool = True
    learned: Learned = field(default_factory=Learned)
    kept_narrow: frozenset[str] = frozenset()  # Widening these would cost or lose too much.
    shaping: Shaping = field(default_factory=Shaping)
    merging: Merging = field(default_factory=Merging)

    def is_fixed(self, name: str) -> bool:
        """Hashes, the index and the log depend on these columns' types."""
        return is_among(name, [*self.key, *self.sequence, *self.partition_by])


def is_among(name: str, names: Iterable[str]) -> bool:
    return name.lower() in map(str.lower, names)


def check_column_count(count: int, subject: str) -> None:
    if count > COLUMNS_MAX:
        raise InvalidInput(
            f"{subject} has {count:,} columns, and the limit is {COLUMNS_MAX:,}; drop some."
        )


def check_columns(names: Sequence[str], roles: Roles, origin: str, *, first: bool) -> None:
    """Raise unless rows with these columns can be written. The first rows need every role."""
    subject = origin or "The batch"
    check_column_count(len(names), subject)
    seen: dict[str, str] = {}
    for name in names:
        if name and name.lower() in seen:
            raise InvalidInput(
                f"{subject} has both a column {seen[name.lower()]!r} and a column {name!r}, which "
                "Delta cannot tell apart; rename one."
            )
        seen[name.lower()] = name
    needed = {"key": roles.key, "sequence": roles.sequence}
    if first:
        needed["partition"] = roles.partition_by
    for role, columns in needed.items():
        for name in columns:
            if name.lower() not in seen:
                fix = did_you_mean(name, names) or f"its columns are {listed(names)}."
                if {"before", "after", "op"} <= seen.keys() or {"schema", "payload"} == seen.keys():
                    fix = "if it holds Debezium's events, say so with --format debezium."
                raise MissingColumn(f"{subject} lacks the {role} column {name!r}; {fix}")


def check_merged_types(types: Mapping[str, pa.DataType], merging: Merging) -> None:
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_null)
    compared = [*merging.aggregated("min", "max"), *merging.sequence_groups]
    for name, kind in types.items():
        if is_among(name, merging.aggregated("sum")) and not any(test(kind) for test in tests):
            raise InvalidInput(
                f"Column {name!r} is a sum, so it must be a number, not {type_name(kind)}."
            )
        if is_among(name, compared) and pa.types.is_nested(kind):
            raise InvalidInput(
                f"Column {name!r} is nested, so it has no order for min, max or a sequence group."
            )


def check_role_types(schema: Iterable[pa.Field], roles: Roles) -> None:
    for column in schema:
        kind, name = column.type, column.name
        if roles.merging:
            check_merged_types({name: kind}, roles.merging)
        if is_among(name, [*roles.key, *roles.sequence]) and pa.types.is_nested(kind):
            raise InvalidInput(f"Column {name!r} is nested, so it cannot be a key or a sequence.")
        if is_among(name, roles.partition_by) and not can_partition_by(kind):
            raise InvalidInput(
                f"A table cannot be partitioned by {name!r}, of type {type_name(kind)}; "
                "use a text, integer, boolean, date, timestamp or decimal column."
            )
