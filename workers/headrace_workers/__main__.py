"""Run a group's worker: `python -m headrace_workers GROUP`."""

import os
import sys

from headrace.cluster import names
from headrace_workers.app import GROUP_VARIABLE, app


def main(group: int) -> None:
    os.environ[GROUP_VARIABLE] = str(group)
    app.conf.include = ["headrace_workers.app"]
    app.worker_main(
        [
            "--quiet",
            "worker",
            f"--queues={names.group_queue(group)}",
            f"--hostname=group{group}-{os.getpid()}@%h",
            "--pool=prefork",  # The only pool that enforces time limits.
            "--concurrency=1",  # Each child would build a key index of its own.
            "--without-mingle",
            "--without-gossip",
        ]
    )


if __name__ == "__main__":
    main(int(sys.argv[1]))
