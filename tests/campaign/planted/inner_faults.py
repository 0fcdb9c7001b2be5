"""The faults that happen inside a worker or beat.

A file in `orders/` asks for one. The call that fires it deletes the file, so each fires once.
"""

import errno
import os
import random
import time
import traceback
from collections import Counter
from contextlib import suppress
from pathlib import Path

from headrace.cluster.core import wakeups
from headrace.cluster.worker import jobs
from headrace.storage import local_folder
from headrace.storage.local_folder import LocalFolder

struck = Counter()


def callers():
    return [frame.f_code.co_name for frame, _ in traceback.walk_stack(None)]


def is_ordered(fault, *place):
    """A place that has been struck mostly passes, or the busiest would take every order."""
    if os.path.exists(order := f"orders/{fault}"):
        place = fault, *(place or callers()[:8])
        with suppress(FileNotFoundError):
            if random.random() < max(0.1, 0.5 ** struck[place]):
                os.unlink(order)
                struck[place] += 1
                return True
    return False


def fail_if_ordered(fault, number=errno.EIO):
    if is_ordered(fault):
        raise OSError(number, os.strerror(number))


def begin_write(self, path, content, real=LocalFolder.begin_write, **keywords):
    is_filling = is_ordered("fill the disk")
    if is_filling or os.path.exists("disk is full"):
        real(self, path, content[: len(content) // 2], **keywords)
        if is_filling:
            Path("disk is full").touch()
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    fail_if_ordered("fail a write")
    return real(self, path, content, **keywords)


def publish(self, path, content, real=LocalFolder.publish, **keywords):
    adds_rows = path.startswith("_delta_log/") and path.endswith(".json") and b'"add"' in content
    if adds_rows and "drain" in callers() and is_ordered("stall"):
        Path("orders/staged").write_text(path)
        os.rename("orders/staged", "stalled")
        while os.path.exists("stalled"):
            time.sleep(0.02)
        Path("resumed").touch()
    etag = real(self, path, content, **keywords)
    fail_if_ordered("lose a commit's reply" if adds_rows else "lose another reply", errno.ETIMEDOUT)
    if adds_rows and is_ordered("die after a commit"):
        os._exit(1)
    return etag


def delete(self, paths, real=LocalFolder.delete):
    """The mirror is filled only now and then, so it could miss a short-lived file."""
    for path in paths:
        with suppress(FileExistsError, FileNotFoundError):
            os.link(f"{self._root}/{path}", f"mirror/{path}")
    real(self, paths)


def failing(real, fault):
    def call(*arguments, **keywords):
        fail_if_ordered(fault)
        return real(*arguments, **keywords)

    return call


def publisher(url, real=wakeups.publisher):
    send = real(url)

    def unreliably(task, *more):
        if not is_ordered("drop a task", task):
            for _ in range(1 + is_ordered("duplicate a task", task)):
                send(task, *more)

    return unreliably


def run_and_note(self, task, name, work, *more, real=jobs.Jobs.run):
    """Note the maintenance that the workers really do."""

    def noting(table):
        outcome = work(table)
        if self.queue.endswith("maintenance") and not outcome.startswith(("not ", "0 files")):
            with open("maintained", "a") as notes:
                print(task, file=notes)
        return outcome

    return real(self, task, name, noting, *more)


def plant():
    LocalFolder.begin_write, LocalFolder.publish, LocalFolder.delete = begin_write, publish, delete
    wakeups.publisher, jobs.Jobs.run = publisher, run_and_note
    local_folder._fsync = failing(local_folder._fsync, "fail a sync")
    for fault, methods in {
        "fail a read": ["read_tagged", "read_range", "open", "etag", "stat"],
        "fail a listing": ["names", "walk"],
        "fail a delete": ["delete"],
    }.items():
        for name in methods:
            setattr(LocalFolder, name, failing(getattr(LocalFolder, name), fault))
