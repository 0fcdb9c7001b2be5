"""Benchmarks of landing folders. Each checks the rows that it leaves.

python benchmarks/landing.py large [--gigabytes 5]    memory of each process, on one CSV
python benchmarks/landing.py clean [--gigabytes 1]    time for one CSV, beside Polars and deltalake
python benchmarks/landing.py small [--files 10000]    files a second, beside Polars and deltalake
python benchmarks/landing.py history [--files 100000] [--plot docs/reference/images/seen-log.png]
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path

import polars as pl
import psutil
import pyarrow.compute as pc
from deltalake import write_deltalake

import headrace
from headrace.sources.landing.seen_log import due_seen_logs
from measuring import disk_use, plot_runs, print_quarters, private_bytes, seconds
from orders import KEY, generate_orders, with_column

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support.clock import Clock
from support.landing import Landing

FILES_PER_POLL = 250
POLLS_RETAINED = 20


def check(is_right):
    if not is_right:
        sys.exit("The table has the wrong rows.")


def run_service(folder, sample_seconds):
    """Run `headrace run --once`. Return its seconds, and each part's peak private memory."""
    command = [sys.executable, "-m", "headrace", "run", "landing", "table", "--key", KEY, "--once"]
    started, peaks = time.perf_counter(), defaultdict(int)
    service = psutil.Popen(
        command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    while service.poll() is None:
        with suppress(psutil.Error):
            for process in [service, *service.children(recursive=True)]:
                peaks[part_of(process)] = max(peaks[part_of(process)], private_bytes(process))
        time.sleep(sample_seconds)
    if service.returncode:
        sys.exit(f"headrace run exited with {service.returncode}.")
    return time.perf_counter() - started, peaks


def part_of(process):
    if "--billiard-fork" in process.cmdline():
        return "maintenance" if "maintenance" in process.parent().cmdline() else "writer"
    return "the largest other"


def write_orders_csv(folder, gigabytes):
    orders, copies = generate_orders(1_000_000, folder / "tpch"), 0
    stride = pc.max(orders[KEY]).as_py()
    with (folder / "landing" / "orders.csv").open("wb") as file:
        while file.tell() < gigabytes * 1e9:
            copy = with_column(orders, KEY, orders[KEY].to_numpy() + copies * stride)
            pl.from_arrow(copy).write_csv(file, include_header=copies == 0)
            file.seek(0, os.SEEK_END)
            copies += 1
        return file.tell()


def check_against_csv(folder, table):
    """Return the number of rows."""

    def digest(scan):
        sums = pl.col(KEY, "o_custkey").sum()
        text = pl.col("o_comment").str.len_bytes().cast(pl.Int64).sum()
        return scan.select(pl.len(), sums, text).collect(engine="streaming")

    loaded = digest(pl.scan_delta(str(folder / table)))
    check(loaded.equals(digest(pl.scan_csv(folder / "landing" / "orders.csv"))))
    return loaded[0, 0]


def large(folder, arguments):
    size = write_orders_csv(folder, arguments.gigabytes or 5)
    elapsed, peaks = run_service(folder, sample_seconds=0.05)

    print(f"{size / 1e9:.1f} GB, {check_against_csv(folder, 'table'):,} rows, in {elapsed:.0f} s.")
    print("Peak private memory:")
    for part, peak in peaks.items():
        print(f"  {part:18}{peak / 1e6:6.0f} MB")


def clean(folder, arguments):
    """Each is a whole process, from its start, and they take turns."""
    size = write_orders_csv(folder, arguments.gigabytes or 1)
    peer = (
        "import polars, deltalake; deltalake.write_deltalake('table', "
        "polars.read_csv('landing/orders.csv', try_parse_dates=True))"
    )
    ours = ["-m", "headrace"]
    commands = {
        "Polars and deltalake": ["-c", peer],
        "headrace upsert": [*ours, "upsert", "table", "landing/orders.csv", "--key", KEY],
        "headrace run --once": [*ours, "run", "landing", "table", "--key", KEY, "--once"],
    }
    times = defaultdict(list)
    for _ in range(3):
        for name, command in commands.items():
            os.sync()
            run = partial(subprocess.run, cwd=folder, check=True, capture_output=True)
            times[name].append(seconds(run, [sys.executable, *command]))
            rows = check_against_csv(folder, "table")
            shutil.rmtree(folder / "table")
    print(f"{size / 1e9:.2f} GB, {rows:,} rows. Medians of 3:")
    medians = {name: statistics.median(each) for name, each in times.items()}
    for name, median in medians.items():
        print(f"  {name:22}{median:6.1f} s {median / medians['Polars and deltalake']:6.2f}x")


def small(folder, arguments):
    count = arguments.files or 10_000
    orders = pl.from_arrow(generate_orders(100 * count, folder / "tpch"))
    for number, rows in enumerate(orders.iter_slices(100)):
        rows.write_csv(folder / "landing" / f"{number:06}.csv")

    def peer():
        rows = pl.read_csv(folder / "landing" / "*.csv", try_parse_dates=True)
        write_deltalake(folder / "plain", rows.to_arrow())

    theirs = seconds(peer)
    ours, _ = run_service(folder, sample_seconds=0.25)

    check(
        pl.read_delta(str(folder / "table"))
        .sort(KEY)
        .equals(pl.read_delta(str(folder / "plain")).sort(KEY))
    )
    print(f"{count:,} files of 100 rows in {ours:.1f} s, start and stop included:")
    print(f"{count / ours:,.0f} files a second, and {ours / theirs:.1f}x the")
    print(f"{theirs:.1f} s of Polars reading them and deltalake appending them in one commit.")


def follow_history(folder, files, retention):
    """Poll, load and compact as the tasks do, in this process, on a clock of an hour a poll."""
    options = {"settle_time": 0, "input_retention": retention, "clean_source": "delete"}
    headrace.Table.create(folder / "table", key="id", options=options)
    (folder / "landing").mkdir()
    clock, series = Clock(), defaultdict(list)
    worker = Landing(folder / "landing", folder / "table", clock)
    fetchers = worker.loader.fetchers
    for first in range(0, files, FILES_PER_POLL):
        clock.now += 3600
        for number in range(first, first + FILES_PER_POLL):
            file = folder / "landing" / f"{number:07}.csv"
            file.write_text(f"id,file\n{number % FILES_PER_POLL},{number}\n")
            os.utime(file, (clock.now, clock.now))
        worker.run()
        for log in due_seen_logs(worker.view):
            series["seen log compaction, ms"].append(1000 * seconds(log.compact))
            series["files"].append(first + FILES_PER_POLL)
            series["seen log entries"].append(len(worker.fates))
            stored = folder / "table" / "_headrace" / log.source
            series["seen log, kB"].append(
                (disk_use(stored)[1] - disk_use(stored / "outcomes")[1]) / 1e3
            )
            series["fetcher states"].append(len(fetchers.fetchers) + fetchers.queue.producer_states)
    loaded = pl.read_delta(str(folder / "table"))["file"].sort().to_list()
    check(
        loaded == list(range(files - FILES_PER_POLL, files))
        and worker.totals["files_loaded"] == files
    )
    return series


def history(folder, arguments):
    files = arguments.files or 100_000
    runs = {
        "with retention": follow_history(folder / "with", files, f"{POLLS_RETAINED}h"),
        "without": follow_history(folder / "without", files, None),
    }
    plot_runs(runs, "files", arguments.plot)
    print_quarters(runs, "files")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    benchmarks = {benchmark.__name__: benchmark for benchmark in (large, clean, small, history)}
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--gigabytes", type=float)
    parser.add_argument("--files", type=int)
    parser.add_argument("--plot", default="seen-log.png")
    parser.add_argument("--folder", help="where to write; use a real disk, not tmpfs")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        os.environ["HEADRACE_CACHE_DIR"] = f"{scratch}/cache"
        Path(scratch, "landing").mkdir()
        benchmarks[arguments.benchmark](Path(scratch), arguments)


if __name__ == "__main__":
    main()
