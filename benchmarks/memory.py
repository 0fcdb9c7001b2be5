"""The peak memory of compaction, on tables that are small on disk and large once decoded.

python benchmarks/memory.py [SHAPE...] [--alone]
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from deltalake import DeltaTable, QueryBuilder, write_deltalake

import headrace

MANUAL = {"compact_min_files": 1_000_000}

# The kernel's high-water mark misses no peak. `getrusage` would count the parent's memory too.
MEASURED = """
import re, sys, time
{}
started = time.perf_counter()
{}
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())
print(int(peak[1]) * 1024, time.perf_counter() - started)
"""
ROUTINE = """
store = TableView.open(Storage(sys.argv[1]))
store.catch_up()
store.options = Options()
upkeep = Upkeep(store)
while upkeep.owed().compactions:
    upkeep.compact()
"""
ROUTINE_IMPORTS = """
from headrace.storage.storage import Storage
from headrace.options import Options
from headrace.table.core.view import TableView
from headrace.table.maintenance.upkeep import Upkeep
"""
PROGRAMS = {
    "routine": (ROUTINE_IMPORTS, ROUTINE),
    "full": ("import headrace", "headrace.Table.open(sys.argv[1]).compact(full=True)"),
    "deltalake": ("import deltalake", "deltalake.DeltaTable(sys.argv[1]).optimize.compact()"),
}


def sparse(keys, random):
    """300 columns of numbers, of which one in a hundred is not null."""
    return {
        f"c{number}": pa.array(random.random(len(keys)), mask=random.random(len(keys)) > 0.01)
        for number in range(300)
    }


def repeated(keys, random):
    """Four texts of 10 kB, again and again."""
    texts = pa.array([random.bytes(5000).hex() for _ in range(4)])
    return {"text": texts.take(keys % 4)}


def incompressible(keys, random):
    """A single column that is as large on disk as in memory."""
    return {"content": pa.array([random.bytes(10_000) for _ in keys])}


SHAPES = {
    "sparse": (sparse, 1_000_000, 100),
    "repeated": (repeated, 200_000, 40),
    "incompressible": (incompressible, 100_000, 40),
}


def totals(path):
    """Return the rows, the sum of their keys, and how many have a value in the last column."""
    table = DeltaTable(path)
    query = f"select count(*), sum(id), count({table.schema().fields[-1].name}) from t"
    found = pa.table(QueryBuilder().register("t", table).execute(query).read_all())
    return [pc.sum(column).as_py() for column in found.columns]


def measure(label, program, original, expected):
    path = shutil.copytree(original, original.with_name("copy"))
    command = [sys.executable, "-c", MEASURED.format(*PROGRAMS[program]), path]
    peak, seconds = map(float, subprocess.check_output(command).split())
    if totals(path) != expected:
        sys.exit(f"{label} left the wrong rows.")
    files = len(DeltaTable(path).file_uris())
    print(f"  {label:44}{peak / 1e6:6,.0f} MB{seconds:7.1f} s{files:5} files", flush=True)
    shutil.rmtree(path)


def run(name, folder, *, alone):
    columns, rows, batches = SHAPES[name]
    ours, theirs, random, decoded = folder / "ours", folder / "theirs", np.random.default_rng(0), 0
    table = headrace.Table.create(ours, key="id", options=MANUAL)
    for keys in np.array_split(random.permutation(rows), batches):
        batch = pa.table({"id": keys, **columns(keys, random)})
        table.upsert(batch)
        write_deltalake(theirs, batch, mode="append")
        decoded += batch.nbytes
    stored = sum(file.stat().st_size for file in ours.glob("*.parquet"))
    print(f"{name}: {rows:,} rows, {stored / 1e6:,.0f} MB on disk, {decoded / 1e6:,.0f} MB decoded")
    expected = totals(theirs)
    measure("Routine compaction", "routine", ours, expected)
    measure("Full compaction", "full", ours, expected)
    if not alone:
        measure("deltalake's optimize, of its own files", "deltalake", theirs, expected)
    headrace.Table.adopt(theirs, key="id", options=MANUAL)
    measure("Full compaction of deltalake's files", "full", theirs, expected)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=", ".join(SHAPES))
    parser.add_argument("--alone", action="store_true", help="leave out deltalake's optimize")
    parser.add_argument("--folder", help="where to write; use a real disk, not tmpfs")
    arguments = parser.parse_args()
    if unknown := set(arguments.shapes) - SHAPES.keys():
        parser.error(f"there is no shape {min(unknown)!r}")
    for name in arguments.shapes or SHAPES:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
            os.environ["HEADRACE_CACHE_DIR"] = f"{scratch}/cache"
            run(name, Path(scratch), alone=arguments.alone)


if __name__ == "__main__":
    main()
