"""Checkpoints: a snapshot as Parquet, so that opening a table need not replay every commit."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from headrace.delta.actions import Action
from headrace.delta.storage import Storage

_SNAPSHOT_FIELDS = {
    "protocol": None,
    "metaData": None,
    "txn": None,
    "domainMetadata": None,
    "add": (
        "path",
        "partitionValues",
        "size",
        "modificationTime",
        "stats",
        "tags",
        "deletionVector",
    ),
}


def read_checkpoint(storage: Storage, parts: Sequence[str]) -> list[Action]:
    """Return the actions of a checkpoint that make up the snapshot, so all but the removes."""
    actions: list[Action] = []
    for part in parts:
        file = pq.ParquetFile(pa.BufferReader(storage.read(part)))
        for kind, fields in _SNAPSHOT_FIELDS.items():
            if kind not in file.schema_arrow.names:
                continue
            wanted = [f"{kind}.{field}" for field in fields] if fields else [kind]
            found = file.read(wanted)[kind].drop_null().to_pylist(maps_as_pydicts="lossy")
            actions += [{kind: action} for action in found]
    return actions
