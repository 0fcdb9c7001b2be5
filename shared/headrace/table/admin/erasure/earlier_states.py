"""The earlier states that outlive an erase, because a restore needs their tombstones and floors."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import PurePosixPath

from headrace.errors import CorruptTable
from headrace.storage.backend import FileEntry
from headrace.table.admin.erasure.scrubbing import without_notices
from headrace.table.admin.past.walk import snapshot_at
from headrace.table.core import journal
from headrace.table.core.documents import STATE, encode_document
from headrace.table.core.journal import TOMBSTONES, Segment
from headrace.table.core.keys.hashing import Hashes
from headrace.table.core.state import TableState
from headrace.table.core.view import TableView
from headrace.table.journals.tombstones import hashes_in


def earlier_states(
    view: TableView, listed: Sequence[FileEntry], oldest: int, keys: Hashes
) -> set[str]:
    """Scrub the states of the versions from `oldest` on, and return the paths that are to stay."""
    storage, first = view.storage, STATE.number_in(snapshot_at(view, oldest)) or 0
    stems = ((entry.path, PurePosixPath(entry.path).stem) for entry in listed)
    numbers = [
        int(stem) for path, stem in stems if stem.isdecimal() and path == STATE.path(int(stem))
    ]
    kept: set[str] = set()
    segments: set[Segment] = set()

    def scrub(number: int) -> None:
        with suppress(FileNotFoundError, CorruptTable):  # A crash may have left half of one.
            state = TableState.read(storage, number)
            if (scrubbed := without_notices(state)) != state:
                storage.replace(STATE.path(number), encode_document(scrubbed.to_json()))
            kept.add(STATE.path(number))
            segments.update(state.segments(TOMBSTONES))

    for _ in storage.map(scrub, [number for number in numbers if number >= first]):
        pass
    return kept | {each.path for each in segments if not _has_cells(view, each, keys)}


def _has_cells(view: TableView, segment: Segment, keys: Hashes) -> bool:
    """Only a history's tombstones have more of a key than its hash and its sequence."""
    if not view.definition.merging.scd2:
        return False
    with suppress(FileNotFoundError):
        slices = journal.read_in_slices(view.storage, segment)
        return any(len(keys.find_all(hashes_in(records))[0]) for records in slices)
    return True
