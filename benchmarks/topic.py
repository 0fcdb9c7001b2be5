"""`headrace run kafka://`, on a broker and a registry of its own, beside a loop around MERGE.

python benchmarks/topic.py [json] [avro] [merge] [--rows 10000000] [--events 1000000]

It needs Java and Maven. Debezium's events change random rows of a table, and one in six is new.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from confluent_kafka import Consumer, TopicPartition
from deltalake import DeltaTable, write_deltalake

import headrace
import mirror_peers as peers
from debezium import events, schema_of
from mirror import print_parts, print_target

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support.avro import avro_schema, avro_value, encoder
from support.servers.kafka import fetch_programs, running_kafka, running_registry
from support.topics import Topic

PARTITIONS = 8
MERGED_BATCHES = {10_000: 3, 100_000: 3}  # By their size. MERGE leaves no wear, so few will do.


def encoders(form, registry):
    """Return those of a key and of an event."""
    if form == "json":
        return (json.JSONEncoder(separators=(",", ":")).encode,) * 2
    key = {"type": "struct", "fields": [{"field": "id", "type": "int64"}]}
    connect = schema_of(next(events(2)))
    of_key, of_event = (encoder(s, registry.register(s)) for s in map(avro_schema, (key, connect)))
    return of_key, lambda event: of_event(avro_value(connect, event))


def produce(topic, some, encode_key, encode):
    """Send events as Debezium does, and return the number of the rows that they add."""
    producer, live, size = topic.new_producer(**{"linger.ms": 20}), {}, 0
    for number, event in enumerate(some, 1):
        row = event["after"] or event["before"]
        was_there = live.get(row["id"], (event["op"] != "c",))[0]
        live[row["id"]] = was_there, event["op"] != "d"
        producer.produce(topic.name, value := encode(event), key := encode_key({"id": row["id"]}))
        size += len(value)
        if event["op"] == "d":
            producer.produce(topic.name, None, key)
        if number % 20_000 == 0:
            producer.flush()
    producer.flush()
    return sum(now - before for before, now in live.values()), size / number


def stored_rows(sample, count):
    """Yield batches of `count` rows in all, whose other columns repeat those of a sample."""
    for start in range(0, count, 1_000_000):
        keys = np.arange(start, min(start + 1_000_000, count))
        rows = sample.take(keys * 7919 % len(sample))
        for name, values in (("id", keys), ("source.lsn", keys * 0)):
            rows = rows.set_column(rows.schema.get_field_index(name), name, pa.array(values))
        yield rows


def run_headrace(topic, registry, form, folder, arguments):
    coders, flags = encoders(form, registry), ["--format", "debezium", "--once"]
    flags += ["--key", "id", "--sequence", "source.lsn", "--set", f"schema_registry={registry.url}"]
    command = [sys.executable, "-m", "headrace", "run", topic.url, folder / form, *flags]
    produce(topic, events(20_000), *coders)
    peers.run_measured(command, folder)
    table = headrace.Table.open(folder / form)
    sample = table.to_arrow()
    table.truncate()
    for rows in stored_rows(sample, arguments.rows):
        table.upsert(rows)
    table.compact()
    # The workers build their index once, and keep it.
    produce(topic, events(1, arguments.rows, arguments.rows), *coders)
    peers.run_measured(command, folder)
    start = topic.ends()
    some = events(arguments.events, arguments.rows * 6 // 5, arguments.rows)
    added, size = produce(topic, some, *coders)
    cost = peers.run_measured(command, folder)
    found = pa.table(DeltaTable(folder / form).scan(columns=["id"]))["id"]
    assert len(found) == pc.count_distinct(found).as_py() == arguments.rows + added
    return cost, size, start, sample


def run_merge(topic, start, sample, folder, count):
    """Return the events a second of a plain consumer loop, for each size of its batches."""
    for rows in stored_rows(sample, count):
        write_deltalake(folder / "plain", rows.drop_columns("source.lsn"), mode="append")
    schema = sample.drop_columns("source.lsn").schema.append(pa.field("op", pa.string()))
    consumer = Consumer(topic.kafka.client_settings(**{"group.id": "plain"}))
    consumer.assign([TopicPartition(topic.name, *each) for each in enumerate(start)])
    rates, columns = {}, {name: f"s.{name}" for name in schema.names[:-1]}
    for size, batches in MERGED_BATCHES.items():
        started, done = time.perf_counter(), 0
        for _ in range(batches):
            latest = {}
            for message in consumer.consume(size, 30):
                if message.value():
                    event, done = json.loads(message.value()), done + 1
                    row = event["after"] or event["before"]
                    latest[row["id"]] = row | {"op": event["op"]}
            rows = pa.Table.from_pylist(list(latest.values())).select(schema.names).cast(schema)
            merge = DeltaTable(folder / "plain").merge(rows, "t.id = s.id", "s", "t")
            merge = merge.when_matched_delete("s.op = 'd'").when_matched_update(columns)
            merge.when_not_matched_insert(columns, "s.op <> 'd'").execute()
        rates[size] = done / (time.perf_counter() - started)
    consumer.close()
    return rates


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["json", "avro", "merge"])
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--events", type=int, default=1_000_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        programs, scale, rates = fetch_programs(folder / "programs"), 1e6 / arguments.events, {}
        with (
            running_kafka(programs, folder, java_flags=[]) as kafka,
            running_registry(programs, folder) as registry,
        ):
            for form in (part for part in ("json", "avro") if part in arguments.parts):
                topic = Topic(kafka, PARTITIONS)
                cost, size, start, sample = run_headrace(topic, registry, form, folder, arguments)
                rate, cpu = arguments.events / cost.seconds, cost.cpu_seconds * scale
                print(
                    f"\n{form}: {arguments.events:,} events of {size:.0f} bytes into "
                    f"{arguments.rows:,} rows took {cost.seconds:.1f} s, or {rate:,.0f} a second. "
                    "The keys are right. Start-up and compaction are included."
                )
                print_parts("Our CPU by process", cost.cpu_by_part, scale)
                print_parts("Our MB by process, at the peak", cost.peak_by_part, 1e-6)
                print_target("at most 15 s of CPU for a million", f"{cpu:.1f}", cpu <= 15)
                print_target(
                    "under 1 GB", f"{cost.peak_bytes / 1e6:,.0f} MB", cost.peak_bytes < 1e9
                )
                if form == "json" and "merge" in arguments.parts:
                    rates = run_merge(topic, start, sample, folder, arguments.rows)
                for batch, theirs in rates.items():
                    target = f"10 times the {theirs:,.0f} a second of MERGE with {batch:,} at once"
                    print_target(target, f"{rate / theirs:.1f}x", rate >= 10 * theirs)


if __name__ == "__main__":
    main()
