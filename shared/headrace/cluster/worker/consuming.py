"""A group's turn at the topics of one table."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from redis import Redis

from headrace.cluster.core.registry import Registration
from headrace.cluster.core.topics import send_lag
from headrace.errors import HeadraceError
from headrace.sources.kafka.opening import open_topic
from headrace.sources.kafka.settings import Topic
from headrace.table.core.fence import ShardFence
from headrace.table.write.ingest import Ingested, ingest
from headrace.table.write.writer import Writer

if TYPE_CHECKING:
    from headrace.sources.kafka.source import TopicSource


class Consumers:
    """One consumer for each topic. They last as long as the table's registration does."""

    def __init__(
        self, redis: Redis, table: Registration, group: int, writer: Writer, fence: ShardFence
    ) -> None:
        self._redis, self._table, self._group = redis, table, group
        self._writer, self._fence = writer, fence

    @cached_property
    def _sources(self) -> list["TopicSource"]:
        view, table = self._writer.view, self._table
        return [open_topic(Topic(**topic), view, table.format) for topic in table.topics]

    def consume(self, should_pause: Callable[[], bool]) -> Ingested:
        """A topic that fails stops no other. Its error is raised after their turns."""
        total, errors = Ingested(), []
        for source in self._sources:
            try:
                done = self._consume(source, should_pause)
            except HeadraceError as error:
                errors.append(error)
            else:
                total.commits += done.commits
                total.pieces += done.pieces
                total.has_paused |= done.has_paused
        if errors:
            raise errors[0]
        return total

    def _consume(self, source: "TopicSource", should_pause: Callable[[], bool]) -> Ingested:
        try:
            source.look()
            return ingest(source, self._writer, self._fence, source.policy, should_pause)
        finally:
            with suppress(HeadraceError):
                self._send_lag(source)

    def _send_lag(self, source: "TopicSource") -> None:
        lag = self._writer.view.at_latest(lambda: source.lag(self._fence.stripes()))
        if lag is not None:
            send_lag(self._redis, self._table.name, source.topic, self._group, lag)
