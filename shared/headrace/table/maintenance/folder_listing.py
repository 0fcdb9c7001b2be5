"""The files in a table's folder, some of which may belong to other tables inside it."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from headrace.delta.log.listing import LOG
from headrace.storage.backend import FileEntry
from headrace.storage.storage import Storage
from headrace.table.core.documents import STATE_ROOT

_INNER_TABLE = re.compile(rf"(.+?/)(?:{LOG}|{STATE_ROOT})/")


@dataclass(frozen=True)
class FolderListing:
    """The files of a table's folder, without those of its log."""

    files: list[FileEntry]
    inner_tables: tuple[str, ...]  # Their folders, each with its last slash.

    @classmethod
    def read(cls, storage: Storage, skip: Callable[[str], bool] = lambda name: False) -> Self:
        listed = storage.walk(lambda name: name != LOG and skip(name), follow_links=False)
        inner = {found[1] for entry in listed if (found := _INNER_TABLE.match(entry.path))}
        return cls([e for e in listed if not e.path.startswith(f"{LOG}/")], tuple(inner))

    def is_in_inner_table(self, path: str) -> bool:
        """Such a file is that table's, unless this table's log names it."""
        return path.startswith(self.inner_tables)
