"""Churn a table at constant live size, with and without bucket refresh, and plot what it costs.

python benchmarks/churn.py [--commits 5000] [--plot docs/reference/images/churn.png]

Commits alternate between an upsert (half random updates, half new keys) and a delete of random
keys. Nothing but the writes is called: the table maintains itself. Its clocks are scaled down.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
from deltalake import write_deltalake

import headrace
from measuring import disk_use, plot_runs, print_quarters, seconds
from orders import KEY, generate_orders, with_column

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support.readers import READERS

SAMPLES = 100
SCANS = 6
SERIES = ["buckets", "live files", "disk use, MB", "mean commit time, ms"]


class Churn:
    """Each live row has a slot: the order that it copies, with a key and a revision of its own."""

    def __init__(self, orders, step):
        self._orders, self._step = orders, step
        self._keys = orders[KEY].to_numpy().copy()
        self._revisions = np.zeros(len(orders), np.int32)
        self._next_key = self._keys.max() + 1
        self._random = np.random.default_rng(0)

    def next_pair(self, revision):
        """Return the rows to upsert, and the keys to delete after them."""
        slots = self._random.choice(len(self._keys), 2 * self._step, replace=False)
        replaced = slots[self._step :]
        deleted = pa.table({KEY: self._keys[replaced]})
        self._keys[replaced] = self._next_key + np.arange(self._step)
        self._next_key += self._step
        self._revisions[slots] = revision
        return self.rows(slots), deleted

    def rows(self, slots):
        keyed = with_column(self._orders.take(slots), KEY, self._keys[slots])
        return with_column(keyed, "o_shippriority", self._revisions[slots])

    def expected(self):
        return self.rows(np.argsort(self._keys))


def scan_ratios(path, expected):
    """Time each reader on the table and, in turn, on the same rows written afresh by deltalake."""
    fresh = path.with_name("fresh")
    write_deltalake(fresh, expected)
    ratios = {}
    for read in READERS:
        times = [(seconds(read, path), seconds(read, fresh)) for _ in range(3)]
        churned, afresh = map(min, zip(*times, strict=True))
        ratios[read.__name__.removeprefix("read_")] = churned / afresh
    shutil.rmtree(fresh)
    return ratios


def run(path, orders, arguments, *, refresh):
    target = len(orders) // 4
    options = {"target_row_num": target, "history_retention": "10s", "allow_short_history": True}
    options |= {"empty_bucket_threshold": target // 10 if refresh else -1}
    options |= {"min_refresh_interval": "1s", "scheduled_refresh": refresh}
    table = headrace.Table.create(path, key=[KEY], options=options)
    table.upsert(orders)
    churn, pairs = Churn(orders, arguments.step), arguments.commits // 2
    series, scans, times = defaultdict(list), defaultdict(list), []
    for pair in range(1, pairs + 1):
        upserted, deleted = churn.next_pair(pair)
        times += [seconds(table.upsert, upserted), seconds(table.delete, deleted)]
        if pair % max(1, pairs // SAMPLES) == 0:
            buckets = table.buckets()
            files, megabytes = sum(b.files for b in buckets), disk_use(path)[1] / 1e6
            series["commits"].append(2 * pair)
            sample = [len(buckets), files, megabytes, 1000 * statistics.mean(times)]
            for name, value in zip(SERIES, sample, strict=True):
                series[name].append(value)
            times = []
        # Scans are spread over the run, so that they meet every phase of compaction.
        if refresh and (pairs - pair) % (pairs // SCANS + 1) == 0:
            for reader, ratio in scan_ratios(path, churn.expected()).items():
                scans[reader].append(ratio)
    expected = pl.from_arrow(churn.expected())
    for read in READERS:
        if not pl.from_arrow(read(path)).sort(KEY).equals(expected):
            sys.exit(f"{read.__name__} found the wrong rows.")
    return series, scans


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument(
        "--step", type=int, default=2000, help="updates, inserts and deletes a pair"
    )
    parser.add_argument("--commits", type=int, default=5000)
    parser.add_argument("--plot", default="churn.png")
    parser.add_argument("--folder", help="where to write; use a real disk, not tmpfs")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        folder = Path(scratch)
        os.environ["HEADRACE_CACHE_DIR"] = str(folder / "cache")
        orders = generate_orders(arguments.rows, folder / "tpch")
        refreshed, scans = run(folder / "refreshed", orders, arguments, refresh=True)
        unrefreshed, _ = run(folder / "unrefreshed", orders, arguments, refresh=False)

    runs = {"with refresh": refreshed, "without": unrefreshed}
    plot_runs(runs, "commits", arguments.plot)
    print_quarters(runs, "commits")
    print("A full scan, against the same rows written afresh:")
    for reader, ratios in scans.items():
        middle, worst = statistics.median(ratios), max(ratios)
        print(
            f"  {reader:10} at the end {ratios[-1]:.2f}x, median {middle:.2f}x, worst {worst:.2f}x"
        )


if __name__ == "__main__":
    main()
