"""Amounts and lists as people read them, for messages and for the Tables page."""

from collections.abc import Mapping, Sequence
from typing import Any

_ITEMS_SHOWN = 12


def describe_topic(topic: Mapping[str, Any]) -> str:
    """Say how far a table is behind a topic, as the cluster's status has it."""
    if (messages := topic["lag_messages"]) is None:
        return f"The topic {topic['topic']} has not been read yet."
    partitions = sorted(topic["partitions"], key=lambda each: -each["lag_messages"])
    behind = [f"{p['partition']}: {p['lag_messages']:,}" for p in partitions if p["lag_messages"]]
    shown = ", ".join(behind[:_ITEMS_SHOWN]) + ", ..." * (len(behind) > _ITEMS_SHOWN)
    waiting = f"The topic {topic['topic']} has {counted(messages, 'message')} waiting"
    return f"{waiting}, by partition {shown}." if behind else f"{waiting}."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:_ITEMS_SHOWN])) + ", ..." * (len(names) > _ITEMS_SHOWN)


def describe_size(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:,.{0 if unit == 'bytes' else 1}f} {unit}"
        size /= 1024
    return f"{size:,.1f} TiB"


def describe_seconds(seconds: float) -> str:
    for unit, size in [("d", 86400), ("h", 3600), ("m", 60)]:
        if seconds >= size:
            return f"{seconds / size:.1f}{unit}"
    return f"{seconds:.1f}s"
