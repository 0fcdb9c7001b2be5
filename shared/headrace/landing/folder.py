"""A landing folder as one table's source: what is logged, and how far it is loaded."""

from typing import NamedTuple

from headrace.delta.storage import Entry, Storage
from headrace.landing.listing import Settling, list_files, source_name, split_into_batches
from headrace.landing.seen_log import SeenLog
from headrace.table.store import TableStore


class FilePosition(NamedTuple):
    """What is to be read next: a batch of the seen log, a file of it, and an offset in that."""

    batch: int = 0
    file: int = 0
    at: int = 0
    lines: int = 0


class LandingFolder:
    def __init__(self, store: TableStore, folder: Storage) -> None:
        self.store, self.storage = store, folder
        self.source = source_name(folder)
        self.log = SeenLog(store.storage, self.source)
        self._settling = Settling(folder)

    def unseen_files(self) -> list[Entry]:
        # The log first: a listing older than the log could bring back a file's earlier content.
        self.log.catch_up()
        return [entry for entry in list_files(self.storage) if entry not in self.log.seen]

    def poll(self) -> int:
        """Log the new files that have settled, and return how many there were."""
        options = self.store.options
        ready = self._settling.ready(self.unseen_files(), self.store.clock(), options.settle_time)
        logged = 0
        for batch in split_into_batches(ready, options):
            if not self.log.append(batch):
                break
            logged += len(batch)
        return logged

    def position(self) -> FilePosition:
        """Return the position at the table's latest version."""
        return FilePosition(
            *self.store.at_latest(lambda: self.store.state.position(0, self.source))
        )

    def files_to_load(self) -> int:
        position = self.position()
        self.log.catch_up()
        return sum(map(len, self.log.batches[position.batch :])) - position.file
