"""Records on their way into a table, before they are checked against its columns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa

from headrace.inputs.learned import Learned
from headrace.inputs.values.arrays import Integers, Mask, Objects
from headrace.inputs.values.spellings import Locale


class Operation(StrEnum):
    """What a record asks for: to replace its key's row, to change some columns, or to delete it."""

    UPSERT = "upsert"
    PATCH = "patch"
    DELETE = "delete"
    TRUNCATE = "truncate"  # Of no record: it is how a `Truncation` is pushed, and rejected.


class Notation(StrEnum):
    """How much a source says about types, and so how much is read into its text."""

    TYPED = "typed"  # Text is text.
    JSON = "json"  # Text may be a date or a timestamp.
    CSV = "csv"  # Text may be anything, or a spelling of null.


@dataclass(frozen=True, slots=True)
class Reject:
    """A record, or a whole file, that was not applied."""

    origin: str  # A file, a topic's partition, or empty for rows that were passed in.
    # From 1: the line of a text file, otherwise the row. A message's offset. None for a whole file.
    line: int | None
    reason: str
    record: str  # As a text file has it, otherwise its cells as a JSON object.
    operation: str = Operation.UPSERT

    def __str__(self) -> str:
        if self.line is None:
            return self.reason
        unit = "offset" if self.origin.startswith("kafka://") else "line"
        where = f"{self.origin}, {unit} {self.line}" if self.origin else f"Row {self.line}"
        return f"{where}: {self.reason}"


@dataclass(frozen=True, kw_only=True)
class Truncation:
    """A control event: all rows go. It commits alone, between the records before and after it."""

    # One row of the sequence's columns. Newer rows then stay, and older records become stale.
    sequence: pa.Table | None = None
    record: Reject | None = None  # What to keep if it is refused. Without one, a refusal raises.
    # Given what the table has learned by its turn, the reason why it must not apply, if any.
    refusal: Callable[[Learned], str | None] = lambda learned: None


# Each row's line, with its text if it had any.
Located = Sequence[tuple[int, str | None]]


def count_from_one(rows: Integers) -> Located:
    return [(row + 1, None) for row in rows.tolist()]


@dataclass(frozen=True, kw_only=True)
class RowMarks:
    """What is known of each of some rows besides its cells, in arrays as long as the rows."""

    deletes: Mask | None = None  # Where upserts and deletes are mixed.
    # The rows that give a column, where the others leave the stored value alone.
    given: Mapping[str, Mask] = field(default_factory=dict)
    # Rows that a snapshot read. Their sequence is the snapshot's position, or null.
    snapshots: Mask | None = None
    # For each row whose sequence may not be its own: its reject, should it delete nothing.
    if_stale: Objects | None = None
    # Rows that `where` has left out. Each is a delete, and counts as filtered.
    left_out: Mask | None = None
    # For each row that must be rejected whatever its cells are, the reason. Otherwise None.
    refusals: Objects | None = None
    # When each record was made, in microseconds, for a history without a sequence. -1 is unknown.
    times: Integers | None = None

    def with_marks_of(self, rows: Integers | Mask | slice) -> Self:
        """Keep only some rows' marks. The caller cuts the rows themselves to match."""
        return replace(
            self,
            given={name: sets[rows] for name, sets in self.given.items()},
            **{name: marks[rows] for name, marks in self.marks().items()},
        )

    def marks(self) -> dict[str, Any]:
        """Return the arrays that it has, other than `given`, by their names."""
        names = ("deletes", "snapshots", "if_stale", "left_out", "refusals", "times")
        return {name: marks for name in names if (marks := getattr(self, name)) is not None}


@dataclass(frozen=True, kw_only=True)
class Batch(RowMarks):
    """Some records as their source gave them, with what it takes to read and to reject them.

    A column that mixes types is a union, so that each value can be judged alone.
    """

    rows: pa.Table
    operation: Operation = Operation.UPSERT
    notation: Notation = Notation.TYPED
    locale: Locale = field(default_factory=Locale)
    types: Mapping[str, pa.DataType] = field(default_factory=dict)  # What the source says of them.
    starts_file: bool = False
    modified_us: int | None = None  # Its file's time.
    unterminated_line: int | None = None  # Its file's last line, if that has no line end.
    is_shaped: bool = False  # The table's shaping has been applied, and must not be again.
    # When its columns were named, if the table's may have been renamed since. See `ColumnChange`.
    named_us: int | None = None
    is_strict: bool = False  # One bad row fails the write, instead of being rejected.
    # Columns that come from the file's path. Their cells are text whatever the notation.
    from_path: frozenset[str] = frozenset()
    origin: str = ""
    # Finding line numbers can be slow, so it is done only for rows that are rejected.
    locate: Callable[[Integers], Located] = count_from_one
    numbers: Integers | None = None  # For each row its record's, from 0, if the reader gives them.
    # For records from several origins: it gives each reject its own, with its place there.
    place: Callable[[Reject], Reject] | None = None
    # For records that are still at hand: the table that some of them would make by themselves.
    remake: Callable[[Integers], pa.Table] | None = None
    text_bytes: int = 0  # What `locate` keeps alive.
    unparsed: Sequence[Reject] = ()
    is_ours_alone: bool = False  # No other group will keep its unparsed records.
    truncation: Truncation | None = None  # The batch then stands for that, and has no records.
    filtered: int = 0  # Records that were left out, as the user asked.
    notices: Sequence[str] = ()  # Sentences about what was assumed or rounded, each said once.
    # Files are read ahead, so what depends on earlier ones is decided by this, just before fitting.
    # It is given the table's schema, and returns the batch to fit and what is known after it.
    settle: "Callable[[Batch, pa.Schema, Learned], tuple[Batch, Learned]] | None" = None

    @cached_property
    def size(self) -> int:
        """Roughly the bytes that it holds."""
        rejects = sum(len(reject.record) + len(reject.reason) + 200 for reject in self.unparsed)
        return int(self.rows.get_total_buffer_size()) + self.text_bytes + rejects

    def are_deletes(self) -> Mask:
        is_delete = self.operation is Operation.DELETE
        return np.full(len(self.rows), is_delete) if self.deletes is None else self.deletes

    def head(self, count: int) -> "Batch":
        rows = self.rows.slice(0, min(count, len(self.rows)))
        return replace(self.with_marks_of(slice(count)), rows=rows)

    def notation_of(self, column: str) -> Notation:
        return Notation.CSV if column in self.from_path else self.notation


@dataclass(frozen=True)
class ReplayableRejects:
    """The rejected rows of a batch that were parsed, and so can be replayed once they fit."""

    batch: Batch  # Only those rows.
    positions: Integers  # For each, where it is among the write's rejects.
    good_before: Integers  # For each, how many of the write's good records arrived before it.

    def __len__(self) -> int:
        return len(self.positions)
