"""Time history beside the same by deltalake's MERGE, and sums beside patches. Check every table.

python benchmarks/merging.py [history] [sums] [--rows 10000000]
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
from deltalake import DeltaTable, write_deltalake

from headrace import Table
from measuring import seconds
from orders import (
    KEY,
    check_sums,
    checksum,
    generate_orders,
    make_batches,
    table_checksum,
    with_column,
)

BATCH_ROWS, BATCHES, MERGES = 10_000, 10, 3
SEQUENCE, PRICE = "o_shippriority", "o_totalprice"


def filled(path, orders, **rules):
    table = Table.create(path, KEY, **rules)
    for start in range(0, len(orders), 1_000_000):
        table.upsert(orders.slice(start, 1_000_000))
    table.compact()
    return table


def with_periods(orders, batches):
    """Every record here differs from the one before it, so each is a version."""
    records = pl.concat(map(pl.from_arrow, [orders, *batches]))
    ends = pl.col(SEQUENCE).shift(-1).over(KEY)
    return records.with_columns(__START_AT=pl.col(SEQUENCE), __END_AT=ends)


def merge_versions(path, batch):
    """The usual way: each change comes twice, to end the current row and to be inserted.

    It is spared the join that finds which records change anything.
    """
    changes = pl.from_arrow(batch).with_columns(
        __START_AT=pl.col(SEQUENCE), __END_AT=pl.lit(None, pl.Int32)
    )
    staged = pl.concat(changes.with_columns(match=key) for key in (KEY, pl.lit(None, pl.Int64)))
    on = f't.{KEY} = s.match AND t."__END_AT" IS NULL'
    merger = DeltaTable(path).merge(staged.to_arrow(), on, source_alias="s", target_alias="t")
    merger.when_matched_update({'"__END_AT"': f"s.{SEQUENCE}"}).when_not_matched_insert(
        {f'"{name}"': f's."{name}"' for name in changes.columns}, "s.match IS NULL"
    ).execute()


def describe(times):
    return (
        f"the first {1000 * times[0]:,.0f} ms, then a median of {1000 * np.median(times[1:]):,.0f}"
    )


def history(folder, orders):
    batches = make_batches(orders, [BATCH_ROWS] * (2 * BATCHES))
    batches = [with_column(b, "o_clerk", b[SEQUENCE].cast(pa.string())) for b in batches]
    write_deltalake(folder / "theirs", with_periods(orders, []).to_arrow())
    merges = [seconds(merge_versions, folder / "theirs", batch) for batch in batches[:MERGES]]
    expected = checksum(with_periods(orders, batches[:MERGES]))
    check_sums("MERGE", table_checksum(folder / "theirs"), expected)
    print(f"{BATCH_ROWS:,} changes to a history by MERGE: {describe(merges)} ms")

    table = filled(folder / "ours", orders, sequence=SEQUENCE, scd2=True)
    for is_cached, some in (False, batches[:BATCHES]), (True, batches[BATCHES:]):
        table.alter(options={"patch_cache": is_cached})
        times = [seconds(table.upsert, batch) for batch in some]
        ratio = np.median(merges) / np.median(times[1:])
        print(
            f"  Headrace, patch_cache={is_cached}: {describe(times)} ms, {ratio:.1f} times faster"
        )
    check_sums("Headrace", table_checksum(folder / "ours"), checksum(with_periods(orders, batches)))


def sums(folder, orders):
    """Both get a key and a price, so both must read the rest of each row."""
    rules = {"patched": {}, "summed": {"aggregate": {PRICE: "sum"}}}
    tables = {
        name: filled(folder / name, orders, schema=orders.schema, **rules[name]) for name in rules
    }
    random, sent = np.random.default_rng(0), []
    for is_cached in (False, True):
        times = {name: [] for name in tables}
        for table in tables.values():
            table.alter(options={"patch_cache": is_cached})
        for _ in range(BATCHES):
            sent.append(orders.select([KEY, PRICE]).take(random.choice(len(orders), BATCH_ROWS)))
            for name, table in tables.items():
                times[name].append(seconds(table.patch, sent[-1]))
        ratio = np.median(times["summed"][1:]) / np.median(times["patched"][1:])
        print(f"{BATCH_ROWS:,} sums, patch_cache={is_cached}: {ratio:.2f} patches")
        for name, own in times.items():
            print(f"  {name}: {describe(own)} ms")
    rows = pl.from_arrow(orders)
    added = pl.from_arrow(pa.concat_tables(sent)).group_by(KEY).agg(added=pl.sum(PRICE))
    total = (pl.col(PRICE) + pl.col("added").fill_null(0)).cast(rows.schema[PRICE])
    expected = rows.join(added, KEY, how="left").with_columns(total).drop("added")
    check_sums("The sums", table_checksum(folder / "summed"), checksum(expected))


def main():
    parts = {"history": history, "sums": sums}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--folder", help="where to write; use a real disk, not tmpfs")
    arguments = parser.parse_args()
    for name in arguments.parts or parts:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
            os.environ["HEADRACE_CACHE_DIR"] = f"{scratch}/cache"
            parts[name](Path(scratch), generate_orders(arguments.rows, scratch))


if __name__ == "__main__":
    main()
