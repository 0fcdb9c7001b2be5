"""Syncing a full export of which 1% has changed, beside deltalake's MERGE of the same file.

python benchmarks/sync.py [ordered] [shuffled] [--rows N] [--rounds N]
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import write_deltalake

import headrace
from orders import KEY, check_sums, checksum, generate_orders, table_checksum, with_column

UPDATED, DELETED, INSERTED = 0.008, 0.001, 0.001
GROUP_ROWS = 122_880  # As DuckDB writes them.
ORDERS = ("ordered", "shuffled")
# Each runs in a process of its own. The kernel's high-water mark also counts mapped files.
MEASURED = """
import re, sys, time
{imports}
path, file = sys.argv[1:]
started, used = time.perf_counter(), time.process_time()
{work}
seconds, used = time.perf_counter() - started, time.process_time() - used
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
print(seconds, used, peak)
"""
SYNC = MEASURED.format(
    imports="import headrace, polars, polars_hash; from headrace import Table",
    work="Table.open(path).load(file, mode='sync')",
)
# It rewrites every file anyway, and a condition that spares equal rows takes far more memory.
MERGE = MEASURED.format(
    imports="import pyarrow as pa, pyarrow.parquet as pq; from deltalake import DeltaTable",
    work=f"""
opened = pq.ParquetFile(file)
rows = pa.RecordBatchReader.from_batches(opened.schema_arrow, opened.iter_batches())
merger = DeltaTable(path).merge(rows, "t.{KEY} = s.{KEY}", source_alias="s", target_alias="t")
merger = merger.when_matched_update_all().when_not_matched_insert_all()
merger.when_not_matched_by_source_delete().execute()
""",
)


def make_export(orders, order):
    random, count = np.random.default_rng(0), len(orders)
    draw = random.random(count)
    changed = with_column(orders, "o_shippriority", (draw < UPDATED).astype(np.int32))
    new = orders.slice(0, int(count * INSERTED))
    new = with_column(new, KEY, orders[KEY].to_numpy().max() + 1 + np.arange(len(new)))
    export = pa.concat_tables([changed.filter(draw < 1 - DELETED), new])
    return export.take(random.permutation(len(export))) if order == "shuffled" else export


def measure(name, program, original, warm_up, file, expected):
    """Return the seconds, the processor's seconds and the peak memory, on a copy of a table."""
    path, cache = original.with_name("table"), Path(os.environ["HEADRACE_CACHE_DIR"])
    shutil.copytree(original, path)
    if warm_up:
        warm_up(headrace.Table.open(path))
    printed = subprocess.check_output([sys.executable, "-c", program, path, file])
    check_sums(name, table_checksum(path), expected)
    shutil.rmtree(path)
    shutil.rmtree(cache, ignore_errors=True)
    return list(map(float, printed.split()))


def run(folder, arguments):
    orders, file = generate_orders(arguments.rows, folder), folder / "export.parquet"
    headrace.Table.create(folder / "ours", key=KEY).upsert(orders)
    write_deltalake(folder / "theirs", orders)
    # The table's writer has left the key index on disk, and an earlier sync the rows' digests too.
    contenders = {
        "deltalake MERGE": (MERGE, folder / "theirs", None),
        "A table's first sync": (SYNC, folder / "ours", lambda table: table.get({KEY: 1})),
        "A later sync": (SYNC, folder / "ours", lambda table: table.sync(orders)),
    }
    for order in arguments.orders or ORDERS:
        pq.write_table(export := make_export(orders, order), file, row_group_size=GROUP_ROWS)
        expected = checksum(pl.from_arrow(export))
        del export
        print(f"{len(orders):,} rows, 1% changed, {order}: median time and CPU time, peak memory")
        runs = {name: [] for name in contenders}
        for _ in range(arguments.rounds):
            for name, contender in contenders.items():
                runs[name].append(measure(name, *contender, file, expected))
        times = []
        for name, measured in runs.items():
            seconds, used, peaks = zip(*measured, strict=True)
            times.append(median(seconds))
            figures = f"{times[-1]:8.1f} s{median(used):8.1f} s{max(peaks) / 1e6:9,.0f} MB"
            print(f"  {name:22}{figures}{times[0] / times[-1]:7.1f} times as fast", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("orders", nargs="*", metavar="ORDER", help=", ".join(ORDERS))
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", help="where to write; use a real disk, not tmpfs")
    arguments = parser.parse_args()
    if unknown := set(arguments.orders) - set(ORDERS):
        parser.error(f"there is no order {min(unknown)!r}")
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        os.environ["HEADRACE_CACHE_DIR"] = f"{scratch}/cache"
        run(Path(scratch), arguments)


if __name__ == "__main__":
    main()
