"""The producer's side of an inbox: accepting a push, and its receipt. It needs only Redis."""

import math
import time
import uuid
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import lru_cache
from numbers import Real
from typing import Any, Literal, cast

import pyarrow as pa
from redis import Redis, RedisError

from headrace.backoff import Backoff
from headrace.cluster.core import names
from headrace.cluster.core.registry import Registration
from headrace.cluster.core.routing import Routing
from headrace.cluster.core.transport.wakeups import Wakeups
from headrace.cluster.inbox.inbox import EntryId, Inbox, PushHeader
from headrace.cluster.inbox.pushes import encode_push, read_outcome
from headrace.delta.schema import schema_from_json
from headrace.errors import (
    HeadraceError,
    InboxFull,
    InvalidInput,
    InvalidUsage,
    ReceiptExpired,
    ReceiptLost,
    ReceiptTimeout,
    ServiceError,
    TableNotFound,
    did_you_mean,
)
from headrace.inputs.batch import Batch, Notation, Operation
from headrace.inputs.batch_bytes import encoded_size
from headrace.inputs.rows import batch_from_rows, is_strict
from headrace.inputs.truncates import truncating_batch
from headrace.options import Options, duration, parse_argument
from headrace.table.core.result import WriteResult
from headrace.table.journals.idempotency import check_key

ReceiptState = Literal["accepted", "committed", "refused", "lost", "unknown"]

_LOOK_AGAIN_SECONDS = 0.5
_FULL_BACKOFF = Backoff(first_seconds=0.01, seconds_max=0.2)


class ServedTable:
    """A table that takes pushes, as Redis describes it at one moment."""

    def __init__(self, redis: Redis, wakeups: Wakeups, name: str) -> None:
        if not isinstance(name, str):
            raise InvalidUsage(f"Name the table as the cluster does, not with {name!r}.")
        self._redis, self._wakeups, self.name = redis, wakeups, name
        keys = names.registration_key(name), names.routing_key(name), names.schema_key(name)
        stored, routing, self._schema = cast(list[bytes | None], redis.mget(keys))
        if stored is None:
            raise self._why_unknown()
        self._registration = Registration.from_json(stored)
        self._routing = Routing.from_json(routing)
        self.inbox = Inbox(redis, name)

    def reread(self) -> "ServedTable":
        return ServedTable(self._redis, self._wakeups, self.name)

    def push(
        self,
        operation: Operation,
        rows: Any,
        *,
        idempotency_key: str | None,
        on_bad_rows: str,
        wait_seconds: float,
        notation: Notation = Notation.TYPED,
    ) -> "Receipt":
        header = _new_header(idempotency_key)._replace(is_strict=is_strict(on_bad_rows))
        batch = batch_from_rows(rows, operation, lambda: _parse_schema(self._schema))
        if len(batch.rows) == 0:
            version = cast(bytes | None, self._redis.hget(names.status_key(self.name), "version"))
            return Receipt(
                self, header.push, WriteResult(version=int(version) if version else None)
            )
        return self._send(header, replace(batch, notation=notation), wait_seconds)

    def truncate(
        self, sequence: object, *, idempotency_key: str | None, wait_seconds: float
    ) -> "Receipt":
        return self._send(_new_header(idempotency_key), truncating_batch(sequence), wait_seconds)

    def sync(
        self,
        rows: Any,
        *,
        is_forced: bool,
        idempotency_key: str | None,
        on_bad_rows: str,
        wait_seconds: float,
    ) -> "Receipt":
        header = _new_header(idempotency_key)._replace(
            is_strict=is_strict(on_bad_rows), sync="forced" if is_forced else "guarded"
        )
        batch = batch_from_rows(rows, Operation.UPSERT, lambda: _parse_schema(self._schema))
        if len(batch.rows) == 0:
            raise InvalidInput(
                f"The sync has no rows, so it would delete every row of {self.name!r}. Send the "
                "whole table; to empty it, use truncate."
            )
        return self._send(header, batch, wait_seconds)

    def _send(self, header: PushHeader, batch: Batch, wait_seconds: float) -> "Receipt":
        size = max(encoded_size(batch), len(batch.rows))  # Nulls and runs take no bytes a row.
        if size > (bytes_max := self._option("push_max_bytes")):
            # Each part of a sync that was split would delete the rows of the others.
            fix = "use Table.sync or a landing folder" if header.sync else "split it"
            raise InvalidInput(
                f"The push has {size:,} bytes, and the limit of {self.name!r} is "
                f"{bytes_max:,}; {fix}, or raise push_max_bytes."
            )
        content = encode_push(batch)
        deadline, refusals = time.monotonic() + wait_seconds, 0
        while True:
            try:
                return Receipt(self, header.push, self.append(header, content, size))
            except InboxFull:
                if (left := deadline - time.monotonic()) <= 0:
                    raise
                refusals += 1
                time.sleep(min(left, _FULL_BACKOFF.seconds(refusals)))

    def append(self, header: PushHeader, content: bytes, size: int = 0) -> EntryId:
        location, bytes_max = self._registration.location, self._option("inbox_max_bytes")
        entry = self.inbox.append(header, content, location, bytes_max, size)
        with suppress(RedisError):  # It is accepted, and beat wakes the groups too.
            self._wakeups.wake_groups(names.DRAIN, self._routing.owners, self.name)
        return entry

    def _option(self, name: str) -> int:
        return int(self._registration.options.get(name, getattr(Options, name)))

    def _why_unknown(self) -> HeadraceError:
        if reason := cast(bytes | None, self._redis.hget(names.UNOPENED, self.name)):
            return ServiceError(f"{self.name!r} is not served yet, so try again. {reason.decode()}")
        if self._redis.exists(names.registration_key(self.name)) or not self._redis.exists(
            names.TABLES, names.UNOPENED
        ):
            return ServiceError(
                "No table was registered in this Redis; start the cluster, or try again."
            )
        served = sorted(
            name.decode() for name in cast(set[bytes], self._redis.smembers(names.TABLES))
        )
        fix = did_you_mean(self.name, (name for name in served if name != self.name))
        fix = fix or "add it to headrace.toml, and start the cluster."
        return TableNotFound(f"The cluster serves no table named {self.name!r}; {fix}")


@lru_cache(maxsize=64)
def _parse_schema(stored: bytes | None) -> pa.Schema:
    return schema_from_json(stored.decode()) if stored else pa.schema([])


class Receipt:
    """Says that a push is accepted: it is in Redis. `wait` says that it is in the table."""

    def __init__(self, _table: ServedTable, _push: str, _known: EntryId | WriteResult) -> None:
        self._table, self._push = _table, _push
        self._outcome: WriteResult | HeadraceError | None = None
        if isinstance(_known, WriteResult):
            self._outcome, _known = _known, EntryId(0, 0)
        self._entry = self._watched = _known

    def __repr__(self) -> str:
        return f"<Receipt {self._push} for {self._table.name!r}>"

    @property
    def id(self) -> str:
        """The push's name in the table's rejects."""
        return self._push

    @property
    def state(self) -> ReceiptState:
        """It is "unknown" while Redis is unreachable, or the table has to be asked."""
        try:
            is_accepted = self._look()
        except (RedisError, ServiceError, TableNotFound):
            return "unknown"
        if self._outcome is None or isinstance(self._outcome, ReceiptExpired):
            return "accepted" if is_accepted else "unknown"
        if isinstance(self._outcome, WriteResult):
            return "committed"
        return "lost" if isinstance(self._outcome, ReceiptLost) else "refused"

    def wait(self, timeout: float | str | timedelta | None = None) -> WriteResult:
        """Return the result once every group has committed the push, or raise why it has not."""
        if not (timeout is None or isinstance(timeout, Real)):
            timeout = parse_argument("timeout", timeout, duration)
        deadline = time.monotonic() + (math.inf if timeout is None else float(timeout))
        while self._outcome is None:
            seconds = min(_LOOK_AGAIN_SECONDS, max(0, deadline - time.monotonic()))
            try:
                if posted := self._table.inbox.await_outcome(self._push, seconds):
                    self._outcome = read_outcome(posted)
                self._look()
            except (RedisError, ServiceError, TableNotFound):  # The cluster may be recovering.
                time.sleep(min(seconds, 0.1))
            if self._outcome is None and time.monotonic() >= deadline:
                raise ReceiptTimeout(
                    f"The push to {self._table.name!r} is not known to be committed after "
                    f"{timeout} s; wait again, or see 'headrace status'."
                )
        if isinstance(self._outcome, HeadraceError):
            raise self._outcome
        return self._outcome

    def _look(self) -> bool:
        """Return whether the push is still in the inbox."""
        if self._outcome is not None:
            return False
        posted, is_there = self._table.inbox.look_up(self._push, self._watched)
        if posted is not None:
            self._outcome = read_outcome(posted)
        elif not is_there:
            # Redis has lost the push, or only its outcome. The table knows which.
            question = PushHeader(self._push, asks_after=self._entry)
            self._watched = self._table.reread().append(question, b"")
        return posted is None and self._watched == self._entry


def _new_header(idempotency_key: str | None) -> PushHeader:
    if idempotency_key is not None:
        check_key(idempotency_key)
    return PushHeader(uuid.uuid4().hex, idempotency_key)
