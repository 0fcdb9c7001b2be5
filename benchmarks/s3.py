"""Count the requests and bytes of an upsert on an S3 server, beside deltalake's MERGE.

python benchmarks/s3.py [--rows 4000000] [--batch-rows 10000] [--batches 500] [--merges 3]

SeaweedFS's `weed` must be on PATH. It runs on loopback, behind a proxy that counts.
"""

import argparse
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

from deltalake import DeltaTable, write_deltalake

import headrace
from measuring import seconds
from orders import KEY, check_rows, generate_orders, make_batches, merge

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support.servers import s3


def measure(name, proxy, write, batches):
    proxy.requests.clear()
    proxy.bytes.clear()
    elapsed = sum(seconds(write, batch) for batch in batches)
    methods = Counter(method for method, _ in proxy.requests)
    each = ", ".join(
        f"{count / len(batches):.1f} {method}" for method, count in sorted(methods.items())
    )
    sent, received = (proxy.bytes[way] / len(batches) / 1e6 for way in ("sent", "received"))
    print(
        f"{name}, mean of {len(batches)}: {methods.total() / len(batches):.1f} requests ({each}),"
    )
    print(f"  {sent:.2f} MB up, {received:.2f} MB down, {1000 * elapsed / len(batches):.0f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument("--batch-rows", type=int, default=10_000)
    parser.add_argument("--batches", type=int, default=500, help="enough to include compactions")
    parser.add_argument("--merges", type=int, default=3)
    arguments = parser.parse_args()
    ours, theirs = f"s3://{s3.BUCKET}/headrace", f"s3://{s3.BUCKET}/merge"
    with (
        tempfile.TemporaryDirectory() as scratch,
        s3.seaweedfs(Path(scratch)) as port,
        s3.Proxy(port) as proxy,
    ):
        os.environ.update(proxy.environment, HEADRACE_CACHE_DIR=f"{scratch}/cache")
        orders = generate_orders(arguments.rows, Path(scratch, "tpch"))
        batches = make_batches(orders, [arguments.batch_rows] * arguments.batches)
        (table := headrace.Table.create(ours, key=KEY)).upsert(orders)
        write_deltalake(theirs, orders)
        merging, merged = DeltaTable(theirs), batches[: arguments.merges]

        measure("Headrace", proxy, table.upsert, batches)
        measure("deltalake MERGE", proxy, lambda batch: merge(merging, batch), merged)

        check_rows("Headrace", ours, orders, batches)
        check_rows("MERGE", theirs, orders, merged)
    print(f"{arguments.batch_rows:,} rows into {len(orders):,}; both tables have the right rows.")


if __name__ == "__main__":
    main()
