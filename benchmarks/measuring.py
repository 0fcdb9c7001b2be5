import os
import time
from contextlib import suppress


def seconds(work, *arguments, **keywords):
    started = time.perf_counter()
    work(*arguments, **keywords)
    return time.perf_counter() - started


def disk_use(folder):
    """Return the number of files under a folder, and their bytes."""
    sizes = []
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                sizes.append(os.path.getsize(os.path.join(parent, name)))
    return len(sizes), sum(sizes)
