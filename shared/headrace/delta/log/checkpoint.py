"""Checkpoints: a snapshot as Parquet, so that opening a table need not replay every commit."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import chain
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from headrace.delta.actions import Action, decode_commit
from headrace.delta.arrow_reading import open_parquet, read_columns
from headrace.delta.column_mapping import physical_name
from headrace.delta.log.listing import LOG, checkpoint_path
from headrace.delta.partitions import value_from_text
from headrace.delta.protocol import is_on
from headrace.delta.schema import untyped_as_text
from headrace.delta.snapshot import Snapshot
from headrace.delta.statistics import stats_from_json, stats_to_json, stats_type
from headrace.storage.checksums import BLANK, FOOTER_KEY, FOOTER_SEAL
from headrace.storage.damage import RESTORE, decoding
from headrace.storage.storage import Storage

_TEXT, _LONG, _INTEGER, _FLAG = pa.string(), pa.int64(), pa.int32(), pa.bool_()
_TEXTS, _TEXT_MAP = pa.list_(_TEXT), pa.map_(_TEXT, _TEXT)
_VECTOR = {"storageType": _TEXT, "pathOrInlineDv": _TEXT, "offset": _INTEGER}
_VECTOR |= {"sizeInBytes": _INTEGER, "cardinality": _LONG}
_FILE = {"path": _TEXT, "partitionValues": _TEXT_MAP, "size": _LONG, "dataChange": _FLAG}
_FILE |= {"deletionVector": pa.struct(_VECTOR)}
_FILE |= {"baseRowId": _LONG, "defaultRowCommitVersion": _LONG}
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
    "add": _FILE
    | {"modificationTime": _LONG, "stats": _TEXT, "tags": _TEXT_MAP, "clusteringProvider": _TEXT},
    "remove": _FILE | {"deletionTimestamp": _LONG, "extendedFileMetadata": _FLAG},
}
_SCHEMA = pa.schema({kind: pa.struct(fields) for kind, fields in _ACTIONS.items()})
_REMOVE = _SCHEMA.field("remove").type
_VERSION_KEY = b"headrace.version"


def decoding_checkpoint(storage: Storage, path: str) -> AbstractContextManager[None]:
    way_back = "if the commits before it are still there, delete it and run 'headrace compact'"
    return decoding(storage, path, f"{RESTORE} or, {way_back}")


def read_checkpoint(storage: Storage, parts: Sequence[str]) -> list[Action]:
    """Return the actions of a checkpoint that make up the snapshot, so all but the removes."""
    actions: list[Action] = []
    for part in parts:
        with decoding_checkpoint(storage, part):
            actions += _read_part(storage, part)
    return actions


def _read_part(storage: Storage, part: str) -> list[Action]:
    actions: list[Action] = []
    for file in _open_part(storage, part):
        if isinstance(file, list):
            actions += [action for action in file if "remove" not in action]
            continue
        for kind in _ACTIONS.keys() - {"remove"}:
            found = _read_kind(file, kind, _ACTIONS[kind]).to_pylist(maps_as_pydicts="lossy")
            if kind == "add" and any(add.get("stats") is None for add in found):
                parsed = _read_kind(file, kind, ["path", "stats_parsed"]).to_pylist()
                for add, other in zip(found, parsed, strict=True):
                    add["stats"] = add.get("stats") or stats_to_json(other.get("stats_parsed"))
            actions += [{kind: action} for action in found]
    return actions


def gather_removes(
    storage: Storage, earlier_parts: Sequence[str], commits: Iterable[Sequence[Action]]
) -> pa.ChunkedArray:
    """Return the removes of the last checkpoint and of the commits since, oldest first.

    They tell other programs' vacuum which files to spare.
    """
    chunks = []
    recent: list[Action] = []
    for part in earlier_parts:
        with decoding_checkpoint(storage, part):
            for file in _open_part(storage, part):
                if isinstance(file, list):
                    recent += file
                elif len(found := _read_kind(file, "remove", _ACTIONS["remove"])):
                    chunks += found.cast(_REMOVE).chunks
    recent += chain.from_iterable(commits)
    removes = [action["remove"] | {"dataChange": False} for action in recent if "remove" in action]
    return pa.chunked_array([*chunks, pa.array(removes, _REMOVE)], _REMOVE)


def encode_checkpoint(
    snapshot: Snapshot, removes: pa.ChunkedArray, expired_ms: int
) -> tuple[bytes, int]:
    """Return a checkpoint's content and its number of actions."""
    actions = [{"protocol": snapshot.protocol}, {"metaData": snapshot.metadata}]
    actions += [{"txn": txn} for txn in snapshot.transactions.values()]
    actions += [{"domainMetadata": d} for d in snapshot.domains.values() if not d["removed"]]
    adds = [file.add(data_change=False) for file in snapshot.files.values()]
    schema = _SCHEMA.set(
        _SCHEMA.get_field_index("add"), pa.field("add", _as_the_table_asks(snapshot, adds))
    )
    live = pa.Table.from_pylist([*actions, *adds], schema)

    removes = removes.filter(pc.greater(pc.struct_field(removes, "deletionTimestamp"), expired_ms))
    # Of a file that RESTORE brought back, only the newest action counts.
    identities = pa.chunked_array(
        [*_identities(removes).chunks, *_identities(live["add"].drop_null()).chunks], _TEXT
    )
    codes = identities.combine_chunks().dictionary_encode().indices.to_numpy()
    newest = np.zeros(len(codes), np.int64)
    np.maximum.at(newest, codes, np.arange(len(codes)))
    removes = removes.filter(newest[codes[: len(removes)]] == np.arange(len(removes)))

    columns = [removes if f.name == "remove" else pa.nulls(len(removes), f.type) for f in schema]
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(
        sink, schema, compression="zstd", store_schema=False, write_page_checksum=True
    ) as writer:
        writer.add_key_value_metadata({_VERSION_KEY: str(snapshot.version), FOOTER_KEY: BLANK})
        writer.write_table(live)
        if len(removes):  # In a row group of their own, which readers can skip.
            writer.write_table(pa.Table.from_arrays(columns, schema=schema))
    return FOOTER_SEAL.fill_in(bytes(sink.getvalue())), len(live) + len(removes)


def _as_the_table_asks(snapshot: Snapshot, adds: Sequence[Action]) -> pa.DataType:
    """Return the type of the adds, having given them any typed statistics that it has."""
    fields, settings = dict(_ACTIONS["add"]), snapshot.configuration
    if is_on(settings, "delta.checkpoint.writeStatsAsStruct"):
        typed = [column for column in untyped_as_text(snapshot.schema) if column.type != pa.null()]
        partitioned = [physical_name(c) for c in typed if c.name in snapshot.partition_columns]
        schema = [pa.field(physical_name(column), column.type) for column in typed]
        partitions = [column for column in schema if column.name in partitioned]
        fields["stats_parsed"] = kind = stats_type([c for c in schema if c.name not in partitioned])
        fields |= {"partitionValues_parsed": pa.struct(partitions)} if partitions else {}
        for add in (action["add"] for action in adds):
            add["stats_parsed"] = stats_from_json(add.get("stats"), kind)
            add["partitionValues_parsed"] = {
                c.name: value_from_text(add["partitionValues"].get(c.name), c.type).as_py()
                for c in partitions
            }
    # A file with a vector must keep its count of rows somewhere.
    wants_json = settings.get("delta.checkpoint.writeStatsAsJson", "").lower() != "false"
    if not wants_json and (
        "stats_parsed" in fields or not any(f.vector for f in snapshot.files.values())
    ):
        del fields["stats"]
    return pa.struct(fields)


def _open_part(storage: Storage, part: str) -> Iterator[pq.ParquetFile | list[Action]]:
    """A V2 checkpoint may be JSON, and may keep its files' actions in sidecars."""
    content = storage.read(part)
    if part.endswith(".json"):
        yield (actions := decode_commit(content))
        sidecars = [action["sidecar"] for action in actions if "sidecar" in action]
    else:
        FOOTER_SEAL.check(content)
        written_for = ((file := open_parquet(content)).metadata.metadata or {}).get(_VERSION_KEY)
        if written_for and checkpoint_path(int(written_for)) != part:
            raise ValueError(f"it is the checkpoint of version {int(written_for)}")
        yield file
        sidecars = _read_kind(file, "sidecar", ["path"]).to_pylist()
    for sidecar in sidecars:
        yield open_parquet(
            storage.read(f"{LOG}/_sidecars/{unquote(sidecar['path']).rpartition('/')[2]}")
        )


def _read_kind(file: pq.ParquetFile, kind: str, fields: Iterable[str]) -> pa.ChunkedArray:
    if kind not in file.schema_arrow.names:
        return pa.chunked_array([], pa.null())
    return read_columns(file, [f"{kind}.{field}" for field in fields])[kind].drop_null()


def _identities(files: pa.ChunkedArray) -> pa.ChunkedArray:
    vector = (
        pc.struct_field(files, ["deletionVector", name]).cast(_TEXT).fill_null("")
        for name in ("storageType", "pathOrInlineDv", "offset")
    )
    return pc.binary_join_element_wise(pc.struct_field(files, "path"), *vector, " ")
