"""Plants faults in workers. Python imports it wherever this folder is on the path.

FREEZE_AFTER: a pattern. A worker's child stops itself after the storage call that matches, such as
`create _delta_log/`, having written the call to the file `frozen`.
POISON: a part of a file's name. Reading such a file kills the worker's child.

A file in the working folder, named after a step of a move, does this:
`hold STEP`: the step is not run while the file is there.
`kill STEP`: the whole worker dies once, having done the step's work but not recorded it.
`fail STEP SHARD`: the step meets a storage error.
"""

import os
import re
import signal
import sys
from pathlib import Path

if "--billiard-fork" in sys.argv:
    from headrace.storage.storage import Storage

    def watched(name, call):
        def wrapped(self, *arguments, **keywords):
            result = call(self, *arguments, **keywords)
            path = arguments[0] if arguments else Path(self.location).name
            if name == "read_range" and os.environ.get("POISON", "\0") in path:
                os.kill(os.getpid(), signal.SIGKILL)
            if re.match(os.environ.get("FREEZE_AFTER", "$^"), f"{name} {path}"):
                Path("frozen").write_text(f"{name} {path}")
                os.kill(os.getpid(), signal.SIGSTOP)
            return result

        return wrapped

    for method in ("walk", "create", "write", "read_range"):
        setattr(Storage, method, watched(method, getattr(Storage, method)))

    from headrace import StorageError
    from headrace.cluster.rebalance.migration import Migrations
    from headrace.cluster.rebalance.mover import Mover

    def held(self, move, step, run=Mover._run):
        return None if Path(f"hold {step}").exists() else run(self, move, step)

    def failing(self, migration, step=Mover._step):
        if Path(f"fail {migration.step} {migration.move.shard}").exists():
            raise StorageError("The disk is on fire.")
        return step(self, migration)

    def killed(self, expected, change, *more, call=Migrations.change):
        order = Path(f"kill {expected.step}")
        if order.exists() and change(expected).turn != expected.turn:
            order.unlink()
            os.killpg(0, signal.SIGKILL)
        return call(self, expected, change, *more)

    Mover._run, Mover._step, Migrations.change = held, failing, killed
