"""The faults that happen inside a worker.

A file in `orders/` asks for one. The call that fires it deletes the file, so each fires once.
"""

import errno
import os
import time
import traceback
from contextlib import suppress
from pathlib import Path

from headrace.cluster import wakeups
from headrace.delta.local_folder import LocalFolder


def is_ordered(fault):
    with suppress(FileNotFoundError):
        os.unlink(f"orders/{fault}")
        return True
    return False


def fail_if_ordered(fault, number=errno.EIO):
    if is_ordered(fault):
        raise OSError(number, os.strerror(number))


def is_draining():
    return any(frame.f_code.co_name == "drain" for frame, _ in traceback.walk_stack(None))


def begin_write(self, path, content, real=LocalFolder.begin_write, **keywords):
    if is_ordered("fill the disk"):
        Path("disk is full").touch()
    if os.path.exists("disk is full"):
        real(self, path, content[: len(content) // 2], **keywords)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    fail_if_ordered("fail a write")
    return real(self, path, content, **keywords)


def publish(self, path, content, real=LocalFolder.publish, **keywords):
    adds_rows = path.startswith("_delta_log/") and path.endswith(".json") and b'"add"' in content
    if adds_rows and is_draining() and is_ordered("stall"):
        Path("orders/staged").write_text(path)
        os.rename("orders/staged", "stalled")
        while os.path.exists("stalled"):
            time.sleep(0.02)
    etag = real(self, path, content, **keywords)
    fail_if_ordered("lose a commit's reply" if adds_rows else "lose another reply", errno.ETIMEDOUT)
    if adds_rows and is_ordered("die after a commit"):
        os._exit(1)
    return etag


def failing(real, fault):
    def call(*arguments, **keywords):
        fail_if_ordered(fault)
        return real(*arguments, **keywords)

    return call


def publisher(url, real=wakeups.publisher):
    send = real(url)

    def unreliably(*task):
        for _ in range(0 if is_ordered("drop a task") else 1 + is_ordered("duplicate a task")):
            send(*task)

    return unreliably


def plant():
    LocalFolder.begin_write, LocalFolder.publish = begin_write, publish
    wakeups.publisher = publisher
    for fault, methods in {
        "fail a read": ["read_tagged", "read_range", "etag"],
        "fail a listing or a delete": ["names", "walk", "delete"],
        "fail a sync": ["sync_folder"],
    }.items():
        for name in methods:
            setattr(LocalFolder, name, failing(getattr(LocalFolder, name), fault))
