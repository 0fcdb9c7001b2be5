"""The part of `headrace status` that shows named subscriptions."""

from collections.abc import Mapping, Sequence
from typing import Any

from headrace.cli.output import describe_seconds, describe_size, print_columns, say


def print_subscriptions(by_table: Mapping[str, Sequence[Mapping[str, Any]]]) -> None:
    rows = [
        [
            found["name"],
            table,
            "ahead of the table" if found.get("is_ahead") else f"{found['lag_versions']:,}",
            "expired" if found["lag_seconds"] is None else describe_seconds(found["lag_seconds"]),
            f"{describe_size(found['quota_used_bytes'])} of {describe_size(found['quota_bytes'])}",
            describe_seconds(found["window_seconds"]),
        ]
        for table, subscriptions in by_table.items()
        for found in subscriptions
    ]
    if rows:
        say("")
        print_columns(
            ["subscription", "table", "versions behind", "lag", "quota", "window"], sorted(rows)
        )
