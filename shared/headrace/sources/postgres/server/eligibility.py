"""Why a table cannot be mirrored, with the SQL that mends it.

Publishing a table whose replica identity is unusable makes the application's own updates fail, so
such a table must never be in our publication.
"""

from collections import Counter
from typing import Any

from headrace.sources.postgres.relations import Relation
from headrace.sources.postgres.server.publication import Publication


def why_left_out(
    relation: Relation, members: list[Any], attributes: list[Any], publication: Publication
) -> str | None:
    """`members` are the catalog's rows for the table and its partitions."""
    root, sent = members[0], [column.name for column in relation.columns]
    if root.relispartition:
        return "It is a partition; mirror the partitioned table instead."
    if not relation.key:
        return (
            f"It has no primary key. To give it one: ALTER TABLE {root.sql} ADD PRIMARY KEY (...);"
        )
    has_generated = any(a.attgenerated and a.attname not in sent for a in attributes)
    for member in members:
        if reason := _why_unpublishable(member, has_generated and publication.version >= 18):
            return reason
    if not (publication.is_ours or relation.membership):
        return (
            f"It is not published. Run: ALTER PUBLICATION {publication.sql} ADD TABLE {root.sql};"
        )
    if relation.is_partitioned and not publication.is_via_root:
        return (
            f"Its partitions are published apart. Run: ALTER PUBLICATION {publication.sql} "
            "SET (publish_via_partition_root = true);"
        )
    if unsent := [name for name in relation.key if name not in sent]:
        return (
            f"The column {unsent[0]!r} of its key is generated or not published, so it is not sent."
        )
    if twins := [name for name, count in Counter(map(str.lower, sent)).items() if count > 1]:
        return f"Two of its columns spell {twins[0]!r}, which Delta cannot tell apart; rename one."
    return None


def _why_unpublishable(member: Any, refuses_full_identity: bool) -> str | None:
    if member.relkind == "f":
        return f"Its partition {member.sql} is a foreign table, whose changes are not logged here."
    if member.relpersistence != "p":
        return f"{member.sql} is not logged. Run: ALTER TABLE {member.sql} SET LOGGED;"
    if member.condeferrable:
        return "Its primary key is deferrable, so two rows may share one; make it NOT DEFERRABLE."
    is_usable = {
        "d": True,
        "f": not refuses_full_identity,
        "i": set(member.identity or ()) == set(member.conkey or ()),
    }
    if is_usable.get(member.relreplident):
        return None
    cause = "is not its primary key"
    if member.relreplident == "f":
        cause = "is FULL, which fails updates of a published table that has a generated column"
    return (
        f"The replica identity of {member.sql} {cause}. "
        f"Run: ALTER TABLE {member.sql} REPLICA IDENTITY DEFAULT;"
    )


def missing_right(relation: Relation, members: list[Any], publication: Publication) -> str | None:
    root, heaps = members[0], [member for member in members if member.relkind == "r"]
    role = root.role
    statements = [
        *(f"GRANT USAGE ON SCHEMA {m.schema} TO {role};" for m in members if not m.may_use_schema),
        *(f"GRANT SELECT ON {m.sql} TO {role};" for m in [root, *heaps] if not m.may_select),
        *(f"ALTER ROLE {role} BYPASSRLS;" for m in [root, *heaps] if m.hides_rows),
    ]
    needs = [f"{role} cannot read all of it. Run: {' '.join(dict.fromkeys(statements))}"]
    needs *= bool(statements)
    if publication.is_ours and not relation.membership and not root.is_owned:
        # A member of a superuser's role can become that superuser.
        grant = "." if root.is_superusers else f", or run: GRANT {root.owner} TO {role};"
        needs.append(
            "Only its owner can publish it. Name a publication that an administrator has "
            f"made{grant}"
        )
    return " ".join(needs) or None
