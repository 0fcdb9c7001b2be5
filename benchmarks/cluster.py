"""Benchmarks of a running cluster. Each checks the rows that it leaves.

python benchmarks/cluster.py latency [--rows 10000000] [--seconds 60] [--rate 20]
python benchmarks/cluster.py move [--rows 10000000] [--rate 20]
"""

import argparse
import itertools
import os
import queue
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from deltalake import write_deltalake

import headrace
from measuring import seconds
from orders import KEY, check_rows, generate_orders, make_batches

PUSH_ROWS = 100


@contextmanager
def running_cluster(folder, groups):
    """Yield a client of `headrace up`, which serves the table `orders`."""
    (folder / "headrace.toml").write_text('tables.orders.path = "orders"\n')
    with serving(folder, "--groups", str(groups)) as url:
        yield headrace.connect(url)


@contextmanager
def serving(folder, *flags):
    """Run `headrace up` in a folder, and yield the URL of its Redis."""
    command = [sys.executable, "-m", "headrace", "up", *flags]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as service:
        try:
            while "Serving" not in (line := service.stderr.readline()):
                if not line:
                    sys.exit("headrace up did not start.")
            threading.Thread(
                target=sys.stderr.writelines, args=[service.stderr], daemon=True
            ).start()
            yield (folder / ".headrace" / "redis" / "url").read_text().strip()
        finally:
            service.terminate()


def push_steadily(client, batches, rate, has_ended):
    """Push on a timetable, whatever the answers. Return when each push was due and committed."""
    receipts, times, started = queue.SimpleQueue(), [], time.perf_counter()

    def collect():
        for due, receipt in iter(receipts.get, None):
            receipt.wait(120)
            times.append((due, time.perf_counter()))

    (collector := threading.Thread(target=collect)).start()
    for due, batch in zip(itertools.count(started, 1 / rate), batches):
        if has_ended():
            break
        time.sleep(max(0, due - time.perf_counter()))
        receipts.put((due, client.upsert("orders", batch)))
    receipts.put(None)
    collector.join()
    return np.array(times)


def describe(seconds):
    median, high, worst = 1000 * np.percentile(seconds, [50, 99, 100])
    return f"median {median:.1f} ms, 99th percentile {high:.0f} ms, worst {worst:.0f} ms"


def latency(client, batches, arguments):
    times = push_steadily(client, batches, arguments.rate, lambda: False)
    print(
        f"{len(times):,} pushes of {PUSH_ROWS} rows, {arguments.rate} a second, push to committed:"
    )
    print(f"  {describe(times[:, 1] - times[:, 0])}")
    return len(times)


def move(client, batches, arguments):
    spans, has_moved = [], threading.Event()

    def there_and_back():
        try:
            for target in (1, 0):
                time.sleep(3)
                plan, started = client.calculate_plan(2, 2), time.perf_counter()
                # One shard is balanced wherever it is, so the plan is written by hand.
                moves = (headrace.Move("orders", 0, 1 - target, target),)
                client.execute_migration(replace(plan, moves=moves))
                spans.append((started, time.perf_counter()))
            time.sleep(3)
        finally:
            has_moved.set()

    threading.Thread(target=there_and_back).start()
    times = push_steadily(client, batches, arguments.rate, has_moved.is_set)
    waits = times[:, 1] - times[:, 0]
    is_calm = np.ones(len(times), np.bool_)
    for started, ended in spans:
        during = (times[:, 1] >= started) & (times[:, 0] <= ended + 1)
        is_calm &= ~during
        print(f"A move took {ended - started:.1f} s. Pushes meanwhile: {describe(waits[during])}")
    print(f"Otherwise: {describe(waits[is_calm])}.")
    return len(times)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("benchmark", choices=["latency", "move"])
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--rate", type=int, default=20, help="pushes a second")
    parser.add_argument("--folder", help="where to write; use a real disk, not tmpfs")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        folder = Path(scratch)
        os.environ["HEADRACE_CACHE_DIR"] = str(folder / "cache")
        orders = generate_orders(arguments.rows, folder / "tpch")
        headrace.Table.create(folder / "orders", key=KEY).upsert(orders)
        batches = make_batches(orders, [PUSH_ROWS] * (10 + arguments.seconds * arguments.rate))
        os.sync()
        with running_cluster(folder, 1 + (arguments.benchmark == "move")) as client:
            for batch in batches[:10]:  # The group builds its index.
                client.upsert("orders", batch).wait(120)
            pushed = {"latency": latency, "move": move}[arguments.benchmark](
                client, batches[10:], arguments
            )
        check_rows("Headrace", folder / "orders", orders, batches[: 10 + pushed])

        plain = folder / "plain"
        write_deltalake(plain, batches[0])
        appends = [seconds(write_deltalake, plain, batch, mode="append") for batch in batches[:20]]
        print(f"The rows are right. A deltalake append of the same pushes: {describe(appends)}")


if __name__ == "__main__":
    main()
