"""What a group does when it finds that a table has had an erase, which may have run elsewhere."""

from pathlib import Path

from redis import Redis

from headrace.cluster.erasing import forget_quotes, start_rewrite
from headrace.table.cache.purging import purge_cache
from headrace.table.core.documents import last_erasure
from headrace.table.core.view import TableView


class Erasures:
    """The erases that one worker has followed. After a restart, it follows the last ones again."""

    def __init__(self, redis: Redis, cache_dir: Path, *, is_embedded: bool) -> None:
        """The connection must give bytes. Only an embedded Redis's files are ours to rewrite."""
        self._redis, self._cache_dir, self._is_embedded = redis, cache_dir, is_embedded
        self._followed: dict[str, int | None] = {}

    def follow(self, name: str, view: TableView) -> None:
        if (erasure := last_erasure(view.snapshot)) != self._followed.get(name):
            purge_cache(view, self._cache_dir)
            forget_quotes(self._redis, [name])
            if not self._is_embedded or start_rewrite(self._redis):
                self._followed[name] = erasure
