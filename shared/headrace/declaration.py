"""What a user declares of a table, in flags, in `headrace.toml` or in Python."""

from dataclasses import dataclass, field

FORMATS = ["auto", "csv", "jsonl", "parquet", "arrow", "debezium", "dms"]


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


def remembered_options(format: str, delete_when: str | None) -> dict[str, str]:
    """The table keeps these two as options, because the same files read otherwise would do harm."""
    options = {} if delete_when is None else {"delete_when": delete_when}
    return options | ({"format": format} if format in ("debezium", "dms") else {})
