"""Headrace keeps Delta Lake tables up to date by primary key.

Start with `Table`, which needs no service; `subscribe` follows a table's changes, `mirror` copies a
database, and `connect` pushes rows to a cluster. The public interface is the names in `__all__`,
the type alias `Rows` and `__version__`. Every submodule is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from headrace.errors import (
    BadRows,
    CommitUnknown,
    CorruptTable,
    DuplicateKeys,
    HeadraceError,
    HistoryExpired,
    IdempotencyConflict,
    InboxFull,
    InvalidInput,
    InvalidUsage,
    MigrationFailed,
    MigrationRefused,
    MissingColumn,
    ReceiptExpired,
    ReceiptLost,
    ReceiptTimeout,
    ServiceError,
    StorageError,
    TableExists,
    TableNotFound,
    UnsupportedTable,
    VersionNotFound,
)

if TYPE_CHECKING:
    from headrace.cluster.client import Client, connect
    from headrace.cluster.inbox.producing import Receipt
    from headrace.cluster.rebalance.migration import MigrationProgress
    from headrace.cluster.rebalance.planning import Move, Plan
    from headrace.declaration import Rows as Rows
    from headrace.feed.batch import ChangeBatch
    from headrace.feed.subscription import Subscription, subscribe, unsubscribe
    from headrace.inputs.batch import Reject
    from headrace.library import Table
    from headrace.mirroring import mirror, remove_mirror
    from headrace.service.erasing import erase
    from headrace.sources.landing.reports import LandedFile
    from headrace.table.admin.columns.renaming import AlterResult
    from headrace.table.admin.erasure.erasing import EraseResult
    from headrace.table.admin.past.commits import HistoryEntry
    from headrace.table.admin.rejects import StoredReject
    from headrace.table.admin.repair import RepairResult
    from headrace.table.admin.resharding.reshard import ReshardResult
    from headrace.table.admin.status import Bucket, SubscriptionStatus, TableStatus
    from headrace.table.core.result import WriteResult
    from headrace.table.maintenance.compaction import CompactionResult
    from headrace.table.maintenance.vacuum import VacuumResult
    from headrace.table.maintenance.verify import VerifyResult

    __version__: str

__all__ = [
    "AlterResult",
    "BadRows",
    "Bucket",
    "ChangeBatch",
    "Client",
    "CommitUnknown",
    "CompactionResult",
    "CorruptTable",
    "DuplicateKeys",
    "EraseResult",
    "HeadraceError",
    "HistoryEntry",
    "HistoryExpired",
    "IdempotencyConflict",
    "InboxFull",
    "InvalidInput",
    "InvalidUsage",
    "LandedFile",
    "MigrationFailed",
    "MigrationProgress",
    "MigrationRefused",
    "MissingColumn",
    "Move",
    "Plan",
    "Receipt",
    "ReceiptExpired",
    "ReceiptLost",
    "ReceiptTimeout",
    "Reject",
    "RepairResult",
    "ReshardResult",
    "ServiceError",
    "StorageError",
    "StoredReject",
    "Subscription",
    "SubscriptionStatus",
    "Table",
    "TableExists",
    "TableNotFound",
    "TableStatus",
    "UnsupportedTable",
    "VacuumResult",
    "VerifyResult",
    "VersionNotFound",
    "WriteResult",
    "connect",
    "erase",
    "mirror",
    "remove_mirror",
    "subscribe",
    "unsubscribe",
]

# These pull in Arrow, which `headrace --help` and a worker's parent process must not wait for.
_IMPORTED_ON_USE = {
    "RepairResult": "headrace.table.admin.repair",
    "ChangeBatch": "headrace.feed.batch",
    "Subscription": "headrace.feed.subscription",
    "subscribe": "headrace.feed.subscription",
    "unsubscribe": "headrace.feed.subscription",
    "Client": "headrace.cluster.client",
    "connect": "headrace.cluster.client",
    "Receipt": "headrace.cluster.inbox.producing",
    "Move": "headrace.cluster.rebalance.planning",
    "Plan": "headrace.cluster.rebalance.planning",
    "MigrationProgress": "headrace.cluster.rebalance.migration",
    "Bucket": "headrace.table.admin.status",
    "SubscriptionStatus": "headrace.table.admin.status",
    "TableStatus": "headrace.table.admin.status",
    "StoredReject": "headrace.table.admin.rejects",
    "LandedFile": "headrace.sources.landing.reports",
    "Rows": "headrace.declaration",
    "CompactionResult": "headrace.table.maintenance.compaction",
    "Reject": "headrace.inputs.batch",
    "mirror": "headrace.mirroring",
    "remove_mirror": "headrace.mirroring",
    "erase": "headrace.service.erasing",
    "EraseResult": "headrace.table.admin.erasure.erasing",
    "HistoryEntry": "headrace.table.admin.past.commits",
    "ReshardResult": "headrace.table.admin.resharding.reshard",
    "AlterResult": "headrace.table.admin.columns.renaming",
    "Table": "headrace.library",
    "VacuumResult": "headrace.table.maintenance.vacuum",
    "VerifyResult": "headrace.table.maintenance.verify",
    "WriteResult": "headrace.table.core.result",
}


if not TYPE_CHECKING:  # A type checker that saw this would accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return import_module("importlib.metadata").version("headrace")
        if name not in _IMPORTED_ON_USE:
            raise AttributeError(f"module 'headrace' has no attribute {name!r}")
        return getattr(import_module(_IMPORTED_ON_USE[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "Rows", "__version__"]
