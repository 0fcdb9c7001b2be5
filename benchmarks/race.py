"""The same batches into the same table, by each contender, and what reading it costs afterwards."""

import os
import shutil
import time
from functools import partial
from statistics import mean, median
from typing import NamedTuple

import matplotlib.pyplot as plt
import polars as pl
import psutil

from contenders import PEERS, Append, Headrace
from headrace.storage.storage import Storage
from headrace.table.core.view import TableView
from measuring import seconds, written_bytes
from orders import check_sums, checksum, expected_rows, make_batches, with_text_keys

# Headrace and the append write as many rows as the table has, which is a whole cycle of compaction.
# A peer would take hours to do so in small batches, so large ones wear each table first.
WEARING_BATCHES, WEARING_SHARE = 3, 0.1
PEER_BATCHES_MAX = 100
PEER_SMALL_BATCHES = 40
MERGES = 2


class Figures(NamedTuple):
    mean: float
    median: float


class Entrant:
    def __init__(self, name, make, folder, orders, wearing):
        self.name, self.times, started = name, [], time.perf_counter()
        self.contender = make(folder, orders)
        self._load_seconds = time.perf_counter() - started
        self._batches, self._written, self._owed_seconds = list(wearing), 0, 0
        for batch in wearing:
            self.contender.write(batch)
        os.sync()

    def write(self, batch):
        before = written_bytes([psutil.Process()])
        self.times.append(seconds(self.contender.write, batch))
        self._written += written_bytes([psutil.Process()]) - before
        self._batches.append(batch)

    def catch_up(self):
        """Charge Headrace for the compaction that its last writes have left to later ones."""
        self._owed_seconds = seconds(self.contender.finish)

    @property
    def figures(self):
        return Figures(mean(self.times) + self._owed_seconds / len(self.times), median(self.times))

    def report(self, orders):
        contender, count = self.contender, len(self.times)
        expected = expected_rows(orders, self._batches, by_key=type(contender) is not Append)
        started, rows = time.perf_counter(), contender.read()
        scan = time.perf_counter() - started
        check_sums(self.name, checksum(rows), checksum(expected))
        times = "".join(f"{1000 * each:9.1f}" for each in (*self.figures, max(self.times)))
        print(
            f"{self.name:38}{count:5}{times}{self._written / count / 1e6:9.2f}"
            f"{self._load_seconds:8.1f}{scan:8.2f}",
            flush=True,
        )


def race(folder, orders, arguments, batch_rows, has_text_keys=False, is_skewed=False):
    """Return the title, with each contender's figures at its best setting."""
    count = len(orders) // batch_rows
    worn = WEARING_BATCHES if count > PEER_BATCHES_MAX else 0
    sizes = [int(WEARING_SHARE * len(orders))] * worn + [batch_rows] * count
    batches = make_batches(orders, sizes, is_skewed=is_skewed)
    if has_text_keys:
        orders, batches = with_text_keys(orders), list(map(with_text_keys, batches))
    wearing, batches = batches[:worn], batches[worn:]
    kind = "text keys" if has_text_keys else "skewed" if is_skewed else "uniform"
    print(f"{(title := f'{batch_rows:,} rows, {kind}')}, into {len(orders):,}")
    print(f"{'':36}batches  mean ms   median    worst  MB each  load s  scan s")

    # These two take turns, so that both meet the same noise.
    ours = Entrant("Headrace", Headrace, folder / "headrace", orders, wearing)
    floor = Entrant("Plain append", Append, folder / "append", orders, [])
    view, wear = TableView.open(Storage(folder / "headrace")), {}
    for number, batch in enumerate(batches):
        ours.write(batch)
        view.catch_up()
        live = sum(file.live_rows for file in view.snapshot.files.values())
        wear[view.version] = 1 - live / view.snapshot.stored_rows
        # An append slows down as its log grows, and is then no floor.
        if not worn or number % (count // PEER_SMALL_BATCHES) == 0:
            floor.write(batch)
    ours.catch_up()
    for entrant in (floor, ours):
        entrant.report(orders)
    best = {entrant.name: entrant.figures for entrant in (floor, ours)}
    if not worn:
        compare_scans(ours.contender, folder / "fresh", wear)
    del ours, floor

    for peer, settings in {} if arguments.alone else PEERS.items():
        is_merge = "MERGE" in peer
        limit = MERGES if is_merge else PEER_SMALL_BATCHES if worn else count
        for setting, make in list(settings.items())[: None if arguments.every_setting else 1]:
            name, first = f"{peer}: {setting}", [] if is_merge else wearing
            entrant = Entrant(name, make, folder / "peer", orders, first)
            for batch in batches[:limit]:
                entrant.write(batch)
            entrant.report(orders)
            best[peer] = min(entrant.figures, best.get(peer, entrant.figures))
            del entrant
            shutil.rmtree(folder / "peer")
    pairs = [("Headrace", "Plain append"), *((peer, "Headrace") for peer in PEERS if peer in best)]
    for slower, faster in pairs:
        by_mean, by_median = (a / b for a, b in zip(best[slower], best[faster], strict=True))
        print(f"{slower} / {faster}: {by_mean:.1f} times by means, {by_median:.1f} by medians")
    return {title: best}


def compare_scans(ours, folder, wear):
    """Scan some versions, each beside its rows written afresh. `wear` has their masked shares."""
    worst, last = max(wear, key=wear.get), max(wear)
    ours.table.compact()
    states = {f"at its worst, {wear[worst]:.0%} masked": worst, "after the last write": last}
    sums = []
    for state, version in (states | {"once tidied": None}).items():
        read = partial(pl.read_delta, str(ours.folder), version=version)
        fresh = Append(folder, (rows := read()).to_arrow())
        sums.append(checksum(rows))
        del rows
        times = [(seconds(read), seconds(fresh.read)) for _ in range(3)]
        ratio = min(ours for ours, _ in times) / min(theirs for _, theirs in times)
        print(f"A full scan {state}: {ratio:.2f} times that of a fresh table")
        shutil.rmtree(folder)
    check_sums("Tidying", sums[-1], sums[-2])


def plot_races(races, file):
    figure, axes = plt.subplots(
        1,
        len(races),
        figsize=(5 + 2 * len(races), 2.6),
        sharey=True,
        squeeze=False,
        layout="constrained",
    )
    for axis, (title, best) in zip(axes.flat, races.items(), strict=True):
        means = [1000 * figures.mean for figures in best.values()]
        colours = ["tab:blue" if name == "Headrace" else "silver" for name in best]
        axis.barh(list(best), means, color=colours)
        for row, average in enumerate(means):
            axis.text(1.2 * average, row, f"{average:,.0f}", va="center")
        axis.set(title=title, xscale="log", xlim=(1, 30 * max(means)))
    axes[0, 0].invert_yaxis()
    figure.supxlabel(
        "Mean milliseconds for each batch, compaction included, on a logarithmic scale",
        size="medium",
    )
    figure.savefig(file, dpi=80)
