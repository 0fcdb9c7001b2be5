"""A subscription that `headrace.toml` declares, which a process of its own publishes."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Sink:
    """A declared subscription: the tables that it follows, and the queue for their changes."""

    name: str
    tables: dict[str, str]  # Each name, with its location.
    exchange: str
    queue: str
    broker: str | None = field(default=None, repr=False)  # None for the cluster's Redis.
    format: str = "json"
    max_queued: int = 100
    keywords: dict[str, Any] = field(default_factory=dict)  # Those of `subscribe`.
