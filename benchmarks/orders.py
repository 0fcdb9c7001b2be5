"""TPC-H orders, and the batches of changes that the benchmarks apply to them."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import polars_hash
import pyarrow as pa
import pyarrow.parquet as pq

KEY = "o_orderkey"
ORDERS_PER_SCALE_FACTOR = 1_500_000
UPDATE_SHARE = 0.8


def generate_orders(rows, folder):
    generator = shutil.which("tpchgen-cli", path=Path(sys.executable).parent) or "tpchgen-cli"
    scale = f"{rows / ORDERS_PER_SCALE_FACTOR + 0.01:.2f}"
    command = [generator, "parquet", "-s", scale, "--tables=orders", f"--output-dir={folder}"]
    subprocess.run(command, check=True, capture_output=True)
    orders = pq.read_table(Path(folder, "orders.parquet")).slice(0, rows)
    plain = [(f.name, pa.string() if f.type == pa.string_view() else f.type) for f in orders.schema]
    return orders.cast(pa.schema(plain)).combine_chunks()


def make_batches(orders, sizes, *, is_skewed=False, seed=0):
    """Mostly updates of random keys, the rest new keys. `o_shippriority` is the batch's number.

    With skew, nine updates in ten fall on the newest tenth of the keys.
    """
    random, old = np.random.default_rng(seed), orders[KEY].to_numpy()
    keys, count = np.append(old, old.max() + 1 + np.arange(sum(sizes))), len(old)
    batches = []
    for number, rows in enumerate(sizes, 1):
        updates = int(rows * UPDATE_SHARE)
        recent, newest = (updates * 9 // 10, count // 10) if is_skewed else (0, 0)
        positions = [
            count - 1 - random.choice(newest, recent, replace=False),
            random.choice(count - newest, updates - recent, replace=False),
        ]
        positions = [random.permutation(np.concatenate(positions))]
        positions.append(np.arange(count, count := count + rows - updates))
        batch = orders.take(random.integers(len(orders), size=rows))
        batch = with_column(batch, KEY, keys[np.concatenate(positions)])
        batches.append(with_column(batch, "o_shippriority", np.full(rows, number, np.int32)))
    return batches


def with_column(table, name, values):
    return table.set_column(table.schema.get_field_index(name), name, [values])


def with_text_keys(table):
    """Turn each key into 32 hexadecimal digits that look random."""
    keys = pl.from_arrow(table[KEY]).cast(pl.String).rename(KEY).to_frame()
    digests = keys.select(polars_hash.col(KEY).chash.sha2_256().str.head(32))
    return with_column(table, KEY, digests.to_series().to_arrow().cast(pa.string()))


def checksum(frame):
    """Return the number of rows, and a sum of their hashes that their order does not change."""
    return np.array([len(frame), frame.hash_rows().to_numpy().sum()], np.uint64)


def expected_rows(orders, batches, *, by_key=True):
    changes = pl.concat([pl.from_arrow(batch) for batch in batches])
    if not by_key:
        return pl.concat([pl.from_arrow(orders), changes])
    untouched = pl.from_arrow(orders).join(changes, KEY, how="anti")
    return pl.concat([untouched, changes.unique(KEY, keep="last")])


def table_checksum(path):
    """Read a Delta table through Polars, without holding all of it."""
    return sum(map(checksum, pl.scan_delta(str(path)).collect_batches()))


def check_sums(name, found, expected):
    if (found != expected).any():
        sys.exit(f"{name} left the wrong rows: {found[0]:,}, where {expected[0]:,} are right.")


def check_rows(name, path, orders, batches):
    check_sums(name, table_checksum(path), checksum(expected_rows(orders, batches)))


def merge(table, batch, **settings):
    merger = table.merge(
        batch, f"t.{KEY} = s.{KEY}", source_alias="s", target_alias="t", **settings
    )
    merger.when_matched_update_all().when_not_matched_insert_all().execute()
