"""Input past a limit is refused, and input just short of one loads, in little memory."""

import gzip
import json
import os
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from headrace import InvalidInput, Table

MEMORY_BYTES_MAX = 1 << 30
CAPPED = f"""
import resource
resource.setrlimit(resource.RLIMIT_DATA, ({MEMORY_BYTES_MAX}, {MEMORY_BYTES_MAX}))
from headrace.cli.main import main
main()
"""
# Each thread's stack counts against the cap, so their number must not follow the machine's.
FEW_THREADS = dict.fromkeys(["OMP_NUM_THREADS", "POLARS_MAX_THREADS", "MALLOC_ARENA_MAX"], "2")


def upsert_capped(file):
    command = [sys.executable, "-c", CAPPED, "upsert", file.parent / "table", file, "--key", "id"]
    environment = os.environ | FEW_THREADS | {"ARROW_DEFAULT_MEMORY_POOL": "system"}
    return subprocess.run(command, capture_output=True, text=True, env=environment)


def long_row(file):
    with file.open("wb") as sink:
        sink.write(b"id,v\n1," + b"a" * (20 << 20))
        sink.truncate(4 << 30)  # A hole, so it takes no room.


def many_columns(file):
    file.write_text("id," + ",".join(f"c{n}" for n in range(100_000)) + "\n1" + "," * 100_000)


def many_fields(file):
    file.write_text("".join(f'{{"id": {n}, "c{n}": 1}}\n' for n in range(100_000)))


def sparse_fields(file):
    file.write_text("".join(f'{{"id": {n}, "c{n % 1000}": 1}}\n' for n in range(200_000)))


def late_fields(file):
    last = json.dumps({"id": 0} | {f"c{n}": 1 for n in range(1000)})
    file.write_text("".join(f'{{"id": {n}}}\n' for n in range(300_000)) + last)


def sparse_nested_fields(file):
    lines = (f'{{"id": {n}, "s{n % 40}": {{"c{n // 40 % 40}": 1}}}}\n' for n in range(150_000))
    file.write_text("".join(lines))


def sparse_list(file):
    file.write_text(json.dumps({"id": 1, "v": [{f"c{n % 1000}": 1} for n in range(300_000)]}))


def deep_json(file):
    file.write_text('{"id": 1, "v": ' + "[" * 1_000_000 + "]" * 1_000_000 + "}\n")


def deep_parquet(file):
    value = pa.array([1])
    for _ in range(70):
        value = pa.StructArray.from_arrays([value], ["inner"])
    pq.write_table(pa.table({"id": [1], "v": value}), file, store_schema=False)


def gzip_bomb(file):
    file.write_bytes(gzip.compress(b"id\n") + gzip.compress(b"1\n" * (8 << 20)) * 256)


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("a.csv", long_row, "has a record of over"),
        ("a.csv", many_columns, "the limit is 5,000"),
        ("a.jsonl", many_fields, "the limit is 5,000"),
        ("a.jsonl", sparse_fields, "the limit is 100 cells a value"),
        ("a.jsonl", late_fields, "the limit is 100 cells a value"),
        ("a.jsonl", sparse_nested_fields, "the limit is 100 cells a value"),
        ("a.jsonl", sparse_list, "the limit is 100 cells a value"),
        ("a.jsonl", deep_json, "holds no JSON object"),
        ("a.parquet", deep_parquet, "nests deeper than 64 levels"),
        ("a.csv.gz", gzip_bomb, "expands over 250 times"),
    ],
)
def test_a_file_past_a_limit_is_refused_under_a_memory_cap(tmp_path, name, make, message):
    make(tmp_path / name)

    done = upsert_capped(tmp_path / name)

    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1), done.stderr
    assert message in done.stderr


def test_sparse_json_within_the_limit_loads_under_a_memory_cap(tmp_path):
    records = ({"id": n} | {f"c{(n + 30 * k) % 300}": k for k in range(4)} for n in range(50_000))
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))

    done = upsert_capped(tmp_path / "a.jsonl")

    assert "50,000 inserted" in done.stdout, done.stderr


def test_dicts_that_share_too_few_names_are_refused_unless_the_names_are_a_maps(path):
    schema = pa.schema({"id": pa.int64(), "map": pa.map_(pa.string(), pa.int64())})
    table = Table.create(path, key="id", schema=schema)

    with pytest.raises(InvalidInput, match="the limit is 100 cells a value"):
        table.upsert([{"id": n, "struct": {f"c{n % 1000}": 1}} for n in range(21_000)])
    written = table.upsert([{"id": n, "map": {f"c{n % 1000}": 1}} for n in range(11_000)])

    assert written.inserted == 11_000


def test_a_tables_own_columns_do_not_count_as_sparse(path, monkeypatch):
    monkeypatch.setattr("headrace.inputs.values.sparseness.CELLS_FREE", 1000)
    table = Table.create(path, key="id")
    table.upsert([{"id": 0} | {f"c{n}": 0 for n in range(300)}])

    assert table.patch([{"id": n, f"c{n % 300}": n} for n in range(1, 601)]).inserted == 600


def test_a_parquet_dictionary_of_large_values_is_decoded_a_few_rows_at_a_time(tmp_path):
    rows = 1200
    large = pa.DictionaryArray.from_arrays(np.zeros(rows, np.int32), ["a" * (1 << 20)])
    table = pa.table({"id": np.zeros(rows, np.int64), "v": large})
    pq.write_table(
        table, tmp_path / "a.parquet", store_schema=False, dictionary_pagesize_limit=1 << 22
    )

    done = upsert_capped(tmp_path / "a.parquet")

    assert "1 inserted, 1,199 updated" in done.stdout, done.stderr
