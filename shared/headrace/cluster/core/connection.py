"""Connecting to Redis."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

from redis import Redis, RedisError
from redis.backoff import ConstantBackoff
from redis.commands.core import Script
from redis.retry import Retry

from headrace.errors import InvalidUsage, ServiceError


def connect(url: str, *, as_text: bool = True) -> Redis:
    """The client repeats a command whose reply was lost, so each must be safe to repeat."""
    try:
        if urlsplit(url).scheme not in ("redis", "rediss"):
            raise ValueError
        client: Redis = Redis.from_url(
            url,
            decode_responses=as_text,
            socket_connect_timeout=5,
            # Callers come back by themselves, and must not stall while Redis restarts.
            retry=Retry(ConstantBackoff(0.05), 1),
        )
    except ValueError:
        raise InvalidUsage("The Redis URL must look like redis://:PASSWORD@HOST:6379/0.") from None
    return client


def _address_of(url: str) -> str:
    """Name a server for a message, without its password."""
    return urlsplit(url).netloc.rpartition("@")[2]


def check_redis(url: str, fix: str = "check --redis") -> None:
    try:
        connect(url).ping()
    except TypeError as error:
        raise InvalidUsage(
            f"The Redis URL has a parameter that is not known ({error}); remove it."
        ) from None
    except RedisError as error:
        cause = str(error).rstrip(".")
        raise ServiceError(f"Cannot use Redis at {_address_of(url)} ({cause}); {fix}.") from None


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
    return (Path(__file__).parent / "lua" / f"{name}.lua").read_text()


@contextmanager
def reporting_outages() -> Iterator[None]:
    try:
        yield
    except RedisError as error:
        raise ServiceError(f"Redis is unreachable: {error}") from error
