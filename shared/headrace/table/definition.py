"""What a table is created with: its key, sequence, partitions, shards and options."""

import time
import uuid
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from headrace.delta.log_listing import LOG
from headrace.delta.schema import type_from_json
from headrace.delta.storage import Storage
from headrace.errors import InvalidUsage, TableExists, TableNotFound
from headrace.inputs.roles import Roles, is_among
from headrace.table.documents import STATE_ROOT, decode_document, encode_document

PATH = f"{STATE_ROOT}/table.json"
SHARDS_MAX = 1024


@dataclass(frozen=True, kw_only=True)
class Definition:
    key: list[str]
    sequence: list[str] = field(default_factory=list)
    partition_by: list[str] = field(default_factory=list)
    shards: int = 1
    deletion_vectors: bool = True
    is_adopted: bool = False  # Another program made it, so its protocol is not raised unasked.
    types: dict[str, Any] = field(default_factory=dict)  # Declared ones, in Delta's JSON.
    options: dict[str, Any] = field(default_factory=dict)  # Only those that the user gave.
    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    created_ns: int = field(default_factory=time.time_ns)  # A cluster numbers shards by it.

    def __post_init__(self) -> None:
        if not self.key:
            raise InvalidUsage("A table needs a key: name one or more columns.")
        if type(self.shards) is not int or not 1 <= self.shards <= SHARDS_MAX:
            raise InvalidUsage(f"shards must be from 1 to {SHARDS_MAX:,}, not {self.shards!r}.")
        keys = {name.lower() for name in self.key}
        if both := [name for name in self.sequence if name.lower() in keys]:
            raise InvalidUsage(f"Column {both[0]!r} cannot be in both the key and the sequence.")

    @cached_property
    def roles(self) -> Roles:
        return Roles(
            key=self.key,
            sequence=self.sequence,
            partition_by=self.partition_by,
            types={name: type_from_json(kind) for name, kind in self.types.items()},
            takes_new_columns=self.options.get("new_columns") != "refuse",
        )

    @classmethod
    def read(cls, storage: Storage) -> Self:
        try:
            content = storage.read(PATH)
        except FileNotFoundError:
            if storage.names(LOG):
                raise TableNotFound(
                    f"{storage.location} is a Delta table that Headrace did not create, so its key "
                    "is unknown; name it with 'headrace adopt', or Table.adopt."
                ) from None
            raise TableNotFound(
                f"There is no table at {storage.location}; check the path, or create it."
            ) from None
        return cls(**decode_document(storage, PATH, content))

    def with_changes(
        self,
        storage: Storage,
        options: dict[str, Any] | None = None,
        types: dict[str, Any] | None = None,
    ) -> Self:
        """Store changed options and declared types. A process with the table open keeps the old."""
        kept = {name: kind for name, kind in self.types.items() if not is_among(name, types or {})}
        changed = replace(self, options=self.options | (options or {}), types=kept | (types or {}))
        storage.replace(PATH, encode_document(asdict(changed)))
        return changed

    def create(self, storage: Storage) -> None:
        names = set(storage.names())
        is_new = STATE_ROOT not in names and not self.is_adopted
        if is_new and LOG in names:
            raise TableExists(
                f"{storage.location} is another program's Delta table; adopt it, or use a new path."
            )
        # Vacuum deletes the Parquet files that the log does not know.
        if is_new and any(not name.startswith(".") for name in names):
            raise InvalidUsage(
                f"{storage.location} holds other files; give the table its own folder."
            )
        content = encode_document(asdict(self))
        # A request that was repeated finds its own file.
        if storage.create(PATH, content) is None and storage.read(PATH) != content:
            raise TableExists(f"There is already a table at {storage.location}; open it instead.")


def column_names(role: str, given: str | Sequence[str] | None) -> list[str]:
    """Check the columns that a user named for a role. One name may stand alone."""
    if given is None:
        return []
    names = [given] if isinstance(given, str) or not isinstance(given, Sequence) else list(given)
    if not all(isinstance(name, str) and name for name in names):
        raise InvalidUsage(f"{role} must be a list of column names, not {given!r}.")
    if len({name.lower() for name in names}) < len(names):
        raise InvalidUsage(f"{role} names a column twice: {', '.join(names)}.")
    return names


def stored_names(names: Sequence[str], columns: Sequence[str]) -> list[str]:
    """Spell role columns as the table's schema does."""
    by_lower = {column.lower(): column for column in columns}
    return [by_lower.get(name.lower(), name) for name in names]
