"""The peak memory of writing a long stream, and of writing to a table with many tombstones.

python benchmarks/streams.py [streams] [tombstones] [--rows N] [--tombstones N]
"""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from deltalake import DeltaTable, QueryBuilder

import headrace
from measuring import run_sampled

GROUP_ROWS = 100_000
# The kernel's high-water mark misses no peak, but counts mapped files. The rest is sampled.
MEASURED = """
import re, sys
import headrace, polars, pyarrow as pa, pyarrow.parquet as pq
from headrace.table.core.transaction import AFTER_COMMIT
table, file = headrace.Table.open(sys.argv[1]), sys.argv[2]

def arrow_stream():
    opened = pq.ParquetFile(file, pre_buffer=False)
    return pa.RecordBatchReader.from_batches(opened.schema_arrow, opened.iter_batches())

def relation():
    import duckdb
    settings = dict(autoinstall_known_extensions=False, autoload_known_extensions=False)
    connection = duckdb.connect(config=settings)
    return connection.execute("set enable_progress_bar = false").read_parquet(file)

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024

peaks = []
AFTER_COMMIT.enable(lambda operation: peaks.append(peak()))
result = table.upsert({})
print(min([*peaks, peak()]), peak(), result.inserted, result.updated)
"""
SOURCES = {
    "An Arrow table, held whole": "pq.read_table(file)",
    "A Polars LazyFrame": "polars.scan_parquet(file)",
    "A DuckDB relation": "relation()",
    "An Arrow stream": "arrow_stream()",
}


def measure(label, path, file, source, expected):
    """Upsert a file in a new process. `expected` is how many rows it inserts and updates."""
    private, output = run_sampled(MEASURED.format(source), path, file)
    by_commit, peak, *counts = map(float, output.split())
    if counts != expected:
        sys.exit(f"{label}: it inserted and updated {counts} rows, not {expected}.")
    sizes = "".join(f"{size / 1e6:9,.0f} MB" for size in (by_commit, peak, private))
    print(f"  {label:50}{sizes}", flush=True)


def check(path, keys, sequences):
    query = "select count(*), sum(id), sum(n) from t"
    found = pa.table(QueryBuilder().register("t", DeltaTable(path)).execute(query).read_all())
    if [column[0].as_py() for column in found.columns] != [len(keys), keys.sum(), sequences.sum()]:
        sys.exit("The table has the wrong rows.")


def write_input(file, keys, sequence):
    """Write rows of about 118 bytes, and return their size in memory."""
    random, size, writer = np.random.default_rng(0), 0, None
    for start in range(0, len(keys), GROUP_ROWS):
        some = keys[start : start + GROUP_ROWS]
        note = pc.utf8_lpad(pa.array(random.integers(0, 2**62, len(some))).cast("string"), 90)
        columns = {"n": np.full(len(some), sequence), "amount": random.random(len(some))}
        group = pa.table({"id": some, **columns, "note": note})
        writer = writer or pq.ParquetWriter(file, group.schema)
        writer.write_table(group)
        size += group.nbytes
    writer.close()
    return size


def streams(folder, arguments):
    path, file, keys = folder / "table", folder / "input.parquet", np.arange(arguments.rows)
    print(f"{len(keys):,} rows, {write_input(file, keys, 1) / 1e6:,.0f} MB, into a new table")
    for label, source in SOURCES.items():
        shutil.rmtree(path, ignore_errors=True)
        headrace.Table.create(path, key="id", sequence="n")
        measure(label, path, file, source, [len(keys), 0])
        check(path, keys, np.ones_like(keys))
    repeating = np.random.default_rng(1).integers(0, len(keys), len(keys))
    write_input(file, repeating, 2)
    label = "Then as many random updates, as an Arrow stream"
    measure(label, path, file, "arrow_stream()", [0, len(keys)])
    check(path, keys, 1 + (np.bincount(repeating, minlength=len(keys)) > 0))


def tombstones(folder, arguments):
    path, file, count = folder / "deleted", folder / "batch.parquet", arguments.tombstones
    table = headrace.Table.create(path, key="id", sequence="n")
    print("10,000 rows without a stored row, from a new process")
    write_input(file, -1 - np.arange(10_000), 1)
    measure("No tombstones", path, file, "pq.read_table(file)", [10_000, 0])
    for keys in np.array_split(np.arange(count), 30):
        table.delete(pa.table({"id": keys, "n": np.full(len(keys), 5)}))
    shutil.rmtree(os.environ["HEADRACE_CACHE_DIR"])
    write_input(file, np.linspace(0, count - 1, 10_000).astype(np.int64), 1)
    for label in ("an empty cache", "a warm cache"):
        measure(f"{count:,} tombstones and {label}", path, file, "pq.read_table(file)", [0, 0])


PARTS = {"streams": streams, "tombstones": tombstones}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--tombstones", type=int, default=3_000_000)
    parser.add_argument("--folder", help="where to write; use a real disk, not tmpfs")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)!r}")
    print("Peaks: resident by the commit, resident with the compaction after it, and private")
    for name in arguments.parts or PARTS:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
            os.environ["HEADRACE_CACHE_DIR"] = f"{scratch}/cache"
            PARTS[name](Path(scratch), arguments)


if __name__ == "__main__":
    main()
