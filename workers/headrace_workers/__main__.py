"""Run a worker: `python -m headrace_workers GROUP`, or `maintenance` in place of the number."""

import os
import sys

from headrace.cluster import names
from headrace_workers.app import GROUP_VARIABLE, app

_MAINTENANCE_NICENESS = 5


def main(role: str) -> None:
    if role == "maintenance":
        name, queue = role, names.MAINTENANCE_QUEUE
        os.nice(_MAINTENANCE_NICENESS)  # When cores are short, writes come first.
    else:
        name, queue = f"group{role}", names.group_queue(int(role))
        os.environ[GROUP_VARIABLE] = role
    app.conf.include = ["headrace_workers.app"]
    app.worker_main(
        [
            "--quiet",
            "worker",
            f"--queues={queue}",
            f"--hostname={name}-{os.getpid()}@%h",
            "--pool=prefork",  # The only pool that enforces time limits.
            "--concurrency=1",  # Each child of a group would build a key index of its own.
            "--without-mingle",
            "--without-gossip",
        ]
    )


if __name__ == "__main__":
    main(sys.argv[1])
