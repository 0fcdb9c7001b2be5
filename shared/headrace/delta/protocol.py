"""Which Delta features a table needs, and which of them Headrace can honour."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from headrace.delta.schema import TIMESTAMP_NTZ, delta_metadata, nested_types
from headrace.delta.snapshot import Snapshot
from headrace.errors import UnsupportedTable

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
    schema: pa.Schema, current: dict[str, Any] | None, *, deletion_vectors: bool
) -> dict[str, Any]:
    """Return the least protocol, not below the current one, that can hold this schema."""
    needed = {"deletionVectors"} if deletion_vectors and current is None else set()
    if TIMESTAMP_NTZ in nested_types(pa.struct(list(schema))):
        needed.add("timestampNtz")
    if current is None and not needed:
        return {"minReaderVersion": 1, "minWriterVersion": 2}
    readers = _reader_features(current) if current else set()
    if current is not None and needed <= readers:
        return current
    writers = _writer_features(current) if current else set()
    return {
        "minReaderVersion": 3,
        "minWriterVersion": 7,
        "readerFeatures": sorted(readers | needed),
        "writerFeatures": sorted(writers | needed),
    }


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
