"""How long a reshard holds up writes, beside the same load without one. It checks the rows.

python benchmarks/reshard.py library [--rows 10000000] [--shards 1 4 3] [--seconds 30]
python benchmarks/reshard.py cluster [--rows 10000000] [--shards 1 4 3] [--groups 2] [--rate 20]

The table is made with the first number of shards, and the command reshards it to each of the
others in turn. The library's writer upserts without a rest, and the cluster is sent steady pushes.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

import headrace
from cluster import PUSH_ROWS, push_steadily, running_cluster
from headrace.storage.storage import Storage
from headrace.table.core.view import TableView
from orders import KEY, check_rows, generate_orders, make_batches

UPSERT_ROWS = 1000
BATCHES = 4000  # A longer run goes through them again.
WARM_UP_BATCHES = 10
AFTERMATH_SECONDS = 3


class Span(NamedTuple):
    label: str
    start: float
    end: float


def switch_time(path):
    """Return when the last switch was committed, on the clock of `perf_counter`."""
    (view := TableView.open(Storage(path))).catch_up()
    commit = path / "_delta_log" / f"{view.definition.sharding.after_version + 1:020}.json"
    return commit.stat().st_mtime - time.time() + time.perf_counter()


def reshard_in_turn(path, arguments):
    started = time.perf_counter()
    time.sleep(arguments.seconds)
    spans = [Span("Without a reshard", started, time.perf_counter())]
    for old, new in itertools.pairwise(arguments.shards):
        command = [sys.executable, "-m", "headrace", "reshard", path, "--shards", str(new)]
        started = time.perf_counter()
        subprocess.run([*command, "--no-rewrite"], check=True)
        switched = switch_time(path)
        time.sleep(AFTERMATH_SECONDS)
        label = f"{old} to {new}, switched after {switched - started:.1f} s"
        spans.append(Span(label, started, started := time.perf_counter()))
        subprocess.run(command, check=True)
        label = f"{old} to {new}, rows moved in {time.perf_counter() - started:.1f} s"
        time.sleep(AFTERMATH_SECONDS)
        spans.append(Span(label, started, time.perf_counter()))
    return spans


def upsert_without_rest(table, batches, has_ended):
    times = []
    for batch in itertools.takewhile(lambda _: not has_ended(), batches):
        started = time.perf_counter()
        table.upsert(batch)
        times.append((started, time.perf_counter()))
    return np.array(times)


def measure(path, write, arguments):
    """`write` returns when each write was due and when it was acknowledged. Return their number."""
    with ThreadPoolExecutor(1) as pool:
        resharding = pool.submit(reshard_in_turn, path, arguments)
        due, acknowledged = write(resharding.done).T
    gaps, waits = np.diff(acknowledged, prepend=due[0]), acknowledged - due
    print(f"{'':40}{'writes':>8}{'longest gap':>14}{'longest wait':>14}{'median wait':>14}")
    for label, start, end in resharding.result():
        during = (acknowledged >= start) & (acknowledged - np.maximum(gaps, waits) <= end)
        figures = gaps[during].max(), waits[during].max(), np.median(waits[during])
        cells = "".join(f"{1000 * figure:11.0f} ms" for figure in figures)
        print(f"{label:40}{during.sum():8,}{cells}")
    return len(due)


def library(path, batches, arguments):
    table = headrace.Table.open(path)
    for batch in itertools.islice(batches, WARM_UP_BATCHES):
        table.upsert(batch)
    return measure(path, lambda ended: upsert_without_rest(table, batches, ended), arguments)


def cluster(path, batches, arguments):
    with running_cluster(path.parent, arguments.groups) as client:
        for batch in itertools.islice(batches, WARM_UP_BATCHES):  # The groups build their indexes.
            client.upsert("orders", batch).wait(120)
        return measure(
            path, lambda ended: push_steadily(client, batches, arguments.rate, ended), arguments
        )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("benchmark", choices=["library", "cluster"])
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--shards", type=int, nargs="+", default=[1, 4, 3])
    parser.add_argument("--groups", type=int, default=2)
    parser.add_argument("--seconds", type=int, default=30, help="of the load without a reshard")
    parser.add_argument("--rate", type=int, default=20, help="pushes a second")
    parser.add_argument("--folder", help="where to write; use a real disk, not tmpfs")
    arguments = parser.parse_args()
    run, rows = {"library": (library, UPSERT_ROWS), "cluster": (cluster, PUSH_ROWS)}[
        arguments.benchmark
    ]
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        path = Path(scratch, "orders")
        os.environ["HEADRACE_CACHE_DIR"] = str(path.with_name("cache"))
        orders = generate_orders(arguments.rows, path.with_name("tpch"))
        headrace.Table.create(path, key=KEY, shards=arguments.shards[0]).upsert(orders)
        batches = make_batches(orders, [rows] * BATCHES)
        if run is cluster:  # Only the groups' indexes are of use to it.
            os.environ["HEADRACE_CACHE_DIR"] = str(path.with_name("no cache"))
        os.sync()
        count = WARM_UP_BATCHES + run(path, itertools.cycle(batches), arguments)
        check_rows(
            "Headrace", path, orders, list(itertools.islice(itertools.cycle(batches), count))
        )
        print("The rows are right.")


if __name__ == "__main__":
    main()
