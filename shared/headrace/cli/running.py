"""Finding the service that has a table, if one is running."""

from contextlib import suppress
from pathlib import Path

from headrace.cli.embedded_redis import URL_FILE
from headrace.table.fill_counts import FillStore
from headrace.table.store import TableStore


def running_fills(store: TableStore, redis_url: str | None, state_dir: Path) -> FillStore | None:
    """A Redis that the user named must answer. An embedded one may simply have stopped."""
    if redis_url is None and not (state_dir / URL_FILE).exists():
        return None
    from redis import RedisError

    from headrace.cluster.connection import check_redis, connect
    from headrace.cluster.fills import RedisFillStore
    from headrace.cluster.registry import Registry

    if redis_url is not None:
        check_redis(redis_url)
    with suppress(RedisError, OSError):
        redis = connect(redis_url or (state_dir / URL_FILE).read_text().strip())
        for table in Registry(redis).tables():
            if (table.location, table.table_id) == (store.storage.location, store.definition.id):
                return RedisFillStore(redis, table.name)
    return None
