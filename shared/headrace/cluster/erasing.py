"""Clearing Redis of erased rows. Its files have each push long after it is committed."""

import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import Any, cast

from redis import Redis, ResponseError

from headrace.backoff import wait_while_moving
from headrace.cluster.core import names
from headrace.cluster.inbox.inbox import EntryId, Inbox
from headrace.errors import ServiceError

_LOOK_SECONDS = 0.05
_STALLED_SECONDS = 15


def forget_quotes(redis: Redis, tables: Iterable[str]) -> None:
    """Delete the status and the outcomes that quote a row. The table has all that is still true."""
    for table in tables:
        redis.hdel(names.status_key(table), "recent_rejects")
        redis.delete(names.failures_key(table))
    for key in redis.scan_iter(names.receipt_key("*"), count=1000):
        outcome = cast(bytes | None, redis.lindex(key, 0)) or b""
        if b'"rejects": [[' in outcome or outcome.startswith(b'{"error"'):
            redis.delete(key)


def drop_chunks(redis: Redis, tables: Collection[str]) -> None:
    """Drop the queued changes of these mirrored tables, or else of all. Their slots have them."""
    for key in map(names.chunks_key, tables) if tables else redis.keys(names.chunks_key("*")):
        redis.delete(key)


def tables_at(redis: Redis, location: str) -> list[str]:
    """Return the names under which a table has an inbox, whether or not it is served now."""
    prefix = names.inbox_keys("")[2]
    keys = redis.scan_iter(f"{prefix}*", count=1000)
    found = (key for key in keys if redis.hget(key, "location") == location.encode())
    return [key.decode().removeprefix(prefix) for key in found]


def await_pushes(redis: Redis, table: str, on_progress: Callable[[str], None]) -> bool:
    """Wait for the pushes that are in an inbox now, while they move. Return whether they went."""
    inbox = Inbox(redis, table)
    last = inbox.backlog().newest

    def oldest_awaited() -> EntryId | None:
        if not (last and (oldest := inbox.backlog().oldest) and oldest <= last):
            return None
        on_progress("Waiting for the pushes that were accepted before...")
        return oldest

    return wait_while_moving(oldest_awaited, _STALLED_SECONDS)


def start_rewrite(redis: Redis) -> bool:
    """Have Redis write its files anew. Return False if an earlier rewrite is in the way."""
    with suppress(ResponseError):
        return bool(redis.bgrewriteaof())
    return False


def rewrite_files(redis: Redis) -> None:
    def await_end() -> dict[str, Any]:
        while True:
            facts = redis.info("persistence")
            if not (facts["aof_rewrite_in_progress"] or facts["aof_rewrite_scheduled"]):
                return facts
            time.sleep(_LOOK_SECONDS)

    await_end()
    # A rewrite that has begun since then does as well as ours.
    has_begun = start_rewrite(redis) or redis.info("persistence")["aof_rewrite_in_progress"]
    if await_end()["aof_last_bgrewrite_status"] != "ok" or not has_begun:
        raise ServiceError(
            "The table is erased, but Redis could not rewrite its files; free some of its disk, "
            "and run the erase again."
        )
