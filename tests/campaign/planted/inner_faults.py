"""The faults that happen inside a worker or beat.

A file in `orders/` asks for one. The call that fires it deletes the file, so each fires once.
"""

import errno
import os
import random
import re
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from headrace.cluster.core import names
from headrace.cluster.core.transport.wakeups import AFTER_SEND, BEFORE_SEND
from headrace.cluster.rebalance.mover import BEFORE_STEP
from headrace.cluster.worker.jobs import AFTER_JOB, BEFORE_JOB
from headrace.storage.local_folder import BEFORE_DISK_WRITE, BEFORE_SYNC
from headrace.storage.storage import (
    AFTER_CREATE,
    AFTER_REPLACE,
    BEFORE_CREATE,
    BEFORE_DELETE,
    BEFORE_LISTING,
    BEFORE_READ,
)

struck = Counter()
running_task = None  # A process runs one at a time, whatever threads that one uses.


def note_running(task):
    global running_task
    running_task = task


def is_ordered(fault, *place):
    """A place that has been struck mostly passes, or the busiest would take every order."""
    if os.path.exists(order := f"orders/{fault}"):
        with suppress(FileNotFoundError):
            if random.random() < max(0.1, 0.5 ** struck[fault, place]):
                os.unlink(order)
                struck[fault, place] += 1
                return True
    return False


def is_ordered_at(fault, path):
    """The place is the running task and the kind of path, which is one without numbers or ids."""
    return is_ordered(fault, running_task, re.sub(r"[0-9a-f-]{8,}|\d+", "", path))


def fail_if_ordered(fault, path, number=errno.EIO):
    if is_ordered_at(fault, path):
        raise OSError(number, os.strerror(number))


def fail_a_write(path, content):
    is_filling = is_ordered_at("fill the disk", path)
    if is_filling or os.path.exists("disk is full"):
        with suppress(FileExistsError), open(path, "xb") as file:
            file.write(content[: len(content) // 2])
        if is_filling:
            Path("disk is full").touch()
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    fail_if_ordered("fail a write", path)


def adds_rows(path, content):
    return path.startswith("_delta_log/") and path.endswith(".json") and b'"add"' in content


def stall_a_drain(storage, path, content):
    if running_task == names.DRAIN and adds_rows(path, content) and is_ordered("stall"):
        Path("orders/staged").write_text(path)
        os.rename("orders/staged", "stalled")
        while os.path.exists("stalled"):
            time.sleep(0.02)
        Path("resumed").touch()


def lose_the_reply(storage, path, content):
    if not adds_rows(path, content):
        fail_if_ordered("lose another reply", path, errno.ETIMEDOUT)
        return
    fail_if_ordered("lose a commit's reply", path, errno.ETIMEDOUT)
    if is_ordered_at("die after a commit", path):
        os._exit(1)


def keep_in_mirror(storage, paths):
    """The mirror is filled only now and then, so it could miss a short-lived file."""
    for path in paths:
        with suppress(FileExistsError, FileNotFoundError):
            os.link(f"{storage.location}/{path}", f"mirror/{path}")


def note_maintenance(task, table, outcome):
    """Note the maintenance that the workers really do."""
    if task in names.MAINTENANCE_TASKS and not outcome.startswith(("not ", "0 files")):
        with open("maintained", "a") as notes:
            print(task, file=notes)


def plant():
    BEFORE_JOB.enable(lambda task, table: note_running(task))
    BEFORE_STEP.enable(lambda migration: note_running(migration.step))
    AFTER_JOB.enable(note_maintenance)
    BEFORE_SEND.enable(lambda task, queue: is_ordered("drop a task", task))
    AFTER_SEND.enable(lambda task, queue: is_ordered("duplicate a task", task))
    BEFORE_READ.enable(lambda storage, path: fail_if_ordered("fail a read", path))
    BEFORE_LISTING.enable(lambda storage, folder: fail_if_ordered("fail a listing", folder))
    BEFORE_DISK_WRITE.enable(fail_a_write)
    BEFORE_SYNC.enable(lambda path: fail_if_ordered("fail a sync", path))
    BEFORE_CREATE.enable(stall_a_drain)
    AFTER_CREATE.enable(lose_the_reply)
    AFTER_REPLACE.enable(lose_the_reply)
    BEFORE_DELETE.enable(lambda storage, paths: fail_if_ordered("fail a delete", paths[0]))
    BEFORE_DELETE.enable(keep_in_mirror)
