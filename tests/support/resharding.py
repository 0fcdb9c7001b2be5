"""Resharding a table from a test, and a table of sums that shows any record lost or doubled."""

from collections import Counter

import pyarrow as pa

from headrace.table.admin.resharding import reshard as resharding
from headrace.table.index.index_folder import default_cache_dir
from support.readers import values
from support.tables import open_view

SUMS = {"schema": {"id": pa.int64(), "n": pa.int64()}, "aggregate": {"n": "sum"}}


def reshard(path, shards, while_waiting=lambda: True, **keywords):
    """`while_waiting` stands in for a cluster's time. Returning True says that there is none."""
    with resharding.AWAITING_GROUPS.enabled(lambda pending: while_waiting()):
        return resharding.reshard(open_view(path), shards, default_cache_dir(), **keywords)


def sums(path):
    return Counter(values(path, "n"))


def ones(keys):
    return [{"id": key, "n": 1} for key in keys]
