"""`Client`: a producer's and an operator's way into a cluster. It needs only Redis."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from numbers import Real
from typing import Self

from redis import RedisError

from headrace.cluster.core.transport import connection, settings
from headrace.cluster.core.transport.connection import reporting_outages
from headrace.cluster.core.transport.wakeups import Wakeups, publisher
from headrace.cluster.inbox.producing import Receipt, ServedTable
from headrace.cluster.rebalance.balancing import plan_for_groups, plan_to_empty
from headrace.cluster.rebalance.migration import (
    Migration,
    MigrationProgress,
    Migrations,
)
from headrace.cluster.rebalance.planning import Plan
from headrace.declaration import Rows
from headrace.errors import InvalidUsage, ServiceError
from headrace.inputs.batch import Operation
from headrace.inputs.rows import OnBadRows
from headrace.options import duration, parse_argument


def connect(url: str | None = None, *, push_timeout: float | str | timedelta = 30) -> "Client":
    """Connect to a cluster's Redis: by default `HEADRACE_REDIS_URL`, or else the embedded one.

    A push waits for up to `push_timeout`, in seconds or as in "5s", for room in a full inbox.
    """
    if not isinstance(push_timeout, Real):
        push_timeout = parse_argument("push_timeout", push_timeout, duration)
    url = (
        url
        or os.environ.get(settings.REDIS_VARIABLE)
        or settings.embedded_url(settings.state_dir())
    )
    if not url:
        raise InvalidUsage(
            f"No service has run in {settings.state_dir()}; start one, or give Redis's URL."
        )
    connection.check_redis(url, fix="check its URL, and that the service is running")
    return Client(url, float(push_timeout))


class Client:
    """A connection to a cluster, for pushing rows and for rebalancing. Get one from `connect`.

    It needs only Redis, not the tables' storage. Threads may share it.
    """

    def __init__(self, _url: str, _push_timeout: float) -> None:
        self._redis = connection.connect(_url)
        self._binary_redis = connection.connect(_url, as_text=False)
        self._wakeups = Wakeups(publisher(_url), self._redis)
        self._migrations = Migrations(self._redis, self._wakeups)
        self._push_timeout = _push_timeout

    def __repr__(self) -> str:
        server = self._redis.connection_pool.connection_kwargs
        host, port = server.get("host", "localhost"), server.get("port", 6379)
        return f"<Client of Redis at {host}:{port}/{server.get('db', 0)}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connections to Redis. Pushes that were accepted are still written."""
        self._redis.close()
        self._binary_redis.close()

    def upsert(
        self,
        table: str,
        rows: Rows,
        *,
        idempotency_key: str | None = None,
        on_bad_rows: OnBadRows = "raise",
    ) -> Receipt:
        """Push rows that are inserted, or replace whole the rows that have their keys.

        It returns once Redis has the rows. The receipt's `wait` returns once the table has them.

        Args:
            table: The table's name in the cluster.
            rows: A list of dicts, a pandas or Polars frame, or any Arrow table or stream.
            idempotency_key: A name for this push, which makes it safe to send again.
            on_bad_rows: With "raise", one bad row fails the push. With "reject", the good rows are
                written, and the table keeps the others as rejects.
        """
        return self._push(table, Operation.UPSERT, rows, idempotency_key, on_bad_rows)

    def patch(
        self,
        table: str,
        rows: Rows,
        *,
        idempotency_key: str | None = None,
        on_bad_rows: OnBadRows = "raise",
    ) -> Receipt:
        """Push changes to only the fields given. The arguments are those of `upsert`."""
        return self._push(table, Operation.PATCH, rows, idempotency_key, on_bad_rows)

    def delete(
        self,
        table: str,
        rows: Rows,
        *,
        idempotency_key: str | None = None,
        on_bad_rows: OnBadRows = "raise",
    ) -> Receipt:
        """Push deletes. The rows need the key and sequence columns; others are ignored."""
        return self._push(table, Operation.DELETE, rows, idempotency_key, on_bad_rows)

    def sync(
        self,
        table: str,
        rows: Rows,
        *,
        force: bool = False,
        idempotency_key: str | None = None,
        on_bad_rows: OnBadRows = "raise",
    ) -> Receipt:
        """Push the whole table: rows that differ are written, and the other keys are deleted.

        It is compared with what the pushes before it have left. `force` is as for `Table.sync`, and
        the other arguments are those of `upsert`. The receipt's `wait` raises if it is refused.
        """
        if isinstance(force, str | bytes):  # "false" would be true.
            raise InvalidUsage(f"force must be True or False, not {force!r}.")
        with self._served(table) as served:
            return served.sync(
                rows,
                is_forced=bool(force),
                idempotency_key=idempotency_key,
                on_bad_rows=on_bad_rows,
                wait_seconds=self._push_timeout,
            )

    def truncate(
        self, table: str, *, sequence: object = None, idempotency_key: str | None = None
    ) -> Receipt:
        """Push a truncate. It takes the rows of the pushes before it, and leaves those after it.

        The keywords are those of `Table.truncate`.
        """
        with self._served(table) as served:
            return served.truncate(
                sequence, idempotency_key=idempotency_key, wait_seconds=self._push_timeout
            )

    def calculate_plan(
        self, current_groups: int, target_groups: int, *, strategy: str = "modulo"
    ) -> Plan:
        """List the shards that are not where `target_groups` groups would have them.

        With "modulo", the cluster's shard i belongs to group i % target_groups. "fewest-moves"
        balances as evenly, with the least movement. "load" evens out the time that the groups
        have spent on writing in the last five minutes, with few moves.
        """
        with reporting_outages():
            return plan_for_groups(self._redis, current_groups, target_groups, strategy)

    def plan_to_empty(self, group: int) -> Plan:
        """List the moves that give a group's shards to the other live groups, and move no other."""
        with reporting_outages():
            return plan_to_empty(self._redis, group)

    def execute_migration(self, plan: Plan, *, wait: bool = True) -> MigrationProgress:
        """Have the workers carry out a plan, one move at a time, while writes go on."""
        return self._follow(lambda: self._migrations.start(plan), wait)

    def cancel_migration(self, *, wait: bool = True) -> MigrationProgress:
        """Stop the migration. A move that is past its fence is finished, and any other undone."""
        return self._follow(self._migrations.cancel, wait)

    def resume_migration(self, *, wait: bool = True) -> MigrationProgress:
        """Carry on with a migration that was cancelled, or failed."""
        return self._follow(self._migrations.resume, wait)

    def get_progress(self) -> MigrationProgress:
        """Return the running migration, or else the last."""
        with reporting_outages():
            return self._migrations.read().progress

    def _push(
        self, table: str, operation: Operation, rows: Rows, key: str | None, on_bad_rows: str
    ) -> Receipt:
        with self._served(table) as served:
            return served.push(
                operation,
                rows,
                idempotency_key=key,
                on_bad_rows=on_bad_rows,
                wait_seconds=self._push_timeout,
            )

    @contextmanager
    def _served(self, table: str) -> Iterator[ServedTable]:
        try:
            yield ServedTable(self._binary_redis, self._wakeups, table)
        except RedisError as error:
            raise ServiceError(
                f"Redis failed ({error}), so the push may or may not be accepted; send it again "
                "with an idempotency key."
            ) from error

    def _follow(self, begin: Callable[[], Migration], wait: bool) -> MigrationProgress:
        with reporting_outages():
            migration = begin()
        *_, last = self._migrations.follow(migration) if wait else [migration.progress]
        return last
