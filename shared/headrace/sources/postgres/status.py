"""What a mirror's reader says of itself."""

from typing import Literal

from msgspec import Struct, field

from headrace.sources.postgres.settings import TableName


class Trouble(Struct, frozen=True):
    """An error that is being retried. It is lasting if more tries are unlikely to help."""

    message: str
    is_lasting: bool


class MirroredStatus(Struct, frozen=True, kw_only=True):
    """How one table is doing."""

    name: TableName
    table_id: str | None  # Once the lake has it.
    state: Literal["waiting", "copying", "following"]
    lag_seconds: float
    settled: int  # It has what was committed before this position.
    copied_rows: int = 0
    copied_share: float = 0.0
    trouble: Trouble | None = None


class MirrorStatus(Struct, frozen=True, kw_only=True):
    """How a mirror is doing."""

    slot: str | None = None
    trouble: Trouble | None = None
    retained_bytes: int = 0  # Of the server's log, for this slot.
    retained_bytes_max: int = 0
    settled: int = 0  # The stream and the catalog are read up to this position.
    tables: list[MirroredStatus] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)  # Each table's reason.
