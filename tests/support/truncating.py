"""Truncating a table, directly or among a source's batches."""

from headrace.table.admin import truncating
from headrace.table.core.fence import ShardFence
from headrace.table.standalone import StandaloneWriter
from headrace.table.write.ingest import IngestPolicy, ingest
from headrace.table.write.source import Piece, Source
from support.tables import open_view


def truncate(path, sequence=None, idempotency_key=None):
    return truncating.truncate(StandaloneWriter(open_view(path)), sequence, idempotency_key)


class Listed(Source):
    name = "list"

    def __init__(self, batches):
        self.batches = batches

    def read(self, at, guard):
        (start,) = min(at.values()) or (0,)
        for number in range(start, len(self.batches)):
            yield Piece(batch=self.batches[number], end=dict.fromkeys(at, (number + 1,)))


def run_group(path, batches, group, shards, should_pause=lambda: False):
    writer = StandaloneWriter(open_view(path))
    fence = ShardFence(writer.view, group, lambda: shards)
    return ingest(Listed(batches), writer, fence, IngestPolicy(), should_pause)
