"""What a table is: its key, sequence, partitions, shards, types, options and features.

`table.json` marks the folder as a table, and holds the definition until a commit points to one.
"""

import hashlib
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Self

import pyarrow as pa

from headrace.delta.log.listing import LOG
from headrace.delta.schema import type_from_json
from headrace.delta.snapshot import Snapshot
from headrace.errors import CorruptTable, InvalidUsage, TableExists, TableNotFound, UnsupportedTable
from headrace.inputs.learned import Learned
from headrace.inputs.merging import Merging
from headrace.inputs.roles import Roles, is_among
from headrace.inputs.shaping import Shaping
from headrace.options import Options
from headrace.storage.storage import Storage
from headrace.stored import Members, refuse_unknown
from headrace.table.core.documents import STATE_ROOT, document, encode_document
from headrace.table.core.keys.sharding import Reshard, Sharding, check_shards
from headrace.table.core.layout import has_bucket_name

PATH = f"{STATE_ROOT}/table.json"
MARK_LENGTH = 8

# Every table that this release writes needs these. A table of format 1 has none.
FEATURES = ("checksums", "committed_definition", "trusted_time")
_MEMBERS = Members(
    *("key", "sequence", "partition_by", "shards", "deletion_vectors", "is_adopted", "types"),
    *("options", "id", "created_ns", "features", "mark", "void_pointers", "learned"),
    *("hashed_as", "shaping", "merging", "reshards"),
)


@dataclass(frozen=True, kw_only=True)
class Definition:
    """What every writer of a table must agree on. It changes only by a commit."""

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
    features: list[str] = field(default_factory=lambda: list(FEATURES))
    # What is adopted may be a Headrace table's copy, without `_headrace/`. These tell this table's
    # files from that one's (see `Layout`), and list the pointers which that one left in the log.
    mark: str = ""
    void_pointers: list[int] = field(default_factory=list)
    # The types that key columns had before they widened, by their names in lower case.
    hashed_as: dict[str, Any] = field(default_factory=dict)
    learned: Learned = field(default_factory=Learned)
    shaping: Shaping = field(default_factory=Shaping)
    merging: Merging = field(default_factory=Merging)
    reshards: tuple[Reshard, ...] = ()  # Oldest first. Each has changed `shards` and `mark`.

    def __post_init__(self) -> None:
        if not self.key:
            raise InvalidUsage("A table needs a key: name one or more columns.")
        check_shards(self.shards)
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
            learned=self.learned,
            shaping=self.shaping,
            merging=self.merging,
        )

    @cached_property
    def hash_types(self) -> list[pa.DataType | None]:
        """For each key column, the type in which it is hashed, if that is not its own."""
        stored = (self.hashed_as.get(name.lower()) for name in self.key)
        return [kind and type_from_json(kind) for kind in stored]

    @cached_property
    def shardings(self) -> list[Sharding]:
        """The table's first division of its keys, and the one after each reshard."""
        named = [(each.shards_before, each.mark_before) for each in self.reshards]
        first, *later = [*named, (self.shards, self.mark)]
        return [Sharding(*first)] + [
            Sharding(shards, mark, number, made.after_version, made.seams)
            for number, ((shards, mark), made) in enumerate(
                zip(later, self.reshards, strict=True), 1
            )
        ]

    @property
    def sharding(self) -> Sharding:
        return self.shardings[-1]

    @property
    def stripes(self) -> int:
        """The number of the ranges of keys that have positions of their own. See `Sharding`."""
        return self.sharding.stripes

    @cached_property
    def parsed_options(self) -> Options:
        return Options.parse(self.options)

    @classmethod
    def read(cls, storage: Storage) -> Self:
        """Return what `table.json` has. All that a commit can change may be out of date."""
        try:
            return cls.read_from(storage, PATH)
        except FileNotFoundError:
            check_is_not_lost(storage)
            if storage.names(LOG):
                raise TableNotFound(
                    f"{storage.location} is a Delta table that Headrace did not create, so its key "
                    "is unknown; name it with 'headrace adopt', or Table.adopt."
                ) from None
            raise TableNotFound(
                f"There is no table at {storage.location}; check the path, or create it."
            ) from None

    @classmethod
    def read_from(cls, storage: Storage, path: str) -> Self:
        subject = f"{storage.location}/{path}"
        with document(storage, path) as stored:
            refuse_unknown("feature", stored.setdefault("features", []), FEATURES, subject)
            known = (option.name for option in fields(Options))
            refuse_unknown("option", stored.get("options", ()), known, subject)
            stored["learned"] = Learned.from_json(stored.get("learned", {}), subject)
            stored["shaping"] = Shaping.from_json(stored.get("shaping", {}), subject)
            stored["merging"] = Merging.from_json(stored.get("merging", {}), subject)
            reshards = stored.get("reshards", ())
            stored["reshards"] = tuple(Reshard.from_json(each, subject) for each in reshards)
            try:
                found = cls(**_MEMBERS.load(stored, subject))
                Options.parse(found.options)
            except InvalidUsage as error:
                raise UnsupportedTable(
                    f"{subject} has a value that this release does not know ({error}); upgrade "
                    "Headrace."
                ) from None
        return found

    def to_json(self) -> dict[str, Any]:
        stored: dict[str, Any] = _MEMBERS.dump(self) | {"learned": self.learned.to_json()}
        # Only a table that uses these has them, and a release that lacks them refuses only that.
        rules = {name: stored.pop(name).to_json() for name in ("shaping", "merging")}
        rules["reshards"] = [each.to_json() for each in stored.pop("reshards")]
        return stored | {name: value for name, value in rules.items() if value}

    def with_options(self, options: Mapping[str, Any]) -> Self:
        changed = replace(self, options={**self.options, **options})
        Options.parse(changed.options)
        return changed

    def with_type(self, column: str, kind: Any) -> Self:
        kept = {name: old for name, old in self.types.items() if not is_among(name, [column])}
        return replace(self, types=kept | {column: kind})

    def with_hash_type(self, column: str, kind: Any) -> Self:
        """Only the first counts, since that is the one in which the stored keys were hashed."""
        return replace(self, hashed_as={column.lower(): kind} | self.hashed_as)

    def migrated(self, snapshot: Snapshot) -> Self:
        """Bring one of format 1 up to date. Its adoption took any file's name at its word."""
        has_earlier_names = self.is_adopted and any(
            file.modified_ms < self.created_ns // 10**6 and has_bucket_name(file.path)
            for file in snapshot.files.values()
        )
        mark = hashlib.sha256(b"%d" % self.created_ns).hexdigest()[:MARK_LENGTH]
        return replace(self, features=list(FEATURES), mark=mark if has_earlier_names else "")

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
        content = encode_document(self.to_json())
        # A request that was repeated finds its own file.
        if storage.create(PATH, content) is None and storage.read(PATH) != content:
            raise TableExists(f"There is already a table at {storage.location}; open it instead.")


def check_is_not_lost(storage: Storage) -> None:
    """Adopting a table that has lost only `table.json` would throw away the rest of its state."""
    if storage.names(f"{STATE_ROOT}/state") and storage.etag(PATH) is None:
        raise CorruptTable(
            f"{storage.location}/{PATH} is missing. Restore it from a backup, or copy the newest "
            f"file of {STATE_ROOT}/definitions to that name."
        )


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


def by_column(keyword: str, given: object, example: str) -> Mapping[str, Any]:
    """Check that a user gave a dict by columns' names, or nothing."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise InvalidUsage(f"{keyword} must be a dict such as {example}, not {given!r}.")
    column_names(keyword, list(given))
    return given


def stored_names(names: Sequence[str], columns: Sequence[str]) -> list[str]:
    """Spell role columns as the table's schema does."""
    by_lower = {column.lower(): column for column in columns}
    return [by_lower.get(name.lower(), name) for name in names]


def select_named(rows: pa.Table, names: Sequence[str]) -> pa.Table:
    """Return some role columns of rows, however those spell them."""
    return rows.select(stored_names(names, rows.column_names))
