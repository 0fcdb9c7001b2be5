"""The seen log: numbered batches of files, each stored before any of its files is read.

Put-if-absent makes every process agree on the batches, so a position in them means the same to all.
"""

from collections.abc import Sequence
from dataclasses import astuple

from headrace.delta.storage import Entry, Storage
from headrace.table.documents import STATE_ROOT, decode_document, encode_document


class SeenLog:
    def __init__(self, table: Storage, source: str) -> None:
        self._table, self._folder = table, f"{STATE_ROOT}/{source}"
        self.batches: list[list[Entry]] = []
        self.seen: set[Entry] = set()

    def catch_up(self) -> None:
        while True:
            path = self._next_path()
            try:
                fields = decode_document(self._table, path, self._table.read(path))
            except FileNotFoundError:
                return
            self._remember([Entry(*file) for file in fields["files"]])

    def append(self, files: Sequence[Entry]) -> bool:
        """Log the next batch. Return False if another process logged it first."""
        content = encode_document({"files": [astuple(file) for file in files]})
        if self._table.create(self._next_path(), content) is None:
            return False
        self._remember(list(files))
        return True

    def _remember(self, files: list[Entry]) -> None:
        self.seen.update(files)
        self.batches.append(files)

    def _next_path(self) -> str:
        return f"{self._folder}/{len(self.batches):020}.json"
