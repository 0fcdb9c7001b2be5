"""Reading the catalog: each table as a `Relation`, and what stands in the way of mirroring it.

Describing a table does not lock it, and so does not wait for a change of it.
"""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from headrace.sources.postgres.relations import Column, Heap, Relation
from headrace.sources.postgres.server.connection import Connection
from headrace.sources.postgres.server.eligibility import missing_right, why_left_out
from headrace.sources.postgres.server.publication import Publication
from headrace.sources.postgres.settings import Mirror, TableName

_NAMES = """
SELECT c.oid, nspname, relname, relnamespace, relispartition, EXISTS (
    SELECT FROM pg_depend WHERE (classid, objid, deptype) = ('pg_class'::regclass, c.oid, 'e')
) AS is_extensions
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
WHERE relkind IN ('r', 'p') AND nspname !~ '^(pg_|information_schema$)'
"""
# Each table, and then each partition below it.
_MEMBERS = """
WITH RECURSIVE tree (root, oid, attached) AS (
    SELECT oid, oid, '' FROM pg_class WHERE oid = ANY (%s::oid[])
    UNION ALL
    SELECT root, inhrelid, attached || ' ' || i.xmin::text
    FROM tree JOIN pg_inherits i ON inhparent = tree.oid JOIN pg_class c ON c.oid = inhrelid
    WHERE relispartition AND NOT inhdetachpending
)
SELECT root, c.oid, attached, format('%%I.%%I', nspname, relname) AS sql, relnamespace,
    quote_ident(nspname) AS schema, quote_ident(current_user) AS role, relkind, relispartition,
    relpersistence, relreplident, relfilenode, relnatts, k.oid AS key_constraint, condeferrable,
    (SELECT indkey::int2[] FROM pg_index WHERE indrelid = c.oid AND indisreplident) AS identity,
    conkey, ARRAY (
        SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid AND atthasmissing
    ) AS defaulted,
    has_any_column_privilege(c.oid, 'SELECT') AS may_select,
    has_schema_privilege(relnamespace, 'USAGE') AS may_use_schema,
    pg_has_role(relowner, 'USAGE') AS is_owned, relowner::regrole::text AS owner,
    (SELECT rolsuper FROM pg_roles WHERE oid = relowner) AS is_superusers,
    row_security_active(c.oid) AS hides_rows, (
        SELECT max(xmin::text) FROM pg_depend WHERE (classid, objid, refclassid) =
            ('pg_class'::regclass, c.oid, 'pg_namespace'::regclass)
    ) AS moved
FROM tree JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = relnamespace
    LEFT JOIN pg_constraint k ON conrelid = c.oid AND contype = 'p'
ORDER BY root, c.oid <> root, c.oid
"""
_ATTRIBUTES = """
SELECT attrelid, attnum, attname, atttypid, atttypmod, attgenerated, attisdropped, xmin::text
FROM pg_attribute WHERE attrelid = ANY (%s::oid[]) AND attnum > 0 ORDER BY attrelid, attnum
"""
_TYPES = """
SELECT oid, typname, typbasetype, typtypmod, typnamespace = 'pg_catalog'::regnamespace AS is_own,
    CASE WHEN typinput = 'array_in'::regproc AND typdelim = ',' THEN typelem END AS element,
    (
        SELECT json_object_agg(oid, enumlabel ORDER BY oid) FROM pg_enum WHERE enumtypid = t.oid
    ) AS labels,
    ARRAY (
        SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0 ORDER BY attnum
    ) || ARRAY (SELECT rngsubtype FROM pg_range WHERE t.oid IN (rngtypid, rngmultitypid)) AS members
FROM pg_type t WHERE oid = ANY (%s::oid[])
"""


@dataclass(frozen=True)
class Described:
    """A table that the mirror selects."""

    relation: Relation
    sql: str  # Its quoted name.
    left_out: str | None  # Why it cannot be mirrored, with the way to mend that.
    missing_right: str | None


def describe_tables(
    connection: Connection, mirror: Mirror, publication: Publication, only: TableName | None = None
) -> dict[TableName, Described]:
    """Call it in a transaction that has one snapshot."""
    names = {}
    for row in connection.execute(_NAMES):
        name = TableName(row.nspname, row.relname)
        is_offered = publication.is_ours or publication.membership(row.oid, row.relnamespace)
        is_usual = not (row.relispartition or row.is_extensions) and (is_offered or mirror.tables)
        if only in (None, name) and (mirror.selects(name) if is_usual else mirror.names(name)):
            names[row.oid] = name
    members, attributes = defaultdict(list), defaultdict(list)
    for row in connection.execute(_MEMBERS, [list(names)]):
        members[row.root].append(row)
    for row in connection.execute(_ATTRIBUTES, [list(names)]):
        attributes[row.attrelid].append(row)
    types = _Types(connection, {a.atttypid for each in attributes.values() for a in each})
    found = {}
    for oid, name in sorted(names.items(), key=lambda pair: pair[1]):
        relation = _relation(name, members[oid], attributes[oid], types, publication)
        found[name] = Described(
            relation,
            members[oid][0].sql,
            why_left_out(relation, members[oid], attributes[oid], publication),
            missing_right(relation, members[oid], publication),
        )
    return found


def table_names(connection: Connection) -> list[TableName]:
    return [TableName(row.nspname, row.relname) for row in connection.execute(_NAMES)]


def is_empty(connection: Connection, heap: Heap) -> bool:
    row = connection.execute("SELECT pg_relation_size(%s::oid::regclass)", [heap.oid]).fetchone()
    return row is not None and row[0] == 0


def _relation(
    name: TableName, members: list[Any], attributes: list[Any], types: "_Types", of: Publication
) -> Relation:
    root, by_number = members[0], {each.attnum: each.attname for each in attributes}
    listing = of.listings.get(root.oid)
    return Relation(
        oid=root.oid,
        name=name,
        columns=[types.column(each) for each in attributes if of.sends(root.oid, each)],
        key=[by_number[number] for number in root.conkey or ()],
        key_constraint=root.key_constraint or 0,
        is_partitioned=root.relkind == "p",
        heaps=[
            Heap(oid=each.oid, sql=each.sql, filenode=each.relfilenode, attached=each.attached)
            for each in members
            if each.relkind == "r"
        ],
        last_number=root.relnatts,
        columns_stamp=_digest(each.xmin for each in attributes),
        defaulted=sorted({name for each in members for name in each.defaulted}),
        membership=of.membership(root.oid, root.relnamespace, root.moved),
        listing=listing and listing.oid,
    )


class _Types:
    """Some types, with all that they are made of."""

    def __init__(self, connection: Connection, oids: Collection[int]) -> None:
        found: dict[int, Any] = {}
        while oids := set(oids) - {0, *found}:
            found |= {row.oid: row for row in connection.execute(_TYPES, [list(oids)])}
            oids = [part for oid in oids for part in _parts(found[oid])]
        self._found: Mapping[int, Any] = found

    def column(self, attribute: Any) -> Column:
        kind, modifier, depth = self._found[attribute.atttypid], attribute.atttypmod, 0
        while inner := kind.typbasetype or kind.element:
            modifier, depth = max(modifier, kind.typtypmod), depth + bool(kind.element)
            kind = self._found[inner]
        labels = kind.labels if depth == 0 else None
        return Column(
            number=attribute.attnum,
            name=attribute.attname,
            type_oid=attribute.atttypid,
            base=kind.typname if kind.is_own and depth < 2 else "text",
            modifier=modifier,
            is_array=depth > 0,
            labels={int(oid): label for oid, label in (labels or {}).items()},
            makeup="" if labels else _digest(self._makeup(kind)),
        )

    def _makeup(self, kind: Any) -> Iterator[str]:
        if not kind.is_own:
            yield f"{kind.labels} {kind.members}"
            for part in filter(None, _parts(kind)):
                yield from self._makeup(self._found[part])


def _parts(kind: Any) -> list[int]:
    return [kind.typbasetype, kind.element or 0, *kind.members]


def _digest(texts: Iterable[str]) -> str:
    joined = " ".join(texts)
    return joined and hashlib.sha256(joined.encode()).hexdigest()[:16]
