"""Connecting to PostgreSQL, with every setting pinned that changes how it spells a value."""

import json
import os
import re
import select
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg import pq, sql
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import namedtuple_row

from headrace.errors import InvalidUsage, ServiceError

Connection = psycopg.Connection[Any]

# The server sends a little at a time, and waking for each piece would cost more than decoding it.
GATHER_SECONDS = 0.003
_SETTINGS = {
    "DateStyle": "ISO",
    "TimeZone": "UTC",
    "IntervalStyle": "iso_8601",
    "extra_float_digits": "3",
    "bytea_output": "hex",
    "standard_conforming_strings": "on",
    "search_path": "",
    "row_security": "off",  # A policy then fails a copy, instead of hiding rows from it.
    # Whoever waits for a lock makes others wait behind it.
    "lock_timeout": "2s",
    "statement_timeout": "0",
    "transaction_timeout": "0",
    "idle_session_timeout": "0",
    "idle_in_transaction_session_timeout": "0",
    "wal_sender_timeout": "30s",  # A reader that is frozen loses its slot to the standby.
    "synchronous_commit": "local",
    "default_transaction_read_only": "off",
    "jit": "off",
}
_DEFAULTS = {
    "connect_timeout": "10",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "4",
    "tcp_user_timeout": "30000",
    "fallback_application_name": "headrace",
    "target_session_attrs": "primary",
}
_VARIABLES = {"connect_timeout": "PGCONNECT_TIMEOUT"}


class ServerError(ServiceError):
    """PostgreSQL is unreachable, or has refused a command."""


@contextmanager
def reporting_errors() -> Iterator[None]:
    try:
        yield
    except psycopg.Error as error:
        raise ServerError(describe(error)) from None


def describe(error: psycopg.Error) -> str:
    said = error.diag.message_primary or str(error).partition("Multiple connection attempts")[0]
    hint = error.diag.message_hint or ""
    return " ".join(f"PostgreSQL: {said.strip().rstrip('.')}. {hint}".split())


def connect(url: str, *, for_replication: bool = False) -> Connection:
    try:
        given = conninfo_to_dict(url)
    except psycopg.Error:  # Its message may quote the password.
        known = {option.keyword.decode() for option in pq.Conninfo.get_defaults()}
        unknown = sorted(set(re.findall(r"[?&](\w+)=", url)) - known)
        fault = f"the unknown parameter {unknown[0]!r}" if unknown else "a % that starts no escape"
        raise InvalidUsage(f"The database's URL has {fault}; correct it.") from None
    defaults = {n: v for n, v in _DEFAULTS.items() if _VARIABLES.get(n, "") not in os.environ}
    options: dict[str, Any] = defaults | given | {"client_encoding": "UTF8"}
    options["replication"] = "database" if for_replication else "off"
    connection = psycopg.connect(
        **options,
        autocommit=True,
        prepare_threshold=None,
        row_factory=namedtuple_row,
        cursor_factory=psycopg.ClientCursor,  # A replication connection takes no parameters.
    )
    connection.execute(
        "SELECT pg_catalog.set_config(key, value, false) FROM pg_catalog.json_each_text(%s) "
        "WHERE pg_catalog.current_setting(key, true) IS NOT NULL",
        [json.dumps(_SETTINGS)],
    )
    return connection


def literal(connection: Connection, value: object) -> str:
    return sql.Literal(value).as_string(connection)


def begin_copy(connection: Connection, command: str) -> None:
    """Send a command that the server answers with a stream, which `receive` then reads."""
    connection.pgconn.send_query(command.encode())
    _next_result(connection)


def receive(connection: Connection, content: bytearray, ends: list[int] | None = None) -> bool:
    """Append the messages that have arrived, without waiting. Return False once they have ended."""
    connection.pgconn.consume_input()
    take = connection.pgconn.get_copy_data
    size, message = take(1)
    while size > 0:
        content += message
        if ends is not None:
            ends.append(len(content))
        size, message = take(1)
    while size < 0 and _next_result(connection):
        pass
    return size == 0


def flush(connection: Connection) -> None:
    while connection.pgconn.flush():
        wait(connection, 0.1, select.POLLOUT)


def wait(connection: Connection, seconds: float, event: int = select.POLLIN) -> None:
    poll = select.poll()
    poll.register(connection.pgconn.socket, event)
    poll.poll(1000 * seconds)


def _next_result(connection: Connection) -> bool:
    """Return whether there was one that ends a command."""
    flush(connection)
    while connection.pgconn.is_busy():
        wait(connection, 0.1)
        connection.pgconn.consume_input()
    if (result := connection.pgconn.get_result()) is None:
        return False
    if result.status == pq.ExecStatus.FATAL_ERROR:
        raise psycopg.errors.error_from_result(result)
    return result.status == pq.ExecStatus.COMMAND_OK
