"""Connecting to Redis."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from redis import Redis, RedisError, ResponseError, Sentinel, exceptions
from redis.backoff import ConstantBackoff
from redis.commands.core import Script
from redis.retry import Retry

from headrace.cluster.core import names
from headrace.cluster.core.transport.redis_url import SentinelUrl
from headrace.cluster.core.transport.settings import REDIS_VARIABLE
from headrace.errors import InvalidUsage, ServiceError


def connect(url: str, *, as_text: bool = True) -> Redis:
    """The client repeats a command whose reply was lost, so each must be safe to repeat."""
    # Callers come back by themselves, and must not stall while Redis restarts. A failover can leave
    # a connection on a server that has become a replica, and the retry makes a new one.
    errors = exceptions.ConnectionError, exceptions.TimeoutError, exceptions.ReadOnlyError
    options: dict[str, Any] = {
        "decode_responses": as_text,
        "socket_connect_timeout": 5,
        "retry": Retry(ConstantBackoff(0.05), 1, errors),
    }
    client: Redis
    if found := SentinelUrl.parse(url):
        asking = found.sentinel_options | {"retry": Retry(ConstantBackoff(0), 0)}
        sentinel = Sentinel(found.sentinels, sentinel_kwargs=asking, socket_timeout=5)
        client = sentinel.master_for(found.master, db=found.db, **found.credentials, **options)
        return client
    try:
        if urlsplit(url).scheme not in ("redis", "rediss"):
            raise ValueError
        client = Redis.from_url(url, **options)
    except ValueError:
        raise InvalidUsage("The Redis URL must look like redis://:PASSWORD@HOST:6379/0.") from None
    return client


def _address_of(url: str) -> str:
    """Name a server for a message, without its password."""
    return url.partition("://")[2].partition("/")[0].partition("?")[0].rpartition("@")[2]


def check_redis(url: str, fix: str = f"check --redis, or {REDIS_VARIABLE}") -> None:
    try:
        is_writable(connect(url))
    except TypeError as error:
        raise InvalidUsage(
            f"The Redis URL has a parameter that is not known ({error}); remove it."
        ) from None
    except RedisError as error:
        cause = cause_of(error).rstrip(".")
        raise ServiceError(f"Cannot use Redis at {_address_of(url)} ({cause}); {fix}.") from None


def check_rights(url: str) -> None:
    """Raise if Redis's user lacks a kind of right that the parts of a cluster need."""
    redis = connect(url)
    try:
        redis.info("server")  # A push's era depends on it.
        redis.publish(names.TABLES, "")  # Celery's events use channels.
        load_script(redis, "filled")([names.TABLES, names.PUSH_QUEUE, names.MAINTENANCE_QUEUE])
    except exceptions.NoPermissionError as error:
        raise ServiceError(
            f"The Redis user lacks a right ({str(error).rstrip('.')}); give it those that "
            "docs/guides/redis.md lists."
        ) from None


def is_writable(redis: Redis) -> bool:
    """A server that cannot write to its disk refuses even a ping, but still answers reads."""
    try:
        return bool(redis.ping())
    except ResponseError as error:
        if "MISCONF" not in str(error):
            raise
        return False


def durability_warnings(redis: Redis) -> Iterator[str]:
    """Pushes that are accepted and not yet committed are nowhere else."""
    facts = redis.info()
    if (policy := facts.get("maxmemory_policy", "noeviction")) != "noeviction":
        yield f"Redis may evict accepted pushes ({policy}); set maxmemory-policy noeviction."
    if not facts.get("aof_enabled", True):
        yield "Redis does not persist, so a restart loses accepted pushes; set appendonly yes."


def load_script(redis: Redis, name: str) -> Script:
    return redis.register_script(_script_text(name))


@cache
def _script_text(name: str) -> str:
    return (Path(__file__).parents[1] / "lua" / f"{name}.lua").read_text()


@contextmanager
def reporting_outages() -> Iterator[None]:
    try:
        yield
    except RedisError as error:
        raise ServiceError(describe_outage(error)) from error


def describe_outage(error: RedisError) -> str:
    has_answered = isinstance(error, ResponseError)
    return (
        f"Redis {'has refused a command' if has_answered else 'is unreachable'}: {cause_of(error)}"
    )


def cause_of(error: RedisError) -> str:
    """A sentinel's failure comes with all the settings of its client, which are left out."""
    return re.sub(r" : <redis\.client.*>\)> -", ":", str(error))
