"""The checks of a server, its user and its tables, which change nothing."""

from collections.abc import Iterator, Mapping

from headrace.errors import ServiceError, did_you_mean
from headrace.sources.postgres.destination.records import PREFIX
from headrace.sources.postgres.server.catalog import Described, table_names
from headrace.sources.postgres.server.connection import Connection
from headrace.sources.postgres.server.publication import Publication
from headrace.sources.postgres.settings import Mirror, TableName

VERSION_MIN = 15

_FACTS = """
SELECT quote_ident(current_user) AS role, quote_ident(current_database()) AS database,
    current_setting('wal_level') AS wal_level, current_setting('server_encoding') AS encoding,
    current_setting('max_replication_slots')::int AS slots_max,
    current_setting('max_wal_senders')::int AS senders_max,
    current_setting('max_slot_wal_keep_size') = '-1' AS keeps_any_log,
    (SELECT count(*) FROM pg_replication_slots WHERE slot_name !~ %(slot)s) AS other_slots,
    (SELECT count(*) FROM pg_stat_replication WHERE pid NOT IN (
        SELECT active_pid FROM pg_replication_slots WHERE slot_name ~ %(slot)s AND active
    )) AS other_senders,
    ARRAY (
        SELECT slot_name::text FROM pg_replication_slots
        WHERE starts_with(slot_name, %(prefix)s) AND slot_name !~ %(slot)s AND NOT active
            AND database = current_database()
    ) AS idle_slots,
    has_database_privilege(current_database(), 'CREATE') AS may_create,
    EXISTS (
        SELECT FROM pg_roles WHERE CASE WHEN rolname = 'rds_replication'
            THEN pg_has_role(oid, 'USAGE')
            ELSE rolname = current_user AND (rolsuper OR rolreplication) END
    ) AS may_replicate
"""


class NotReady(ServiceError):
    """The source lacks something that a mirror needs. Each problem comes with what mends it."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return " ".join(self.problems)


def check_version(connection: Connection) -> None:
    if (version := connection.info.server_version // 10_000) < VERSION_MIN:
        raise NotReady(
            f"The server is PostgreSQL {version}; a mirror needs {VERSION_MIN} or later."
        )


class ServerFacts:
    """A server's settings and its user's rights, as they bear on one slot."""

    def __init__(self, connection: Connection, slot: str) -> None:
        names = {"slot": f"^{slot}", "prefix": PREFIX}
        self._facts = connection.execute(_FACTS, names).fetchall()[0]

    def problems(self, publication: Publication, *, must_copy: bool) -> Iterator[str]:
        facts = self._facts
        # One of each follows the changes, and the copies share another.
        slots, senders = facts.other_slots + 1 + must_copy, facts.other_senders + 1 + must_copy
        for is_wrong, problem, setting in [
            (
                facts.wal_level != "logical",
                f"wal_level is {facts.wal_level}",
                "wal_level = logical",
            ),
            (facts.slots_max < slots, "Too few slots are free", f"max_replication_slots = {slots}"),
            (
                facts.senders_max < senders,
                "Too few senders are free",
                f"max_wal_senders = {senders}",
            ),
        ]:
            if is_wrong:
                yield f"{problem}. Run this, and restart the server: ALTER SYSTEM SET {setting};"
        if not facts.may_replicate:
            yield f"{facts.role} may not replicate. Run: ALTER ROLE {facts.role} REPLICATION;"
        if not (publication.oid or publication.is_ours):
            yield (
                f"There is no publication {publication.sql}. Run: CREATE PUBLICATION "
                f"{publication.sql} FOR TABLE ... WITH (publish_via_partition_root = true);"
            )
        elif not (publication.oid or facts.may_create):
            yield (
                f"{facts.role} may not make a publication. Name one that an administrator has "
                f"made, or run: GRANT CREATE ON DATABASE {facts.database} TO {facts.role};"
            )
        if not publication.is_complete:
            yield (
                f"The publication leaves some kinds of change out. Run: ALTER PUBLICATION "
                f"{publication.sql} SET (publish = 'insert, update, delete, truncate');"
            )

    def warnings(self) -> Iterator[str]:
        if self._facts.keeps_any_log:
            yield (
                "While the mirror is stopped, its slot can fill the server's disk. To bound that: "
                "ALTER SYSTEM SET max_slot_wal_keep_size = '50GB'; SELECT pg_reload_conf();"
            )
        if self._facts.encoding == "SQL_ASCII":
            yield (
                "The database's encoding is SQL_ASCII, so it can hold text that is not UTF-8. A "
                "table that has such a value stops, until you correct it."
            )
        yield from self.idle_slots()

    def idle_slots(self) -> Iterator[str]:
        for slot in self._facts.idle_slots:
            yield (
                f"The slot {slot} of another mirror is idle, and retains the log. If that mirror "
                f"is gone for good: SELECT pg_drop_replication_slot('{slot}');"
            )


def table_problems(
    connection: Connection, mirror: Mirror, tables: Mapping[TableName, Described]
) -> Iterator[str]:
    """Yield what keeps a first start from doing as the user asked."""
    for pattern in mirror.unmatched(tables):
        fix = (
            did_you_mean(pattern, map(str, table_names(connection)))
            or "write it as SCHEMA.TABLE, in its own case."
        )
        yield f"There is no table {pattern}; {fix}"
    for pattern in mirror.unused_secrets(tables):
        fix = did_you_mean(pattern, map(str, tables)) or "correct its name, or take it out."
        yield f'per_table."{pattern}" hashes or drops columns, but matches no table; {fix}'
    for name, table in tables.items():
        problem = table.left_out or table.missing_right
        if problem and (mirror.names(name) or not table.left_out):
            yield f"{name}: {problem}"
