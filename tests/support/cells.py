"""A column of each type, with a low and a high value that are hard on readers."""

import datetime as dt
from decimal import Decimal

import pyarrow as pa

CELLS = {
    "tiny": (pa.int8(), -128, 127),
    "small": (pa.int16(), -1, 300),
    "whole": (pa.int32(), 0, 2**31 - 1),
    "long": (pa.int64(), -(2**63), 2**63 - 1),
    "single": (pa.float32(), 0.1, 1e30),
    "double": (pa.float64(), -0.1, 1e-300),
    "flag": (pa.bool_(), False, True),
    "text": (pa.string(), "a" * 40 + "\uffff", "\U0001f600" * 40),
    "raw": (pa.binary(), b"\0", b"\xff"),
    "price": (pa.decimal128(38, 18), Decimal("-0.000000000000000001"), Decimal("9" * 20)),
    "cents": (pa.decimal128(5, 2), Decimal("1.10"), Decimal("999.99")),
    "day": (pa.date32(), dt.date(1500, 3, 1), dt.date(9999, 12, 31)),
    "local": (
        pa.timestamp("us"),
        dt.datetime(1500, 3, 1, 0, 0, 0, 1),
        dt.datetime(2026, 1, 1, 0, 0, 0, 999_999),
    ),
    "zoned": (
        pa.timestamp("us", "UTC"),
        dt.datetime(1969, 12, 31, 23, 59, 59, 999_999, dt.UTC),
        dt.datetime(2026, 1, 1, 0, 0, 0, 1, dt.UTC),
    ),
    "list": (pa.list_(pa.int64()), [], [1, None]),
    "struct": (pa.struct({"a": pa.string()}), {"a": None}, {"a": "x"}),
    "map": (pa.map_(pa.string(), pa.float64()), [], [("a", 1.5)]),
    "odd name, (=)": (pa.int64(), 1, 2),
}
SCHEMA = pa.schema({"id": pa.int64()} | {name: kind for name, (kind, *_) in CELLS.items()})
LOW, HIGH = ({name: cell[side] for name, cell in CELLS.items()} for side in (1, 2))
ODD_TEXTS = [
    "a b",
    "50%25",
    "x/y:z=1",
    "é#?\n",
    "null",
    "__HIVE_DEFAULT_PARTITION__",
    None,
    "." * 300,
]
