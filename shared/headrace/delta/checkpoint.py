"""Checkpoints: a snapshot as Parquet, so that opening a table need not replay every commit."""

from collections.abc import Iterable, Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from headrace.delta.actions import Action
from headrace.delta.arrow_reading import open_parquet, read_columns
from headrace.delta.snapshot import Snapshot
from headrace.delta.storage import Storage

_TEXT, _LONG, _INTEGER, _FLAG = pa.string(), pa.int64(), pa.int32(), pa.bool_()
_TEXTS, _TEXT_MAP = pa.list_(_TEXT), pa.map_(_TEXT, _TEXT)
_VECTOR = {"storageType": _TEXT, "pathOrInlineDv": _TEXT, "offset": _INTEGER}
_VECTOR |= {"sizeInBytes": _INTEGER, "cardinality": _LONG}
_FILE = {"path": _TEXT, "partitionValues": _TEXT_MAP, "size": _LONG, "dataChange": _FLAG}
_FILE |= {"tags": _TEXT_MAP, "deletionVector": pa.struct(_VECTOR)}
_ACTIONS = {
    "protocol": {
        "minReaderVersion": _INTEGER,
        "minWriterVersion": _INTEGER,
        "readerFeatures": _TEXTS,
        "writerFeatures": _TEXTS,
    },
    "metaData": {
        "id": _TEXT,
        "name": _TEXT,
        "description": _TEXT,
        "format": pa.struct({"provider": _TEXT, "options": _TEXT_MAP}),
        "schemaString": _TEXT,
        "partitionColumns": _TEXTS,
        "configuration": _TEXT_MAP,
        "createdTime": _LONG,
    },
    "txn": {"appId": _TEXT, "version": _LONG, "lastUpdated": _LONG},
    "domainMetadata": {"domain": _TEXT, "configuration": _TEXT, "removed": _FLAG},
    "add": _FILE | {"modificationTime": _LONG, "stats": _TEXT},
    "remove": _FILE | {"deletionTimestamp": _LONG, "extendedFileMetadata": _FLAG},
}
_SCHEMA = pa.schema({kind: pa.struct(fields) for kind, fields in _ACTIONS.items()})
_REMOVE = _SCHEMA.field("remove").type


def read_checkpoint(storage: Storage, parts: Sequence[str]) -> list[Action]:
    """Return the actions of a checkpoint that make up the snapshot, so all but the removes."""
    actions: list[Action] = []
    for part in parts:
        file = open_parquet(storage.read(part))
        for kind in _ACTIONS:
            if kind != "remove":
                found = _read_kind(file, kind).to_pylist(maps_as_pydicts="lossy")
                actions += [{kind: action} for action in found]
    return actions


def gather_removes(
    storage: Storage, earlier_parts: Sequence[str], commits: Iterable[Sequence[Action]]
) -> pa.ChunkedArray:
    """Return the removes of the last checkpoint and of the commits since.

    They tell other programs' vacuum which files to spare. One that only replaced an inline vector
    spares none, and such removes are most of the log, so they are left out.
    """
    chunks = []
    for part in earlier_parts:
        found = _read_kind(open_parquet(storage.read(part)), "remove")
        if len(found):
            chunks += found.cast(_REMOVE).chunks
    recent = []
    for actions in commits:
        still_there = {action["add"]["path"] for action in actions if "add" in action}
        for remove in (action["remove"] for action in actions if "remove" in action):
            is_inline = (remove.get("deletionVector") or {}).get("storageType", "i") == "i"
            if not (is_inline and remove["path"] in still_there):
                recent.append(remove | {"dataChange": False})
    return pa.chunked_array([*chunks, pa.array(recent, _REMOVE)], _REMOVE)


def encode_checkpoint(
    snapshot: Snapshot, removes: pa.ChunkedArray, expired_ms: int
) -> tuple[bytes, int]:
    """Return a checkpoint's content and its number of actions."""
    actions = [{"protocol": snapshot.protocol}, {"metaData": snapshot.metadata}]
    actions += [{"txn": txn} for txn in snapshot.transactions.values()]
    actions += [{"domainMetadata": d} for d in snapshot.domains.values() if not d["removed"]]
    actions += [file.add(data_change=False) for file in snapshot.files.values()]
    live = pa.Table.from_pylist(actions, _SCHEMA)

    is_back = pc.is_in(_identities(removes), _identities(live["add"].drop_null()))
    is_recent = pc.greater(pc.struct_field(removes, "deletionTimestamp"), expired_ms)
    removes = removes.filter(pc.and_not(is_recent, is_back))
    columns = [removes if f.name == "remove" else pa.nulls(len(removes), f.type) for f in _SCHEMA]

    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, _SCHEMA, compression="zstd", store_schema=False) as writer:
        writer.write_table(live)
        if len(removes):  # In a row group of their own, which readers can skip.
            writer.write_table(pa.Table.from_arrays(columns, schema=_SCHEMA))
    return bytes(sink.getvalue()), len(live) + len(removes)


def _read_kind(file: pq.ParquetFile, kind: str) -> pa.ChunkedArray:
    if kind not in file.schema_arrow.names:
        return pa.chunked_array([], _SCHEMA.field(kind).type)
    return read_columns(file, [f"{kind}.{field}" for field in _ACTIONS[kind]])[kind].drop_null()


def _identities(files: pa.ChunkedArray) -> pa.ChunkedArray:
    vector = pc.struct_field(files, ["deletionVector", "pathOrInlineDv"]).fill_null("")
    return pc.binary_join_element_wise(pc.struct_field(files, "path"), vector, " ")
