"""The same batches into the same table, by each contender, and what reading it costs afterwards."""

import os
import shutil
import time
from statistics import mean, median

import matplotlib.pyplot as plt
import psutil

from contenders import PEERS, Append, Headrace
from measuring import seconds, written_bytes
from orders import KEY, check_sums, checksum, expected_rows, make_batches, with_text_keys

BATCHES = 40
# A slow peer gets only the first few batches, which find fewer files than later ones would.
PEER_SECONDS, PEER_BATCHES_MIN = 6, 2


class Entrant:
    def __init__(self, name, make, folder, orders, warm_up):
        self.name, self.times, started = name, [], time.perf_counter()
        self.contender = make(folder, orders)
        self._load_seconds = time.perf_counter() - started
        self.contender.write(warm_up)
        self._written = 0
        os.sync()

    def write(self, batch):
        before = written_bytes([psutil.Process()])
        self.times.append(seconds(self.contender.write, batch))
        self._written += written_bytes([psutil.Process()]) - before

    def report(self, orders, batches):
        contender, count = self.contender, len(self.times)
        expected = expected_rows(orders, batches[: count + 1], by_key=type(contender) is not Append)
        check_sums(self.name, checksum(contender.read()), checksum(expected))
        written = self._written / count
        scans = [min(seconds(contender.read, c) for _ in "12") for c in (None, ["o_totalprice"])]
        times = "".join(f"{1000 * of(self.times):9.1f}" for of in (median, mean, max))
        print(
            f"{self.name:38}{count:4}{times}{written / 1e6:9.2f}{self._load_seconds:8.1f}"
            f"{scans[0]:8.2f}{scans[1]:8.2f}",
            flush=True,
        )


def race(folder, orders, arguments, batch_rows, has_text_keys=False):
    """Return the title, with each contender's times at its best setting."""
    batches = make_batches(orders, BATCHES + 1, batch_rows)
    if has_text_keys:
        orders, batches = with_text_keys(orders), list(map(with_text_keys, batches))
    title = f"{batch_rows:,} rows, {'random text' if has_text_keys else 'integer'} keys"
    print(f"{title}, into {len(orders):,}")
    print(f"{'':35}batches   median  mean ms    worst  MB each  load s  scan s  1 column")

    # These two take turns, so that both meet the same noise.
    floor = Entrant("Plain append", Append, folder / "append", orders, batches[0])
    ours = Entrant("Headrace", Headrace, folder / "headrace", orders, batches[0])
    for batch in batches[1:]:
        ours.write(batch)
        floor.write(batch)
    for entrant in (floor, ours):
        entrant.report(orders, batches)
    best = {entrant.name: entrant.times for entrant in (floor, ours)}
    time_patches(ours.contender, batches)

    for peer, settings in {} if arguments.alone else PEERS.items():
        for setting, make in settings.items():
            entrant = Entrant(f"{peer}: {setting}", make, folder / "peer", orders, batches[0])
            for batch in batches[1:]:
                if len(entrant.times) < PEER_BATCHES_MIN or sum(entrant.times) < PEER_SECONDS:
                    entrant.write(batch)
            entrant.report(orders, batches)
            best[peer] = min(entrant.times, best.get(peer, entrant.times), key=median)
            del entrant
            shutil.rmtree(folder / "peer")
    pairs = [("Headrace", "Plain append"), *((peer, "Headrace") for peer in PEERS if peer in best)]
    for slower, faster in pairs:
        by_median, by_mean = (of(best[slower]) / of(best[faster]) for of in (median, mean))
        print(f"{slower} / {faster}: {by_median:.1f} times by medians, {by_mean:.1f} by means")
    return {title: best}


def time_patches(ours, batches):
    """Patch one column of old keys that lie all over the table."""
    rows, times = ours.read(), []
    for seed in range(1, 6):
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
    for axis, (title, best) in zip(axes.flat, races.items(), strict=True):
        medians, means = ([1000 * of(times) for times in best.values()] for of in (median, mean))
        colours = ["tab:blue" if name == "Headrace" else "silver" for name in best]
        axis.barh(list(best), medians, color=colours)
        axis.scatter(means, list(best), marker="|", s=200, color="black")
        for row, (usual, average) in enumerate(zip(medians, means, strict=True)):
            axis.text(1.2 * max(usual, average), row, f"{usual:,.0f}", va="center")
        axis.set(title=title, xscale="log", xlim=(1, 10 * max(means)))
    axes[0, 0].invert_yaxis()
    figure.supxlabel(
        "Milliseconds for each batch, on a logarithmic scale. Bars are medians. Ticks are means, "
        "which for Headrace include compaction.",
        size="medium",
    )
    figure.savefig(file, dpi=80)
