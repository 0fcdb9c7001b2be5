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

BATCH_ROWS, BATCHES = 10_000, 40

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
if not times:
    table.compact(full=True)
print(json.dumps(times))
"""


def restart(path, batches):
    """Return each batch's seconds, the first with imports and opening, and the peak of memory.

    Without batches, it rewrites every file that has a masked row.
    """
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


def measure(path, orders, copies):
    stride, random = pc.max(orders[KEY]).as_py(), np.random.default_rng(0)

    def copy(number):
        return with_column(orders, KEY, orders[KEY].to_numpy() + number * stride)

    table = headrace.Table.create(path, key=KEY)
    loading = sum(seconds(table.upsert, copy(number)) for number in range(copies))
    del table
    batches = []
    for batch in make_batches(orders, BATCHES + 2, BATCH_ROWS):
        keys = batch[KEY].to_numpy()
        shift = np.where(keys > stride, copies - 1, random.integers(copies, size=len(keys)))
        batches.append(with_column(batch, KEY, keys + shift * stride))

    cache, rows = Path(os.environ["HEADRACE_CACHE_DIR"]), copies * len(orders)
    print(f"{rows:,} rows, loaded in {loading:.0f} s; index {disk_use(cache)[1] / 1e6:,.0f} MB")
    times, peak = restart(path, batches[:-2])
    print(
        f"  Upserts: median {1000 * median(times):.1f} ms, mean {1000 * mean(times[1:]):.1f} ms, "
        f"peak private memory {peak / 1e6:.0f} MB"
    )
    print(f"  First upsert after a restart: {restart(path, batches[-2:-1])[0][0]:.2f} s")
    shutil.rmtree(cache)
    (cold,), peak = restart(path, batches[-1:])
    print(f"  Without its index: {cold:.1f} s, {rows / cold:,.0f} keys/s, {peak / 1e6:.0f} MB")

    started, (_, peak) = time.perf_counter(), restart(path, [])
    print(f"  A full compaction: {time.perf_counter() - started:.0f} s, {peak / 1e6:.0f} MB")

    changes = pl.from_arrow(pa.concat_tables(batches)).unique(KEY, keep="last")
    untouched = (pl.from_arrow(copy(n)).join(changes, KEY, how="anti") for n in range(copies))
    check_sums("Headrace", table_checksum(path), sum(map(checksum, untouched), checksum(changes)))
    shutil.rmtree(cache)
    return median(times)


def scale(folder, orders, arguments):
    small, large = (measure(folder / f"table{copies}", orders, copies) for copies in (1, 10))
    print(f"Ten times the rows take {large / small:.1f} times as long.")
