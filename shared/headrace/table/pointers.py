"""Documents that change only by a commit, such as the state and the definition.

Each is written first, under a new number. The commit points to it with a `txn` action, which every
program's checkpoints keep, and which a RESTORE leaves alone.
"""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from headrace.delta.snapshot import Snapshot
from headrace.delta.storage import Storage, Uploads
from headrace.table.documents import STATE_ROOT, encode_document

_RANDOM_BITS = 24


@dataclass(frozen=True)
class Pointer:
    application: str
    folder: str

    def number_in(self, snapshot: Snapshot) -> int | None:
        number: int | None = snapshot.transactions.get(self.application, {}).get("version")
        return number

    def path(self, number: int) -> str:
        return f"{STATE_ROOT}/{self.folder}/{number:020}.json"

    def write_next(
        self, storage: Storage, snapshot: Snapshot, fields: Mapping[str, Any], uploads: Uploads
    ) -> int:
        """Store a document under a higher number, which no other writer has, and return that."""
        generation = ((self.number_in(snapshot) or 0) >> _RANDOM_BITS) + 1
        number = generation << _RANDOM_BITS | secrets.randbits(_RANDOM_BITS)
        storage.write(self.path(number), encode_document(fields), uploads, is_exclusive=True)
        return number


STATE = Pointer("headrace.state", "state")
DEFINITION = Pointer("headrace.definition", "definitions")
