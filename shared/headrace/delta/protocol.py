"""Which Delta features a table needs, and which of them Headrace can honour."""

import json
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

import pyarrow as pa

from headrace.delta.column_mapping import BY_ID, BY_NAME, MODE, mode_of
from headrace.delta.constraints import TEXT_TYPE, VARCHAR
from headrace.delta.schema import TIMESTAMP_NTZ, VOID, nested_fields, nested_types, type_from_json
from headrace.delta.snapshot import Snapshot
from headrace.errors import InvalidInput, UnsupportedTable

DELETION_VECTORS = "delta.enableDeletionVectors"
CHANGE_DATA_FEED = "delta.enableChangeDataFeed"
_CHANGE_COLUMNS = ("_change_type", "_commit_version", "_commit_timestamp")

FILE_RETENTION = "delta.deletedFileRetentionDuration"
IN_COMMIT_TIMESTAMPS = "delta.enableInCommitTimestamps"

# Some of these only allow a setting, a rule or a type; the thing itself is looked for apart.
_READABLE = {
    "deletionVectors",
    "timestampNtz",
    "vacuumProtocolCheck",
    "v2Checkpoint",
    "columnMapping",
}
_READABLE |= {
    f"{f}{stage}"
    for f in ("typeWidening", "variantType", "variantShredding")
    for stage in ("", "-preview")
}
_WRITABLE = _READABLE | {"appendOnly", "invariants", "checkConstraints", "generatedColumns"}
_WRITABLE |= {"identityColumns", "allowColumnDefaults", "changeDataFeed", "domainMetadata"}
_WRITABLE |= {"inCommitTimestamp", "clustering", "checkpointProtection", "rowTracking"}
_REFUSED_WHEN_ON = ["delta.appendOnly", "delta.compatibility.symlinkFormatManifest.enabled"]
_REFUSED_SETTINGS = (
    "delta.constraints.",
    "delta.universalFormat.enabledFormats",
    "delta.setTransactionRetentionDuration",  # The pointer to Headrace's state would expire.
)
_REFUSED_OF_COLUMNS = (
    "delta.invariants",
    "delta.generationExpression",
    "delta.identity.",
    "CURRENT_DEFAULT",
    "__COLLATIONS",
)
_INTERVAL = re.compile(r"(\d+)\s*(week|day|hour|minute|second)", re.IGNORECASE)
_SECONDS = {"week": 604_800, "day": 86_400, "hour": 3600, "minute": 60, "second": 1}
_LEAST: dict[str, Any] = {"minReaderVersion": 1, "minWriterVersion": 2}
_IMPLIED_BY_WRITER_VERSION = {
    2: ["appendOnly", "invariants"],
    3: ["checkConstraints"],
    4: ["changeDataFeed", "generatedColumns"],
    5: ["columnMapping"],
    6: ["identityColumns"],
}


def protocol_for(
    schema: pa.Schema, settings: Mapping[str, str], current: dict[str, Any] | None
) -> dict[str, Any]:
    """Return the least protocol, not below the current one, for a schema and some new settings."""
    for_readers = {"deletionVectors"} if is_on(settings, DELETION_VECTORS) else set()
    if TIMESTAMP_NTZ in nested_types(pa.struct(list(schema))):
        for_readers.add("timestampNtz")
    if mode_of(settings):
        for_readers.add("columnMapping")
    for_writers = for_readers | ({"changeDataFeed"} if is_on(settings, CHANGE_DATA_FEED) else set())
    base = current or _LEAST
    readers, writers = _reader_features(base), _writer_features(base)
    if for_readers <= readers and for_writers <= writers:
        return base
    if not for_readers and base["minWriterVersion"] < 7:
        return base | {"minWriterVersion": 4}
    if for_readers == {"columnMapping"} and base["minWriterVersion"] < 7:
        return {"minReaderVersion": 2, "minWriterVersion": max(5, base["minWriterVersion"])}
    raised = base | {
        "minWriterVersion": 7,
        "writerFeatures": sorted(for_writers | (writers if current else set())),
    }
    if for_readers:
        raised |= {
            "minReaderVersion": 3,
            "readerFeatures": sorted(readers | for_readers | (writers & _READABLE)),
        }
    return raised


def is_on(configuration: Mapping[str, str], setting: str) -> bool:
    return configuration.get(setting, "").lower() == "true"


def is_active(snapshot: Snapshot, feature: str, setting: str) -> bool:
    """A setting counts only in a table whose protocol has its feature."""
    return is_on(snapshot.configuration, setting) and supports(snapshot, feature)


def supports(snapshot: Snapshot, feature: str) -> bool:
    return feature in _writer_features(snapshot.protocol or _LEAST)


def interval_seconds(configuration: Mapping[str, str], setting: str) -> float:
    """Read a setting such as `interval 7 days`. One that is not there is 0."""
    parts = _INTERVAL.findall(configuration.get(setting, ""))
    return float(sum(int(count) * _SECONDS[unit.lower()] for count, unit in parts))


def check_change_columns(schema: pa.Schema) -> None:
    for name in (name for name in schema.names if name.lower() in _CHANGE_COLUMNS):
        raise InvalidInput(f"Delta's change data feed needs the column name {name!r}; rename it.")


def check_readable(snapshot: Snapshot, location: str) -> None:
    features, mapping = _reader_features(snapshot.protocol or _LEAST), snapshot.mapping
    if unknown := features - _READABLE:
        raise UnsupportedTable(
            f"Table {location} uses the Delta feature {min(unknown)!r}, which Headrace cannot "
            "read; copy its rows into a table without it."
        )
    # Readers disagree on what such a table holds.
    if mapping and not (
        mapping.mode in (BY_NAME, BY_ID) and mapping.is_complete and "columnMapping" in features
    ):
        raise UnsupportedTable(
            f"Table {location} sets {MODE} to {mapping.mode!r}, but lacks the protocol or the "
            "columns' ids of the Delta feature 'columnMapping'; copy its rows into a new table."
        )


def check_writable(snapshot: Snapshot, location: str) -> None:
    if snapshot.protocol is None or snapshot.metadata is None:
        return
    unknown = sorted(_writer_features(snapshot.protocol) - _WRITABLE)
    for obstacle in (
        *(f"the Delta feature {name!r}" for name in unknown),
        *(f"the setting {name!r}" for name in _refused_settings(snapshot.configuration)),
        *_rules_of_columns(snapshot.metadata["schemaString"]),
    ):
        raise UnsupportedTable(
            f"Table {location} has {obstacle}, which Headrace cannot honour; remove it to write."
        )


def _refused_settings(configuration: Mapping[str, str]) -> Iterator[str]:
    yield from (name for name in configuration if name.startswith(_REFUSED_SETTINGS))
    yield from (name for name in _REFUSED_WHEN_ON if is_on(configuration, name))


@lru_cache(maxsize=256)
def _rules_of_columns(schema: str) -> list[str]:
    rules, top = [], json.loads(schema)
    for name, field in nested_fields(top):
        metadata = field.get("metadata") or {}
        rules += [
            f"{key!r} on column {name!r}" for key in metadata if key.startswith(_REFUSED_OF_COLUMNS)
        ]
        if (text := metadata.get(TEXT_TYPE)) and not (
            field in top["fields"] and VARCHAR.fullmatch(text)
        ):
            rules.append(f"the type {text} in column {name!r}")
        if _cannot_be_stored(field["type"]):
            rules.append(f"the type void in column {name!r}, where no data file can leave it out")
    return rules


def _cannot_be_stored(kind: Any) -> bool:
    """Spark writes no void in a list or a map, and no struct that has nothing else."""
    if isinstance(kind, str):
        return False
    if kind["type"] == "struct":
        return {json.dumps(field["type"]) for field in kind["fields"]} == {json.dumps(VOID)}
    return pa.null() in nested_types(type_from_json(kind))


def _reader_features(protocol: dict[str, Any]) -> set[str]:
    version = protocol["minReaderVersion"]
    if version == 3:
        return set(protocol["readerFeatures"])
    return {1: set(), 2: {"columnMapping"}}.get(version, {f"reader version {version}"})


def _writer_features(protocol: dict[str, Any]) -> set[str]:
    version = protocol["minWriterVersion"]
    if version >= 7:
        return set(protocol["writerFeatures"]) if version == 7 else {f"writer version {version}"}
    implied = _IMPLIED_BY_WRITER_VERSION.items()
    return {feature for since, features in implied if since <= version for feature in features}
