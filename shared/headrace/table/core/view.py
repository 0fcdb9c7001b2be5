"""One process's view of a table: its definition, its latest snapshot and the state beside it."""

import random
import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa
from pyroaring import BitMap

from headrace.delta.actions import Action, DataFile, commit_info, transaction
from headrace.delta.constraints import as_declared
from headrace.delta.log import Log
from headrace.delta.log_listing import LOG
from headrace.delta.parquet import count_rows, write_data_file
from headrace.delta.protocol import (
    CHANGE_DATA_FEED,
    DELETION_VECTORS,
    check_change_columns,
    check_readable,
    check_writable,
    is_active,
    is_on,
    protocol_for,
)
from headrace.delta.schema import TIMESTAMP_NTZ, delta_metadata, nested_types, schema_to_json
from headrace.delta.snapshot import NO_VERSION, Snapshot
from headrace.delta.vectors import Vector, VectorPack, read_vector
from headrace.errors import (
    CommitUnknown,
    CorruptTable,
    InvalidInput,
    StorageError,
    UnsupportedTable,
)
from headrace.inputs.formats.input_file import ReadSettings
from headrace.inputs.roles import Roles, is_among
from headrace.inputs.values.arrays import one_chunk
from headrace.inputs.values.names import check_new_names
from headrace.storage.storage import Storage, Uploads
from headrace.table.core.definition import PATH, Definition, stored_names
from headrace.table.core.documents import DEFINITION, STATE, Pointer, encode_document
from headrace.table.core.journal import RETENTION_OPTIONS
from headrace.table.core.layout import BucketId, Layout
from headrace.table.core.state import TableState
from headrace.table.core.trusted_time import TrustedTime

Result = TypeVar("Result")
Clock = Callable[[], float]

# A retry does not use files older than this, because vacuum may take them for a crash's orphans.
UNCOMMITTED_SECONDS_MAX = 1800
_CONTENTION_SECONDS_MAX = 600
_PAUSE_SECONDS_MAX = 0.05
_SKEW_MS = 60_000  # Sound clocks may differ by this much.


class TableView:
    """Not safe to share between threads: give each its own, from `reopen`."""

    def __init__(self, storage: Storage, definition: Definition, clock: Clock = time.time) -> None:
        """The definition is that of `table.json`. `catch_up` follows its changes."""
        self.storage = storage
        self.definition = definition
        self.definition_number: int | None = None
        self.options = definition.parsed_options
        self._proposed_options: Mapping[str, Any] = {}
        self._is_format_1 = not definition.features
        self.clock = clock
        self.log = Log(storage)
        self._state: tuple[int | None, TableState] = None, TableState()
        self._followed: Snapshot | None = None
        self._layout: Layout
        self._checked_metadata: object = None
        self._masks: dict[str, tuple[Vector, BitMap]] = {}

    @classmethod
    def open(cls, storage: Storage) -> "TableView":
        return cls(storage, Definition.read(storage))

    def reopen(self) -> "TableView":
        view = TableView(self.storage, self.definition, self.clock)
        view.definition_number, view._is_format_1 = self.definition_number, self._is_format_1
        return view

    def propose_options(self, options: Mapping[str, Any]) -> None:
        """Work as if these were set, for a command that checks its input before it sets them."""
        self._proposed_options = options
        self._take_definition(self.definition, self.definition_number)

    @property
    def snapshot(self) -> Snapshot:
        return self.log.snapshot

    @property
    def version(self) -> int | None:
        return None if self.snapshot.version == NO_VERSION else self.snapshot.version

    @property
    def layout(self) -> Layout:
        self._follow_snapshot()
        return self._layout

    @property
    def state(self) -> TableState:
        number = self.number_of(STATE)
        if number != self._state[0]:
            self._state = number, TableState.read(self.storage, number)
        return self._state[1]

    def number_of(self, pointer: Pointer) -> int | None:
        number = pointer.number_in(self.snapshot)
        return None if number in self.definition.void_pointers else number

    def read_settings(self, given: ReadSettings) -> ReadSettings:
        return given.for_table(self.snapshot.schema, self.definition.roles, self.options)

    @property
    def may_mask(self) -> bool:
        is_enabled = is_active(self.snapshot, "deletionVectors", DELETION_VECTORS)
        return is_enabled and self.definition.deletion_vectors

    @property
    def roles(self) -> Roles:
        roles, constraints = self.definition.roles, self.snapshot.constraints
        return replace(roles, constraints=constraints) if constraints else roles

    def journal_retention(self, journal: str) -> float:
        return float(getattr(self.options, RETENTION_OPTIONS[journal]))

    def now_ms(self) -> int:
        return int(self.clock() * 1000)

    def expired_ms(self, retention_seconds: float) -> int:
        """Return the time at and before which records of this retention have expired."""
        return self.now_ms() - int(retention_seconds * 1000)

    @property
    def stored_time(self) -> TrustedTime:
        """Format 1 has none, and then the time at which its state was stored stands in."""
        pointer = self.snapshot.transactions.get(STATE.application, {})
        stored_ms = pointer.get("lastUpdated") if self.number_of(STATE) else None
        return self.state.time or TrustedTime(stored_ms or self.definition.created_ns // 10**6)

    def trusted_time(self) -> TrustedTime:
        return self.stored_time.after(self.now_ms())

    def stamp_ms(self) -> int:
        """Return the time for a journal's new records. A clock that is behind cannot age them."""
        trusted = self.trusted_time()
        return max(self.now_ms(), max(trusted.at_ms, trusted.leap_ms or 0) - _SKEW_MS)

    def surely_expired_ms(self, retention_seconds: float) -> int:
        """As `expired_ms`, for what cannot be undone when a clock that is ahead comes back."""
        return min(self.now_ms(), self.trusted_time().at_ms) - int(retention_seconds * 1000)

    def columns(self, names: Sequence[str]) -> pa.Schema:
        schema = self.snapshot.schema
        return pa.schema([schema.field(name) for name in stored_names(names, schema.names)])

    def write_file(
        self,
        bucket: BucketId | None,
        rows: pa.Table,
        partition: Mapping[str, str | None],
        uploads: Uploads | None = None,
    ) -> DataFile:
        for name, rules in self.snapshot.constraints.items():
            if name in rows.column_names and pa.types.is_nested(rows[name].type):
                values = as_declared(one_chunk(rows[name]), rules["type"])
                rows = rows.set_column(rows.schema.get_field_index(name), name, values)
        names = stored_names(self.definition.partition_by, list(partition))
        in_order = {name: partition[name] for name in names}
        return write_data_file(
            self.storage, self.layout.file_name(bucket), rows, in_order, self.now_ms(), uploads
        )

    def mask(self, file: DataFile) -> BitMap:
        """Return the masked rows of a file. The caller must not change the bitmap."""
        if file.vector is None:
            return BitMap()
        if self._masks.get(file.path, (None,))[0] != file.vector:
            self.remember_mask(file, read_vector(self.storage, file.vector))
        return self._masks[file.path][1]

    def new_vectors(self) -> VectorPack:
        prefers_inline = self.options.inline_vectors
        is_capped = prefers_inline or self.storage.is_local
        on_disk_max = self.options.max_vectors_on_disk if is_capped else None
        return VectorPack(self.snapshot.vectors_on_disk, on_disk_max, prefers_inline=prefers_inline)

    def remember_mask(self, file: DataFile, mask: BitMap) -> None:
        if file.vector is not None:
            self._masks[file.path] = file.vector, mask

    def catch_up(self) -> None:
        self.log.catch_up()
        check_readable(self.snapshot, self.storage.location)
        if self.snapshot.metadata and self.snapshot.metadata["id"] != self.definition.id:
            raise CorruptTable(f"{self.storage.location} now holds another table; open it again.")
        while True:
            try:
                self._follow_definition()
                break
            except FileNotFoundError as error:
                version = self.snapshot.version
                self.log.catch_up()  # Vacuum takes a definition only once there is a later one.
                if self.snapshot.version == version:
                    raise self.lost_file(error) from error
        self._follow_snapshot()
        uncounted = []
        while self._changed:
            if (file := self.snapshot.files.get(path := self._changed.pop())) is None:
                self._masks.pop(path, None)
            elif file.rows is None:  # Another program has left the count out.
                uncounted.append(file)
        with suppress(FileNotFoundError):
            for file, rows in zip(
                uncounted,
                self.storage.map(partial(count_rows, self.storage), uncounted),
                strict=True,
            ):
                self.snapshot.amend(replace(file, rows=rows))

    def check_writable(self) -> None:
        """Raise if the table has come to need what Headrace cannot do, or has lost its key."""
        metadata, definition = self.snapshot.metadata, self.definition
        check_writable(self.snapshot, self.storage.location)
        if metadata is None or metadata is self._checked_metadata:
            return
        columns = {column.name.lower(): column for column in self.snapshot.schema}
        for name in (*definition.key, *definition.sequence):
            column = columns.get(name.lower())
            if column is None or "delta.typeChanges" in delta_metadata(column):
                raise UnsupportedTable(
                    f"Another program has dropped or retyped {name!r}, a key or sequence column of "
                    f"{self.storage.location}; undo that, or copy the rows into a new table."
                )
        if [*map(str.lower, metadata["partitionColumns"])] != [
            *map(str.lower, definition.partition_by)
        ]:
            raise UnsupportedTable(
                f"Another program has changed the partition columns of {self.storage.location}; "
                "undo that, or copy the rows into a new table."
            )
        self._checked_metadata = metadata

    def at_latest(self, work: Callable[[], Result]) -> Result:
        """Run work on the latest version, and again if vacuum takes its files from under it."""
        tried = None
        while True:
            self.catch_up()
            try:
                return work()
            except FileNotFoundError as error:
                # Log cleanup takes files without making a version.
                seen = self.snapshot.version, self.storage.names(LOG)[:1]
                if tried == seen:
                    raise self.lost_file(error) from error
                tried = seen

    def lost_file(self, error: FileNotFoundError) -> CorruptTable:
        cause = str(error).partition("\n")[0]
        return CorruptTable(f"Table {self.storage.location} has lost a file ({cause}); restore it.")

    def until_committed(self, attempt: Callable[[], Result | None]) -> Result:
        """Repeat an attempt on the latest version until it returns more than None, a lost race."""
        deadline = time.monotonic() + _CONTENTION_SECONDS_MAX
        losses = 0
        while (result := self.at_latest(attempt)) is None:
            if losses >= 10 and time.monotonic() > deadline:
                raise StorageError(
                    f"Other writers won every commit to {self.storage.location} for ten minutes, "
                    "so nothing was written; try again with fewer writers."
                )
            time.sleep(random.uniform(0, min(_PAUSE_SECONDS_MAX, 0.002 * losses)))
            losses += 1
        return result

    def commit(
        self,
        operation: str,
        actions: Sequence[Action] = (),
        *,
        schema: pa.Schema | None = None,
        settings: Mapping[str, str] | None = None,
        state: TableState | None = None,
        definition: Definition | None = None,
        uploads: Uploads | None = None,
    ) -> bool:
        """Commit the next version. Return False if another writer did so first.

        After any error but `CommitUnknown`, nothing was committed, and the `uploads` are deleted.
        """
        now_ms, uploads = self.now_ms(), uploads or Uploads(self.storage)
        self.check_writable()
        header = [commit_info(operation, now_ms, self.log.next_in_commit_ms(now_ms))]
        definition, snapshot = definition or self.definition, self.snapshot
        if settings or snapshot.has_stale_marks or (schema and schema != snapshot.schema):
            header += self._metadata_actions(
                definition, schema or snapshot.schema, settings or {}, now_ms
            )
        self.leave_format_1()
        try:
            header += self._point_to(definition, state or self.state, uploads, now_ms)
            uploads.finish()
            has_won = self.log.commit([*header, *actions])
        except StorageError as error:
            if not isinstance(error, CommitUnknown):
                uploads.discard()
            raise
        if has_won:
            for txn in (action["txn"] for action in header if "txn" in action):
                if txn["appId"] == DEFINITION.application:
                    self._take_definition(definition, txn["version"])
        return has_won

    def leave_format_1(self) -> None:
        """Have the releases that know only that format refuse to open the table."""
        if self._is_format_1:
            self.storage.replace(PATH, encode_document(self.definition.to_json()))
            self._is_format_1 = False

    def _point_to(
        self, definition: Definition, state: TableState, uploads: Uploads, now_ms: int
    ) -> list[Action]:
        """Store what has changed of the two, and return the actions that point to it."""
        actions, time = [], self.trusted_time()
        is_first = self.definition_number is None
        if is_first or definition != self.definition:
            number = DEFINITION.write_next(
                self.storage, self.snapshot, definition.to_json(), uploads
            )
            actions.append(transaction(DEFINITION.application, number, now_ms))
        # The first state also stops a writer of format 1 that has the table open.
        if is_first or state != self.state or time.is_worth_storing_over(self.stored_time):
            state = replace(state, time=time)
            number = STATE.write_next(self.storage, self.snapshot, state.to_json(), uploads)
            self._state = number, state
            actions.append(transaction(STATE.application, number, now_ms))
        return actions

    def _metadata_actions(
        self, definition: Definition, schema: pa.Schema, settings: Mapping[str, str], now_ms: int
    ) -> list[Action]:
        current = self.snapshot.protocol
        metadata = self.snapshot.metadata
        if metadata is None:
            wanted = {
                DELETION_VECTORS: definition.deletion_vectors,
                CHANGE_DATA_FEED: definition.parsed_options.change_data_feed,
            }
            metadata = {
                "id": definition.id,
                "format": {"provider": "parquet", "options": {}},
                "partitionColumns": stored_names(definition.partition_by, schema.names),
                "configuration": {
                    setting: "true" for setting, is_wanted in wanted.items() if is_wanted
                },
                "createdTime": now_ms,
            }
        check_new_names(schema, self.snapshot.schema, definition.partition_by)
        configuration = {**(metadata.get("configuration") or {}), **settings}
        if is_on(configuration, CHANGE_DATA_FEED):
            check_change_columns(schema)
        protocol = protocol_for(schema, settings if current else configuration, current)
        if definition.is_adopted and protocol != current and not settings:
            _check_is_asked_for(definition, schema)
        changed = {
            "configuration": configuration,
            "schemaString": schema_to_json(schema, metadata.get("schemaString")),
        }
        return [
            *([] if protocol == current else [{"protocol": protocol}]),
            {"metaData": metadata | changed},
        ]

    def switch(self, feature: str, setting: str, *, on: bool) -> None:
        """Commit a Delta setting. A table that has no log yet takes it from its definition."""

        def attempt() -> bool | None:
            if self.version is None or is_active(self.snapshot, feature, setting) == on:
                return True
            return self.commit("SET TBLPROPERTIES", settings={setting: str(on).lower()}) or None

        self.until_committed(attempt)

    def _follow_definition(self) -> None:
        number = self.number_of(DEFINITION)
        if number is not None:
            if number != self.definition_number:
                found = Definition.read_from(self.storage, DEFINITION.path(number))
                self._take_definition(found, number)
                self._is_format_1 = False
        # Format 1 changed the definition in place, and a backup may be of that format.
        elif self._is_format_1 or self.definition_number is not None:
            found = Definition.read(self.storage)
            self._is_format_1 = not found.features
            self._take_definition(found if found.features else found.migrated(self.snapshot), None)

    def _take_definition(self, definition: Definition, number: int | None) -> None:
        proposed = self._proposed_options
        self.options = (
            definition.with_options(proposed) if proposed else definition
        ).parsed_options
        self.definition, self.definition_number = definition, number

    def _follow_snapshot(self) -> None:
        """Start afresh whenever the log has been reloaded into a new snapshot."""
        if self._followed is not self.snapshot or self._layout.mark != self.definition.mark:
            self._followed = self.snapshot
            self._layout = Layout(self.snapshot, self.definition.mark)
            self._changed = self.snapshot.watch()
            self._changed.update(self._masks)


def _check_is_asked_for(definition: Definition, schema: pa.Schema) -> None:
    for column in schema:
        is_declared = is_among(column.name, definition.types)
        if TIMESTAMP_NTZ in nested_types(column.type) and not is_declared:
            flag = shlex.quote(f"{column.name}=timestamp")
            raise InvalidInput(
                f"Column {column.name!r} has times without a zone, which would raise the "
                f"table's protocol. Take them as UTC with 'headrace alter TABLE --type "
                f"{flag}', or allow it with timestamp_ntz there."
            )
