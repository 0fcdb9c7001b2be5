"""Finding the running service. Redis's client is imported only if there may be one."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from headrace.cluster.core.transport.settings import DEFAULT_STATE_DIR, embedded_url
from headrace.errors import ServiceError

if TYPE_CHECKING:
    from headrace.table.buckets.fill_counts import FillStore
    from headrace.table.core.view import TableView


def running_url(redis_url: str | None, state_dir: Path) -> str | None:
    """A Redis that the user named must answer. An embedded one may simply have stopped."""
    if (url := redis_url or embedded_url(state_dir)) is None:
        return None
    from headrace.cluster.core.transport.connection import check_redis

    with suppress(*([] if redis_url else [ServiceError])):
        check_redis(url)
        return url
    return None


def required_url(redis_url: str | None, state_dir: Path) -> str:
    url = running_url(redis_url, state_dir)
    if url is None and state_dir == Path(DEFAULT_STATE_DIR):
        from headrace.service.configuration.config import nearby_config

        if config := nearby_config():
            url = running_url(config.redis, Path(config.state_dir or state_dir))
    if url is None:
        raise ServiceError(
            f"No service is running in {state_dir}; start 'headrace up' or 'headrace run', or name "
            "the cluster's Redis with --redis."
        )
    return url


def served_as(view: "TableView", redis_url: str | None, state_dir: Path) -> tuple[str, str] | None:
    """Return the URL of the Redis that has a table, and the table's name there."""
    if (url := running_url(redis_url, state_dir)) is None:
        return None
    from headrace.cluster.core.registry import Registry
    from headrace.cluster.core.transport.connection import connect, reporting_outages

    with reporting_outages():
        for table in Registry(connect(url)).tables():
            if (table.location, table.table_id) == (view.storage.location, view.definition.id):
                return url, table.name
    return None


def running_fills(view: "TableView", redis_url: str | None, state_dir: Path) -> "FillStore | None":
    served = served_as(view, redis_url, state_dir)
    return None if served is None else fills_at(*served)


def fills_at(url: str, name: str) -> "FillStore":
    from headrace.cluster.core.fills import RedisFillStore
    from headrace.cluster.core.transport.connection import connect

    return RedisFillStore(connect(url), name)
