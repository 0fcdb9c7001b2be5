"""Settings for a process that is Headrace's own: the command, a worker or beat.

A program that imports the library never gets them.
"""

import atexit
import ctypes
import gc
import os
import sys
from contextlib import suppress

# By the variable with which a user overrides it: each of `mallopt`'s parameters, and its value.
_MALLOC = {
    # glibc gives each thread a heap of its own, and each would keep its largest buffers.
    "MALLOC_ARENA_MAX": (-8, 2),
    # It would also hand back each batch's arrays, and the next would fault their pages in again.
    "MALLOC_MMAP_THRESHOLD_": (-3, 32 << 20),
    "MALLOC_TRIM_THRESHOLD_": (-1, 64 << 20),
}


class _WithoutPandas:
    """An import hook under which pandas is not installed, as in a default install."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("No module named 'pandas'", name=name)


def tune_process() -> None:
    """Spare this process the work that Headrace has no use for. Call it before importing Arrow."""
    if "pyarrow" in sys.modules:  # Another program is running the command in its own process.
        return
    # Nothing here multiplies matrices, and OpenBLAS's threads spin while NumPy is imported.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Arrow imports pandas if it can, only to ask whether a list is a Series.
    sys.meta_path.insert(0, _WithoutPandas())
    # An exiting interpreter would search every module's objects for cycles, several times.
    atexit.register(gc.freeze)
    for variable, (parameter, value) in _MALLOC.items():
        if sys.platform == "linux" and variable not in os.environ:
            os.environ[variable] = str(value)  # For the processes that this one starts.
            with suppress(AttributeError, OSError):  # The C library is not glibc.
                ctypes.CDLL(None).mallopt(parameter, value)
