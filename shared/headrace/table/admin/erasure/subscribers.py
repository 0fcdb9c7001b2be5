"""Getting a table's named subscriptions past the history that an erase is about to take."""

import time
from collections.abc import Callable
from dataclasses import replace

from headrace.table.admin.erasure.reach import Past
from headrace.table.core.subscriptions import (
    FeedPosition,
    Subscribed,
    read_subscriptions,
    write_subscription,
)
from headrace.table.core.view import TableView

STALLED_SECONDS = 15.0  # A running one stores its position every two seconds.
_LOOK_SECONDS = 0.1


def behind(view: TableView, oldest: int) -> dict[str, Subscribed]:
    found = read_subscriptions(view.storage).items()
    return {name: each for name, each in found if oldest and each.position.base_version < oldest}


def is_running(subscribed: Subscribed) -> bool:
    """One that has crashed looks so too."""
    return subscribed.reached is None


def has_changes_ahead(subscribed: Subscribed, past: Past, oldest: int) -> bool:
    """Of the commits before the log's start, nobody can say that they changed nothing."""
    position = subscribed.position
    is_unknown = position.is_snapshot or position.base_version < past.oldest > 0
    return is_unknown or any(position.version <= n <= oldest for n in past.changes)


def let_pass(
    view: TableView, oldest: int, past: Past, on_progress: Callable[[str], None]
) -> list[str]:
    """Wait for the running ones while they move. Return those that must start again."""
    last, moved_at = dict[str, FeedPosition](), time.monotonic()
    while running := {n: s.position for n, s in behind(view, oldest).items() if is_running(s)}:
        if running != last:
            last, moved_at = running, time.monotonic()
        elif time.monotonic() > moved_at + STALLED_SECONDS:
            break
        on_progress(f"Waiting for the subscription {min(running)} to read the delete...")
        time.sleep(_LOOK_SECONDS)
    lost = []
    for name, subscribed in behind(view, oldest).items():
        if has_changes_ahead(subscribed, past, oldest):
            lost.append(name)
        else:
            moved = replace(subscribed, position=FeedPosition(oldest + 1), last_read=None)
            write_subscription(view.storage, name, moved)
    return lost
