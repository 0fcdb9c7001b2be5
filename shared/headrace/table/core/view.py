"""One process's read-only view of a table. Only a `Transaction` changes the table."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa
from pyroaring import BitMap

from headrace.delta.actions import DataFile
from headrace.delta.data.parquet import count_rows
from headrace.delta.log.listing import LOG
from headrace.delta.log.log import Log
from headrace.delta.protocol import (
    DELETION_VECTORS,
    check_readable,
    check_writable,
    is_active,
)
from headrace.delta.schema import delta_metadata
from headrace.delta.snapshot import NO_VERSION, Snapshot
from headrace.delta.vectors import Vector, read_vector
from headrace.errors import (
    CorruptTable,
    UnsupportedTable,
    first_line,
)
from headrace.inputs.column_change import ColumnChange
from headrace.inputs.formats.input_file import ReadSettings
from headrace.inputs.roles import Roles, is_among
from headrace.storage.storage import Storage
from headrace.table.core.columns.other_programs import followed, unrecorded_change
from headrace.table.core.definition import Definition, stored_names
from headrace.table.core.documents import DEFINITION, STATE, Pointer
from headrace.table.core.journal import REPLAYABLE, RETENTION_OPTIONS
from headrace.table.core.layout import Layout
from headrace.table.core.state import TableState
from headrace.table.core.trusted_time import TrustedTime

Result = TypeVar("Result")
Clock = Callable[[], float]

_SKEW_MS = 60_000  # Sound clocks may differ by this much.


class TableView:
    """A table's definition, snapshot and state, at the latest version that it has caught up with.

    It is not safe to share between threads: give each its own, from `reopen`.
    """

    def __init__(self, storage: Storage, definition: Definition, clock: Clock = time.time) -> None:
        """The definition is that of `table.json`. `catch_up` follows its changes."""
        self.storage = storage
        self._proposed_options: Mapping[str, Any] = {}
        self.remember_definition(definition, None)
        self.is_format_1 = not definition.features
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
        view = TableView(self.storage, self._committed, self.clock)
        view.definition = self.definition
        view.definition_number, view.is_format_1 = self.definition_number, self.is_format_1
        return view

    def propose_options(self, options: Mapping[str, Any]) -> None:
        """Work as if these were set, for a command that checks its input before it sets them."""
        self._proposed_options = options
        self.remember_definition(self._committed, self.definition_number)
        self._follow_columns()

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

    def mask(self, file: DataFile) -> BitMap:
        """Return the masked rows of a file. The caller must not change the bitmap."""
        if file.vector is None:
            return BitMap()
        if self._masks.get(file.path, (None,))[0] != file.vector:
            self.remember_mask(file, read_vector(self.storage, file.vector))
        return self._masks[file.path][1]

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
        self._follow_columns()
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
        columns, change = {c.name.lower(): c for c in self.snapshot.schema}, self._unrecorded
        if change.reused and self.state.segments(REPLAYABLE):
            raise UnsupportedTable(
                f"Another program has given the name {change.reused[0]!r} to another column of "
                f"{self.storage.location}, whose rejects still use it; undo that, and rename the "
                "columns with 'headrace alter'."
            )
        for name in (*definition.key, *definition.sequence):
            column = None if is_among(name, change.dropped) else columns.get(name.lower())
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
        cause = first_line(error)
        return CorruptTable(f"Table {self.storage.location} has lost a file ({cause}); restore it.")

    def remember_state(self, number: int, state: TableState) -> None:
        """Spare the view from reading back a state that this process has stored."""
        self._state = number, state

    def remember_definition(self, definition: Definition, number: int | None) -> None:
        """Work by a definition that is known to be the committed one."""
        proposed = self._proposed_options
        self.options = (
            definition.with_options(proposed) if proposed else definition
        ).parsed_options
        self.definition, self.definition_number = definition, number
        self._committed, self._unrecorded = definition, ColumnChange()
        self._followed_schema: pa.Schema | None = None

    def _follow_columns(self) -> None:
        """Work by the names that the columns have, whoever gave them those."""
        if (schema := self.snapshot.schema) is not self._followed_schema:
            self._unrecorded = unrecorded_change(self._committed, schema)
            self.definition = followed(self._committed, self._unrecorded, schema)
            self._followed_schema = schema

    def _follow_definition(self) -> None:
        number = self.number_of(DEFINITION)
        if number is not None:
            if number != self.definition_number:
                found = Definition.read_from(self.storage, DEFINITION.path(number))
                self.remember_definition(found, number)
                self.is_format_1 = False
        # Format 1 changed the definition in place, and a backup may be of that format.
        elif self.is_format_1 or self.definition_number is not None:
            found = Definition.read(self.storage)
            self.is_format_1 = not found.features
            self.remember_definition(
                found if found.features else found.migrated(self.snapshot), None
            )

    def _follow_snapshot(self) -> None:
        """Start afresh whenever the log has been reloaded into a new snapshot."""
        if self._followed is not self.snapshot or self._layout.mark != self.definition.mark:
            self._followed = self.snapshot
            self._layout = Layout(self.snapshot, self.definition.mark, self.mask)
            self._changed = self.snapshot.watch()
            self._changed.update(self._masks)
