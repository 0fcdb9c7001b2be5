"""The `metaData` and `protocol` actions of a commit that changes columns or settings."""

import shlex
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from headrace.delta.actions import Action
from headrace.delta.column_mapping import (
    BY_NAME,
    MAX_ID,
    MODE,
    ColumnMapping,
    all_fields,
    identity_of,
    mode_of,
    without_identities,
)
from headrace.delta.column_references import following_renames
from headrace.delta.data.stored_form import StoredForm
from headrace.delta.protocol import (
    CHANGE_DATA_FEED,
    DELETION_VECTORS,
    check_change_columns,
    is_on,
    protocol_for,
)
from headrace.delta.row_tracking import check_is_not_hidden, hidden_columns
from headrace.delta.schema import TIMESTAMP_NTZ, nested_types, schema_to_json
from headrace.delta.snapshot import Snapshot
from headrace.errors import (
    InvalidInput,
    InvalidUsage,
)
from headrace.inputs.roles import is_among
from headrace.inputs.values.names import check_new_names
from headrace.table.core.definition import Definition, stored_names


def stored_form(snapshot: Snapshot, definition: Definition) -> StoredForm:
    """Return the form of the next commit's data files."""
    if snapshot.metadata is None and definition.parsed_options.column_mapping:
        # DuckDB reads most partition columns as null if their physical names were made up.
        return StoredForm(ColumnMapping(), (), keeps_names=True)
    return StoredForm(snapshot.mapping, hidden_columns(snapshot))


def changes_columns(snapshot: Snapshot, schema: pa.Schema) -> bool:
    """Arrow's equality misses two fields that have changed both names and places."""
    if schema != snapshot.schema:
        return True
    if snapshot.mapping is None or schema is snapshot.schema:
        return False
    given, own = map(all_fields, (snapshot.mapping.identified(schema), snapshot.schema))
    return [*map(identity_of, given)] != [*map(identity_of, own)]


def metadata_actions(
    snapshot: Snapshot,
    definition: Definition,
    schema: pa.Schema,
    settings: Mapping[str, str],
    now_ms: int,
    form: StoredForm,
    renamed: Mapping[str, str],
) -> list[Action]:
    """Return the actions that give a table this schema and these Delta settings.

    The form is that of the commit's data files. Only `renamed` shows an unmapped table's renames.
    """
    current = snapshot.protocol
    metadata = snapshot.metadata or _first_metadata(definition, schema, form, now_ms)
    check_new_names(schema, snapshot.schema, definition.partition_by)
    check_is_not_hidden(schema, hidden_columns(snapshot))
    configuration = {**(metadata.get("configuration") or {}), **settings}
    if is_on(configuration, CHANGE_DATA_FEED):
        check_change_columns(schema)
    protocol = protocol_for(schema, settings if current else configuration, current)
    if definition.is_adopted and protocol != current and not settings:
        _check_is_asked_for(definition, schema)
    _check_mode(snapshot, mode := mode_of(configuration))
    if mode is None:
        schema = without_identities(schema)
    else:
        # The files that are there have their columns under the present names.
        if not form.mapping:
            noted = configuration.get(MAX_ID, "")  # It must never fall.
            mapping = ColumnMapping(max_id=int(noted) if noted.isdecimal() else 0)
            form = StoredForm(mapping, (), keeps_names=True)
        schema = form.identified(schema)
        configuration[MAX_ID] = str(form.max_id)
    changed: dict[str, Any] = {
        "configuration": configuration,
        "schemaString": schema_to_json(schema, metadata.get("schemaString"), renamed),
    }
    if snapshot.metadata:
        changed |= following_renames(snapshot, schema, configuration, renamed)
    return [
        *([] if protocol == current else [{"protocol": protocol}]),
        {"metaData": metadata | changed},
    ]


def _first_metadata(
    definition: Definition, schema: pa.Schema, form: StoredForm, now_ms: int
) -> dict[str, Any]:
    wanted = {
        DELETION_VECTORS: definition.deletion_vectors,
        CHANGE_DATA_FEED: definition.parsed_options.change_data_feed,
    }
    settings = {setting: "true" for setting, is_wanted in wanted.items() if is_wanted}
    is_mapped = form.mapping or definition.parsed_options.column_mapping
    return {
        "id": definition.id,
        "format": {"provider": "parquet", "options": {}},
        "partitionColumns": stored_names(definition.partition_by, schema.names),
        "configuration": settings | ({MODE: BY_NAME} if is_mapped else {}),
        "createdTime": now_ms,
    }


def _check_mode(snapshot: Snapshot, mode: str | None) -> None:
    """Only a rewrite of every file could make any other change."""
    old = snapshot.mapping.mode if snapshot.mapping else None
    if mode != old and (old, mode) != (None, BY_NAME):
        raise InvalidUsage(
            f"The table's column mapping cannot go from {old or 'none'!r} to {mode or 'none'!r}; "
            "copy its rows into a new table."
        )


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
