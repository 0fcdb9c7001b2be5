"""Ends the supervisor's processes if the supervisor itself is killed.

It runs as a script of its own, and reads `+GROUP` and `-GROUP` lines that name process groups. The
pipe closes however the supervisor ends, and then whatever is still listed is an orphan.
"""

import contextlib
import os
import signal
import sys


def main() -> None:
    groups: set[int] = set()
    for line in sys.stdin:
        (groups.add if line[0] == "+" else groups.discard)(int(line[1:]))
    for group in groups:
        with contextlib.suppress(OSError):
            os.killpg(group, signal.SIGKILL)


if __name__ == "__main__":
    main()
