"""What the tests of shaping share."""

import csv
import hmac
import io
import json
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq

from headrace import Table
from support.entrances import ENTRANCES, by_file
from support.readers import by_key
from support.tables import counts

HASH_KEY = "a key for tests"


def digest(text):
    return hmac.new(HASH_KEY.encode(), text.encode(), "sha256").hexdigest()


def by_csv(path, records):
    writer = csv.DictWriter(text := io.StringIO(), list({n: 0 for r in records for n in r}))
    writer.writeheader()
    writer.writerows(records)
    return by_file(path, "csv", text.getvalue())


def by_parquet(path, records):
    pq.write_table(pa.Table.from_pylist(records), content := io.BytesIO())
    return by_file(path, "parquet", content.getvalue())


ALL_ENTRANCES = [*ENTRANCES, by_csv, by_parquet]


def stored(path, key="id"):
    return by_key(Table.open(path).to_arrow(), key)


def column(path, name, key="id"):
    return {found: row[name] for found, row in stored(path, key).items()}


def all_counts(result):
    return counts(result) | ({"filtered": result.filtered} if result.filtered else {})


def everything_in(path):
    """Return the bytes of all a table's files, each followed by what it decodes to."""
    return b"\n".join(
        part for file in path.rglob("*") if file.is_file() for part in _layers(file.read_bytes())
    )


def _layers(content):
    yield content
    readers = [pq.read_table, lambda f: pa.ipc.open_file(f).read_all()]
    for read in [*readers, lambda f: pa.ipc.open_stream(f).read_all()]:
        with suppress(pa.ArrowException, OSError):
            rows = read(pa.BufferReader(content))
            yield json.dumps(rows.to_pylist(), default=str).encode()
            for cell in (c for row in rows.to_pylist() for c in row.values()):
                if isinstance(cell, bytes):
                    yield from _layers(cell)
