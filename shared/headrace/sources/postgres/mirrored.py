"""The life of one mirrored table: it is copied, it follows the stream, and it is copied again."""

import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from headrace.backoff import Backoff
from headrace.errors import HeadraceError, InvalidUsage, ServiceError, StorageError
from headrace.sources.postgres.chunking import LargeValueLost, NotUtf8, UnknownLabel
from headrace.sources.postgres.chunks import ChunkQueue, LogPosition
from headrace.sources.postgres.copying import Copy
from headrace.sources.postgres.decoding.pgoutput import (
    Description,
    Event,
    PartitionUsed,
    Router,
    Run,
)
from headrace.sources.postgres.destination.columns import add_columns, secret_columns
from headrace.sources.postgres.destination.renames import Rename, are_earlier_names
from headrace.sources.postgres.destination.table import LakeTable
from headrace.sources.postgres.following import Follower, Pace, PositionLost
from headrace.sources.postgres.relations import Relation, has_only_gained, keeps_types, why_copy
from headrace.sources.postgres.server.catalog import Described, is_empty
from headrace.sources.postgres.server.connection import reporting_errors
from headrace.sources.postgres.server.publication import Publication
from headrace.sources.postgres.server.slot import ServerIdentity, log_end, mark_log
from headrace.sources.postgres.server.snapshot import Snapshots
from headrace.sources.postgres.session import Note, Session
from headrace.sources.postgres.settings import TableName
from headrace.sources.postgres.status import MirroredStatus, Trouble
from headrace.wording import counted

QueueOf = Callable[[TableName], ChunkQueue]

FAILURES_MAX = 5  # In a row, after which an error counts as lasting.
_BACKOFF = Backoff(first_seconds=0.25, seconds_max=30)
_LOOK_SECONDS, _REMOTE_LOOK_SECONDS = 5, 60

logger = logging.getLogger(__name__)


def trouble_of(error: Exception, failures: int) -> Trouble:
    if not isinstance(error, HeadraceError):
        logger.error("The mirror's reader failed.", exc_info=error)
        return Trouble(f"It failed with {error!r}; the reader's log has the details.", True)
    may_pass = isinstance(error, ServiceError | StorageError)
    return Trouble(str(error), not may_pass or failures >= FAILURES_MAX)


class Parked(NamedTuple):
    """A table that cannot be opened just now, as the lake's record has it. Its changes are kept."""

    listed: LogPosition
    floor: int


class _Ending(NamedTuple):
    """A copy that waits until a history has the versions from before some position."""

    lsn: int
    reason: str


class MirroredTable:
    """A table that is either followed, being copied, or waiting to be opened, renamed or copied."""

    def __init__(self, name: TableName, session: Session, queue_of: QueueOf, note: Note) -> None:
        self.name, self.session, self._queue_of, self._note = name, session, queue_of, note
        self.follower: Follower | None = None
        self.copy: Copy | None = None
        self.is_published = False
        self.checked = 0  # Its catalog entry was last seen to be sound at this position.
        self.trouble: Trouble | None = None
        self.parked: Parked | None = None
        self._ending: _Ending | None = None
        self._rename: Rename | None = None  # Until it starts.
        self._renaming: Future[None] | None = None
        self._renamed_under: ServerIdentity | None = None
        # It came before the table's position, and holds on.
        self._passed: Description | None = None
        self._table: LakeTable | None = None
        self._table_id: str | None = None
        self._asked_at, self._retry_at, self._look_at = time.monotonic(), 0.0, 0.0
        self._failures, self._failed_step = 0, ""

    @property
    def hold(self) -> int | None:
        """The position from which the slot must keep its changes, if it needs any that are past."""
        if self.parked:
            return self.parked.floor
        oldest = self.follower and self.follower.oldest
        return self.copy.lsn if self.copy else oldest.lsn if oldest else None

    @property
    def position(self) -> LogPosition | None:
        """What the lake's record is to say of it."""
        if self.follower:
            return self.follower.committed
        return self.parked.listed if self.parked else None

    @property
    def withheld(self) -> list[int]:
        """The numbers of the source's columns that it hashes or drops."""
        if not (self.follower and self._table):
            return []
        return secret_columns(self.follower.relation, self._table.view.definition.shaping)

    @property
    def awaits_copy(self) -> bool:
        is_idle = self.is_published and not (self.follower or self.copy or self.parked)
        return is_idle and not self.is_renaming and time.monotonic() >= self._retry_at

    @property
    def is_renaming(self) -> bool:
        return self._renaming is not None and not self._renaming.done()

    def resume(
        self,
        identity: ServerIdentity,
        confirmed: int | None,
        listed: LogPosition | None,
        floor: int,
    ) -> int | None:
        """Follow on from the table's own position. Return from where it needs the stream.

        `confirmed` is the slot's position, or None for a new slot. The lake's record says that the
        table had no change from `listed` up to `floor`.
        """
        self.follower = self._table = self._ending = self._rename = None
        self.parked = Parked(listed, floor) if listed and confirmed else None
        if self.is_renaming:
            return None
        renaming, self._renaming = self._renaming, None
        table = LakeTable.open(self.session.mirror, self.name)
        if table is None or not (positions := table.positions()):
            self.parked = None
            return None
        table.take_declared_options()
        self._table = table
        self._table_id, at, record = table.view.definition.id, positions[0], table.record
        needed = (
            max(at.lsn, floor) if listed and listed.is_comparable(at) and listed <= at else at.lsn
        )
        end = identity.flushed
        if at.timeline != identity.timeline:
            end = identity.forks.get(at.timeline, 0)
            needed = min(needed, end)
        if not at.lsn or record is None or record.copy != at.copy:
            self.copy_again("its last copy did not end")
        elif confirmed is None:
            self.copy_again("the slot is new")
        elif at.system != identity.system or positions[-1] > at.at(end) or needed > end:
            self.copy_again("it has changes that this server never had")
        elif needed < confirmed:
            self.copy_again("the slot has passed changes that it lacks")
        elif error := renaming and renaming.exception():
            self.copy_again(f"its columns could not be renamed ({error})")
        elif table.has_unrecorded_names:
            self.copy_again("its columns were renamed or dropped in the lake")
        else:
            if at.timeline != identity.timeline:
                at = self._enter_timeline(table, positions, identity.timeline)
            self._follow(table, record.relation, at)
            return needed
        return None

    def unpark(self, identity: ServerIdentity, parked: Parked, confirmed: int) -> None:
        if identity is self._renamed_under:  # It has followed this very stream since that began.
            identity = identity._replace(flushed=log_end(self.session.connection))
        needed = self.resume(identity, confirmed, *parked)
        if self.follower and needed:
            self.follower.miss(needed)

    def _enter_timeline(
        self, table: LakeTable, seen: list[LogPosition], timeline: int
    ) -> LogPosition:
        """The commit fences any writer that still has chunks from the old primary."""
        at = seen[0]._replace(timeline=timeline)

        def unless_moved(found: list[LogPosition]) -> LogPosition:
            if found != seen:
                raise ServiceError("A writer is still committing the old primary's changes.")
            return at

        table.move(unless_moved)
        return at

    def check(self, found: Described, publication: Publication, lsn: int) -> None:
        """Compare the catalog with what it was. It was read after the position `lsn`."""
        if found.relation.membership:
            self.is_published = True
        else:
            self.is_published = False
            self.copy_again("it was made anew, or has left the publication")
            if found.missing_right:
                raise InvalidUsage(found.missing_right)
            publication.add(self.session.connection, found.sql)
            self.is_published, self._asked_at = True, time.monotonic()
        if self.follower and self._table:
            self._compare(self.follower, self._table, found.relation)
            self.checked = self.checked if self._ending else lsn
        if self.follower and self._table and time.monotonic() >= self._look_at:
            self._look(self.follower, self._table)

    def _compare(self, follower: Follower, table: LakeTable, relation: Relation) -> None:
        if relation == (before := follower.relation):
            return
        connection, count = self.session.connection, len(before.columns)
        why = partial(why_copy, now=relation, is_empty=partial(is_empty, connection))
        rename = None if self._ending else Rename.due(table, relation)
        if rename and not why(rename.relation):
            listed = follower.committed
            self._stop_following()
            self._rename, self.parked = rename, Parked(listed, 0)
            return
        reason = why(before)
        if reason and not has_only_gained(before, relation):
            # A name may now stand for another column, and so for a secret one.
            if keeps_types(before, relation) and not self.withheld:
                follower.distrust_names()
                self._copy_after(mark_log(connection), reason)
            else:
                self.copy_again(reason)
            return
        if reason:
            self._copy_after(mark_log(connection), reason)
        if self.follower is None:
            return
        if relation.columns[count:] and not add_columns(table.view, relation, count):
            self._copy_after(mark_log(connection), "a column has come back that it once had")
            return
        if self._ending is None:
            table.store_relation(relation, log_end(connection))
        follower.describe(relation)

    def start_rename_if_due(self, identity: ServerIdentity, floor: int) -> None:
        """The table has every change before the floor. The slot keeps the rest meanwhile."""
        if (rename := self._rename) and (parked := self.parked):
            self._note(f"Renaming {rename} in {self.name}.")
            self.parked, self._asked_at = parked._replace(floor=floor), time.monotonic()
            self._rename, self._renaming, self._renamed_under = None, rename.start(), identity

    def _copy_after(self, lsn: int, reason: str) -> None:
        """A copy finds only each row's latest state, so a history first takes its backlog."""
        follower, table, earlier = self.follower, self._table, self._ending
        if follower and table and table.view.definition.merging.scd2 and follower.handed.lsn < lsn:
            self._ending = (
                _Ending(min(lsn, earlier.lsn), earlier.reason) if earlier else _Ending(lsn, reason)
            )
            follower.end_before(self._ending.lsn)
        else:
            self.copy_again(reason)

    def end_if_due(self, received: int) -> None:
        if (ending := self._ending) and received >= ending.lsn and self.hold is None:
            self.copy_again(ending.reason)

    def _look(self, follower: Follower, table: LakeTable) -> None:
        """See to what users may have done to the table itself."""
        seconds = _LOOK_SECONDS if table.view.storage.is_local else _REMOTE_LOOK_SECONDS
        self._look_at = time.monotonic() + seconds
        if table.is_gone():
            self.copy_again("it is gone from the lake")
            return
        follower.look()
        if table.has_new_rules:
            self.copy_again("its shaping or its declared types have changed")

    def take(self, event: Event) -> None:
        if (follower := self.follower) is None:
            return
        if isinstance(event, Run):
            if self._passed and event.lsns[-1] >= follower.handed.lsn:
                self.take(self._passed._replace(lsn=max(int(event.lsns[0]), follower.handed.lsn)))
            follower.accept(event)
        elif event.lsn < follower.handed.lsn:
            self._passed = event if isinstance(event, Description) else self._passed
        else:
            self._passed = None if isinstance(event, Description) else self._passed
            self._check_event(event, follower)

    def _check_event(self, event: Description | PartitionUsed, follower: Follower) -> None:
        is_short = isinstance(event, Description) and (
            len(event.columns) < len(follower.relation.columns)
        )
        if is_short or self.withheld or not self._agrees(event, follower):
            try:
                with reporting_errors():
                    self._recheck()
            except HeadraceError as error:
                self.copy_again(f"its new definition could not be taken up ({error})")
            if self.follower and not self._agrees(event, follower, is_compared=True):
                self._copy_after(event.lsn, "its columns or its partitions have changed")

    def _agrees(
        self, event: Description | PartitionUsed, follower: Follower, *, is_compared: bool = False
    ) -> bool:
        """The stream is behind the catalog, so it may lack the columns that were added last."""
        relation = follower.relation
        if isinstance(event, PartitionUsed):
            # One that was found empty after this change has been truncated, which is not sent.
            record = self._table and self._table.record
            is_kept = event.lsn >= (record.empty_at.get(event.oid, 0) if record else 0)
            is_known = any(heap.oid == event.oid for heap in relation.heaps)
            return not relation.is_partitioned or (is_known and is_kept)
        pairs = list(zip(event.columns, relation.columns, strict=False))
        has_names = all(name == known.name for (name, _), known in pairs)
        if not has_names and is_compared and follower.trusts_names and self._table:
            names = [name for name, _ in event.columns]
            has_names = are_earlier_names(names, relation, self._table.view.definition.shaping)
        key = {known.name for (name, _), known in pairs if name in event.key}
        lacking = len(relation.columns) - len(event.columns)
        return (
            (lacking == 0 or (lacking > 0 and follower.trusts_names))
            and has_names
            and all(known.has_type(oid) for (_, oid), known in pairs)
            and (event.identity == "f" or key == set(relation.key))
        )

    def note_partition_use(self, lsn: int) -> None:
        """A change of this table has been sent as another's."""
        if self.follower and lsn >= self.follower.handed.lsn:
            self._copy_after(lsn, "it has been a partition for a while")

    def advance(self, pace: Pace) -> None:
        if (follower := self.follower) is None:
            return
        try:
            follower.advance(pace, self.session.connection)
        except NotUtf8:
            self.copy_again("a change has text that is not UTF-8")
        except LargeValueLost:
            self.copy_again(self._ending.reason if self._ending else "its columns have changed")
        except UnknownLabel as error:
            before = follower.relation
            self._recheck()
            if self.follower and follower.relation == before:
                self.copy_again(f"a label of {str(error)!r} was renamed")

    def _recheck(self) -> None:
        found = self.session.read_catalog(self.name).tables.get(self.name)
        if found is None or found.left_out:
            self.copy_again("it has changed")
        elif self.follower and self._table:
            self._compare(self.follower, self._table, found.relation)

    def copy_again(self, reason: str) -> None:
        """Let go of the slot for this table, until its copy begins."""
        if self.follower or self._table or self.parked:
            self._note(f"Copying {self.name} again, because {reason}.")
        self._stop_following()
        self._asked_at = time.monotonic()

    def start_copy(self, snapshots: Snapshots, floor: int, cache_dir: Path) -> None:
        self.copy = Copy(self.session, self.name, floor, self._note)
        self.copy.start(snapshots, self._asked_at, cache_dir)

    def finish_copy(self, copy: Copy, identity: ServerIdentity, floor: int, router: Router) -> None:
        self.copy, self._asked_at = None, time.monotonic()
        self._table_id = copy.table_id or self._table_id
        self._table = table = copy.outcome.result()
        at, record = table.positions()[0], table.record
        if record is None or at[:2] != identity[:2] or at.lsn != copy.lsn or at.lsn < floor:
            self.copy_again("the server or its slot has changed meanwhile")
            return
        self._note(f"Copied {counted(copy.rows, 'row')} of {self.name}.")
        follower, self.checked = self._follow(table, record.relation, at), at.lsn
        if router.latest.get(record.relation.oid, 0) >= at.lsn:
            follower.miss(at.lsn)

    def close(self) -> None:
        if self.copy:
            self.copy.cancel("It is no longer mirrored.")
        self._stop_following()

    @contextmanager
    def apart(self, step: str) -> Iterator[None]:
        """Keep the errors of a step to this table. It is tried again, ever less often."""
        try:
            with reporting_errors():
                yield
        except PositionLost:
            self.copy_again("its position in the lake has gone back, or another reader moved it")
        except Exception as error:
            if self.session.connection.closed:
                raise
            self._failures, self._failed_step = self._failures + 1, step
            self._retry_at = time.monotonic() + _BACKOFF.seconds(self._failures)
            self.trouble = trouble_of(error, self._failures)
        else:
            if step == self._failed_step:
                self.trouble, self._failures, self._failed_step = None, 0, ""

    def may_try(self, step: str) -> bool:
        return step != self._failed_step or time.monotonic() >= self._retry_at

    def status(self, stream_lag_seconds: float) -> MirroredStatus:
        lag, copy, settled = time.monotonic() - self._asked_at, self.copy, 0
        if self.follower:
            oldest, settled = self.follower.oldest, min(self.checked, self.hold or self.checked)
            lag = time.time() - oldest.time_us / 1e6 if oldest else stream_lag_seconds
        return MirroredStatus(
            name=self.name,
            table_id=(copy and copy.table_id) or self._table_id,
            state="following" if self.follower else "copying" if copy else "waiting",
            lag_seconds=round(max(lag, 0), 3),
            settled=settled,
            copied_rows=copy.rows if copy else 0,
            copied_share=round(copy.share_done, 3) if copy else 0,
            trouble=self.trouble,
        )

    def _follow(self, table: LakeTable, relation: Relation, at: LogPosition) -> Follower:
        self.follower = Follower(table, relation, at, self._queue_of(self.name))
        self.parked = self._passed = None
        self.trouble, self._failures, self._failed_step, self._look_at = None, 0, "", 0
        return self.follower

    def _stop_following(self) -> None:
        follower, self.follower, self._table = self.follower, None, None
        self.parked = self._ending = self._rename = None
        if follower is not None:
            with suppress(ServiceError):  # Its writers drop what a new copy has made useless.
                follower.close()
