"""Taking over another program's Delta table, in place."""

import secrets
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.delta.log.log import Log
from headrace.delta.protocol import (
    CHANGE_DATA_FEED,
    DELETION_VECTORS,
    check_change_columns,
    check_readable,
    is_active,
)
from headrace.delta.schema import type_to_json
from headrace.errors import (
    DuplicateKeys,
    InvalidUsage,
    TableExists,
    TableNotFound,
    UnsupportedTable,
)
from headrace.inputs.roles import Roles, check_columns, check_role_types
from headrace.inputs.values.json_values import to_json, to_records
from headrace.storage.storage import Storage
from headrace.table.admin.altering import set_options
from headrace.table.admin.repair import Faults, RepairResult, find_faults, repair
from headrace.table.core.columns.other_programs import with_column_ids
from headrace.table.core.definition import MARK_LENGTH, PATH, Definition, check_is_not_lost
from headrace.table.core.documents import DEFINITION, STATE
from headrace.table.core.transaction import Transaction, transact
from headrace.table.core.view import TableView

_EXAMPLES = 3


def adopt(
    storage: Storage,
    *,
    key: list[str],
    sequence: list[str],
    shards: int,
    deletion_vectors: bool | None,
    options: dict[str, Any],
    may_repair: bool,
) -> tuple[TableView, RepairResult]:
    """Everything is checked before anything is written."""
    if not isinstance(deletion_vectors, bool | None) or not isinstance(may_repair, bool):
        raise InvalidUsage("deletion_vectors and repair must be True or False.")
    if storage.etag(PATH) is not None:
        raise TableExists(f"{storage.location} is a Headrace table already; open it instead.")
    check_is_not_lost(storage)
    log = Log(storage)
    log.catch_up()
    if (metadata := log.snapshot.metadata) is None:
        raise TableNotFound(f"There is no Delta table at {storage.location}; check the path.")
    check_readable(log.snapshot, storage.location)
    schema = log.snapshot.schema
    definition = Definition(
        id=metadata["id"],
        key=key,
        sequence=sequence,
        partition_by=metadata["partitionColumns"],
        shards=shards,
        deletion_vectors=deletion_vectors is not False,
        is_adopted=True,
        mark=secrets.token_hex(MARK_LENGTH // 2),
        void_pointers=[n for each in (STATE, DEFINITION) if (n := each.number_in(log.snapshot))],
        # They count as declared, so that no write widens one.
        types={
            column.name: type_to_json(column.type) for column in schema if column.type != pa.null()
        },
        # Its history is its owner's to give up.
        options={"auto_vacuum": "history_retention" in options} | options,
    )
    definition = with_column_ids(definition, schema)
    if log.snapshot.mapping and options.get("column_mapping") is False:
        raise InvalidUsage(f"{storage.location} has column mapping, and keeps it; leave that out.")
    check_columns(schema.names, definition.roles, f"Table {storage.location}", first=True)
    check_role_types(schema, Roles(key=key, sequence=sequence))
    view = TableView(storage, definition)
    view.log = log
    faults = view.at_latest(lambda: _check(view))
    if len(faults.key) and not may_repair:
        raise _describe(view, faults)

    definition.create(storage)
    if deletion_vectors:
        _switch(view, "deletionVectors", DELETION_VECTORS, on=True)
    if "change_data_feed" in options:
        _switch(view, "changeDataFeed", CHANGE_DATA_FEED, on=options["change_data_feed"])
    if options.get("column_mapping"):
        set_options(view, {"column_mapping": True})
    return view, repair(view) if len(faults.key) else RepairResult()


def _switch(view: TableView, feature: str, setting: str, *, on: bool) -> None:
    def attempt(transaction: Transaction) -> None:
        if is_active(view.snapshot, feature, setting) != on:
            transaction.commit("SET TBLPROPERTIES", settings={setting: str(on).lower()})

    transact(view, attempt)


def _check(view: TableView) -> Faults:
    view.check_writable()
    if view.options.change_data_feed:
        check_change_columns(view.snapshot.schema)
    for column in view.columns(view.definition.partition_by):
        if column.type == pa.binary():
            raise UnsupportedTable(
                f"Table {view.storage.location} is partitioned by {column.name!r}, of type "
                "binary, which readers spell differently; partition it by another column."
            )
    return find_faults(view)


def _describe(view: TableView, faults: Faults) -> DuplicateKeys:
    counts, found = faults.counts, []
    if counts.duplicate_rows:
        first = np.unique(faults.key, return_index=True)[1][bool(counts.null_key_rows) :][
            :_EXAMPLES
        ]
        first.sort()
        some = Faults(faults.files, faults.file[first], faults.row[first], faults.key[first])
        keys = map(to_json, to_records(some.read(view, view.columns(view.definition.key))))
        found.append(
            f"rows that repeat another's key ({counts.duplicate_rows:,}, such as {', '.join(keys)})"
        )
    if counts.null_key_rows:
        found.append(f"rows with a null key ({counts.null_key_rows:,})")
    return DuplicateKeys(
        f"Table {view.storage.location} has {' and '.join(found)}, so it is not adopted. Choose "
        "another key, or use --repair (repair=True) to keep one row of each key and move the "
        "others to the rejects."
    )
