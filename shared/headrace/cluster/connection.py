"""Connecting to Redis."""

from urllib.parse import urlsplit

from redis import Redis, RedisError
from redis.backoff import ConstantBackoff
from redis.retry import Retry

from headrace.errors import InvalidUsage, ServiceError


def connect(url: str) -> Redis:
    """The client repeats a command whose reply was lost, so each must be safe to repeat."""
    try:
        if urlsplit(url).scheme not in ("redis", "rediss"):
            raise ValueError
        client: Redis = Redis.from_url(
            url,
            decode_responses=True,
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


def check_redis(url: str) -> None:
    try:
        connect(url).ping()
    except RedisError as error:
        cause = str(error).rstrip(".")
        raise ServiceError(
            f"Cannot use Redis at {_address_of(url)} ({cause}); check --redis."
        ) from None
