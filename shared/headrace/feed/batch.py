"""What a subscription delivers."""

import datetime as dt
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import pyarrow as pa


@dataclass(frozen=True, kw_only=True, eq=False)
class ChangeBatch:
    """One step of a subscription: some changed rows, a new schema, or a syncpoint."""

    kind: Literal["rows", "schema", "syncpoint"]
    """Which of the three it is."""
    table: str | None = None
    """As the subscription names it. None for a syncpoint."""
    version: int | None = None
    """The table's version that it belongs to. None for a syncpoint."""
    rows: pa.Table = field(repr=False)
    """The table's columns and `_change_type`. For a schema or a syncpoint, it has no rows."""
    timestamp: dt.datetime
    """Of the commit, or the syncpoint."""
    is_snapshot: bool = False
    """Its rows are part of the table's whole content, with which the subscription began."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """For a schema: the new names of the columns that were renamed, by their old ones."""
    dropped: Sequence[str] = ()
    """For a schema: the columns that were dropped, by their old names."""
    versions: Mapping[str, int | None] = field(default_factory=dict)
    """For a syncpoint: each table's version, up to which all is delivered, and nothing beyond."""
    _acknowledge: Callable[[], None] = field(repr=False)

    def ack(self) -> None:
        """Free its share of the quota, and store the position if no earlier batch is still owed."""
        self._acknowledge()
