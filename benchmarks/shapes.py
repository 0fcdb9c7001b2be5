"""What a write costs in tables of other shapes: many buckets, many partitions, and patches."""

from statistics import mean, median

import polars as pl

from contenders import Headrace
from measuring import seconds
from orders import KEY, check_rows, check_sums, checksum, make_batches, table_checksum

BATCH_ROWS = 10_000
PARTITIONS, PARTITION_UPDATES, WORN_SHARE = 1000, 2000, 0.1


def buckets(folder, orders, arguments):
    batches = make_batches(orders, [BATCH_ROWS] * 128)
    tables = {
        count: Headrace(
            folder / str(count), orders, options={"target_row_num": len(orders) // count}
        )
        for count in (5, 50)
    }
    few, many = zip(
        *([seconds(table.write, batch) for table in tables.values()] for batch in batches),
        strict=True,
    )
    for (count, table), times in zip(tables.items(), (few, many), strict=True):
        check_rows("Headrace", table.folder, orders, batches)
        print(
            f"{count} buckets: median {1000 * median(times):.1f} ms, mean {1000 * mean(times):.1f}"
        )
    by_mean, by_median = (of(many) / of(few) for of in (mean, median))
    print(f"50 buckets / 5: {by_mean:.1f} times by means, {by_median:.1f} by medians")


def partitions(folder, orders, arguments):
    """The size of one commit's log entry, with the default limit on vectors on disk and without."""
    rows = pl.from_arrow(orders).with_columns(part=pl.int_range(pl.len()) % PARTITIONS)
    wear = rows.sample(fraction=WORN_SHARE, seed=0).with_columns(o_shippriority=1)
    batch = rows.sample(PARTITION_UPDATES, seed=1).with_columns(o_shippriority=2)
    expected = checksum(rows.update(wear, KEY).update(batch, KEY))
    for limit in (300, None):
        options = {"max_vectors_on_disk": limit}
        ours = Headrace(folder / str(limit), rows, partition_by="part", options=options)
        ours.write(wear)
        version = ours.table.upsert(batch).version
        size = (ours.folder / "_delta_log" / f"{version:020}.json").stat().st_size
        print(f"One write with max_vectors_on_disk={limit}: {size / 1e6:.2f} MB of log")
        # Polars would hang on so many vectors on disk.
        check_sums("Headrace", checksum(pl.from_arrow(ours.table.to_arrow())), expected)


def patches(folder, orders, arguments):
    """Patch one column of keys that lie all over the table, and upsert as many rows."""
    ours, rows = Headrace(folder / "table", orders), pl.from_arrow(orders)
    changes = []
    for is_cached in (False, True):
        ours.table.alter(options={"patch_cache": is_cached})
        upserts, times = [], []
        for _ in range(9 if is_cached else 3):
            number = -1 - len(changes)
            batch = rows.sample(BATCH_ROWS, seed=-number).with_columns(
                o_custkey=pl.lit(number, pl.Int64)
            )
            upserts.append(seconds(ours.table.upsert, batch))
            # A tenth of the patched rows were just upserted, so an old version of one would show.
            others = rows.sample(BATCH_ROWS * 9 // 10, seed=1 - number)
            keys = pl.concat([batch[: BATCH_ROWS // 10], others]).select(KEY).unique()
            patch = keys.with_columns(o_shippriority=pl.lit(number, pl.Int32))
            times.append(seconds(ours.table.patch, patch))
            changes += [batch, patch]
        print(
            f"patch_cache={is_cached}: the first patch {1000 * times[0]:,.0f} ms, "
            f"the median {1000 * median(times):,.0f} ms, "
            f"or {median(times) / median(upserts):.1f} upserts"
        )
    changed = pl.concat([change.select(KEY) for change in changes])
    expected = rows.join(changed, KEY, how="semi")
    for change in changes:
        expected = expected.update(change, KEY)
    untouched = checksum(rows.join(changed, KEY, how="anti"))
    check_sums("The patches", table_checksum(ours.folder), untouched + checksum(expected))
