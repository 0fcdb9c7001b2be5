"""The transaction: the one owner of staged files, their age limit and clean-up, and of retries.

A commit for version N+1 is computed from version N, and created with put-if-absent. An attempt that
loses that race is run again on the latest version, and may use the files that it has staged.

A slow attempt would lose to a quick writer every time. So one that has lost for long commits an
empty version that reserves the next, and the others wait for that. It only saves races.
"""

import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from threading import Lock
from typing import Any, Self, TypeVar

import pyarrow as pa

from headrace.backoff import Backoff
from headrace.delta import row_tracking
from headrace.delta.actions import ENGINE, Action, DataFile, commit_info, transaction
from headrace.delta.data.parquet import write_data_file
from headrace.delta.data.stored_form import StoredForm
from headrace.delta.schema import schema_from_json
from headrace.delta.vectors import VectorPack
from headrace.errors import (
    CommitUnknown,
    StorageError,
)
from headrace.failpoints import Failpoint
from headrace.storage.storage import Uploads
from headrace.table.core import journal
from headrace.table.core.columns.other_programs import with_column_ids
from headrace.table.core.definition import PATH, Definition, stored_names
from headrace.table.core.documents import DEFINITION, STATE, Pointer, encode_document, last_erasure
from headrace.table.core.journal import FOLDED, Segment
from headrace.table.core.layout import BucketRanges
from headrace.table.core.metadata import changes_columns, metadata_actions, stored_form
from headrace.table.core.state import TableState
from headrace.table.core.view import TableView

Result = TypeVar("Result")

# A retry does not use files older than this, because vacuum may take them for a crash's orphans.
UNCOMMITTED_SECONDS_MAX = 1800
_CONTENTION_SECONDS_MAX = 600
_LOSSES_MIN = 10
# A transaction reserves a version once it has lost so many races, for so long.
_STARVED_LOSSES, _STARVED_SECONDS = 5, 5
_RESERVED_SECONDS = 20  # A worker that waits for so long is still within its task's time limit.
_RESERVE = "RESERVE"
KEY_CHANGE = "CHANGE KEY"  # The operation that takes out every row, and gives a table another key.
_AFTER_LOST_RACE = Backoff(first_seconds=0.001, seconds_max=0.05, jitter=1)
_LOOK_SECONDS = 0.05

# Before a data file is written. It passes the rows, or their first piece.
STAGING_ROWS = Failpoint("staging rows")
# Just before the log is written, and after that has succeeded. They pass the operation.
BEFORE_COMMIT = Failpoint("before a commit")
AFTER_COMMIT = Failpoint("after a commit")
# Passes nothing, each time that a commit finds the next version reserved, and waits.
GIVING_WAY = Failpoint("giving way")


class _LostRace(Exception):
    """Another writer has created the version."""


def transact(view: TableView, attempt: Callable[["Transaction"], Result]) -> Result:
    """Run an attempt on the latest version, and again for as long as its commit loses the race."""
    with Transaction(view) as transaction:
        return transaction.run(attempt)


class Transaction:
    """One commit in the making, with the files that are staged for it.

    Leaving its `with` block deletes the staged files that no commit refers to. Those of a commit
    whose outcome is unknown stay, and vacuum later finds out whether they are needed.
    """

    def __init__(self, view: TableView) -> None:
        self.view = view
        self.uploads = Uploads(view.storage)  # A journal stages its segments through these.
        self._started = view.clock()  # Of the attempt in hand.
        self._staged_at: dict[str, float] = {}  # For data files, and those of earlier attempts.
        self._vectors: set[str] = set()  # Of the attempt in hand.
        self._documents: set[str] = set()
        self._referenced: set[str] = set()  # By a commit that has landed, or may have.
        self._form: StoredForm | None = None
        self._forms: dict[str, StoredForm] = {}  # Those that the data files were written in.
        self._without_row_ids: set[str] = set()  # Data files whose rows all count as new.
        self._lock = Lock()
        self._erasure = last_erasure(view.snapshot)
        self._reservation: int | None = None  # The version by which it has reserved the next.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.uploads.paths -= self._referenced
        self.uploads.discard()

    def run(self, attempt: Callable[["Transaction"], Result]) -> Result:
        """As `transact`, for a transaction that has staged files beforehand."""
        started, losses = time.monotonic(), 0
        while True:
            with suppress(_LostRace):
                return self.view.at_latest(partial(self._attempt, attempt))
            losses, seconds = losses + 1, time.monotonic() - started
            if losses > _LOSSES_MIN and seconds > _CONTENTION_SECONDS_MAX:
                raise StorageError(
                    f"Other writers won every commit to {self.view.storage.location} for ten "
                    "minutes, so nothing was written; try again with fewer writers."
                )
            time.sleep(_AFTER_LOST_RACE.seconds(losses))
            if losses >= _STARVED_LOSSES and seconds >= _STARVED_SECONDS:
                self._reserve()

    def retry_if_overtaken(self) -> None:
        """End the attempt here, if its commit is bound to lose the race."""
        if self.view.log.has_news():
            raise _LostRace

    def holds(self, path: str) -> bool:
        """Say whether a file was staged here, is young enough, and still fits the table."""
        if path in self._forms and self._forms[path] is not self._stored_form():
            return False
        age = self.view.clock() - self._staged_at.get(path, self._started)
        return path in self.uploads.paths and age < UNCOMMITTED_SECONDS_MAX

    def stage_rows(
        self,
        buckets: BucketRanges | None,
        rows: pa.Table | Iterator[pa.Table],
        partition: Mapping[str, str | None],
        *,
        waits: bool = False,
        renamed: Mapping[str, str] | None = None,
    ) -> DataFile:
        """Write rows, or their pieces. The file is durable by the commit, or with `waits` now.

        Rows that were read with `schema_for_copies` keep their row ids. Several threads may
        call this at once. The file is for a table whose columns are `renamed`.
        """
        view, pieces = self.view, iter([rows]) if isinstance(rows, pa.Table) else rows
        started = view.clock()
        STAGING_ROWS(first := next(pieces))
        form = self._stored_form()
        stored = (form.stored(each, view.snapshot.constraints) for each in chain([first], pieces))
        physical = form.physical_names(first.schema)
        if renamed and form.mapping is None:
            physical = renamed
            stored = (
                p.rename_columns([physical.get(n, n) for n in p.column_names]) for p in stored
            )
        names = stored_names(view.definition.partition_by, list(partition))
        in_order = {physical.get(name, name): partition[name] for name in names}
        key = [physical.get(n, n) for n in stored_names(view.definition.key, first.column_names)]
        name, uploads = view.layout.file_name(buckets), None if waits else self.uploads
        file = write_data_file(
            view.storage, name, stored, in_order, view.now_ms(), uploads, key, form.hidden
        )
        self._staged_at[file.path], self._forms[file.path] = started, form
        if form.hidden and form.hidden[0] not in first.column_names:
            self._without_row_ids.add(file.path)
        self.uploads.paths.add(file.path)
        file = file.mapped_by(view.snapshot.mapping)
        return buckets.noted_in(file) if buckets else file

    def _stored_form(self) -> StoredForm:
        """It stays the same object while the table's form does, and so keeps what it has drawn."""
        now = stored_form(self.view.snapshot, self.view.definition)
        with self._lock:
            if self._form is None or not self._form.is_like(now):
                self._form = now
            return self._form

    def with_records(self, state: TableState, name: str, records: pa.Table) -> TableState:
        """Stage a journal's new records, and return a state that has them. None expires here."""
        storage, segments = self.view.storage, state.segments(name)
        segments = journal.append(storage, name, segments, records, -1, self.uploads)
        return state.with_journal(name, segments)

    def stage_segments(self, name: str, slices: Iterable[pa.Table | None]) -> list[Segment]:
        """Write a journal's records under names that vacuum leaves alone after a lost race."""
        storage, given = self.view.storage, (each for each in slices if each is not None)
        staged = (journal.write_segment(storage, name, s, FOLDED, self.uploads) for s in given)
        return list(chain.from_iterable(staged))

    def new_vectors(self) -> VectorPack:
        """Return an empty pack, to be filled and then given to `stage_vectors`."""
        view = self.view
        prefers_inline = view.options.inline_vectors
        is_capped = prefers_inline or view.storage.is_local
        on_disk_max = view.options.max_vectors_on_disk if is_capped else None
        return VectorPack(view.snapshot.vectors_on_disk, on_disk_max, prefers_inline=prefers_inline)

    def stage_vectors(self, pack: VectorPack) -> None:
        """Write the deletion vectors of this attempt. A later attempt must make its own."""
        if pack.path is not None:
            self._vectors.add(pack.path)
            pack.write(self.view.storage, self.uploads)

    def commit(
        self,
        operation: str,
        actions: Sequence[Action] = (),
        *,
        schema: pa.Schema | None = None,
        settings: Mapping[str, str] | None = None,
        state: TableState | None = None,
        definition: Definition | None = None,
        keeps: Collection[str] = (),
        renamed: Mapping[str, str] | None = None,
        details: Mapping[str, Any] | None = None,
    ) -> None:
        """Commit the next version. If another writer was first, the attempt ends here.

        `keeps` names staged data files that the commit refers to without adding them, and
        `details` has more members of `commitInfo`. After any error but `CommitUnknown`, nothing was
        committed. `renamed` has the schema's new names by the old.
        """
        self._give_way()
        view, now_ms = self.view, self.view.now_ms()
        view.check_writable()
        if last_erasure(view.snapshot) != self._erasure:  # The attempt itself has caught up.
            raise _LostRace
        header = [commit_info(operation, now_ms, view.log.next_in_commit_ms(now_ms), details)]
        definition, state, snapshot = (
            definition or view.definition,
            state or view.state,
            view.snapshot,
        )
        form, columns = self._stored_form(), snapshot.schema
        is_changed = renamed or (schema and changes_columns(snapshot, schema))
        if settings or is_changed or snapshot.has_stale_marks:
            header += metadata_actions(
                snapshot, definition, schema or columns, settings or {}, now_ms, form, renamed or {}
            )
            columns = schema_from_json(header[-1]["metaData"]["schemaString"])
        definition = with_column_ids(definition, columns)
        actions = row_tracking.with_row_ids(snapshot, actions)
        if form.hidden:
            tag = {row_tracking.PRESERVED: str(self._preserves_row_ids(actions)).lower()}
            header[0]["commitInfo"].setdefault("tags", {}).update(tag)
        leave_format_1(view)
        pointers = self._stage_documents(definition, state)
        header += [transaction(each.application, n, now_ms) for each, n in pointers.items()]
        self.uploads.finish()

        # From here on an interruption can come at any point, so the files count as committed.
        before = self._referenced
        self._referenced = before.union(
            (action["add"]["path"] for action in actions if "add" in action),
            (segment.path for segments in state.journals.values() for segment in segments),
            self._vectors,
            self._documents,
            keeps,
        )
        try:
            BEFORE_COMMIT(operation)
            if not view.log.commit([*header, *actions]):
                raise _LostRace
        except (_LostRace, StorageError) as error:
            if not isinstance(error, CommitUnknown):
                self._referenced = before
            raise
        if DEFINITION in pointers:
            view.remember_definition(definition, pointers[DEFINITION])
        AFTER_COMMIT(operation)

    def _reserve(self) -> None:
        """The next attempt goes ahead whether or not this succeeds."""
        view = self.view
        for _ in range(_LOSSES_MIN if view.version is not None else 0):
            with suppress(_LostRace, StorageError), Transaction(view) as empty:
                view.at_latest(partial(empty.commit, _RESERVE))
                self._reservation = view.version
                return

    def _give_way(self) -> None:
        """Wait while another writer has reserved the next version. It may have died since."""
        view, info = self.view, self.view.snapshot.commit_info
        is_reserved = (info.get("engineInfo"), info.get("operation")) == (ENGINE, _RESERVE)
        if is_reserved and view.version != self._reservation:
            age = max(0, view.now_ms() - info["timestamp"]) / 1000
            deadline = time.monotonic() + _RESERVED_SECONDS - age
            while time.monotonic() < deadline:
                self.retry_if_overtaken()
                GIVING_WAY()
                time.sleep(_LOOK_SECONDS)

    def _preserves_row_ids(self, actions: Sequence[Action]) -> bool:
        added = (action["add"]["path"] for action in actions if "add" in action)
        takes_rows_out = any("remove" in action for action in actions)
        return not takes_rows_out or self._without_row_ids.isdisjoint(added)

    def _attempt(self, attempt: Callable[["Transaction"], Result]) -> Result:
        self._staged_at = dict.fromkeys(self.uploads.paths, self._started) | self._staged_at
        if (erasure := last_erasure(self.view.snapshot)) != self._erasure:
            # They may hold what has been erased, and the erase may have deleted them for that.
            self._erasure, self._staged_at = erasure, dict.fromkeys(self._staged_at, -math.inf)
        self._started, self._vectors = self.view.clock(), set()
        return attempt(self)

    def _stage_documents(self, definition: Definition, state: TableState) -> dict[Pointer, int]:
        """Store what has changed of the two, and return the numbers to point to."""
        view, numbers = self.view, {}
        storage, snapshot, time = view.storage, view.snapshot, view.trusted_time()
        is_first = view.definition_number is None
        if is_first or definition != view.definition:
            fields = definition.to_json()
            numbers[DEFINITION] = DEFINITION.write_next(storage, snapshot, fields, self.uploads)
        # The first state also stops a writer of format 1 that has the table open.
        if is_first or state != view.state or time.is_worth_storing_over(view.stored_time):
            state = replace(state, time=time)
            numbers[STATE] = STATE.write_next(storage, snapshot, state.to_json(), self.uploads)
            view.remember_state(numbers[STATE], state)
        # Those of lost races are left to vacuum too: the winner may have drawn the same number.
        self._documents.update(pointer.path(number) for pointer, number in numbers.items())
        return numbers


def leave_format_1(view: TableView) -> None:
    """Have the releases that know only that format refuse to open the table."""
    if view.is_format_1:
        view.storage.replace(PATH, encode_document(view.definition.to_json()))
        view.is_format_1 = False
