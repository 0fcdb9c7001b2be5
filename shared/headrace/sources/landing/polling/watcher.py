"""Watching local folders, so that a quiet one costs nothing and a new file is seen at once."""

import logging
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import suppress
from typing import Any
from weakref import WeakSet

from headrace.backoff import Backoff
from headrace.errors import ServiceError
from headrace.sources.landing.listing import MARKER, is_ignored

_PATHS_MAX = 1000  # With more, a listing is about as quick as asking after each.
_TURN_MS = 200  # Changes are gathered for at most this long.
# The set of folders cannot change while it is watched, so new ones join this seldom.
_RESTART_SECONDS = 1
_AFTER_FAILURE = Backoff(first_seconds=2, seconds_max=300)

logger = logging.getLogger(__name__)

_Events = Generator[set[tuple[Any, str]], None, None]
_Identity = tuple[int, int]


class FolderSubscription:
    """What the watcher has seen in one folder. It ends when nothing refers to it any more."""

    def __init__(self, location: str, wake: Callable[[], None]) -> None:
        self.location, self.wake = location, wake
        self._lock = threading.Lock()
        self._paths: set[str] | None = None
        self.watched: _Identity | None = None  # The folder that the kernel reports on.
        self.is_wanted = True  # It is waiting to be watched.

    def take(self) -> set[str] | None:
        """Return the paths that have changed since the last call, or None if any may have."""
        with self._lock:
            if (found := _identity(self.location)) != self.watched:
                self.watched, self.is_wanted = None, found is not None
            paths = self._paths if self.watched else None
            self._paths = set() if self.watched else None
        return paths

    def note(self, path: str) -> None:
        with self._lock:
            if self._paths is not None:
                self._paths.add(path)
                self._paths = self._paths if len(self._paths) <= _PATHS_MAX else None

    def begin(self, folder: _Identity | None) -> None:
        """Note that this folder, or none, is watched from now on. Earlier changes are unknown."""
        with self._lock:
            self.watched, self.is_wanted, self._paths = folder, folder is None, None


class FolderWatcher:
    """One thread that watches all of a process's folders.

    The kernel gives each user few watchers. It also reports only what this machine does, and may
    drop events, so a subscriber must still list its folder now and then.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._subscriptions: WeakSet[FolderSubscription] = WeakSet()
        self._is_running = False
        self._failures = 0
        self._unwoken: WeakSet[FolderSubscription] = WeakSet()

    def subscribe(self, location: str, wake: Callable[[], None]) -> FolderSubscription:
        """The watcher's thread calls `wake` after changes, and when the watching begins.

        It calls it again if it raises `ServiceError`.
        """
        with self._lock:
            self._subscriptions.add(subscription := FolderSubscription(location, wake))
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, name="headrace-watcher", daemon=True).start()
        return subscription

    def _run(self) -> None:
        events: _Events | None = None
        # A short run is thereby spared the imports.
        restart_at = time.monotonic() + _RESTART_SECONDS
        while self._goes_on():
            try:
                if time.monotonic() >= restart_at:
                    events = self._with_new_folders(events)
                    restart_at = time.monotonic() + _RESTART_SECONDS
                self._deliver(next(events)) if events else time.sleep(_TURN_MS / 1000)
            except (OSError, RuntimeError) as error:
                self._failures += 1
                if self._failures == 1:
                    logger.warning("Listing the landing folders instead of watching: %s", error)
                events = None
                restart_at = time.monotonic() + _AFTER_FAILURE.seconds(self._failures)
                self._note_stopped()
            with suppress(ServiceError):
                self._wake()

    def _note_stopped(self) -> None:
        for subscription in (each for each in self._all() if each.watched):
            subscription.begin(None)
            self._unwoken.add(subscription)

    def _wake(self) -> None:
        for wake in {subscription.wake for subscription in self._unwoken}:
            wake()
        self._unwoken.clear()

    def _goes_on(self) -> bool:
        with self._lock:
            self._is_running = bool(self._subscriptions)
            return self._is_running

    def _all(self) -> list[FolderSubscription]:
        with self._lock:
            return list(self._subscriptions)

    def _with_new_folders(self, events: _Events | None) -> _Events | None:
        """The new watch begins before the old one ends, so no change falls between them."""
        if not any(each.is_wanted and _identity(each.location) for each in self._all()):
            return events
        from watchfiles import watch

        folders = {each: found for each in self._all() if (found := _identity(each.location))}
        new: _Events = watch(
            *{each.location for each in folders},
            watch_filter=None,
            debounce=_TURN_MS,
            rust_timeout=_TURN_MS,
            yield_on_timeout=True,
            force_polling=False,
            ignore_permission_denied=True,
        )
        first = next(new)
        self._deliver(next(events) if events else ())
        for subscription in (begun := [s for s in folders if s.watched != folders[s]]):
            subscription.begin(folders[subscription])
        self._deliver(first)
        self._unwoken.update(begun)
        return new

    def _deliver(self, changes: Iterable[tuple[Any, str]]) -> None:
        if not (paths := {path for _, path in changes}):
            return
        by_location = defaultdict(list)
        for subscription in self._all():
            by_location[subscription.location].append(subscription)
        self._unwoken.update(told for path in paths for told in _note(by_location, path))


def _note(
    by_location: Mapping[str, list[FolderSubscription]], path: str
) -> list[FolderSubscription]:
    """Tell those whose folder holds a path, and return them."""
    # The folder itself may have been deleted, and a new one often gets the same inode.
    for subscription in (told := list(by_location.get(path, ()))):
        subscription.begin(None)
    folder, name = os.path.split(path)
    while name and (name == MARKER or not is_ignored(name)):
        for subscription in by_location.get(folder, ()):
            subscription.note(path[len(folder) :].lstrip("/"))
            told.append(subscription)
        folder, name = os.path.split(folder)
    return told


def _identity(location: str) -> _Identity | None:
    """Return None for a folder that cannot be watched. The library takes only names in UTF-8."""
    with suppress(OSError, UnicodeEncodeError):
        status = os.stat(location.encode())
        return status.st_dev, status.st_ino
    return None
