"""Getting a table's named subscriptions past the history that an erase is about to take."""

from collections.abc import Callable
from dataclasses import replace

from headrace.backoff import wait_while_moving
from headrace.table.admin.erasure.dead_files import DeadFiles
from headrace.table.core.subscriptions import (
    FeedPosition,
    Subscribed,
    read_durable_subscriptions,
    write_subscription,
)
from headrace.table.core.view import TableView

STALLED_SECONDS = 15.0  # A running one stores its position every two seconds.
_LOOK_SECONDS = 0.1


def behind(view: TableView, oldest: int) -> dict[str, Subscribed]:
    found = read_durable_subscriptions(view.storage).items()
    return {name: each for name, each in found if oldest and each.position.base_version < oldest}


def is_running(subscribed: Subscribed) -> bool:
    """One that has crashed looks so too."""
    return subscribed.reached is None


def has_changes_ahead(subscribed: Subscribed, dead: DeadFiles, oldest: int) -> bool:
    """Of the commits before the log's start, nobody can say that they changed nothing."""
    position = subscribed.position
    is_unknown = position.is_snapshot or position.base_version < dead.oldest > 0
    return is_unknown or any(position.version <= n <= oldest for n in dead.changes)


def let_pass(
    view: TableView, oldest: int, dead: DeadFiles, on_progress: Callable[[str], None]
) -> list[str]:
    """Wait for the running ones while they move. Return those that must start again."""

    def running() -> dict[str, FeedPosition]:
        found = {name: s.position for name, s in behind(view, oldest).items() if is_running(s)}
        if found:
            on_progress(f"Waiting for the subscription {min(found)} to read the delete...")
        return found

    wait_while_moving(running, STALLED_SECONDS, _LOOK_SECONDS)
    lost = []
    for name, subscribed in behind(view, oldest).items():
        if has_changes_ahead(subscribed, dead, oldest):
            lost.append(name)
        else:
            moved = replace(subscribed, position=FeedPosition(oldest + 1), last_read=None)
            write_subscription(view.storage, name, moved)
    return lost
