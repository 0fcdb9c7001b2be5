import datetime as dt
import json
from decimal import Decimal

import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace import Table
from headrace.delta.data import encoding, parquet
from headrace.storage.storage import Storage
from support.readers import read_duckdb

LATE = dt.datetime(2026, 3, 1, 23, 59, 59, 999_999, dt.UTC)


def collect(rows):
    return encoding.encode([rows], ()).stats


def test_statistics_give_bounds_and_null_counts():
    rows = pa.table(
        {
            "n": [3, None, -1],
            "at": [LATE, None, None],
            "price": [Decimal("12345678901234567890.12"), None, None],
            "nan": [1.0, float("nan"), None],
            "list": [[1], None, None],
        }
    )

    below, above = 12345678901234500000, 12345678901234600000
    assert json.loads(collect(rows), parse_float=Decimal) == {
        "numRecords": 3,
        "tightBounds": False,
        "minValues": {"n": -1, "at": "2026-03-01T23:59:59.999Z", "price": below},
        "maxValues": {"n": 3, "at": "2026-03-02T00:00:00.000Z", "price": above},
        "nullCount": {"n": 1, "at": 2, "price": 2, "nan": 1},
    }


@given(st.lists(st.text("az\ud7ff\uffff\U0010ffff", min_size=30, max_size=36), min_size=1))
def test_shortened_text_bounds_still_hold(texts):
    stats = json.loads(collect(pa.table({"t": texts})))

    assert stats["minValues"].get("t", "") <= min(texts)
    assert stats["maxValues"].get("t", max(texts)) >= max(texts)
    assert len(stats["maxValues"].get("t", "")) <= 32


@given(st.integers(1 - 10**38, 10**38 - 1), st.integers(0, 38))
def test_decimal_bounds_hold_and_fit_their_type_when_read_as_doubles(digits, scale):
    value = Decimal(f"{digits}e-{scale}")

    stats = json.loads(collect(pa.table({"d": pa.array([value], pa.decimal128(38, scale))})))

    if stats["minValues"]:
        bounds = [Decimal(repr(stats[side]["d"])) for side in ("minValues", "maxValues")]
        least, greatest = pa.array(bounds, pa.decimal128(38, scale)).to_pylist()
        assert least <= value <= greatest
    else:
        assert str(abs(digits)).startswith("9" * 15)


@pytest.mark.parametrize(
    ("column", "literal"),
    [
        (pa.array([LATE]), "TIMESTAMPTZ '2026-03-01 23:59:59.999999+00'"),
        (pa.array([LATE.replace(tzinfo=None)]), "TIMESTAMP '2026-03-01 23:59:59.999999'"),
        (pa.array(["z" * 40]), f"'{'z' * 40}'"),
        (pa.array(["\U0010ffff" * 40]), "repeat(chr(1114111), 40)"),
        (pa.array([0.1], pa.float32()), "0.1::FLOAT"),
        (pa.array([1.0, float("nan")]), "1.0"),
        (pa.array([2**63 - 2]), str(2**63 - 2)),
        (pa.array([True]), "true"),
        (pa.array([dt.date(2026, 3, 1)]), "DATE '2026-03-01'"),
        (pa.array([Decimal("12345678901234567890.12")]), "12345678901234567890.12"),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_statistics_never_hide_a_row_from_a_filter(path, column, literal):
    table = Table.create(path, key="id")
    table.upsert(pa.table({"id": range(len(column)), "v": column}))
    table.upsert([{"id": 9, "v": None}])

    assert read_duckdb(path, f"v = {literal}")["id"].to_pylist() == [0]
    wanted = pl.lit(column[0].as_py(), pl.from_arrow(column).dtype)
    assert pl.scan_delta(str(path)).filter(pl.col("v") == wanted).collect()["id"].to_list() == [0]


@pytest.mark.parametrize("odd", ["é\U0010ffff", None, "z" * 10_000, ""])
def test_bounds_of_several_row_groups_are_those_of_the_rows(path, odd):
    rows = pa.table({"n": range(6), "text": ["m", "b", odd, odd, "x", None]})

    pieces = [rows[:2], rows[2:4], rows[4:]]

    file = parquet.write_data_file(Storage(path), "a.parquet", pieces, {}, 0, key=["text"])

    assert file.stats == collect(rows)
