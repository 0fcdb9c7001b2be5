"""Plants faults in workers. Python imports it wherever this folder is on the path.

FREEZE_AFTER: a pattern. A worker's child stops itself after the storage call that matches, such as
`create _delta_log/`, having written the call to the file `frozen`.
POISON: a part of a file's name. Reading such a file kills the worker's child.
"""

import os
import re
import signal
import sys
from pathlib import Path

if "--billiard-fork" in sys.argv:
    from headrace.delta.storage import Storage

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
