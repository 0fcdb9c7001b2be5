"""Enables failpoints in workers. Python imports it wherever this folder is on the path.

FREEZE_AFTER: a pattern. A worker's child stops itself after the `list`, `read`, `write` or `create`
that matches, such as `create _delta_log/`, having written the call to the file `frozen`.
POISON: a part of a file's name. Reading such a file kills the worker's child.
LATE_POISON: if set, every turn is as short as can be, and a sync's second record kills the child.

A file in the working folder, named after a step of a move, does this:
`hold STEP`: the step is not run while the file is there.
`kill STEP`: the whole worker dies once, having done the step's work but not recorded it.
`fail STEP SHARD`: the step meets a storage error.
"""

import os
import re
import signal
import sys
from functools import partial
from pathlib import Path


def freeze_if_matching(verb, storage, path, *content):
    call = f"{verb} {path or Path(storage.location).name}"
    if re.match(os.environ["FREEZE_AFTER"], call):
        Path("frozen").write_text(call)
        os.kill(os.getpid(), signal.SIGSTOP)


def die_of_poison(storage, path):
    if os.environ["POISON"] in path:
        os.kill(os.getpid(), signal.SIGKILL)


def die_after_the_first_record(records):
    if records > 1:
        os.kill(os.getpid(), signal.SIGKILL)


def is_held(move, step):
    return Path(f"hold {step}").exists()


def fail_if_ordered(migration):
    if Path(f"fail {migration.step} {migration.move.shard}").exists():
        raise StorageError("The disk is on fire.")


def die_if_ordered(found, changed):
    order = Path(f"kill {found.step}")
    if changed.turn != found.turn and order.exists():
        order.unlink()
        os.killpg(0, signal.SIGKILL)


if "--billiard-fork" in sys.argv:
    from headrace import StorageError
    from headrace.cluster.rebalance.migration import BEFORE_CHANGE
    from headrace.cluster.rebalance.mover import BEFORE_STEP, STEP_ARRIVED
    from headrace.storage.storage import AFTER_CREATE, AFTER_LISTING, AFTER_READ, AFTER_WRITE

    if "POISON" in os.environ:
        AFTER_READ.enable(die_of_poison)
    if "LATE_POISON" in os.environ:
        from headrace.cluster.worker.turns import Turn
        from headrace.table.sync.comparison import COMPARED

        Turn.should_pause = lambda turn, seconds_max: True
        COMPARED.enable(die_after_the_first_record)
    if "FREEZE_AFTER" in os.environ:
        AFTER_LISTING.enable(partial(freeze_if_matching, "list"))
        AFTER_READ.enable(partial(freeze_if_matching, "read"))
        AFTER_WRITE.enable(partial(freeze_if_matching, "write"))
        AFTER_CREATE.enable(partial(freeze_if_matching, "create"))
    STEP_ARRIVED.enable(is_held)
    BEFORE_STEP.enable(fail_if_ordered)
    BEFORE_CHANGE.enable(die_if_ordered)
