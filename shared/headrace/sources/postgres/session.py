"""A mirror's connection to its database: the checks, the slot and the publication."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from headrace.errors import InvalidUsage
from headrace.sources.postgres.destination.records import (
    MIRROR_PATH,
    MirrorRecord,
    read_record,
    slot_name,
)
from headrace.sources.postgres.server.catalog import Described, describe_tables
from headrace.sources.postgres.server.checks import (
    NotReady,
    ServerFacts,
    check_version,
    table_problems,
)
from headrace.sources.postgres.server.connection import Connection, connect, reporting_errors
from headrace.sources.postgres.server.publication import Publication
from headrace.sources.postgres.server.slot import Stream, await_free_slot, drop_slot, read_slot
from headrace.sources.postgres.server.snapshot import one_snapshot
from headrace.sources.postgres.settings import Mirror, TableName, without_secrets
from headrace.storage.storage import Storage

Note = Callable[[str], None]


@dataclass(frozen=True)
class Catalog:
    """The publication and the selected tables, at one moment."""

    publication: Publication
    tables: dict[TableName, Described]


class Session:
    """A connection to a mirror's database, with what the lake has on record about it."""

    def __init__(self, mirror: Mirror) -> None:
        self.mirror, self.lake = mirror, Storage(mirror.lake)
        self.record = read_record(self.lake, MIRROR_PATH, MirrorRecord)
        self.connection = connect(mirror.url)
        try:
            check_version(self.connection)
            # Every table waits while this connection does.
            self.connection.execute("SET lock_timeout = '100ms'")
            self.database, self._system = self.connection.execute(
                "SELECT current_database()::text, system_identifier FROM pg_control_system()"
            ).fetchall()[0]
            self._check_is_the_lakes()
        except BaseException:
            self.close()
            raise
        self.slot = self.record.slot if self.record else slot_name(self.lake, self.database)
        # One of its own would send the tables and the columns that an administrator has left out.
        self.publication = (
            mirror.publication or (self.record and self.record.publication) or self.slot
        )

    def close(self) -> None:
        self.connection.close()

    def read_catalog(self, only: TableName | None = None) -> Catalog:
        with one_snapshot(self.connection):
            return self.catalog_under(self.connection, only)

    def catalog_under(self, holder: Connection, only: TableName | None) -> Catalog:
        """Read it in the open transaction of any connection."""
        publication = Publication.read(
            holder, self.publication, is_ours=self.publication == self.slot
        )
        return Catalog(publication, describe_tables(holder, self.mirror, publication, only))

    def check(self) -> list[str]:
        """Raise `NotReady`, or return the warnings. Once it runs, no table stops the others."""
        facts, catalog = ServerFacts(self.connection, self.slot), self.read_catalog()
        is_new = read_slot(self.connection, self.slot) is None
        problems = list(facts.problems(catalog.publication, must_copy=is_new))
        is_offered = catalog.publication.oid or catalog.publication.is_ours
        if is_offered and is_new:
            problems += table_problems(self.connection, self.mirror, catalog.tables)
        if problems:
            raise NotReady(*problems)
        return list(facts.warnings())

    def take_slot(self, stream: Stream, note: Note, *, afresh: bool) -> tuple[MirrorRecord, int]:
        """Make what is missing. Return the record to go by, and the slot's position.

        A slot cannot read past a time at which its publication did not exist, so that comes first.
        """
        slot = await_free_slot(connection := self.connection, self.slot)
        # Another reader may have gone on until now, and an older record would look like a gap.
        record = self.record = read_record(self.lake, MIRROR_PATH, MirrorRecord)
        if not (publication := self.read_catalog().publication).oid:
            publication.create(connection)
            publication = self.read_catalog().publication
        if (
            afresh
            or not slot
            or slot.is_lost
            or not record
            or record.publication_oid != publication.oid
        ):
            if record and record.tables and not afresh:
                cause = "is gone" if slot is None else "can no longer be read"
                note(f"The slot {self.slot} {cause}, so every table is copied again.")
            note(f"Making the slot {self.slot}, which waits for open transactions to end.")
            drop_slot(connection, self.slot)
            stream.create_slot()
            slot, record = read_slot(connection, self.slot), None
        fresh = MirrorRecord(
            url=without_secrets(self.mirror.url),
            database=self.database,
            system=self._system,
            slot=self.slot,
            publication=None if publication.is_ours else publication.name,
            publication_oid=publication.oid,
            floor=record.floor if record else 0,
            tables=record.tables if record else [],
            withholding=self.record.withholding if self.record else {},
        )
        return fresh, slot.confirmed if slot else 0

    def remove(self) -> list[str]:
        """Drop what the mirror has made in the database, and name it. The tables stay."""
        dropped = [f"the slot {self.slot}"] * drop_slot(self.connection, self.slot)
        if (ours := Publication.read(self.connection, self.slot, is_ours=True)).oid:
            ours.drop(self.connection)
            dropped.append(f"the publication {self.slot}")
        self.lake.delete([MIRROR_PATH])
        return dropped

    def idle_slots(self) -> list[str]:
        return list(ServerFacts(self.connection, self.slot).idle_slots())

    def _check_is_the_lakes(self) -> None:
        """Only the user can tell an upgrade from a mistake, which would replace every row."""
        record = self.record
        if record and (record.database, record.system) != (self.database, self._system):
            raise InvalidUsage(
                f"{self.lake.location} mirrors another database, {record.url}. Use another lake; "
                f"or, if this one has taken its place, as after an upgrade, delete {MIRROR_PATH} "
                "there."
            )


@contextmanager
def opened(mirror: Mirror) -> Iterator[Session]:
    with reporting_errors(), closing(Session(mirror)) as session:
        yield session
