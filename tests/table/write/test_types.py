"""How the first rows choose a table's types."""

import datetime as dt
from decimal import Decimal

import polars as pl
import pyarrow as pa
import pytest

from headrace import Table
from support.files import drop
from support.landing import AT_ONCE, Landing
from support.readers import values
from support.tables import counts


def test_a_rejected_row_has_no_say_in_the_types(path):
    table = Table.create(path, key="id", sequence="n")

    table.upsert([{"id": 1, "n": 1}, {"id": "x", "n": None}], on_bad_rows="reject")

    assert table.schema.field("id").type == pa.int64()


def test_one_bad_cell_does_not_make_a_sequence_text(landing, path):
    Table.create(path, key="id", sequence="s", options=AT_ONCE)
    drop(landing, "1.csv", "id,s,v\n1,9,old\n2,oops,x\n")
    drop(landing, "2.csv", "id,s,v\n1,10,new\n")
    worker = Landing(landing, path)

    worker.run()

    assert (values(path), [reject.line for reject in worker.rejects]) == ({1: "new"}, [3])


@pytest.mark.parametrize(
    ("cells", "is_refused"),
    [
        (["9/30/2024"], False),
        (["0/9A", "0/10B"], True),
        (["009", "010"], False),
        (["v1", "v2"], False),
    ],
)
def test_a_sequence_that_would_sort_wrongly_as_text_is_refused(landing, path, cells, is_refused):
    Table.create(path, key="id", sequence="s", options=AT_ONCE)
    drop(landing, "1.csv", "id,s\n" + "".join(f"1,{cell}\n" for cell in cells))
    worker = Landing(landing, path)

    worker.run()

    assert ["--type s=string" in reject.reason for reject in worker.rejects] == [True] * is_refused


def test_struct_fields_take_their_type_from_their_first_value(path):
    table = Table.create(path, key="id")
    table.upsert([{"id": 1, "v": {}}, {"id": 2, "v": None}])
    table.upsert([{"id": 3, "v": {"a": None, "b": 1, "c": {}}}, {"id": 4, "v": None}])
    table.upsert([{"id": 5, "v": {"a": 5}}], idempotency_key="k")

    assert values(path) == {
        1: None,
        2: None,
        3: {"b": 1, "a": None},
        4: None,
        5: {"b": None, "a": 5},
    }


def test_a_struct_that_holds_a_map_still_gains_fields(path):
    kind = pa.struct({"m": pa.map_(pa.string(), pa.int64())})
    table = Table.create(path, key="id", schema=pa.schema({"id": pa.int64(), "v": kind}))

    table.upsert([{"id": 1, "v": {"m": {"a": 1}, "new": 5}}])

    assert table.get({"id": 1})["v"] == {"m": {"a": 1}, "new": 5}


@pytest.mark.parametrize(
    "batch",
    [
        pl.DataFrame({"id": [1, None], "l": [["a"], ["b"]], "s": [{"t": "a"}, {"t": "b"}]}),
        pa.table({"id": [1, None], "d": pa.array([Decimal(1), Decimal(2)], pa.decimal32(3, 0))}),
    ],
    ids=["nested views", "narrow decimals"],
)
def test_a_bad_row_is_reported_whatever_the_layout_of_its_other_columns(path, batch):
    result = Table.create(path, key="id").upsert(batch, on_bad_rows="reject")

    assert counts(result) == {"inserted": 1, "rejected": 1}


def test_json_lines_may_spell_a_name_in_different_cases(landing, path):
    Table.create(path, key="id", options=AT_ONCE)
    drop(landing, "1.jsonl", [{"id": 1, "v": 1}, {"id": 2, "V": 2}, {"id": 3, "v": 3, "V": 4}])
    worker = Landing(landing, path)

    worker.run()

    assert (values(path), [reject.line for reject in worker.rejects]) == ({1: 1, 2: 2}, [3])


def test_a_patch_keeps_every_flat_type_of_rows_that_are_scattered_over_a_large_file(path):
    cells = {
        "^text*$": "é",
        "raw": b"\xff",
        "price": Decimal("1.10"),
        "day": dt.date(1, 1, 1),
        "local": dt.datetime(9999, 12, 31, 23, 59, 59, 999999),
        "zoned": dt.datetime(1, 1, 2, tzinfo=dt.UTC),
        "flag": True,
    }
    table, count = Table.create(path / "[a]=*", key="id"), 200_000
    table.upsert(
        pa.table({"id": range(count)} | {n: pa.repeat(c, count) for n, c in cells.items()})
    )

    table.patch([{"id": key, "v": 1} for key in range(0, count, 9999)])

    assert table.get({"id": 19 * 9999}) == {"id": 19 * 9999, **cells, "v": 1}


def test_a_decimal_of_many_digits_is_not_wrapped_around(path):
    table, price = Table.create(path, key="id"), Decimal("-1234567890123456789012345678901234.5")

    table.upsert([{"id": 1, "price": price}])

    assert table.get({"id": 1})["price"] == price
