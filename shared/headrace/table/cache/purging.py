"""Clearing a local cache of what an erase has taken out of the table."""

from contextlib import suppress
from pathlib import Path

from headrace.errors import StorageError
from headrace.table.core.documents import last_erasure
from headrace.table.core.view import TableView
from headrace.table.index.index_folder import has_index, table_folder

# These hold cells, or digests of them. The key index has only hashes and sequences.
_FOLDERS = ("copies", "digests", "tombstones")
_PURGED_FILE = "purged"  # It names the last erase that the cache is clear of.


def purge_cache(view: TableView, cache_dir: Path) -> None:
    """Delete the copies that are older than the table's last erase. Writes make them again."""
    if (erasure := last_erasure(view.snapshot)) is None or not has_index(cache_dir, view):
        return
    folder = table_folder(cache_dir, view)
    with suppress(OSError):
        if (folder / _PURGED_FILE).read_bytes() == b"%d" % erasure:
            return
    try:
        for name in _FOLDERS:
            # A writer may fill one again meanwhile, but only from the files that are live now.
            if (folder / name).exists():
                for path in (folder / name).iterdir():
                    path.unlink(missing_ok=True)
        (folder / _PURGED_FILE).write_bytes(b"%d" % erasure)
    except OSError as error:
        raise StorageError(
            f"Cannot clear the cache {folder} of erased rows ({error.strerror}); delete it."
        ) from error
