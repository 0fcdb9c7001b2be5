"""Saying that a stored file is damaged, and what the way back is."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from headrace.errors import CorruptTable, first_line, is_lack_of_memory
from headrace.storage.storage import Storage

RESTORE = "restore it from a backup"

_OF_DECODERS = pa.ArrowException, OSError, ValueError, LookupError, TypeError, AttributeError


def damaged(storage: Storage, path: str, cause: object, way_back: str = RESTORE) -> CorruptTable:
    return CorruptTable(f"{storage.location}/{path} is damaged ({first_line(cause)}); {way_back}.")


@contextmanager
def decoding(storage: Storage, path: str, way_back: str = RESTORE) -> Iterator[None]:
    """Blame a file for what its decoder raises. Files without checksums can hold any bytes."""
    try:
        yield
    except (FileNotFoundError, MemoryError, pa.ArrowCapacityError):
        raise
    except _OF_DECODERS as error:
        if isinstance(error, OSError) and error.errno is not None:
            raise storage.failure("read", path, error) from error
        if is_lack_of_memory(error):
            raise MemoryError(first_line(error)) from error
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise damaged(storage, path, cause, way_back) from error
