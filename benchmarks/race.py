"""The same batches into the same table, by each contender, and what reading it costs afterwards."""

import os
import shutil
import time
from statistics import mean, median

import matplotlib.pyplot as plt

from contenders import PEERS, Append, Headrace
from measuring import disk_use, seconds
from orders import KEY, check_sums, checksum, expected_rows, make_batches, with_text_keys

BATCHES = 40
# A slow peer gets only the first few batches. That favours it, since later ones find more files.
PEER_SECONDS, PEER_BATCHES_MIN = 6, 2


class Entrant:
    def __init__(self, name, make, folder, orders):
        self.name, self.times, started = name, [], time.perf_counter()
        self.contender = make(folder, orders)
        self._load_seconds = time.perf_counter() - started
        self._loaded_bytes = disk_use(folder)[1]
        os.sync()

    def write(self, batch):
        self.times.append(seconds(self.contender.write, batch))

    def report(self, orders, batches):
        contender, count = self.contender, len(self.times)
        expected = expected_rows(orders, batches[:count], by_key=type(contender) is not Append)
        check_sums(self.name, checksum(contender.read()), checksum(expected))
        written = (disk_use(contender.folder)[1] - self._loaded_bytes) / count
        scans = [min(seconds(contender.read, c) for _ in "12") for c in (None, ["o_totalprice"])]
        times = "".join(f"{1000 * of(self.times):9.1f}" for of in (median, mean, max))
        print(
            f"{self.name:38}{count:4}{times}{written / 1e6:9.2f}{self._load_seconds:8.1f}"
            f"{scans[0]:8.2f}{scans[1]:8.2f}",
            flush=True,
        )


def race(folder, orders, arguments, batch_rows, has_text_keys=False):
    """Return the title, with each contender's median seconds at its best setting."""
    batches = make_batches(orders, BATCHES, batch_rows)
    if has_text_keys:
        orders, batches = with_text_keys(orders), list(map(with_text_keys, batches))
    title = f"{batch_rows:,} rows, {'random text' if has_text_keys else 'integer'} keys"
    print(f"{title}, into {len(orders):,}")
    print(f"{'':35}batches   median  mean ms    worst  MB each  load s  scan s  1 column")

    # These two take turns, so that both meet the same noise.
    floor = Entrant("Plain append", Append, folder / "append", orders)
    ours = Entrant("Headrace", Headrace, folder / "headrace", orders)
    for batch in batches:
        ours.write(batch)
        floor.write(batch)
    for entrant in (floor, ours):
        entrant.report(orders, batches)
    medians = {entrant.name: median(entrant.times) for entrant in (floor, ours)}
    time_patches(ours.contender, batches)

    for peer, settings in {} if arguments.alone else PEERS.items():
        for setting, make in settings.items():
            entrant = Entrant(f"{peer}: {setting}", make, folder / "peer", orders)
            for batch in batches:
                if len(entrant.times) < PEER_BATCHES_MIN or sum(entrant.times) < PEER_SECONDS:
                    entrant.write(batch)
            entrant.report(orders, batches)
            medians[peer] = min(median(entrant.times), medians.get(peer, float("inf")))
            del entrant
            shutil.rmtree(folder / "peer")
    print(f"Headrace takes {medians['Headrace'] / medians['Plain append']:.2f} times the append.")
    for peer in PEERS.keys() & medians.keys():
        print(f"{peer} takes {medians[peer] / medians['Headrace']:.1f} times Headrace.")
    return {title: medians}


def time_patches(ours, batches):
    """Patch one column of old keys that lie all over the table."""
    rows, times = ours.read(), []
    for seed in range(5):
        patch = rows.sample(len(batches[0]), seed=seed).with_columns(o_shippriority=-seed)
        patch = patch.select(KEY, "o_shippriority")
        times.append(seconds(ours.table.patch, patch))
        rows = rows.update(patch, KEY)
    check_sums("The patch", checksum(ours.read()), checksum(rows))
    print(f"{'Headrace: a patch of one column':38}{len(times):4}{1000 * median(times):9.1f}")


def plot_races(races, file):
    figure, axes = plt.subplots(
        1, len(races), figsize=(11, 2.6), sharey=True, squeeze=False, layout="constrained"
    )
    for axis, (title, medians) in zip(axes.flat, races.items(), strict=True):
        colours = ["tab:blue" if name == "Headrace" else "silver" for name in medians]
        times = [1000 * each for each in medians.values()]
        axis.bar_label(axis.barh(list(medians), times, color=colours), fmt=" {:,.0f}")
        axis.set(title=title, xscale="log", xlim=(1, 20 * max(times)))
    axes[0, 0].invert_yaxis()
    figure.supxlabel("Median milliseconds for each batch, on a logarithmic scale", size="medium")
    figure.savefig(file, dpi=80)
