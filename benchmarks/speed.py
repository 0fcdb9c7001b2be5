"""Time Headrace beside deltalake's MERGE, DuckLake, Lance and a plain append. Check every table.

python benchmarks/speed.py [PART...] [--rows 10000000] [--minutes 10]
    [--plot docs/reference/images/speed.png]

With no part named, all run, which takes about 40 minutes and 30 GB of disk.
"""

import argparse
import os
import tempfile
from functools import partial
from pathlib import Path

from landing import clean
from orders import generate_orders
from race import plot_races, race
from scale import scale
from shapes import buckets, partitions, patches
from startup import startup
from sustained import sustained


def csv(folder, orders, arguments):
    (folder / "landing").mkdir()
    clean(folder, argparse.Namespace(gigabytes=arguments.rows / 10_000_000))


PARTS = {
    "integers": partial(race, batch_rows=10_000),
    "text": partial(race, batch_rows=10_000, has_text_keys=True),
    "large": partial(race, batch_rows=100_000),
    "skewed": partial(race, batch_rows=100_000, is_skewed=True),
    "buckets": buckets,
    "partitions": partitions,
    "patches": patches,
    "startup": startup,
    "csv": csv,
    "scale": scale,
    "sustained": sustained,
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--minutes", type=float, default=10, help="of the sustained part")
    parser.add_argument("--alone", action="store_true", help="leave out all peers but the append")
    parser.add_argument("--every-setting", action="store_true", help="of each peer")
    parser.add_argument("--plot", type=Path, help="where to draw the first four parts")
    parser.add_argument("--folder", help="where to write; use a real disk, not tmpfs")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)!r}")

    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        orders = generate_orders(arguments.rows, scratch)
    races = {}
    for name in arguments.parts or PARTS:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
            os.environ["HEADRACE_CACHE_DIR"] = f"{scratch}/cache"
            races |= PARTS[name](Path(scratch), orders, arguments) or {}
        print(flush=True)
    if arguments.plot and races:
        plot_races(races, arguments.plot)


if __name__ == "__main__":
    main()
