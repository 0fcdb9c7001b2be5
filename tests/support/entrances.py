"""The ways in which records reach a table, each in this process."""

import json

from headrace import Table
from headrace.inputs.batch import Operation
from headrace.inputs.batch_bytes import decode_batch, encode_batch
from headrace.inputs.rows import batch_from_rows
from headrace.table.standalone import StandaloneWriter
from headrace.table.write.write import Write
from support.landing import AT_ONCE, load
from support.tables import open_view


def create(path, **keywords):
    options = AT_ONCE | keywords.pop("options", {})
    return Table.create(path, **{"key": "id", "options": options} | keywords)


def by_library(path, records):
    """Each of these returns the rejects."""
    return Table.open(path).upsert(records, on_bad_rows="reject").rejects


def by_push(path, records):
    """As a push travels, to a group for each shard."""
    store = open_view(path)
    batch = batch_from_rows(records, Operation.UPSERT, lambda: store.snapshot.schema)
    batches = [decode_batch(encode_batch(batch))]
    writes = (
        Write(batches=batches, stripes=frozenset([n])) for n in range(store.definition.shards)
    )
    return [reject for w in writes for reject in StandaloneWriter(open_view(path)).write(w).rejects]


def by_json_lines(path, records):
    return by_file(path, "jsonl", "".join(json.dumps(record) + "\n" for record in records))


def by_json_array(path, records):
    return by_file(path, "json", json.dumps(records, indent=1))


def by_file(path, suffix, content):
    folder = path.with_name(f"{path.name}-landing")
    folder.mkdir(exist_ok=True)
    name = f"{len(list(folder.iterdir()))}.{suffix}"
    return [r for r in load(folder, path, {name: content}).rejects if r.origin == name]


ENTRANCES = [by_library, by_push, by_json_lines, by_json_array]
