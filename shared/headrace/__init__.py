"""Headrace keeps Delta Lake tables up to date by primary key.

The names in `__all__` are the public interface. Every submodule is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from headrace.errors import (
    BadRows,
    CommitUnknown,
    CorruptTable,
    DuplicateKeys,
    HeadraceError,
    IdempotencyConflict,
    InvalidInput,
    InvalidUsage,
    MissingColumn,
    StorageError,
    TableExists,
    TableNotFound,
    UnsupportedTable,
    VersionNotFound,
)

if TYPE_CHECKING:
    from headrace.inputs.batch import Reject
    from headrace.table.compaction import CompactionResult
    from headrace.table.result import WriteResult
    from headrace.table.table import Bucket, Table
    from headrace.table.vacuum import VacuumResult
    from headrace.table.verify import VerifyResult

__all__ = [
    "BadRows",
    "Bucket",
    "CommitUnknown",
    "CompactionResult",
    "CorruptTable",
    "DuplicateKeys",
    "HeadraceError",
    "IdempotencyConflict",
    "InvalidInput",
    "InvalidUsage",
    "MissingColumn",
    "Reject",
    "StorageError",
    "Table",
    "TableExists",
    "TableNotFound",
    "UnsupportedTable",
    "VacuumResult",
    "VerifyResult",
    "VersionNotFound",
    "WriteResult",
]

# These pull in Arrow, which `headrace --help` and a worker's parent process must not wait for.
_IMPORTED_ON_USE = {
    "Bucket": "headrace.table.table",
    "CompactionResult": "headrace.table.compaction",
    "Reject": "headrace.inputs.batch",
    "Table": "headrace.table.table",
    "VacuumResult": "headrace.table.vacuum",
    "VerifyResult": "headrace.table.verify",
    "WriteResult": "headrace.table.result",
}


def __getattr__(name: str) -> object:
    if name not in _IMPORTED_ON_USE:
        raise AttributeError(f"module 'headrace' has no attribute {name!r}")
    return getattr(import_module(_IMPORTED_ON_USE[name]), name)


def __dir__() -> list[str]:
    return __all__
