"""Erasing one key, beside what deltalake needs for that: a DELETE and a vacuum. Also a restore.

python benchmarks/erase.py [--rows N]
"""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

import polars as pl
import pyarrow.compute as pc
import pyarrow.parquet as pq
from deltalake import DeltaTable, write_deltalake

import headrace
from measuring import seconds
from orders import KEY, check_rows, check_sums, generate_orders, make_batches, table_checksum

BATCHES, BATCH_ROWS = 10, 10_000


def live_files(path):
    return {path / Path(uri).name for uri in DeltaTable(path).file_uris()}


def holding(files, key):
    """Masked rows count too."""
    return {f for f in files if pc.any(pc.equal(pq.read_table(f, columns=[KEY])[KEY], key)).as_py()}


def erase(name, path, key, work):
    """Return whether it rewrote exactly the files that held the key."""
    before = live_files(path)
    held, sizes = holding(before, key), {file: file.stat().st_size for file in before}
    taken = seconds(work)
    gone = before - live_files(path)
    if holding(path.glob("*.parquet"), key):
        sys.exit(f"{name} left the key in a file.")
    share = sum(map(sizes.get, gone)) / sum(sizes.values())
    print(
        f"  {name:26}{taken:6.2f} s, rewrote {len(gone)} of {len(before)} files, of which "
        f"{len(held)} held the key: {share:.0%} of the bytes"
    )
    return gone == held


def run(folder, rows):
    orders = generate_orders(rows, folder)
    *batches, bad = make_batches(orders, [BATCH_ROWS] * (BATCHES + 1))
    ours, theirs, key = folder / "ours", folder / "theirs", batches[0][KEY][0].as_py()
    table = headrace.Table.create(ours, key=KEY)
    for batch in (orders, *batches):
        table.upsert(batch)
    write_deltalake(theirs, table.to_arrow())
    print(f"{len(orders):,} rows, after {BATCHES} upserts of {BATCH_ROWS:,}")

    shutil.copytree(ours, folder / "restored")
    restored = headrace.Table.open(folder / "restored")
    for name, is_compacted in [
        ("A restore of one upsert", False),
        ("... after a compaction", True),
    ]:
        good = restored.version
        restored.upsert(bad)
        if is_compacted:
            restored.compact(full=True)
        print(f"  {name:26}{seconds(restored.restore, good):6.2f} s")
        check_rows(name, folder / "restored", orders, batches)

    def delete_and_vacuum():
        (other := DeltaTable(theirs)).delete(f"{KEY} = {key}")
        other.vacuum(0, dry_run=False, enforce_retention_duration=False)

    erase("deltalake DELETE, vacuum", theirs, key, delete_and_vacuum)
    if not erase("Headrace's erase", ours, key, lambda: table.erase(pl.DataFrame({KEY: [key]}))):
        sys.exit("The erase rewrote other files than those that held the key.")
    check_sums("The erase", table_checksum(ours), table_checksum(theirs))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--folder", help="where to write; use a real disk, not tmpfs")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        os.environ["HEADRACE_CACHE_DIR"] = f"{scratch}/cache"
        run(Path(scratch), arguments.rows)


if __name__ == "__main__":
    main()
