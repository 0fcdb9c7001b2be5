"""A topic that groups have read to unlike offsets when their table is resharded."""

from collections import Counter

import pytest

from headrace import Table
from headrace.inputs.formats.input_file import ReadSettings
from headrace.sources.kafka.settings import Topic
from headrace.sources.kafka.source import TopicSource
from headrace.table.core.fence import ShardFence
from headrace.table.standalone import StandaloneWriter
from headrace.table.write.ingest import IngestPolicy, ingest
from support.resharding import SUMS, ones, reshard, sums
from support.tables import before_next_commit, open_view
from support.topics import on_the_kafka_worker

pytestmark = on_the_kafka_worker


@pytest.mark.parametrize("shards", [1, 5])
def test_each_message_counts_once_though_each_old_shard_was_ahead_somewhere(
    topic, path, monkeypatch, shards
):
    table, keys = Table.create(path, key="id", shards=2, **SUMS), range(20)
    for partition in (0, 1, 0, 1):
        topic.send(*ones(keys), partition=partition)
    for group, until in enumerate([[30, 5, 0], [5, 30, 0]]):
        view = open_view(path)
        source = TopicSource(Topic(url=topic.url, until=until), view, ReadSettings())
        fence = ShardFence(view, group, lambda group=group: [group])
        ingest(source, StandaloneWriter(view), fence, IngestPolicy())

    reshard(path, 3)
    before_next_commit(monkeypatch, lambda: reshard(path, shards))
    table.load(topic.url)

    assert sums(path) == Counter([*keys] * 4)
    assert open_view(path).definition.shards == shards
