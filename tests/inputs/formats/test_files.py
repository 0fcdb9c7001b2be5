import csv
import io
import json
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.errors import UnreadableFile
from headrace.options import Options
from support.files import drop
from support.inputs import chunks_of, records_of, rejects_of

cells = st.text('xy,"\n é\\', max_size=4)


@given(
    rows=st.lists(st.tuples(cells, cells), max_size=12),
    chunk_bytes=st.integers(30, 90),
    line_end=st.sampled_from(["\n", "\r\n"]),
)
def test_csv_reads_the_same_in_any_chunks_and_from_any_offset(
    tmp_path, rows, chunk_bytes, line_end
):
    text = io.StringIO()
    csv.writer(text, lineterminator=line_end).writerows([("a", "b"), *rows])
    file = drop(tmp_path, "f.csv", text.getvalue())
    expected = [{"a": a or None, "b": b or None} for a, b in rows if a or b]
    options = Options(quote='"')

    chunks = chunks_of(file, chunk_bytes=chunk_bytes, options=options)

    assert (records_of(chunks), rejects_of(chunks)) == (expected, [])
    for done, chunk in enumerate(chunks[:-1], 1):
        assert records_of(chunks[:done] + chunks_of(file, chunk.next, options=options)) == expected


@pytest.mark.parametrize("chunk_bytes", [40, 1000])
def test_broken_csv_lines_are_rejected_with_their_line_and_take_no_neighbour(tmp_path, chunk_bytes):
    lines = [
        "a,b",
        '1,"two',
        'lines"',
        "",
        "2",
        '3,5" disk',
        '4,"open',
        '5,"x"',
        "6,y,z",
        '7,"open',
        "8,",
    ]
    chunks = chunks_of(drop(tmp_path, "f.csv", "\n".join(lines)), chunk_bytes=chunk_bytes)

    assert records_of(chunks) == [
        {"a": "1", "b": "two\nlines"},
        {"a": "3", "b": '5" disk'},
        {"a": "5", "b": "x"},
        {"a": "8", "b": None},
    ]
    assert rejects_of(chunks) == [(5, "2"), (7, '4,"open'), (9, "6,y,z"), (10, '7,"open')]
    found = [line for c in chunks for line, _ in c.batch.locate(np.arange(len(c.batch.rows)))]
    assert found == [2, 6, 8, 11]


@pytest.mark.parametrize(
    "content",
    ["\ufeffa,b\r\n1,x\r\n", "a;b\n1;x", "a\tb\n1\tx\n", "a,b\r1,x\r", '\n"a", b \n1,x\n\n'],
)
def test_common_spellings_of_csv_give_the_same_rows(tmp_path, content):
    assert records_of(chunks_of(drop(tmp_path, "f.csv", content))) == [{"a": "1", "b": "x"}]


@pytest.mark.parametrize("chunk_bytes", [20, 1000])
def test_broken_json_lines_are_rejected_with_their_line(tmp_path, chunk_bytes):
    lines = ['{"a": 1}', '{"a": ', "", "[2]", '{"a": "\\ud800"}', '{"a": 3} {"a": 4}', '{"a": 5}']
    chunks = chunks_of(drop(tmp_path, "f.jsonl", "\n".join(lines)), chunk_bytes=chunk_bytes)

    assert records_of(chunks) == [{"a": 1}, {"a": 5}]
    assert [line for line, _ in rejects_of(chunks)] == [2, 4, 5, 6]


@pytest.mark.parametrize(
    "values",
    [
        ["2026-03-01T10:00:00+02:00"],
        [{"at": "2026-03-01"}],
        [2**64 + 1],
        [0.5, 2**53 + 1],
        [1, "x", None],
    ],
)
def test_json_values_arrive_as_they_were_written(tmp_path, values):
    records = [{"a": value} for value in values]

    assert records_of(chunks_of(drop(tmp_path, "f.jsonl", records))) == records


def test_json_numbers_keep_their_digits_for_a_table_with_decimals(tmp_path):
    file = drop(tmp_path, "f.jsonl", '{"a": 900719925474099.37}')

    assert records_of(chunks_of(file, schema=pa.schema({"a": pa.decimal128(20, 2)}))) == [
        {"a": Decimal("900719925474099.37")}
    ]


def test_deep_nesting_is_rejected_and_crashes_nothing(tmp_path):
    deep = '{"b": 1, "a":' * 50_000 + "1" + "}" * 50_000
    chunks = chunks_of(drop(tmp_path, "f.jsonl", f'{{"c": 1}}\n{deep}\n'))

    assert (records_of(chunks), [line for line, _ in rejects_of(chunks)]) == ([{"c": 1}], [2])


def parquet_bytes(table, **options):
    sink = io.BytesIO()
    pq.write_table(table, sink, **options)
    return sink.getvalue()


def test_parquet_resumes_at_any_row(tmp_path):
    table = pa.table({"a": range(25)})
    file = drop(tmp_path, "f.parquet", parquet_bytes(table, row_group_size=10))
    chunks = chunks_of(file, chunk_bytes=50)

    assert len(chunks) > 3
    for done, chunk in enumerate(chunks[:-1], 1):
        assert records_of(chunks[:done] + chunks_of(file, chunk.next)) == table.to_pylist()


@pytest.mark.parametrize(
    "content", ["a\nx\n", json.dumps({"a": "x"}), parquet_bytes(pa.table({"a": ["x"]}))], ids=len
)
def test_a_file_without_a_suffix_is_known_by_its_content(tmp_path, content):
    assert records_of(chunks_of(drop(tmp_path, "part-0", content))) == [{"a": "x"}]


@pytest.mark.parametrize("name", ["f.csv", "f.jsonl"])
def test_an_empty_file_has_no_rows(tmp_path, name):
    assert records_of(chunks_of(drop(tmp_path, name, ""))) == []


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("f.parquet", parquet_bytes(pa.table({"a": [1]}))[:-9], "not a whole Parquet file"),
        ("f.parquet", b"", "not a whole Parquet file"),
        ("f.jsonl", b"a,b\n1,2\n", "no JSON object"),
        ("f.xlsx", b"PK\x03\x04\x00\x00", "cut off or damaged"),
        ("f.png", b"\x89PNG\x00\x00", "not CSV, JSON"),
        ("f.csv", b"a\n" + b"x" * 200 + b"\n", "record of over 100 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_is_named_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(UnreadableFile, match=f"{name} .*{message}"):
        chunks_of(drop(tmp_path, name, content), chunk_bytes=100)


def test_names_and_types_that_appear_late_in_a_large_json_file_are_read(tmp_path):
    early = '{"id": 1, "n": 1, "t": "2026-03-04", "s": {"a": 1}, "u": null}\n' * 50_000
    late = '{"id": 2, "n": 0.5, "t": "soon", "s": {"b": [1]}, "u": "x", "new": true}\n'
    (tmp_path / "a.jsonl").write_text(early + late + early)

    (chunk,) = chunks_of(tmp_path / "a.jsonl")

    assert chunk.batch.rows.slice(49_999, 2).to_pylist() == [
        {"id": 1, "n": 1, "t": "2026-03-04", "s": {"a": 1, "b": None}, "u": None, "new": None},
        {"id": 2, "n": 0.5, "t": "soon", "s": {"a": None, "b": [1]}, "u": "x", "new": True},
    ]
