"""Upserts into a table and into one ten times its size, each time from a new process."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from statistics import mean, median

import numpy as np
import polars as pl
import psutil
import pyarrow as pa
import pyarrow.compute as pc

import headrace
from measuring import disk_use, private_bytes, seconds
from orders import KEY, check_sums, checksum, make_batches, table_checksum, with_column

BATCH_ROWS, BATCHES = 10_000, 65
WORN_SHARE = 0.18  # Near the most that a table keeps once writes ease.

# It imports only what a user's program would, so that its start and its memory are theirs.
RESTARTED = """
import json, sys, time
started = time.perf_counter()
import headrace, pyarrow.feather
table, times = headrace.Table.open(sys.argv[1]), []
for file in sys.argv[2:]:
    table.upsert(pyarrow.feather.read_table(file, memory_map=True))
    times.append(time.perf_counter() - started)
    started = time.perf_counter()
print(json.dumps(times))
"""


def restart(path, batches):
    """Return each batch's seconds, the first with imports and opening, and the peak of memory."""
    files = [path.with_name(f"batch{number}.arrow") for number in range(len(batches))]
    for file, batch in zip(files, batches, strict=True):
        with pa.ipc.new_file(file, batch.schema) as writer:
            writer.write_table(batch)
    os.sync()
    command, peak = [sys.executable, "-c", RESTARTED, path, *files], 0
    with psutil.Popen(command, stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, private_bytes(process))
            time.sleep(0.02)
        return json.loads(process.stdout.read()), peak


def spread(batches, stride, copies):
    """Move each update to a random copy of the orders, and each new key beyond them all."""
    random = np.random.default_rng(0)
    for batch in batches:
        keys = batch[KEY].to_numpy()
        shift = np.where(keys > stride, copies - 1, random.integers(copies, size=len(keys)))
        yield with_column(batch, KEY, keys + shift * stride)


def time_upserts(state, path, batches):
    times, peak = restart(path, batches)
    print(
        f"  {state}: median {1000 * median(times):.1f} ms, mean {1000 * mean(times[1:]):.1f} ms, "
        f"first after a restart {times[0]:.2f} s, peak private memory {peak / 1e6:.0f} MB",
        flush=True,
    )
    return mean(times[1:])


def measure(path, orders, copies):
    """Return an upsert's mean seconds in the fresh table, and in the worn one."""
    stride = pc.max(orders[KEY]).as_py()

    def copy(number):
        return with_column(orders, KEY, orders[KEY].to_numpy() + number * stride)

    def worn_keys(number):
        is_worn = np.random.default_rng(number).random(len(orders)) < WORN_SHARE
        return pa.table({KEY: orders[KEY].to_numpy()[is_worn] + number * stride})

    table = headrace.Table.create(path, key=KEY)
    loading = sum(seconds(table.upsert, copy(number)) for number in range(copies))
    batches = list(spread(make_batches(orders, [BATCH_ROWS] * (2 * BATCHES + 1)), stride, copies))
    cache, rows = Path(os.environ["HEADRACE_CACHE_DIR"]), copies * len(orders)
    print(f"{rows:,} rows, loaded in {loading:.0f} s; index {disk_use(cache)[1] / 1e6:,.0f} MB")
    fresh = time_upserts("Fresh", path, batches[:BATCHES])
    # Deletes wear files as updates do, in a fraction of the time.
    for number in range(copies):
        table.delete(worn_keys(number))
    del table
    worn = time_upserts("Worn", path, batches[BATCHES:-1])
    shutil.rmtree(cache)
    (cold,), peak = restart(path, batches[-1:])
    print(f"  Without its index: {cold:.1f} s, {peak / 1e6:.0f} MB")

    def last(some):
        return pl.from_arrow(pa.concat_tables(some)).unique(KEY, keep="last")

    early, late = last(batches[:BATCHES]), last(batches[BATCHES:])
    early, expected = early.join(late, KEY, how="anti"), checksum(late)
    for number in range(copies):
        deleted = pl.from_arrow(worn_keys(number))
        changed = pl.concat([deleted, late.select(KEY), last(batches[:BATCHES]).select(KEY)])
        expected += checksum(pl.from_arrow(copy(number)).join(changed, KEY, how="anti"))
        early = early.join(deleted, KEY, how="anti")
    check_sums("Headrace", table_checksum(path), expected + checksum(early))
    shutil.rmtree(cache)
    shutil.rmtree(path)
    return np.array([fresh, worn])


def scale(folder, orders, arguments):
    small, large = (measure(folder / f"table{copies}", orders, copies) for copies in (1, 10))
    fresh, worn = large / small
    print(
        f"Ten times the rows take {fresh:.1f} times as long when fresh, and {worn:.1f} when worn."
    )
