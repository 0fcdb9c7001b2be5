"""What the guides say that an operation needs for each row, in memory and on disk.

python benchmarks/footprints.py [--rows N]

Each runs in a new process, on a table of N rows and on one of three times as many. The figure is
the difference in the peak of private memory, divided by the difference in rows.
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow.csv import write_csv

import headrace
from measuring import disk_use, run_sampled, seconds
from orders import KEY, generate_orders

PREAMBLE = """
import sys, headrace, polars as pl
path, count = sys.argv[1], int(sys.argv[2])
table, rows = headrace.Table.open(path), pl.scan_parquet(path + ".parquet")
"""
# Version 0 has the rows, version 1 replaces them all, and a full compaction follows.
OPERATIONS = {
    "verify": "assert not table.verify().problems",
    "A feed's scan of the commit": """
events = 0
with headrace.subscribe([path], since=1, memory_quota="16MiB") as feed:
    for batch in feed:
        events += len(batch.rows) if batch.rows else 0
        batch.ack()
assert events == 2 * count, events
""",
    "A sync that changes nothing": "assert table.sync(rows).unchanged == count",
    "A stream of rejected rows": """
bad = rows.with_columns(id=pl.lit(None, pl.Int64))
assert table.upsert(bad, on_bad_rows="reject").rejected == count
""",
    "restore": "assert table.restore(version=0).updated == count",
}


def peaks(folder, count):
    random, path = np.random.default_rng(0), folder / str(count)
    table = headrace.Table.create(path, key="id")
    for _ in range(2):
        table.upsert(rows := pa.table({"id": np.arange(count), "amount": random.random(count)}))
    table.compact(full=True)
    pq.write_table(rows, f"{path}.parquet", row_group_size=100_000)
    return np.array([run_sampled(PREAMBLE + code, path, count)[0] for code in OPERATIONS.values()])


def stored_bytes(path):
    return sum(file.stat().st_size for file in path.glob("*.parquet"))


def on_disk(folder, orders):
    count, cache = len(orders), Path(os.environ["HEADRACE_CACHE_DIR"])
    table = headrace.Table.create(folder / "orders", key=KEY, options={"patch_cache": True})
    table.upsert(orders)
    stored = stored_bytes(folder / "orders")
    before = disk_use(cache)[1]
    table.sync(orders)
    digests = disk_use(cache)[1] - before
    table.patch(orders.select([KEY, "o_totalprice"]).take(np.arange(0, count, 1000)))
    copies = disk_use(cache)[1] - before - digests
    print(f"On disk, for {count:,} TPC-H orders:")
    print(f"  A sync's digests take {digests / count:.1f} bytes a row.")
    print(f"  The patch cache is {copies / stored:.1f} times as large as the Parquet files.")
    headrace.Table.create(folder / "few", key=KEY).upsert(orders.slice(0, 4000))
    ratio = stored_bytes(folder / "few") / 4000 / (stored / count)
    print(f"  A row takes {ratio:.1f} times as much room in a file of 4,000 rows.")


def loads(folder, orders):
    write_csv(orders, file := folder / "orders.csv")
    (table := headrace.Table.create(folder / "csv", key=KEY)).load(file)
    commits = sum(entry.operation == "MERGE" for entry in table.history())
    print(f"A CSV file takes a commit for each {file.stat().st_size / commits / 1e6:.0f} MB.")
    sheet = pl.from_arrow(orders.slice(0, 1_000_000 // orders.num_columns))
    sheet.write_excel(file := folder / "orders.xlsx")
    table = headrace.Table.create(folder / "excel", key=KEY)
    print(f"A sheet of a million cells takes {seconds(table.load, file):.1f} s.")
    assert len(table.to_arrow()) == len(sheet)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--folder", help="where to write; use a real disk, not tmpfs")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        os.environ["HEADRACE_CACHE_DIR"] = f"{scratch}/cache"
        on_disk(Path(scratch), orders := generate_orders(arguments.rows, scratch))
        loads(Path(scratch), orders)
        few, many = (peaks(Path(scratch), times * arguments.rows) for times in (1, 3))
    print("Peaks of private memory, and the bytes for each further row:")
    for name, low, high in zip(OPERATIONS, few, many, strict=True):
        each = (high - low) / (2 * arguments.rows)
        print(f"  {name:30}{low / 1e6:7,.0f} MB{high / 1e6:7,.0f} MB{each:7.0f}")


if __name__ == "__main__":
    main()
