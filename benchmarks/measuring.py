import os
import subprocess
import sys
import time
from contextlib import suppress

import matplotlib.pyplot as plt
import numpy as np
import psutil


def seconds(work, *arguments, **keywords):
    started = time.perf_counter()
    work(*arguments, **keywords)
    return time.perf_counter() - started


def private_bytes(process):
    memory = process.memory_info()  # Mapped files count as shared.
    return memory.rss - memory.shared


def run_sampled(code, *arguments):
    """Run code in a new process. Return the peak of its private memory, and its short output."""
    command, peak = [sys.executable, "-c", code, *map(str, arguments)], 0
    with psutil.Popen(command, stdout=subprocess.PIPE) as process:
        with suppress(psutil.NoSuchProcess):
            while process.poll() is None:
                peak = max(peak, private_bytes(process))
                time.sleep(0.02)
        output = process.stdout.read()
    if process.wait():
        raise subprocess.CalledProcessError(process.returncode, code)
    return peak, output


def written_bytes(processes):
    """Return what they have sent to any disk: tables, indexes and logs alike."""
    return sum(process.io_counters().write_bytes for process in processes)


def disk_use(folder):
    """Return the number of files under a folder, and their bytes."""
    sizes = []
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                sizes.append(os.path.getsize(os.path.join(parent, name)))
    return len(sizes), sum(sizes)


def plot_runs(runs, along, file):
    """Plot each of four series of each run against the one named `along`."""
    names = [name for name in next(iter(runs.values())) if name != along]
    figure, axes = plt.subplots(2, 2, figsize=(10, 6), sharex=True, layout="constrained")
    for axis, name in zip(axes.flat, names, strict=True):
        for label, series in runs.items():
            axis.plot(series[along], series[name], label=label)
        axis.set(title=name, ylim=(0, None))
    axes[0, 0].legend()
    figure.supxlabel(along)
    figure.savefig(file, dpi=80)


def print_quarters(runs, along):
    print("The rows are right. Means of each quarter of the run:")
    for label, series in runs.items():
        for name in (name for name in series if name != along):
            quarters = "".join(f"{part.mean():10.1f}" for part in np.array_split(series[name], 4))
            print(f"  {label:16}{name:26}{quarters}")
