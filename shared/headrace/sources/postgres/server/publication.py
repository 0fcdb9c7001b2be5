"""The publication, which says whose changes the server sends: our own, or an administrator's."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from headrace.sources.postgres.relations import Relation
from headrace.sources.postgres.server.connection import Connection
from headrace.sources.postgres.settings import quoted

_PUBLICATION = """
SELECT oid, xmin::text, puballtables, pubviaroot, to_jsonb(p) ->> 'pubgencols' AS generated,
    pubinsert AND pubupdate AND pubdelete AND pubtruncate AS is_complete
FROM pg_publication p WHERE pubname = %s
"""
_LISTINGS = """
SELECT r.oid, prrelid, prattrs::int2[], format('%%I.%%I', nspname, relname) AS sql
FROM pg_publication_rel r JOIN pg_class c ON c.oid = prrelid
    JOIN pg_namespace n ON n.oid = relnamespace
WHERE prpubid = %s
"""
_ROW_FILTER = """
SELECT pg_get_expr(prqual, prrelid) FROM pg_publication_rel r JOIN pg_class c ON c.oid = prrelid
WHERE r.oid = %s AND relnamespace <> ALL (%s::oid[])
"""
_SCHEMAS = "SELECT pnnspid, oid FROM pg_publication_namespace WHERE pnpubid = %s"


@dataclass(frozen=True, kw_only=True)
class Publication:
    """A publication at one moment. One that does not exist is described as ours would begin."""

    name: str
    is_ours: bool
    version: int  # The server's major one.
    oid: int = 0
    stamp: str = ""
    has_all_tables: bool = False
    is_via_root: bool = True
    is_complete: bool = True  # It sends every kind of change.
    sends_generated: bool = False
    listings: Mapping[int, Any] = field(default_factory=dict)  # By the table's oid.
    schemas: Mapping[int, int] = field(default_factory=dict)  # Each entry's oid, by the schema's.

    @classmethod
    def read(cls, connection: Connection, name: str, *, is_ours: bool) -> "Publication":
        version = connection.info.server_version // 10_000
        if (row := connection.execute(_PUBLICATION, [name]).fetchone()) is None:
            return cls(name=name, is_ours=is_ours, version=version)
        return cls(
            name=name,
            is_ours=is_ours,
            version=version,
            oid=row.oid,
            stamp=row.xmin,
            has_all_tables=row.puballtables,
            is_via_root=row.pubviaroot,
            is_complete=row.is_complete,
            sends_generated=row.generated == "s",
            listings={each.prrelid: each for each in connection.execute(_LISTINGS, [row.oid])},
            schemas=dict(connection.execute(_SCHEMAS, [row.oid]).fetchall()),
        )

    @property
    def sql(self) -> str:
        return quoted(self.name)

    def membership(self, table: int, schema: int, moved: str | None = None) -> str:
        """Return a text that changes whenever the table's changes may have gone unsent.

        `moved` is the transaction that put the table in its schema.
        """
        listing, by_schema = self.listings.get(table), self.schemas.get(schema)
        if not (listing or by_schema or self.has_all_tables):
            return ""
        entries = listing.oid if listing else 0, f"{by_schema}/{moved}" if by_schema else 0
        return " ".join(map(str, (self.oid, self.stamp, *entries)))

    def sends(self, table: int, attribute: Any) -> bool:
        if attribute.attisdropped:
            return False
        if (listing := self.listings.get(table)) and listing.prattrs:
            return attribute.attnum in listing.prattrs
        return not attribute.attgenerated or (
            attribute.attgenerated == "s" and self.sends_generated
        )

    def row_filter(self, connection: Connection, relation: Relation) -> str:
        """Return the condition that the rows which it sends meet."""
        row = connection.execute(_ROW_FILTER, [relation.listing, list(self.schemas)]).fetchone()
        return (row and row[0]) or "true"

    def create(self, connection: Connection) -> None:
        connection.execute(
            f"CREATE PUBLICATION {self.sql} WITH (publish_via_partition_root = true)"
        )

    def add(self, connection: Connection, table: str) -> None:
        """Without ONLY, the tables that inherit from it would join, and they may have no key."""
        with connection.transaction():
            connection.execute("SET LOCAL lock_timeout = '2s'")  # Autovacuum yields after 1 s.
            connection.execute(f"ALTER PUBLICATION {self.sql} ADD TABLE ONLY {table}")

    def remove(self, connection: Connection, table: str) -> None:
        connection.execute(f"ALTER PUBLICATION {self.sql} DROP TABLE ONLY {table}")

    def drop(self, connection: Connection) -> None:
        connection.execute(f"DROP PUBLICATION IF EXISTS {self.sql}")
