"""Checks on the landing folders that a user names for a table."""

import os
from collections.abc import Sequence

from headrace.delta.storage import Storage
from headrace.errors import InvalidUsage
from headrace.landing.folder import LandingFolder
from headrace.landing.listing import is_ignored
from headrace.table.store import TableStore


def check_cleaning_is_known(store: TableStore, folders: Sequence[LandingFolder]) -> None:
    """A stored clean_source must not reach a folder that was only meant for a backfill."""
    known = {folder.log.source for folder in LandingFolder.all_of(store)}
    for folder in folders:
        if known and folder.log.source not in known and store.options.clean_source != "off":
            raise InvalidUsage(
                f"This table has clean_source={store.options.clean_source}, and "
                f"{folder.storage.location} is new to it; confirm or change that with --set."
            )


def check_apart(folders: Sequence[Storage], table: Storage, state: Storage) -> None:
    """Headrace's own files must not be taken for input, nor input for a table's leftovers."""
    if len({folder.location for folder in folders}) < len(folders):
        raise InvalidUsage("A landing folder is named twice; name it once, with one pattern.")
    for folder in folders:
        if os.path.isfile(folder.location):
            raise InvalidUsage(
                f"{folder.location} is a file; name its folder, or quote the pattern."
            )
        others = [("other landing folder", other) for other in folders if other is not folder]
        for name, other in [("table", table), ("--state-dir", state), *others]:
            steps = other.location.removeprefix(folder.location).split("/")
            if is_within(other.location, folder.location) and not any(map(is_ignored, steps)):
                raise InvalidUsage(f"The {name} is inside the landing folder; put it elsewhere.")
    for name, other in [("--state-dir", state), *(("landing folder", f) for f in folders)]:
        if is_within(other.location, table.location):
            raise InvalidUsage(f"The {name} is inside the table's folder; put it elsewhere.")


def is_within(inner: str, outer: str) -> bool:
    """Compare resolved locations, which may be URLs. Each is within itself."""
    return f"{inner}/".startswith(f"{outer.rstrip('/')}/")
