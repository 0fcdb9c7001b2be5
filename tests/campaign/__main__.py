"""Run a seeded fault campaign on a real cluster, and check all that it leaves.

cd tests && python -m campaign [--faults 500] [--seed 0] [--storage s3]

The seed fixes the faults and the rows, but not the timing. Each kind of fault comes at least once.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

from campaign.needs import UNSHARE, lacking
from campaign.planted.safeguards import REMOVALS
from campaign.tables import SPECS, TOPIC


def parse():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--storage", choices=["disk", "s3"], default="s3")
    parser.add_argument("--only", default="", help="only the faults whose names match this")
    names = [spec.name for spec in SPECS]
    parser.add_argument("--tables", nargs="*", choices=names, default=names, help="beside plain")
    parser.add_argument("--without", choices=REMOVALS, default="", help="take a safeguard out")
    parser.add_argument("--keep", type=Path, help="work in this new folder, and keep it")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    return parser.parse_args()


def run_in_namespaces(arguments):
    from support.servers.kafka import fetch_programs
    from support.servers.s3 import remove_sockets

    if missing := lacking():
        sys.exit(f"The campaign needs {', '.join(missing)}.")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (arguments.keep or Path(scratch, "site")).absolute()).mkdir()
        os.chmod(scratch, 0o755)  # PostgreSQL runs as another user.
        if TOPIC in arguments.tables:
            fetch_programs(folder / "kafka")
        command = [sys.executable, "-m", "campaign", *sys.argv[1:], "--inside", folder]
        kept = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
        try:
            return subprocess.run([*UNSHARE.split(), *command], env=kept, check=False).returncode
        finally:
            if (ports := folder / "s3-ports").exists():
                remove_sockets(ports.read_text().split())


def main():
    if (arguments := parse()).inside is None:
        sys.exit(run_in_namespaces(arguments))
    assert os.getpid() == 1, "The campaign changes only namespaces of its own."
    from campaign.running import run

    try:
        run(arguments.inside, arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # Its threads may be waiting for servers that will never answer.
    os._exit(0)


if __name__ == "__main__":
    main()
