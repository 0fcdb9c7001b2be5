"""Asking the source for the large values that an update left out, where no stored row has them.

The answer may be newer than the update. Then a later change says so too, and the table ends right.
"""

import time
from collections.abc import Collection, Sequence

import pyarrow as pa

from headrace.sources.postgres.relations import Relation
from headrace.sources.postgres.server.connection import Connection, ServerError, literal
from headrace.sources.postgres.server.snapshot import copy_out
from headrace.sources.postgres.settings import quoted

_VISIBLE_SECONDS_MAX = 10

# Each type is that of the column, and each operator that of the key's index.
_KEY = """
SELECT attname, format_type(atttypid, atttypmod) AS type, opcnamespace::regnamespace::text AS schema
FROM pg_index, unnest(indkey::int2[], indclass::oid[]) AS k (number, class)
    JOIN pg_opclass c ON c.oid = class, pg_attribute
WHERE indrelid = %s AND indisprimary AND (attrelid, attnum) = (indrelid, number)
"""
_NAMES = "SELECT attnum, attname FROM pg_attribute WHERE attrelid = %s"
_IS_OPEN = """
SELECT FROM pg_locks WHERE mode = 'ExclusiveLock' AND transactionid = ANY (%s::text::xid[])
"""


def fetch_values(
    connection: Connection,
    relation: Relation,
    keys: pa.Table,
    names: Sequence[str],
    xids: Collection[int],
) -> tuple[pa.Array, pa.Table]:
    """Return which of some keys the source has, by their rows, and those rows' values as text."""
    _await_visible(connection, xids)
    key = connection.execute(_KEY, [relation.oid]).fetchall()
    if {column.attname for column in key} != set(relation.key):
        raise ServerError("Its primary key has changed.")
    lists = (literal(connection, keys[column.attname].to_pylist()) + "::text[]" for column in key)
    matches = (
        f"t.{quoted(column.attname)} OPERATOR({column.schema}.=) k.k{number}::{column.type}"
        for number, column in enumerate(key)
    )
    table = "ONLY " * (not relation.is_partitioned) + ".".join(map(quoted, relation.name))
    query = (
        f"SELECT k.number - 1, {', '.join(f't.{quoted(name)}' for name in names)} "
        f"FROM unnest({', '.join(lists)}) WITH ORDINALITY "
        f"AS k ({', '.join(f'k{number}' for number in range(len(key)))}, number) "
        f"JOIN {table} t "
        f"ON {' AND '.join(matches)}"
    )
    schema = pa.schema([(name, pa.string()) for name in ("", *names)])
    rows = pa.concat_tables([schema.empty_table(), *copy_out(connection, query, schema.names)])
    _check_names(connection, relation, [*relation.key, *names])
    return rows[""].combine_chunks().cast(pa.int64()), rows.drop_columns("")


def _check_names(connection: Connection, relation: Relation, names: Collection[str]) -> None:
    """After a swap of names the query gives other columns' values, and no copy would mend them."""
    now = {each.attnum: each.attname for each in connection.execute(_NAMES, [relation.oid])}
    if any(now.get(c.number) != c.name for c in relation.columns if c.name in names):
        raise ServerError("Its columns have just been renamed.")


def _await_visible(connection: Connection, xids: Collection[int]) -> None:
    """A commit is sent before others see it, and long before if a standby must confirm it."""
    listed, deadline = f"{{{','.join(map(str, xids))}}}", time.monotonic() + _VISIBLE_SECONDS_MAX
    while connection.execute(_IS_OPEN, [listed]).rowcount:
        if time.monotonic() > deadline:
            raise ServerError("A transaction that has committed is still waiting for a standby.")
        time.sleep(0.01)
