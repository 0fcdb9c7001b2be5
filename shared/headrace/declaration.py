"""What a user declares of a table, in flags, in `headrace.toml` or in Python."""

from dataclasses import dataclass

FORMATS = ["auto", "csv", "jsonl", "parquet", "arrow", "debezium", "dms"]


@dataclass(frozen=True, kw_only=True)
class Declaration:
    """A table's key, types and options, as given. What was not given is None, or empty."""

    key: list[str] | None
    sequence: list[str] | None
    partition_by: list[str] | None
    shards: int | None
    types: dict[str, str]
    options: dict[str, str]
    format: str
    deletion_vectors: bool | None = None


def remembered_options(format: str, delete_when: str | None) -> dict[str, str]:
    """The table keeps these two as options, because the same files read otherwise would do harm."""
    options = {} if delete_when is None else {"delete_when": delete_when}
    return options | ({"format": format} if format in ("debezium", "dms") else {})
