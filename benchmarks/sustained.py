"""Pushes through Redis and Celery as fast as the cluster takes them, while it maintains itself."""

import os
import time
from collections import deque

import numpy as np
import polars as pl
import psutil
import pyarrow.compute as pc

import headrace
from cluster import running_cluster
from contenders import Merge
from headrace.storage.storage import Storage
from headrace.table.core.view import TableView
from measuring import seconds, written_bytes
from orders import KEY, UPDATE_SHARE, check_sums, checksum, table_checksum, with_column

BATCH_ROWS = 100_000
UPDATES = int(BATCH_ROWS * UPDATE_SHARE)
PUSHES_IN_FLIGHT = 8
MERGES = 6
# Vacuum runs too, or the history of such a run would fill the disk.
OPTIONS = {"history_retention": "1m", "allow_short_history": True}


class Changes:
    """Updates of keys drawn from all that there are, and new keys. Keys are 0, 1, 2 and so on."""

    def __init__(self, orders):
        self._orders, self._random = orders, np.random.default_rng(0)
        self._keys, self.sent = len(orders), []

    def next(self):
        updates = self._random.integers(self._keys, size=UPDATES)
        keys = np.append(updates, self._keys + np.arange(BATCH_ROWS - UPDATES))
        self._keys += BATCH_ROWS - UPDATES
        self.sent.append(keys.astype(np.int32))
        return self._batch(len(self.sent) - 1)

    def _batch(self, number):
        start = number * BATCH_ROWS % (len(self._orders) - BATCH_ROWS)
        keys = self.sent[number].astype(np.int64)
        batch = with_column(self._orders.slice(start, BATCH_ROWS), KEY, keys)
        return with_column(batch, "o_shippriority", np.full(BATCH_ROWS, number + 1, np.int32))

    def expected_checksum(self):
        is_decided, total = np.zeros(self._keys, np.bool_), np.zeros(2, np.uint64)
        for number, keys in reversed(list(enumerate(self.sent))):
            rows = pl.from_arrow(self._batch(number)).filter(~is_decided[keys])
            total += checksum(rows.unique(KEY, keep="last"))
            is_decided[keys] = True
        kept = self._orders.filter(pc.invert(is_decided[: len(self._orders)]))
        return total + checksum(pl.from_arrow(kept))


def push_for(client, changes, store, minutes):
    """Print each tenth of the run, and return the rows a second of all of it."""
    receipts, committed, started = deque(), 0, time.perf_counter()
    for tenth in range(1, 11):
        rows_before, before = committed, time.perf_counter()
        while time.perf_counter() < started + 6 * minutes * tenth:
            receipts.append(client.upsert("orders", changes.next()))
            if len(receipts) == PUSHES_IN_FLIGHT:
                receipts.popleft().wait(120)
                committed += BATCH_ROWS
        rate = (committed - rows_before) / (time.perf_counter() - before)
        store.catch_up()
        files = store.snapshot.files.values()
        live, stored = sum(file.live_rows for file in files), sum(file.rows for file in files)
        print(
            f"  {minutes * tenth / 10:4.1f} min {rate:9,.0f} rows/s; the table has "
            f"{live:,} rows in {len(files)} files, of which {1 - live / stored:.0%} is masked",
            flush=True,
        )
    for receipt in receipts:
        receipt.wait(120)
    return len(changes.sent) * BATCH_ROWS / (time.perf_counter() - started)


def sustained(folder, orders, arguments):
    orders = with_column(orders, KEY, np.arange(len(orders)))
    headrace.Table.create(folder / "orders", key=KEY, options=OPTIONS).upsert(orders)
    store = TableView.open(Storage(folder / "orders"))
    changes = Changes(orders)
    os.sync()
    with running_cluster(folder, 1) as client:
        ours = push_for(client, changes, store, arguments.minutes)
        written = written_bytes(psutil.Process().children(recursive=True)) / len(changes.sent)
    check_sums("Headrace", table_checksum(folder / "orders"), changes.expected_checksum())
    print(f"Headrace: {ours:,.0f} rows a second, writing {written / 1e6:.0f} MB for each push.")
    if not arguments.alone:
        peer, changes = Merge(folder / "peer", orders, streamed_exec=False), Changes(orders)
        # MERGE refuses a key that comes twice.
        batches = [pl.from_arrow(changes.next()).unique(KEY, keep="last") for _ in range(MERGES)]
        theirs = MERGES * BATCH_ROWS / sum(seconds(peer.write, batch) for batch in batches)
        check_sums("MERGE", table_checksum(peer.folder), changes.expected_checksum())
        print(
            f"MERGE: {theirs:,.0f} rows a second, so Headrace does {ours / theirs:.1f} times that."
        )
