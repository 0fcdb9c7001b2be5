"""A cluster of many tables, and a table in many groups. Each part checks the rows that it leaves.

python benchmarks/fleet.py idle [--tables 200]   CPU at rest, then the wait of a push and of a file
python benchmarks/fleet.py poll                  one poll of a folder of 50,000 loaded files
python benchmarks/fleet.py fairness              a small table's waits beside a large load
python benchmarks/fleet.py groups                CPU of 4 groups against 1, for one table
python benchmarks/fleet.py balance               auto_rebalance, while producers write
"""

import argparse
import os
import random
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median

import polars as pl
import psutil

import headrace
from cluster import serving
from headrace.cluster.status import StatusReader
from headrace.sources.landing.polling.poller import Poller
from headrace.sources.landing.polling.watcher import FolderWatcher
from landing import check, check_against_csv, write_orders_csv
from measuring import seconds
from orders import KEY, check_rows, generate_orders, make_batches

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support.cluster import write_config
from support.files import drop
from support.landing import Landing
from support.processes import wait_until

RESTING_SECONDS, IDLE_SECONDS = 60, 300  # Each table is listed and surveyed once in the latter.


def cpu_seconds():
    """Of the whole cluster: Redis, beat, the workers, Flower and their supervisor."""
    total = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


@contextmanager
def cluster(folder, tables, **top):
    for table in tables.values():
        (folder / table.get("landing", ".")).mkdir(parents=True, exist_ok=True)
    write_config(folder, tables, **top)
    with serving(folder) as url:
        yield headrace.connect(url), StatusReader(url)


def push_seconds(client, table, key):
    return seconds(lambda: client.upsert(table, [{"id": key, "v": key}]).wait(120))


def file_seconds(folder, table, key):
    """From the file's arrival until a reader sees its row. Two of them are the `settle_time`."""
    lake = headrace.Table.open(folder / "lake" / table)
    started, before = time.perf_counter(), lake.version
    drop(folder / "in" / table, f"{key}.csv", f"id,v\n{key},{key}\n")
    wait_until(lambda: lake.version != before and lake.get({"id": key}), 120)
    return time.perf_counter() - started


def idle(folder, arguments):
    tables = {f"t{n}": {"landing": f"in/t{n}"} for n in range(arguments.tables)}
    for name in tables:
        headrace.Table.create(folder / "lake" / name, key="id").upsert([{"id": -1, "v": 0}])
    with cluster(folder, tables) as (client, reader):
        time.sleep(RESTING_SECONDS)
        before = cpu_seconds()
        time.sleep(IDLE_SECONDS)
        print(
            f"{len(tables):,} idle tables: {(cpu_seconds() - before) / IDLE_SECONDS:.1%} of a core"
        )
        chosen = random.Random(0).choices(list(tables), k=108)
        pushes = [push_seconds(client, name, key) for key, name in enumerate(chosen[:100])]
        print(f"A push: median {1000 * median(pushes):.0f} ms, worst {1000 * max(pushes):.0f} ms")
        files = [file_seconds(folder, name, key) for key, name in enumerate(chosen[100:], 100)]
        print(f"A file: median {median(files):.1f} s, worst {max(files):.1f} s")
        check(not reader.read()["problems"])
    for key, name in enumerate(chosen):
        check(key in pl.read_delta(str(folder / "lake" / name))["id"])


def poll(folder, arguments):
    (landing := folder / "in").mkdir()
    options = {"settle_time": 0, "max_poll_interval": "1h", "log_compact_interval": 1000}
    headrace.Table.create(folder / "table", key="id", options=options)
    for key in range(50_000):
        (landing / f"{key}.csv").write_text(f"id\n{key}\n")
    (worker := Landing(landing, folder / "table")).run()
    watcher, woken = FolderWatcher(), threading.Event()
    poller = Poller([worker.folder], lambda location: watcher.subscribe(location, woken.set))
    wait_until(lambda: poller.poll() or poller.rest_seconds() > 3000)
    whole = median(seconds(worker.poll) for _ in range(3))
    idle = median(seconds(poller.poll) for _ in range(3))
    woken.clear()
    drop(landing, "new.csv", "id\n-1\n")
    check(woken.wait(10))
    changed = seconds(lambda: check(poller.poll() == 1))
    print(f"Whole {1000 * whole:.0f} ms; idle {1000 * idle:.1f}; one new file {1000 * changed:.1f}")


def fairness(folder, arguments):
    (folder / "landing").mkdir()
    write_orders_csv(folder, 1.4)
    os.sync()  # Or every fsync waits while the kernel writes that file, whatever table it is for.
    small = {"landing": "in/small", "options": {"settle_time": 0}}
    large = {"landing": "in/large", "key": KEY, "options": {"settle_time": 0}}
    with cluster(folder, {"small": small, "large": large}) as (client, _):
        alone = push_seconds(client, "small", -1), push_seconds(client, "small", -2)
        alone = alone[1], file_seconds(folder, "small", -3)
        os.link(folder / "landing" / "orders.csv", folder / "in" / "large" / "orders.csv")
        table, waits = headrace.Table.open(folder / "lake" / "large"), []
        while [file.status for file in table.files()] != ["loaded"]:
            key = 2 * len(waits)
            waits.append(
                (push_seconds(client, "small", key), file_seconds(folder, "small", key + 1))
            )
    print(f"Beside a load of {check_against_csv(folder, 'lake/large'):,} rows, {len(waits)} each:")
    for name, usual, times in zip(("push", "file"), alone, zip(*waits, strict=True), strict=True):
        print(
            f"  A {name}: median {median(times):.2f} s, worst {max(times):.2f}; alone {usual:.2f}"
        )


def groups(folder, arguments):
    (folder / "landing").mkdir()
    write_orders_csv(folder, 0.6)
    orders = generate_orders(2_000_000, folder / "more")
    batches, costs = make_batches(orders, [100_000] * 40), []
    for run, count in enumerate([1, 4] * 4):
        table = {"key": KEY, "shards": 4, "options": {"settle_time": 0}}
        tables = {"files": table | {"landing": "in"}, "pushes": table}
        lake = (here := folder / str(run)) / "lake"
        headrace.Table.create(lake / "pushes", key=KEY, shards=4).upsert(orders)
        with cluster(here, tables, groups=count) as (client, _):
            client.upsert("pushes", orders[:1000]).wait(120)  # The workers have their indexes.
            time.sleep(3)
            times = [cpu_seconds()]
            os.link(folder / "landing" / "orders.csv", here / "in" / "orders.csv")
            files = headrace.Table.open(lake / "files").files
            wait_until(lambda: time.sleep(0.2) or files()[0].status == "loaded", 300)  # noqa: B023
            times.append(cpu_seconds())
            receipts = []
            for batch in batches:
                receipts.append(client.upsert("pushes", batch))
                receipts[max(0, len(receipts) - 8)].wait(120)
            receipts[-1].wait(120)
            times.append(cpu_seconds())
        check_against_csv(folder, lake / "files")
        check_rows("Headrace", lake / "pushes", orders, batches)
        costs.append((times[1] - times[0], times[2] - times[1]))
        print(
            f"{count} groups: CPU {costs[-1][0]:.1f} s for the file, {costs[-1][1]:.1f} for pushes"
        )
    for name, each in zip(("the file", "pushes"), zip(*costs, strict=True), strict=True):
        print(f"4 groups / 1, for {name}: {sum(each[1::2]) / sum(each[::2]):.2f}")


def balance(folder, arguments):
    """The busy tables all start in group 0."""
    tables = {f"t{n}": {} for n in range(8)}
    busy, started = list(tables)[::2], time.perf_counter()

    def produce(name):
        count = 0
        while time.perf_counter() < started + 60:
            client.upsert(name, [{"id": n, "v": count} for n in range(2000)]).wait(120)
            count += 1
        return count

    top = {"groups": 2, "auto_rebalance": True, "rebalance_interval": "10s"}
    with cluster(folder, tables, **top) as (client, reader), ThreadPoolExecutor(4) as pool:
        counts, shown = [pool.submit(produce, name) for name in busy], None
        while not all(count.done() for count in counts):
            routing = [t["routing"][0] for t in reader.read()["tables"] if t["name"] in busy]
            if routing != shown:
                print(f"At {time.perf_counter() - started:2.0f} s, their groups are {routing}.")
            shown = routing
            time.sleep(0.5)
    for name, count in zip(busy, counts, strict=True):
        rows = pl.read_delta(str(folder / "lake" / name))
        check(len(rows) == 2000 and set(rows["v"]) == {count.result() - 1})


def main():
    parts = {part.__name__: part for part in (idle, poll, fairness, groups, balance)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("--tables", type=int, default=200)
    parser.add_argument("--folder", help="where to write; use a real disk, not tmpfs")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        os.environ["HEADRACE_CACHE_DIR"] = f"{scratch}/cache"
        parts[arguments.part](Path(scratch), arguments)


if __name__ == "__main__":
    main()
