"""Time upserts into TPC-H orders beside deltalake's MERGE and a plain append, and check the rows.

python benchmarks/upsert.py [--rows 10000000] [--batch-rows 10000] [--batches 20] [--merges 5]
"""

import argparse
import os
import statistics
import tempfile
from pathlib import Path

from deltalake import DeltaTable, write_deltalake

import headrace
from measuring import seconds
from orders import KEY, check_rows, generate_orders, make_batches, merge


def time_first_loads(orders, folder, rounds):
    """Take turns, so that both meet the same noise. The last round's tables are used further."""
    theirs, ours = [], []
    for number in range(rounds):
        theirs.append(seconds(write_deltalake, folder / f"plain{number}", orders))
        table = headrace.Table.create(folder / f"headrace{number}", key=[KEY])
        ours.append(seconds(table.upsert, orders))
    return statistics.median(theirs), statistics.median(ours), table


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--batch-rows", type=int, default=10_000)
    parser.add_argument("--batches", type=int, default=20)
    parser.add_argument("--merges", type=int, default=5, help="MERGE takes only the first few")
    parser.add_argument("--folder", help="where to write; use a real disk, not tmpfs")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        folder = Path(scratch)
        os.environ["HEADRACE_CACHE_DIR"] = str(folder / "cache")
        orders = generate_orders(arguments.rows, folder / "tpch")
        batches = make_batches(orders, arguments.batches, arguments.batch_rows)
        merged = batches[: arguments.merges]

        their_load, our_load, table = time_first_loads(orders, folder, rounds=3)
        os.sync()
        appended, merging = DeltaTable(folder / "plain0"), DeltaTable(folder / "plain1")
        times = {"Headrace upsert": [], "deltalake append": []}
        for batch in batches:
            times["Headrace upsert"].append(seconds(table.upsert, batch))
            times["deltalake append"].append(
                seconds(write_deltalake, appended, batch, mode="append")
            )
        times["deltalake MERGE"] = [seconds(merge, merging, batch) for batch in merged]

        check_rows("Headrace", folder / "headrace2", orders, batches)
        check_rows("The append", folder / "plain0", orders, batches, by_key=False)
        check_rows("MERGE", folder / "plain1", orders, merged)

    print(f"{arguments.batch_rows:,} rows into {len(orders):,}; every table has the right rows.")
    for name, each in times.items():
        median, mean, worst = (1000 * f(each) for f in (statistics.median, statistics.mean, max))
        print(f"{name:18} median {median:8.1f} ms   mean {mean:8.1f} ms   worst {worst:8.1f} ms")
    upsert, append, their_merge = map(statistics.median, times.values())
    print(f"An upsert is {their_merge / upsert:.0f}x faster than MERGE (target: at least 100x),")
    print(f"and takes {upsert / append:.1f}x a plain append.")
    print(
        f"First load: {our_load:.2f} s, {our_load / their_load:.2f}x write_deltalake's "
        f"{their_load:.2f} s (target: at most 2x)."
    )


if __name__ == "__main__":
    main()
