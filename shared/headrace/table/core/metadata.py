"""The `metaData` and `protocol` actions of a commit that changes columns or settings."""

import shlex
from collections.abc import Mapping

import pyarrow as pa

from headrace.delta.actions import Action
from headrace.delta.protocol import (
    CHANGE_DATA_FEED,
    DELETION_VECTORS,
    check_change_columns,
    is_on,
    protocol_for,
)
from headrace.delta.schema import TIMESTAMP_NTZ, nested_types, schema_to_json
from headrace.delta.snapshot import Snapshot
from headrace.errors import (
    InvalidInput,
)
from headrace.inputs.roles import is_among
from headrace.inputs.values.names import check_new_names
from headrace.table.core.definition import Definition, stored_names


def metadata_actions(
    snapshot: Snapshot,
    definition: Definition,
    schema: pa.Schema,
    settings: Mapping[str, str],
    now_ms: int,
) -> list[Action]:
    """Return the actions that give a table this schema and these Delta settings."""
    current = snapshot.protocol
    metadata = snapshot.metadata
    if metadata is None:
        wanted = {
            DELETION_VECTORS: definition.deletion_vectors,
            CHANGE_DATA_FEED: definition.parsed_options.change_data_feed,
        }
        metadata = {
            "id": definition.id,
            "format": {"provider": "parquet", "options": {}},
            "partitionColumns": stored_names(definition.partition_by, schema.names),
            "configuration": {
                setting: "true" for setting, is_wanted in wanted.items() if is_wanted
            },
            "createdTime": now_ms,
        }
    check_new_names(schema, snapshot.schema, definition.partition_by)
    configuration = {**(metadata.get("configuration") or {}), **settings}
    if is_on(configuration, CHANGE_DATA_FEED):
        check_change_columns(schema)
    protocol = protocol_for(schema, settings if current else configuration, current)
    if definition.is_adopted and protocol != current and not settings:
        _check_is_asked_for(definition, schema)
    changed = {
        "configuration": configuration,
        "schemaString": schema_to_json(schema, metadata.get("schemaString")),
    }
    return [
        *([] if protocol == current else [{"protocol": protocol}]),
        {"metaData": metadata | changed},
    ]


def _check_is_asked_for(definition: Definition, schema: pa.Schema) -> None:
    for column in schema:
        is_declared = is_among(column.name, definition.types)
        if TIMESTAMP_NTZ in nested_types(column.type) and not is_declared:
            flag = shlex.quote(f"{column.name}=timestamp")
            raise InvalidInput(
                f"Column {column.name!r} has times without a zone, which would raise the "
                f"table's protocol. Take them as UTC with 'headrace alter TABLE --type "
                f"{flag}', or allow it with timestamp_ntz there."
            )
