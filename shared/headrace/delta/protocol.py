"""Which Delta features a table needs, and which of them Headrace can honour."""

from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from headrace.delta.schema import TIMESTAMP_NTZ, delta_metadata, nested_types
from headrace.delta.snapshot import Snapshot
from headrace.errors import UnsupportedTable

DELETION_VECTORS = "delta.enableDeletionVectors"
CHANGE_DATA_FEED = "delta.enableChangeDataFeed"
CHANGE_COLUMNS = ("_change_type", "_commit_version", "_commit_timestamp")

_READABLE = {"deletionVectors", "timestampNtz", "vacuumProtocolCheck"}
# These only allow a setting or a rule; `_rules` looks for the thing itself.
_DORMANT = {"appendOnly", "invariants", "checkConstraints", "generatedColumns", "changeDataFeed"}
_WRITABLE = _READABLE | _DORMANT | {"domainMetadata"}
_IMPLIED_BY_WRITER_VERSION = {
    2: ["appendOnly", "invariants"],
    3: ["checkConstraints"],
    4: ["changeDataFeed", "generatedColumns"],
    5: ["columnMapping"],
    6: ["identityColumns"],
}


def protocol_for(
    schema: pa.Schema, configuration: Mapping[str, str], current: dict[str, Any] | None
) -> dict[str, Any]:
    """Return the least protocol, not below the current one, for this schema and these settings."""
    for_readers = {"deletionVectors"} if is_on(configuration, DELETION_VECTORS) else set()
    if TIMESTAMP_NTZ in nested_types(pa.struct(list(schema))):
        for_readers.add("timestampNtz")
    for_writers = for_readers | (
        {"changeDataFeed"} if is_on(configuration, CHANGE_DATA_FEED) else set()
    )
    base = current or {"minReaderVersion": 1, "minWriterVersion": 2}
    readers, writers = _reader_features(base), _writer_features(base)
    if for_readers <= readers and for_writers <= writers:
        return base
    if not for_readers and base["minWriterVersion"] < 7:
        return base | {"minWriterVersion": 4}
    raised = base | {
        "minWriterVersion": 7,
        "writerFeatures": sorted(for_writers | (writers if current else set())),
    }
    if for_readers:
        raised |= {"minReaderVersion": 3, "readerFeatures": sorted(readers | for_readers)}
    return raised


def is_on(configuration: Mapping[str, str], setting: str) -> bool:
    return configuration.get(setting, "").lower() == "true"


def check_readable(snapshot: Snapshot, location: str) -> None:
    if snapshot.protocol and (unknown := _reader_features(snapshot.protocol) - _READABLE):
        raise UnsupportedTable(
            f"Table {location} uses the Delta feature {min(unknown)!r}, which Headrace cannot read."
        )


def check_writable(snapshot: Snapshot, location: str) -> None:
    if snapshot.protocol is None:
        return
    unknown = sorted(_writer_features(snapshot.protocol) - _WRITABLE)
    for obstacle in (*(f"the Delta feature {name!r}" for name in unknown), *_rules(snapshot)):
        raise UnsupportedTable(
            f"Table {location} has {obstacle}, which Headrace cannot honour; remove it to write."
        )


def _rules(snapshot: Snapshot) -> Iterator[str]:
    for name, value in snapshot.configuration.items():
        # Expiring transactions would take the pointer to Headrace's state with them.
        if (
            name.startswith("delta.constraints.")
            or name == "delta.setTransactionRetentionDuration"
            or (name == "delta.appendOnly" and value.lower() == "true")
        ):
            yield f"the setting {name!r}"
    for field in snapshot.schema:
        if not field.nullable:
            yield f"a NOT NULL constraint on {field.name!r}"
        for rule in delta_metadata(field).keys() & {
            "delta.invariants",
            "delta.generationExpression",
        }:
            yield f"{rule!r} on column {field.name!r}"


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
