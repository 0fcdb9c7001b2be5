"""The places in a table's metadata that name its columns, and must follow a rename or a drop."""

import json
import re
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from headrace.delta.column_mapping import physical_name
from headrace.delta.snapshot import Snapshot
from headrace.errors import InvalidUsage

_STATISTICS_COLUMNS = "delta.dataSkippingStatsColumns"
_CLUSTERING = "delta.clustering"
_NAME = r"`(?:[^`]|``)*`|[^\s.,`]+"
_PATH = re.compile(rf"({_NAME})((?:\.(?:{_NAME}))*)")


def following_renames(
    snapshot: Snapshot, schema: pa.Schema, settings: Mapping[str, str], renamed: Mapping[str, str]
) -> dict[str, Any]:
    """Return the members of `metaData` that name columns, as they must be with a new schema."""
    now = {physical_name(column): column.name for column in schema}
    if snapshot.mapping is None:
        now = {name: name for name in schema.names if name not in renamed.values()} | {**renamed}
    names = {column.name.lower(): now.get(physical_name(column)) for column in snapshot.schema}
    for column in (c for c in snapshot.schema if physical_name(c) in _clustered_by(snapshot)):
        new = names[column.name.lower()]
        if new is None or (new != column.name and snapshot.mapping is None):
            raise InvalidUsage(
                f"The table is clustered by {column.name!r}; first change that with Spark's "
                "ALTER TABLE ... CLUSTER BY."
            )
    if listed := settings.get(_STATISTICS_COLUMNS):
        settings = {**settings, _STATISTICS_COLUMNS: _renamed(listed, names)}
    partitions = [names.get(name.lower()) or name for name in snapshot.partition_columns]
    return {"partitionColumns": partitions, "configuration": settings}


def _clustered_by(snapshot: Snapshot) -> list[str]:
    domain = snapshot.domains.get(_CLUSTERING)
    if domain is None or domain["removed"]:
        return []
    return [path[0] for path in json.loads(domain["configuration"]).get("clusteringColumns", ())]


def _renamed(listed: str, names: Mapping[str, str | None]) -> str:
    """Spark refuses to change a table whose list has a column that is not there."""
    kept = []
    for spelled, fields in _PATH.findall(listed):
        old = spelled[1:-1].replace("``", "`") if spelled.startswith("`") else spelled
        if (new := names.get(old.lower(), old)) is not None:
            is_same = new.lower() == old.lower()
            kept.append((spelled if is_same else f"`{new.replace('`', '``')}`") + fields)
    return ",".join(kept)
