"""The files in a table's folder that may hold erased values, and that no kept version needs."""

import re
from typing import NamedTuple
from urllib.parse import quote

from headrace.delta.actions import DataFile, decode_commit, encode_commit
from headrace.delta.log.log import PRE_SCHEMA_LOG
from headrace.delta.snapshot import is_our_name
from headrace.errors import HeadraceError
from headrace.options import HOUR
from headrace.storage.backend import FileEntry
from headrace.storage.local_folder import STAGING
from headrace.storage.storage import Storage
from headrace.table.admin.erasure.dead_files import DeadFiles
from headrace.table.admin.past.columns import PastColumns
from headrace.table.admin.past.finder import KeyFinder
from headrace.table.core.documents import DEFINITION, STATE_ROOT
from headrace.table.core.view import TableView
from headrace.table.maintenance.folder_listing import FolderListing
from headrace.table.maintenance.vacuum import is_state_file

# Any other folder may be the user's, or another table.
_DELTAS_PLACE = re.compile(r"(_change_data/)?([^/]*=[^/]*/)*[^/]*")


class Leftovers(NamedTuple):
    """Files by their paths in the table."""

    deleted: list[str]
    left: list[str]  # These may hold a key, but may not be the table's to delete.


def find_leftovers(
    view: TableView,
    listed: FolderListing,
    needed: set[str],
    dead: DeadFiles,
    oldest: int,
    finder: KeyFinder,
) -> Leftovers:
    """The files were listed before a fence, and `needed` has those that its version uses."""
    found, expired = Leftovers([], []), dead.paths_before(oldest)
    for entry in listed.files:
        path = entry.path
        is_spared = path in dead.by_path or listed.is_in_inner_table(path)
        if path in needed or (is_spared and path not in expired):
            continue
        if path.startswith(f"{STATE_ROOT}/"):
            is_definition = path.startswith(f"{STATE_ROOT}/{DEFINITION.folder}/")
            if (is_state_file(path) and not is_definition) or path.startswith(STAGING):
                found.deleted.append(path)
        elif path in expired or (is_our_name(path) and _DELTAS_PLACE.fullmatch(path)):
            found.deleted.append(path)
        elif path.endswith(".parquet") and (holds := _holds_key(view, entry, finder)) is not False:
            # Another program may be about to commit one that cannot be read yet.
            is_sure = holds or entry.modified_ns / 1e9 < view.clock() - HOUR
            if is_placed := _DELTAS_PLACE.fullmatch(path):
                (found.deleted if is_sure else found.left).append(path)
            if holds and not is_placed:
                found.left.append(path)
    # No listing follows a link, and nothing is deleted through one.
    linked = filter(view.storage.is_behind_link, sorted(expired))
    found.left.extend(path for path in linked if view.storage.etag(path) is not None)
    return found


def _holds_key(view: TableView, entry: FileEntry, finder: KeyFinder) -> bool | None:
    """Return None if the file does not say."""
    file = DataFile(quote(entry.path), {}, entry.size, 0, None, None)
    try:
        rows = finder.rows_in(file, PastColumns.of(view, view.snapshot))
    except FileNotFoundError:
        return False
    except HeadraceError:
        return None
    return None if rows is None else bool(rows)


def clear_first_commit(storage: Storage) -> None:
    """The pre-schema log ends with a copy of version 0. Its name must stay taken."""
    for name in storage.names(PRE_SCHEMA_LOG)[-1:]:
        actions = decode_commit(storage.read(path := f"{PRE_SCHEMA_LOG}/{name}"))
        if len(kept := [action for action in actions if "add" not in action]) < len(actions):
            storage.replace(path, encode_commit(kept))
