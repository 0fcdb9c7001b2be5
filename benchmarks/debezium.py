"""CPU seconds for a million of Debezium's JSON events, beside Arrow's JSON reader alone.

python benchmarks/debezium.py [--events N] [--rounds N]
"""

import argparse
import base64
import json
import os
import random
import statistics
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path

import pyarrow as pa
import pyarrow.json as arrow_json

from headrace import Table
from headrace.cli.main import headrace
from headrace.inputs.formats.input_file import InputFile, ReadSettings
from headrace.inputs.formats.readers import read_chunks
from headrace.inputs.roles import Roles
from headrace.storage.storage import Storage

FIELDS = {
    "id": {"type": "int64"},
    "customer_id": {"type": "int32"},
    "status": {"type": "string"},
    "amount": {
        "type": "bytes",
        "name": "org.apache.kafka.connect.data.Decimal",
        "parameters": {"scale": "2", "connect.decimal.precision": "12"},
    },
    "weight": {"type": "double"},
    "paid": {"type": "boolean"},
    "note": {"type": "string"},
    "due": {"type": "int32", "name": "io.debezium.time.Date"},
    "created_at": {"type": "int64", "name": "io.debezium.time.MicroTimestamp"},
    "updated_at": {"type": "string", "name": "io.debezium.time.ZonedTimestamp"},
}
FORMS = {
    "Without schemas": {},
    "With schemas": {"has_schemas": True},
    "Without schemas, 1 bad line in 10,000": {"bad_every": 10_000},
}


def events(count, keys=None, stored=0):
    """Yield inserts, updates with the old row, and deletes. The first keys may be `stored`."""
    pick, live = random.Random(0), {}
    for number in range(count):
        key = pick.randrange(keys or count // 2)
        before, micros = live.pop(key, None), 1_790_000_000_000_000 + number * 1013
        after = {
            "id": key,
            "customer_id": pick.randrange(100_000),
            "status": pick.choice(["open", "paid", "shipped"]),
            "amount": base64.b64encode(pick.randrange(10**6).to_bytes(3)).decode(),
            "weight": pick.randrange(10**5) / 100,
            "paid": number % 3 == 0,
            "note": pick.choice([None, f"Leave it at door {number}"]),
            "due": 20_000 + number % 400,
            "created_at": micros,
            "updated_at": f"2026-09-21T14:{number % 60:02}:20.{number % 10**6:06}Z",
        }
        before = after | {"status": "open"} if before is None and key < stored else before
        operation = "c" if before is None else pick.choices("ud", [9, 1])[0]
        if operation != "d":
            live[key] = after
        lsn = 24_000_000 + 200 * number
        source = {"version": "3.7.1.Final", "connector": "postgresql", "name": "shop"}
        source |= {"ts_ms": micros // 1000, "snapshot": "false", "db": "shop"}
        source |= {"sequence": f'["{lsn - 200}","{lsn}"]', "ts_us": micros, "ts_ns": micros * 1000}
        source |= {"schema": "public", "table": "orders", "txId": number, "lsn": lsn, "xmin": None}
        event = {"before": before, "after": live.get(key), "source": source, "transaction": None}
        yield event | {
            "op": operation,
            "ts_ms": micros // 1000,
            "ts_us": micros,
            "ts_ns": micros * 1000,
        }


def schema_of(event):
    def struct(fields):
        members = [each | {"optional": True, "field": name} for name, each in fields.items()]
        return {"type": "struct", "fields": members}

    def plain(record):
        return {n: {"type": "string" if isinstance(v, str) else "int64"} for n, v in record.items()}

    images = {"before": struct(FIELDS), "after": struct(FIELDS)}
    return struct(plain(event) | images | {"source": struct(plain(event["source"]))})


def write_events(path, count, has_schemas=False, bad_every=0):
    """Write the events, and beside them the same without the lines that Arrow cannot read."""
    compact, prefix, live = json.JSONEncoder(separators=(",", ":")).encode, "", set()
    with open(path, "w") as file, open(path.with_suffix(".plain"), "w") as plain:
        for number, event in enumerate(events(count), 1):
            if has_schemas:
                prefix = prefix or f'{{"schema":{compact(schema_of(event))},"payload":'
            line = f"{prefix}{compact(event)}{'}' * has_schemas}\n"
            plain.write(line)
            file.write(line + "null\n" * (event["op"] == "d"))
            if bad_every and number % bad_every == 0:
                file.write(line[:200] + "}\n")
            live.add(event["after"]["id"]) if event["after"] else live.remove(event["before"]["id"])
    return len(live)


def read_with_arrow(path, _):
    """It is given the types, and makes nothing of the values."""
    with open(plain := path.with_suffix(".plain"), "rb") as file:
        head = b"".join(file.readlines(4 << 20))
    sample = arrow_json.read_json(pa.BufferReader(head), arrow_json.ReadOptions(block_size=8 << 20))
    options = arrow_json.ParseOptions(sample.schema)
    for _ in arrow_json.open_json(plain, arrow_json.ReadOptions(use_threads=False), options):
        pass


def decode(path, _):
    settings = ReadSettings(format="debezium", roles=Roles(key=["id"], sequence=["source.lsn"]))
    size = path.stat().st_size
    file = InputFile(
        storage=Storage(path.parent), path=path.name, size=size, origin="", settings=settings
    )
    for _ in read_chunks(file):
        pass


def load(path, table):
    flags = ["--format", "debezium", "--key", "id", "--sequence", "source.lsn"]
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        headrace.main(["upsert", str(table), str(path), *flags], standalone_mode=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=300_000)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    print("| Events | Bytes each | `pyarrow.json` | Decoding | With the write |")
    print("|---|---|---|---|---|")
    for name, form in FORMS.items():
        with tempfile.TemporaryDirectory() as folder:
            os.environ["HEADRACE_CACHE_DIR"] = f"{folder}/cache"
            rows = write_events(path := Path(folder, "events.jsonl"), given.events, **form)
            costs = {read_with_arrow: [], decode: [], load: []}
            for number in range(given.rounds):
                for work, found in costs.items():
                    started = time.process_time()
                    work(path, table := Path(folder, f"table-{number}"))
                    found.append((time.process_time() - started) * 1e6 / given.events)
                assert len(Table.open(table).to_arrow()) == rows
            figures = " | ".join(f"{statistics.median(found):.1f}" for found in costs.values())
            print(f"| {name} | {path.stat().st_size / given.events:,.0f} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
