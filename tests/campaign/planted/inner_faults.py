"""The faults that happen inside a worker, a reader or beat.

A file in `orders/` asks for one. The call that fires it deletes the file, so each fires once.
"""

import errno
import os
import random
import re
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from recording import keeping

from headrace.cluster.core import names
from headrace.cluster.core.transport.wakeups import AFTER_SEND, BEFORE_SEND
from headrace.cluster.rebalance.mover import BEFORE_STEP
from headrace.cluster.worker.jobs import AFTER_JOB, BEFORE_JOB
from headrace.storage.local_folder import BEFORE_SYNC
from headrace.storage.storage import (
    AFTER_CREATE,
    AFTER_REPLACE,
    BEFORE_CREATE,
    BEFORE_DELETE,
    BEFORE_LISTING,
    BEFORE_READ,
    BEFORE_WRITE,
)

CONTROL = Path(os.environ["CAMPAIGN_CONTROL"])
struck, holding = Counter(), threading.local()
running_task = None  # A process runs one at a time, whatever threads that one uses.


def note_running(task):
    global running_task
    running_task = task


def is_ordered(fault, *place):
    """A place that has been struck mostly passes, or the busiest would take every order."""
    if os.path.exists(order := f"{CONTROL}/orders/{fault}") and not getattr(
        keeping, "is_on", False
    ):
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


def adds_rows(path, content):
    return path.startswith("_delta_log/") and path.endswith(".json") and b'"add"' in content


def announce(name, text):
    (CONTROL / "staged").write_text(text)
    os.rename(CONTROL / "staged", CONTROL / name)


def before_create(storage, path, content):
    holding.commit = None
    fail_if_ordered("fail a write", path)
    if not adds_rows(path, content) or running_task not in (names.DRAIN, names.LOAD):
        return
    if storage.location.endswith("/plain") and is_ordered("stall"):
        announce("stalled", path)
        while (CONTROL / "stalled").exists():
            time.sleep(0.02)
    elif os.path.exists(f"{CONTROL}/orders/hold a sync"):
        holding.commit, holding.content = f"{storage.location}/{path}", bytes(content)


def before_sync(path):
    commit = path.endswith("_delta_log") and vars(holding).pop("commit", None)
    # The writer may have lost its race, and be reading the winner's commit.
    is_own = commit and Path(commit).exists() and Path(commit).read_bytes() == holding.content
    if is_own and is_ordered("hold a sync"):
        announce("held", commit)
        threading.Event().wait()
    fail_if_ordered("fail a sync", path)


def lose_the_reply(storage, path, content):
    if not adds_rows(path, content):
        fail_if_ordered("lose another reply", path, errno.ETIMEDOUT)
        return
    fail_if_ordered("lose a commit's reply", path, errno.ETIMEDOUT)
    if is_ordered_at("die after a commit", path):
        os._exit(1)


def note_maintenance(task, table, outcome):
    """Note the maintenance that the workers really do."""
    if task in names.MAINTENANCE_TASKS and not outcome.startswith(("not ", "0 files")):
        with open(CONTROL / "maintained", "a") as notes:
            print(task, f"{task}:{table}", file=notes)


def plant():
    BEFORE_JOB.enable(lambda task, table: note_running(task))
    BEFORE_STEP.enable(lambda migration: note_running(migration.step))
    AFTER_JOB.enable(note_maintenance)
    BEFORE_SEND.enable(lambda task, queue: is_ordered("drop a task", task))
    AFTER_SEND.enable(lambda task, queue: is_ordered("duplicate a task", task))
    BEFORE_READ.enable(lambda storage, path: fail_if_ordered("fail a read", path))
    BEFORE_LISTING.enable(lambda storage, folder: fail_if_ordered("fail a listing", folder))
    BEFORE_WRITE.enable(lambda storage, path, content: fail_if_ordered("fail a write", path))
    BEFORE_SYNC.enable(before_sync)
    BEFORE_CREATE.enable(before_create)
    AFTER_CREATE.enable(lose_the_reply)
    AFTER_REPLACE.enable(lose_the_reply)
    BEFORE_DELETE.enable(lambda storage, paths: fail_if_ordered("fail a delete", paths[0]))
