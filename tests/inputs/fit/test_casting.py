import datetime as dt
import re
import uuid
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.delta.schema import TIMESTAMP, TIMESTAMP_NTZ
from headrace.inputs.batch import Notation
from headrace.inputs.fit.casting import cast_column
from headrace.inputs.fit.inference import infer_type
from headrace.inputs.values.plain_cells import cast_if_plain
from headrace.inputs.values.python_values import column_from_values
from headrace.inputs.values.text_values import parse_text

NO = "does not fit"
NOON = dt.datetime(2026, 3, 1, 12)
NOON_UTC = NOON.replace(tzinfo=dt.UTC)
PRICE = pa.decimal128(5, 2)
POINT = pa.struct({"x": pa.int8()})


def cast(column, target, notation=Notation.TYPED, declared=False):
    column = column if isinstance(column, pa.Array) else column_from_values(column, target)
    values, misfits = cast_column(pa.chunked_array([column]), target, notation, declared=declared)
    assert values.type == target
    return [
        NO if misfits is not None and misfits[n] else v for n, v in enumerate(values.to_pylist())
    ]


@pytest.mark.parametrize(
    ("target", "pairs"),
    [
        (
            pa.int8(),
            [(127, 127), (128, NO), (2.0, 2), (2.5, NO), ("5", 5), (True, NO), (None, None)],
        ),
        (pa.int64(), [(2.0**63, NO), (float("inf"), NO), (2**63, NO), (Decimal("3.0"), 3)]),
        (pa.int64(), [("007", NO), ("0x10", NO), ("7.0", 7), ("9" * 20, NO), (Decimal("3.1"), NO)]),
        (pa.float64(), [(2**53, 2.0**53), (2**53 + 1, NO), (2**63 - 1, NO), ("1e3", 1000.0)]),
        (pa.float64(), [(Decimal("0.1"), 0.1), (Decimal("0.12345678901234567891"), NO)]),
        (pa.float64(), [("9007199254740993", NO), ("1e999", NO), ("x", NO)]),
        (pa.float32(), [(0.5, 0.5), (0.1, pytest.approx(0.1)), (0.123456789012, NO), (1e300, NO)]),
        (PRICE, [(0.1, Decimal("0.1")), (0.125, NO), (1000, NO), ("7.5", Decimal("7.5"))]),
        (PRICE, [(Decimal("1.239"), NO), (Decimal("1.230"), Decimal("1.23")), (float("nan"), NO)]),
        (
            pa.decimal128(38, 18),
            [("695648609271649357983", NO), (6e23, NO), ("1e-18", Decimal("1e-18"))],
        ),
        (pa.decimal128(38, 0), [("262430316689573052792788248561466843225", NO), ("1.00", 1)]),
        (PRICE, [("0.93891925993642468368477226279097849624925", NO), ("1.5" + "0" * 50, 1.5)]),
        (pa.string(), [(1e11, "100000000000"), (10**11, "100000000000"), (1.5, "1.5")]),
        (pa.map_(pa.string(), pa.int8()), [({"a": 1.9}, NO), ({}, []), ({None: 1}, NO)]),
        (
            pa.struct({"x": pa.date32()}),
            [({"x": NOON.date()}, {"x": NOON.date()}), ({"x": NOON}, NO)],
        ),
        (pa.list_(pa.float64()), [([1.5], [1.5]), ([True], NO), ([1, None], [1, None])]),
        (pa.bool_(), [("TRUE", True), ("0", False), ("maybe", NO), (2, NO)]),
        (pa.string(), [(7, "7"), (b"\xff", NO), ([1], NO), ("\ud800", NO), ("NA", "NA")]),
        (pa.string(), [(uuid.UUID(int=1), str(uuid.UUID(int=1)))]),
        (
            pa.date32(),
            [(NOON, NO), (NOON.replace(hour=0), NOON.date()), ("2026-02-30", NO), (5, NO)],
        ),
        (TIMESTAMP, [(NOON, NOON_UTC), ("2026-03-01T13:00:00+01:00", NOON_UTC), (5, NO)]),
        (
            TIMESTAMP,
            [("2026-03-01 12:00:00.000000000Z", NOON_UTC), ("2026-03-01 12:00:00.0000001Z", NO)],
        ),
        (TIMESTAMP_NTZ, [(NOON_UTC, NO), ("2026-03-01T12:00:00Z", NO), ("2026-03-01 12:00", NOON)]),
        (pa.list_(pa.int8()), [([1], [1]), ([1, 300], NO), (None, None), ([], []), ("x", NO)]),
        (POINT, [({"x": 1}, {"x": 1}), ({"x": 300}, NO), ({"x": "a"}, NO), (None, None)]),
        (pa.map_(pa.string(), pa.int8()), [({"a": 1}, [("a", 1)]), ({"a": 300}, NO)]),
    ],
    ids=lambda value: str(value) if isinstance(value, pa.DataType) else "",
)
def test_each_value_is_cast_without_loss_or_not_at_all(target, pairs):
    given, expected = map(list, zip(*pairs, strict=True))

    assert cast(given, target) == expected
    assert [cast([value], target)[0] for value in given] == expected


def test_arrow_values_are_cast_without_loss_or_not_at_all():
    assert cast(pa.array([1000, 1001], pa.timestamp("ns")), TIMESTAMP_NTZ)[1] == NO
    assert cast(pa.array([2**62], pa.timestamp("s")), TIMESTAMP_NTZ) == [NO]
    assert cast(pa.array([2**64 - 1, 1], pa.uint64()), pa.int64()) == [NO, 1]
    maps = pa.array([[("z", 0)], [("a", 300)], None, [("b", 1)]], pa.map_(pa.string(), pa.int64()))
    assert cast(maps[1:], pa.map_(pa.string(), pa.int8())) == [NO, None, [("b", 1)]]


def test_csv_spells_null_only_in_columns_that_are_not_text():
    cells = ["NA", "NULL", "", " 7 "]

    assert cast(cells, pa.int64(), Notation.CSV) == [None, None, None, 7]
    assert cast(cells, pa.string(), Notation.CSV) == cells


def test_a_declared_number_may_have_leading_zeros():
    assert cast(["007", "+1", "-02"], pa.int64(), declared=True) == [7, 1, -2]
    assert cast(["007.50", "-00.5"], PRICE, declared=True) == [Decimal("7.5"), Decimal("-0.5")]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "-2", "NA", None], pa.int64()),
        (["007", "7"], pa.string()),
        (["+491701234567"], pa.string()),
        (["9" * 25], pa.decimal128(38, 0)),
        (["9" * 50], pa.string()),
        (["1", "2.5", "1e-3", "0.30000000000000004"], pa.float64()),
        (["0.5", "9007199254740993"], pa.string()),
        (["0.1234567890123456789"], pa.string()),
        (["true", "False"], pa.bool_()),
        (["2026-03-01"], pa.date32()),
        (["2026-13-01"], pa.string()),
        (["2026-03-01 10:00:00", "2026-03-02"], TIMESTAMP_NTZ),
        (["2026-03-01T10:00:00Z"], TIMESTAMP),
        (["1"] * 200 + ["x"], pa.string()),
        ([None], pa.null()),
    ],
)
def test_a_csv_column_gets_a_type_that_loses_nothing(cells, expected):
    assert infer_type("c", pa.array(cells, pa.string()), Notation.CSV, is_key=False) == expected


def test_keys_that_look_like_fractions_stay_text():
    assert infer_type("c", pa.array(["1.0", "2"]), Notation.CSV, is_key=True) == pa.int64()
    assert infer_type("c", pa.array(["1.1", "1.10"]), Notation.CSV, is_key=True) == pa.string()


@given(
    cells=st.lists(st.none() | st.text("0019-+.ex ", max_size=4), min_size=1, max_size=3),
    target=st.sampled_from([pa.int8(), pa.int64(), pa.float64()]),
)
@settings(max_examples=1500)
def test_the_quick_cast_never_reads_a_cell_otherwise_than_the_careful_one(cells, target):
    text = pa.array(["0", *cells], pa.string())[1:]

    quick = cast_if_plain(pa.chunked_array([text]), target)

    if quick is not None:
        assert quick.to_pylist() == parse_text(text, target, declared=False).to_pylist()
    if all(cell is None or re.fullmatch("-?[19]{1,2}|0", cell) for cell in cells):
        assert quick is not None
