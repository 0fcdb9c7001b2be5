"""The cost of starting and stopping: commands that load a hundred rows.

As a script, it runs the command that follows it, and prints that command's seconds of CPU.
"""

import ctypes
import os
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import suppress

ROWS = 100
RUNS = 5
PR_SET_CHILD_SUBREAPER = 36


def startup(folder, orders, arguments):
    """Print the medians of `run --once` and `upsert`, over all their processes."""
    import polars as pl  # Not at the top, so that the measuring script stays light.

    from orders import KEY

    (folder / "landing").mkdir()
    pl.from_arrow(orders.slice(0, ROWS)).write_csv(folder / "landing" / "orders.csv")
    expected = pl.read_csv(folder / "landing" / "orders.csv", try_parse_dates=True).sort(KEY)
    commands = {
        "headrace run --once": ["run", "landing", "table", "--once", "--set", "settle_time=0"],
        "headrace upsert": ["upsert", "table", "landing/orders.csv"],
    }
    # Without compiled files, every process would compile the source again.
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    print(f"A CSV of {ROWS} rows into a new table. Medians of {RUNS}, after one to warm up:")
    for name, command in commands.items():
        cpu, wall = [], []
        for _ in range(1 + RUNS):
            started = time.perf_counter()
            done = subprocess.run(
                [
                    sys.executable,
                    __file__,
                    sys.executable,
                    "-m",
                    "headrace",
                    *command,
                    "--key",
                    KEY,
                ],
                cwd=folder,
                env=environment,
                capture_output=True,
                text=True,
            )
            wall.append(time.perf_counter() - started)
            if done.returncode:
                sys.exit(f"{name} failed: {done.stderr}")
            cpu.append(float(done.stdout.splitlines()[-1]))
            found = pl.read_delta(str(folder / "table")).sort(KEY)
            if not found.cast(expected.schema).equals(expected):
                sys.exit(f"{name} left the wrong rows.")
            shutil.rmtree(folder / "table")
            shutil.rmtree(folder / ".headrace", ignore_errors=True)
        cpu_seconds, wall_seconds = statistics.median(cpu[1:]), statistics.median(wall[1:])
        print(f"  {name:22}{cpu_seconds:6.2f} s of CPU, in {wall_seconds:.2f} s")


def main():
    if sys.platform == "linux":  # A process that outlives its parent is then still counted.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    status = subprocess.call(sys.argv[1:])
    with suppress(ChildProcessError):
        while True:
            os.wait()
    times = os.times()
    print(times.children_user + times.children_system)
    sys.exit(status)


if __name__ == "__main__":
    main()
