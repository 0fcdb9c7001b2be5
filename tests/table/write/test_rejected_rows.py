"""A rejected record changes nothing, the schema included."""

import random
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pytest
from deltalake import write_deltalake

import headrace
from headrace import Table
from headrace.table.admin.replay import replay_rejects
from headrace.table.standalone import StandaloneWriter
from headrace.table.write.retyping import retype
from support.entrances import ENTRANCES, by_file, by_library, by_push, create
from support.readers import by_key, values
from support.tables import open_view

SEEDS = 8
STORED = [{"id": 0, "at": 0, "n": 1, "flag": True, "s": {"a": 1}, "untyped": None}]
VALUES = [1, 2.5, "text", "2026-03-04", True, {"x": 1}, {"x": 0.5, "y": "b"}, [1], [{"z": 1}]]


def content(path):
    table = Table.open(path)
    return table.schema, by_key(table.to_arrow())


def unordered(kind):
    return (
        {field.name: unordered(field.type) for field in kind} if pa.types.is_struct(kind) else kind
    )


def seeded_records(seed, *, is_first):
    """Return good records, and the same with bad ones among them."""
    chance = random.Random(seed)
    cells = {name: chance.choice(VALUES) for name in ("new", "other", "untyped")}
    cells |= {"n": chance.choice([2, 2, 2.5]), "s": {"a": 2, "b": chance.choice(VALUES)}}

    def some(cells):
        return dict(chance.sample(sorted(cells.items()), chance.randrange(len(cells) + 1)))

    good = [{"id": key, "at": 1, **some(cells)} for key in range(chance.randint(1, 5))]
    mixed = list(good)
    for key in range(chance.randint(1, 3)):
        wild = {name: chance.choice(VALUES) for name in ("new", "other", "untyped", "extra")}
        wild |= {"n": 0.5, "s": {name: chance.choice(VALUES) for name in "bc"}, "nothing": None}
        faults = [{"id": None, "at": 2.5}, {"id": None, "at": "late"}, {"id": "x", "at": None}]
        faults += [{"a\0b": 1}] + ([] if is_first else [{"flag": "maybe"}, {"id": 0.5}])
        bad = some(wild) | {"id": 10 + key, "at": 1} | chance.choice(faults)
        mixed.insert(chance.randint(0, len(mixed)), bad)
    return good, mixed


@pytest.mark.parametrize("write", ENTRANCES)
@pytest.mark.parametrize("is_first", [True, False], ids=["first batch", "later batch"])
def test_a_batch_with_bad_rows_leaves_the_table_as_it_would_without_them(tmp_path, write, is_first):
    for seed in range(SEEDS):
        good, mixed = seeded_records(seed, is_first=is_first)
        found = []
        for records in (good, mixed):
            path = tmp_path / f"{seed}-{len(records)}"
            table = create(path, sequence="at", shards=1 + seed % 3)
            if not is_first:
                table.upsert(STORED)
            assert len(write(path, records)) == len(records) - len(good), mixed
            schema, rows = content(path)
            # A push does not say in which order each of its records gives its names.
            found.append((unordered(pa.struct(schema)) if write is by_push else schema, rows))

        assert found[1] == found[0], mixed


@pytest.mark.parametrize("write", [by_library, by_push])
def test_a_rejected_row_has_no_say_in_the_scale_of_a_decimal(path, write):
    create(path)

    write(path, [{"id": 1, "v": Decimal("1.5")}, {"id": None, "v": Decimal("1e-20")}])

    assert content(path)[0].field("v").type == pa.decimal128(38, 9)


def test_a_rejected_row_of_a_frame_or_a_csv_file_neither_widens_nor_types_a_column(path):
    create(path).upsert([{"id": 1, "n": 1}])

    by_library(path, pd.DataFrame({"id": [2, None], "n": [2, 2.5], "a": [1, "x"]}))
    by_file(path, "csv", "id,n,b,c\n3,3,3,\n,3.5,x,x\n")

    assert content(path)[0].types == [pa.int64()] * 4 + [pa.null()]


def test_a_row_that_breaks_a_constraint_widens_nothing(path):
    schema = pa.schema([("id", pa.int64()), ("n", pa.int64()), pa.field("v", pa.string(), False)])
    write_deltalake(path, pa.table({"id": [1], "n": [1], "v": ["a"]}, schema))
    table = Table.adopt(path, key="id")

    by_library(path, [{"id": 2, "n": 2, "v": "b"}, {"id": 3, "n": 0.5, "v": None, "new": 1}])

    assert (table.schema.types, values(path)) == (schema.types, {1: "a", 2: "b"})


def test_a_rejected_row_does_not_keep_a_column_from_widening(path):
    create(path).upsert([{"id": 1, "v": 1}])

    by_library(path, [{"id": 2, "v": 2.5}, {"id": None, "v": 2**53 + 1}])

    assert values(path) == {1: 1, 2: 2.5}


@pytest.mark.parametrize("large", ["a", "b"])
def test_a_row_that_needs_two_columns_widened_widens_neither_if_one_cannot_be(path, large):
    table = create(path)
    table.upsert([{"id": 1, "a": 1, "b": 1} | {large: 2**53 + 1}])

    with pytest.raises(headrace.BadRows, match=f"--type {large}=double"):
        table.upsert([{"id": 2, "a": 0.5, "b": 0.5}])

    assert (table.version, table.schema.types) == (0, [pa.int64()] * 3)


def test_a_file_that_is_mostly_bad_changes_no_column(path):
    table = create(path)
    table.upsert([{"id": 1, "a": 1, "b": 2**53 + 1}])

    (reject,) = by_file(path, "csv", "id,a,b,new\n2,0.5,1,x\n" + "3,1,0.5,x\n" * 200)

    assert "is not loaded" in reject.reason
    assert table.schema.types == [pa.int64()] * 3


@pytest.mark.parametrize("write", ENTRANCES)
def test_a_replay_brings_only_the_columns_of_the_rows_that_it_writes(path, write):
    create(path).upsert([{"id": 1, "n": 1, "flag": True}])
    write(path, [{"id": 2, "flag": "maybe", "own": 1}, {"id": None, "n": 0.5, "extra": 1}])
    write(path, [{"id": 3, "flag": "maybe", "own": "text"}])
    retype(open_view(path), "flag", pa.string())

    totals, reasons = replay_rejects(StandaloneWriter(open_view(path)))

    assert (totals["inserted"], sorted(reasons)) == (1, [1, 2])
    assert content(path)[0] == pa.schema(
        {"id": pa.int64(), "n": pa.int64(), "flag": pa.string(), "own": pa.int64()}
    )
