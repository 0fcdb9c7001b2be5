"""What a user gives: a table's declaration, in flags, `headrace.toml` or Python, and rows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol, TypeAlias, get_args

Format = Literal["auto", "csv", "jsonl", "parquet", "arrow", "xlsx", "debezium", "dms"]
FORMATS: list[str] = list(get_args(Format))
Mode = Literal["upsert", "patch", "sync"]
MODES: list[str] = list(get_args(Mode))
Names: TypeAlias = str | Sequence[str]  # One name may stand alone.


class ArrowStream(Protocol):
    """Anything that hands over Arrow batches, such as a pyarrow, pandas, Polars or DuckDB table."""

    def __arrow_c_stream__(self) -> object: ...


class ArrowBatch(Protocol):
    """Anything that hands over one Arrow batch, such as a pyarrow `RecordBatch`."""

    def __arrow_c_array__(self) -> object: ...


class LazyFrame(Protocol):
    """A Polars query that has not been run."""

    def collect_schema(self) -> object: ...


Rows: TypeAlias = Iterable[Mapping[str, object]] | ArrowStream | ArrowBatch | LazyFrame
"""What a write takes: a list of dicts, a pandas or Polars frame, or any Arrow table or stream."""


@dataclass(frozen=True, kw_only=True)
class DeclaredShaping:
    """The steps that shape a table's input, as given. What was not given is None."""

    rename: Mapping[str, str] | None = None
    derive: Mapping[str, str] | None = None
    where: str | None = None
    hash: Names | None = None
    drop: Names | None = None


@dataclass(frozen=True, kw_only=True)
class DeclaredMerging:
    """A table's merge rules, as given. What was not given is None."""

    scd2: bool | None = None
    scd2_ignore: Names | None = None
    aggregate: Mapping[str, str] | None = None
    sequence_groups: Mapping[str, Names] | None = None


@dataclass(frozen=True, kw_only=True)
class Declaration:
    """A table's key, types and options, as given. What was not given is None, or empty."""

    key: list[str] | None = None
    sequence: list[str] | None = None
    partition_by: list[str] | None = None
    shards: int | None = None
    types: dict[str, str] = field(default_factory=dict)
    options: dict[str, str] = field(default_factory=dict)
    format: str = "auto"
    deletion_vectors: bool | None = None
    shaping: DeclaredShaping = DeclaredShaping()
    merging: DeclaredMerging = DeclaredMerging()
    mode: str | None = None  # Of the files that come with it, and no part of the table.


def remembered_options(format: str, delete_when: str | None) -> dict[str, str]:
    """The table keeps these two as options, because the same files read otherwise would do harm."""
    options = {} if delete_when is None else {"delete_when": delete_when}
    return options | ({"format": format} if format in ("debezium", "dms") else {})
