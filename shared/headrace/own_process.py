"""Settings for a process that is Headrace's own: the command, a worker or beat.

A program that imports the library never gets them.
"""

import atexit
import gc
import os
import sys


class _WithoutPandas:
    """An import hook under which pandas is not installed, as in a default install."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("No module named 'pandas'", name=name)


def trim_start_and_exit() -> None:
    """Spare this process the work that Headrace has no use for. Call it before importing Arrow."""
    if "pyarrow" in sys.modules:  # Another program is running the command in its own process.
        return
    # Nothing here multiplies matrices, and OpenBLAS's threads spin while NumPy is imported.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Arrow imports pandas if it can, only to ask whether a list is a Series.
    sys.meta_path.insert(0, _WithoutPandas())
    # An exiting interpreter would search every module's objects for cycles, several times.
    atexit.register(gc.freeze)
