"""Benchmarks of the change feed. Each checks what it is delivered.

python benchmarks/feed.py window [--minutes 10] [--plot docs/reference/images/feed.png]
python benchmarks/feed.py catch-up [--rows 2000000] [--commits 50] [--batch-rows 10000] [--gap 1]
"""

import argparse
import math
import os
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict, deque
from pathlib import Path

import pyarrow as pa
from deltalake import DeltaTable

import headrace
from headrace.feed.subscription import Subscription, open_broker
from measuring import plot_runs
from orders import KEY, generate_orders, make_batches

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support.clock import Clock
from support.tables import open_view, table_with_clock

QUIET_TABLES, QUIET_GAP_SECONDS = 50, 25
HOT_ROWS, HOT_BATCH_ROWS = 200_000, 5_000
QUOTA = 32 << 20
EVENTS_A_SECOND = 60_000  # The consumer's pace.
SYNCPOINT_SECONDS = 60


def write_history(folder, seconds):
    """One hot table commits every second. Every table gains a column on the way."""
    orders, clock = generate_orders(HOT_ROWS, folder / "tpch"), Clock()
    start = clock.now = clock.now // 3600 * 3600 - 7200 - seconds
    names = ["hot", *(f"quiet{n}" for n in range(QUIET_TABLES))]
    times, events = defaultdict(dict), Counter()
    for number, name in enumerate(names):
        clock.now, is_hot = start, name == "hot"
        table = table_with_clock(folder / name, clock, key=KEY, options={"history_retention": "9d"})
        table.upsert(base := orders if is_hot else orders[:1000])
        moments = (
            range(1, seconds) if is_hot else range(1 + number // 2, seconds, QUIET_GAP_SECONDS)
        )
        batches = make_batches(base, [HOT_BATCH_ROWS if is_hot else 20] * len(moments), seed=number)
        for moment, batch in zip(moments, batches, strict=True):
            clock.now = start + moment
            if moment > seconds * (number + 1) / (len(names) + 5):
                batch = batch.append_column("added", batch["o_shippriority"])
            result = table.upsert(batch)
            times[name][result.version] = moment
            events[name] += result.inserted + 2 * result.updated
    return times, events


def follow_history(folder, times, expected, *, has_window):
    broker = open_broker(
        {name: open_view(folder / name) for name in times},
        since=1,
        memory_quota=QUOTA,
        syncpoint_interval=SYNCPOINT_SECONDS,
    )
    if not has_window:
        broker.window.scan_max = lambda positions: math.inf
    owed = {name: deque(versions.items()) for name, versions in times.items()}
    series, events, barriers = defaultdict(list), Counter(), Counter()
    started, newest, peak = time.perf_counter(), 0, 0
    for batch in Subscription(broker):
        peak = max(peak, broker.quota.used)
        barriers[batch.kind] += 1
        if batch.kind == "rows":
            events[batch.table] += len(batch.rows)
            newest = max(newest, times[batch.table][batch.version])
            while owed[batch.table] and owed[batch.table][0][0] <= batch.version:
                owed[batch.table].popleft()
            time.sleep(len(batch.rows) / EVENTS_A_SECOND)
        lags = {name: max(0, newest - left[0][1]) if left else 0 for name, left in owed.items()}
        series["seconds"].append(time.perf_counter() - started)
        series["quota used, MiB"].append(broker.quota.used / 2**20)
        series["interval, s"].append(broker.window.interval if has_window else math.nan)
        series["the hot table's lag, s"].append(lags.pop("hot"))
        series["the worst quiet table's lag, s"].append(max(lags.values()))
        batch.ack()
    elapsed = series["seconds"][-1]
    if events != expected:
        sys.exit("Events were lost, or came twice.")
    used, hot, quiet = (
        values for name, values in series.items() if name not in ("seconds", "interval, s")
    )
    print(
        f"Window {'on' if has_window else 'off'}: {events.total() / elapsed:,.0f} events a second"
    )
    print(f"  quota used: mean {statistics.mean(used):.1f}, peak {peak / 2**20:.1f} MiB")
    print(f"  reached: {barriers['schema']} schema changes, {barriers['syncpoint']} syncpoints")
    print(f"  worst lag behind the foremost table: hot {max(hot):.0f} s, quiet {max(quiet):.0f} s")
    return series


def window(folder, arguments):
    times, events = write_history(folder, 60 * arguments.minutes)
    print(f"{events.total():,} events, in {sum(map(len, times.values())):,} commits.")
    runs = {
        label: follow_history(folder, times, events, has_window=label == "window on")
        for label in ("window on", "window off")
    }
    plot_runs(runs, "seconds", arguments.plot)


def catch_up(folder, arguments):
    orders, clock, path = (
        generate_orders(arguments.rows, folder / "tpch"),
        Clock(),
        folder / "table",
    )
    clock.now -= 60 + arguments.commits * arguments.gap
    options = {"change_data_feed": True, "history_retention": "999d"}
    table, expected = table_with_clock(path, clock, key=KEY, options=options), 0
    table.upsert(orders)
    for batch in make_batches(orders, [arguments.batch_rows] * arguments.commits):
        clock.now += arguments.gap
        result = table.upsert(batch)
        expected += result.inserted + 2 * result.updated

    def ours(**keywords):
        return sum(
            batch.ack() or len(batch.rows)
            for batch in headrace.subscribe(path, since=1, **keywords)
        )

    def theirs():
        return sum(
            map(
                len, pa.RecordBatchReader.from_stream(DeltaTable(path).load_cdf(starting_version=1))
            )
        )

    readers = {
        "load_cdf": (theirs, expected),
        "subscribe": (ours, expected),
        "no before-images": (
            lambda: ours(before_images=False),
            arguments.commits * arguments.batch_rows,
        ),
    }
    times = defaultdict(list)
    for _ in range(3):
        for name, (read, wanted) in readers.items():
            started = time.perf_counter()
            if read() != wanted:
                sys.exit(f"{name} gave the wrong number of events.")
            times[name].append(time.perf_counter() - started)
    print(f"{expected:,} events in {arguments.commits:,} commits, {arguments.gap} s apart:")
    for name, each in times.items():
        median = statistics.median(each)
        print(f"  {name:18}{median:6.2f} s {median / statistics.median(times['load_cdf']):6.2f}x")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    benchmarks = {"window": window, "catch-up": catch_up}
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--minutes", type=int, default=10, help="of history")
    parser.add_argument("--plot", default="feed.png")
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--commits", type=int, default=50)
    parser.add_argument("--batch-rows", type=int, default=10_000)
    parser.add_argument("--gap", type=int, default=1, help="seconds between commits")
    parser.add_argument("--folder", help="where to write; use a real disk, not tmpfs")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        os.environ["HEADRACE_CACHE_DIR"] = f"{scratch}/cache"
        benchmarks[arguments.benchmark](Path(scratch), arguments)


if __name__ == "__main__":
    main()
