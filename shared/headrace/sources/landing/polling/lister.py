"""How much of a landing folder a poll looks at, and how soon the next poll must come."""

import os
import time
from collections.abc import Callable

from headrace.sources.landing.folder import LandingFolder, Listing
from headrace.sources.landing.polling.mounts import is_on_own_disk
from headrace.sources.landing.polling.watcher import FolderSubscription

_SMALL_FILES_MAX = 1000  # A whole listing of so many costs little, and can miss nothing.
_REST_SECONDS_MIN = 0.5
_REMOTE_REST_SECONDS_MIN = 2  # Requests to an object store are paid for.
_REST_PER_SECOND_OF_LISTING = 4  # A large folder must leave most of the time for loading.
_QUIET_SHARE = 0.1  # A folder that is not watched rests for this share of the time since its news.
_ANNOUNCED_WITHIN_SECONDS = 5
_WATCHED_INTERVALS = 10  # Of max_poll_interval, between the whole listings of a watched folder.


class Lister:
    """Lists one folder: whole now and then, and in between only what the watcher has named."""

    def __init__(
        self, folder: LandingFolder, subscribe: Callable[[str], FolderSubscription] | None
    ) -> None:
        self._folder, self._subscription = folder, None
        if subscribe and folder.storage.is_local:
            self._subscription = subscribe(folder.storage.location)
        self._intervals = 1
        if subscribe and folder.view.storage.is_local and is_on_own_disk(folder.log.location):
            # For the files that a command logs again, and those that other groups have loaded.
            self._log_subscription = subscribe(folder.log.location)
            self._intervals = _WATCHED_INTERVALS
        self._is_watched = self._has_missed_files = False
        self._unlogged: set[str] = set()
        self._unannounced: dict[str, float] = {}  # New files that only a listing has shown.
        self._files = 0
        self._basis: tuple[object, object] | None = None  # Of the last whole listing.
        self._listed = self._busy = time.monotonic()
        self._seconds = 0.0  # That the last listing took.
        self._has_work = True

    def list_files(self) -> Listing:
        folder, started = self._folder, time.monotonic()
        # Until this listing succeeds, the changes that it has taken are known nowhere.
        basis, self._basis = self._basis, None
        changed = self._take_changes()
        listing = None
        if changed is not None and not self._must_list_whole():
            listing = folder.list_changed(changed | self._unlogged)
        if listing is None or not self._is_on(basis):
            listing, self._listed = folder.list_files(), started
            self._files = listing.files
            if changed is not None and self._is_on(basis):
                unlogged = (entry for entry in listing.new if entry not in folder.log.latest)
                unknown = {entry.path for entry in unlogged} - self._unlogged
                unknown = {path for path in unknown if not _is_among(path, changed)}
                self._unannounced = dict.fromkeys(unknown, started) | self._unannounced
        self._basis = folder.view.options, folder.log.latest
        self._unlogged = {entry.path for entry in (*listing.new, *listing.held)}
        self._has_work = bool(listing.new or listing.loaded)
        self._seconds = time.monotonic() - started
        self._busy = started if self._has_work else self._busy
        return listing

    def rest_seconds(self) -> float:
        """Return how long the next poll may wait, unless the watcher asks for one."""
        folder, now = self._folder, time.monotonic()
        most = folder.view.options.max_poll_interval
        is_local = folder.storage.is_local and folder.view.storage.is_local
        least = min(most, _REST_SECONDS_MIN if is_local else _REMOTE_REST_SECONDS_MIN)
        least = max(least, _REST_PER_SECOND_OF_LISTING * self._seconds)
        # Each poll also wakes the loaders, in case their task was lost.
        if self._has_work or self._unannounced or folder.log.waiting:
            return least
        if self._is_watched:
            return max(least, self._listed + self._intervals * most - now)
        return max(least, min(most, _QUIET_SHARE * (now - self._busy)))

    def _take_changes(self) -> set[str] | None:
        if self._subscription is None or self._has_missed_files:
            return None
        changed = self._subscription.take()
        self._is_watched = self._subscription.watched is not None
        is_shared = changed is None and not is_on_own_disk(self._subscription.location)
        self._unannounced = {
            path: at
            for path, at in self._unannounced.items()
            if changed is not None and not _is_among(path, changed)
        }
        overdue = time.monotonic() - _ANNOUNCED_WITHIN_SECONDS
        if is_shared or any(at < overdue for at in self._unannounced.values()):
            # Another machine may write to the folder. Its files could be overtaken by this one's.
            self._has_missed_files, self._is_watched, self._unannounced = True, False, {}
            return None
        return changed

    def _must_list_whole(self) -> bool:
        options = self._folder.view.options
        return (
            self._files <= _SMALL_FILES_MAX
            or options.clean_source != "off"
            or time.monotonic() >= self._listed + self._intervals * options.max_poll_interval
        )

    def _is_on(self, basis: tuple[object, object] | None) -> bool:
        """Other options, or a seen log that was read afresh, may make any file new."""
        folder = self._folder
        return bool(basis and basis[0] == folder.view.options and basis[1] is folder.log.latest)


def _is_among(path: str, changed: set[str]) -> bool:
    """A new folder is announced, but not the files that it has by then."""
    return path in changed or ("/" in path and _is_among(os.path.dirname(path), changed))
