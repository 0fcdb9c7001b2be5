"""Values that frames and exports really hold: NaN, periods, fine times, and mixed shapes."""

import datetime as dt
import logging
import os
import random
from decimal import Decimal

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import headrace
from headrace import Table
from support.entrances import ENTRANCES, create
from support.files import drop
from support.landing import load
from support.readers import values
from support.tables import rows

NAN = float("nan")
FINE = pa.array([1_000_001_999, -1], pa.timestamp("ns"))


@pytest.mark.parametrize("enter", ENTRANCES)
@pytest.mark.parametrize("other", ["Leeds", True, {"a": "b"}], ids=str)
def test_nan_among_other_values_is_null(path, enter, other):
    create(path)

    assert not enter(path, rows([1], v=NAN) + rows([2], v=other))
    Table.open(path).patch(rows([3], v=NAN))

    assert values(path) == {1: None, 2: other, 3: None}


def test_a_period_is_its_text_or_refused_and_a_polars_object_is_refused(path):
    table = Table.create(path, key="id")
    frame = pd.DataFrame({"id": [1, 2], "v": pd.PeriodIndex(["2026-03", None], freq="M")})

    table.upsert(frame)

    assert values(path) == {1: "2026-03", 2: None}
    with pytest.raises(headrace.InvalidInput, match="pandas periods"):
        table.upsert(pa.Table.from_pandas(frame))
    with pytest.raises(headrace.InvalidInput):
        table.upsert(frame.to_dict("records"))
    with pytest.raises(headrace.InvalidInput, match="Polars' type Object"):
        table.upsert(pl.DataFrame({"id": [1], "v": pl.Series([object()], dtype=pl.Object)}))


def test_nanoseconds_are_cut_which_is_said_once(path, caplog):
    table = Table.create(path, key="id")

    with caplog.at_level(logging.WARNING):
        results = [table.upsert(pa.table({"id": [1, 2], "v": FINE})) for _ in range(2)]

    epoch = dt.datetime(1970, 1, 1)
    assert values(path) == {1: epoch + dt.timedelta(0, 1, 1), 2: epoch - dt.timedelta(0, 0, 1)}
    assert caplog.messages == list(results[1].notices)
    assert "'v' has times with more than six decimal places" in caplog.text


def test_nanoseconds_are_cut_in_the_hour_that_a_zone_has_twice(path):
    utc = pa.array(["2026-10-25T00:30:00.000000001Z"]).cast(pa.timestamp("ns", "Europe/Oslo"))

    Table.create(path, key="id").upsert(pa.table({"id": [1], "v": utc}))

    assert values(path) == {1: dt.datetime(2026, 10, 25, 0, 30, tzinfo=dt.UTC)}


@pytest.mark.parametrize("enter", ENTRANCES)
def test_a_worded_time_fits_a_column_of_times_but_an_ambiguous_one_does_not(path, enter):
    create(path, schema=pa.schema({"id": pa.int64(), "v": pa.timestamp("us", "UTC")}))

    assert len(enter(path, rows([1], v="25 Mar 2026 10:00 UTC") + rows([2], v="03/04/2026"))) == 1

    assert values(path) == {1: dt.datetime(2026, 3, 25, 10, tzinfo=dt.UTC)}


def test_nanoseconds_in_a_key_are_rejected(path):
    result = Table.create(path, key="id").upsert(pa.table({"id": FINE}), on_bad_rows="reject")

    assert (result.rejected, result.notices) == (2, ())


@pytest.mark.parametrize("command", ["upsert", "run"])
def test_a_command_says_once_that_it_has_cut_times(cli, landing, path, command):
    files = [drop(landing, f"{n}.csv", f"id,v\n{n},2026-03-01 10:00:00.1234567\n") for n in (1, 2)]
    once = [landing, path, "--once", "--set=max_files_per_batch=1", "--set=settle_time=0"]

    done = cli(command, *([path, *files] if command == "upsert" else once), "--key", "id")

    assert done.stderr.count("cut to microseconds") == 1


def test_a_fraction_that_is_too_long_for_a_double_is_rounded_alike_from_every_source(landing, path):
    table, long = create(path), "1234567890123456.78"
    table.upsert(rows([0], v=0.5))

    result = table.upsert(rows([1], v=Decimal(long)))
    for name, content in {"a.csv": f"id,v\n2,{long}\n", "b.json": f'{{"id":3,"v":{long}}}'}.items():
        worker = load(landing, path, {name: content})

    assert values(path) == {0: 0.5} | dict.fromkeys([1, 2, 3], float(long))
    assert worker.totals[f"notice:{result.notices[0]}"] == 2
    assert table.upsert(rows([4], v=Decimal("0.1"))).notices == ()


def test_a_number_with_an_exponent_is_no_key(landing, path):
    load(landing, path, {"1.csv": "id,v\n1,1\n"})

    worker = load(landing, path, {"2.csv": "id,v\n1.23457E+11,1\n2,8.0E7\n"})

    assert (values(path), len(worker.rejects)) == ({1: 1, 2: 80_000_000}, 1)


def test_keys_that_a_spreadsheet_has_shortened_are_rejected_in_a_first_file_too(landing, path):
    worker = load(landing, path, {"1.csv": "id,v\n1,a\n1.23457E+15,b\n1.23457E+15,c\n"})

    assert (values(path), len(worker.rejects)) == ({1: "a"}, 2)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [(["+50.00", "7"], [50, 7]), (["+5", "-3"], [5, -3]), (["+4917012", "+4420794"], None)],
)
def test_a_plus_is_a_sign_in_a_new_column_unless_it_may_begin_a_telephone_number(
    landing, path, cells, expected
):
    load(landing, path, {"1.csv": f"id,v\n0,{cells[0]}\n1,{cells[1]}\n"})

    assert values(path) == dict(enumerate(expected or cells))


@pytest.mark.parametrize("enter", ENTRANCES)
def test_a_record_with_both_spellings_of_a_field_is_rejected_alone(path, enter):
    create(path)
    cells = [{"name": "a"}, {"Name": "b"}, {"name": "c", "NAME": "d"}]

    assert len(enter(path, [{"id": key, "v": cell} for key, cell in enumerate(cells)])) == 1

    assert values(path) == {0: {"name": "a"}, 1: {"name": "b"}}


def any_value(chance, depth):
    plain = [None, 1, -7, 0.5, 2**40, 10**25, "text", "12", True, NAN]
    if depth == 0 or chance.random() < 0.35:
        return chance.choice(plain)
    members = [any_value(chance, depth - 1) for _ in range(chance.randrange(3))]
    if chance.random() < 0.5:
        return members
    return dict(zip(chance.sample(["a", "b", "A"], len(members)), members, strict=True))


def meaning(value):
    """Reduce a value to what must survive. Text columns take other plain values as their text."""
    if isinstance(value, dict):
        fields = {n.lower(): m for n, cell in value.items() if (m := meaning(cell)) is not None}
        return fields or None
    if isinstance(value, list):
        return list(map(meaning, value))
    if value is None or value != value:
        return None
    return text if (text := str(value).lower()) in ("text", "true") else Decimal(value)


@pytest.mark.parametrize("enter", ENTRANCES)
@pytest.mark.parametrize("seed", range(int(os.environ.get("SHAPE_ROUNDS", 8))))
def test_every_record_of_mixed_shapes_is_applied_whole_or_rejected(path, enter, seed):
    table, chance, given, rejected = create(path), random.Random(seed), {}, 0
    for _ in range(5):
        keys = range(len(given), len(given) + chance.choice([1, 2, 8]))
        given |= {
            key: {"id": key, "v": any_value(chance, 3), "w": {"x": any_value(chance, 2)}}
            for key in keys
        }

        rejects = enter(path, [given[key] for key in keys])

        assert all(reject.line is not None for reject in rejects), rejects
        rejected += len(rejects)
    stored = table.to_arrow().to_pylist()
    assert len(stored) + rejected == len(given)
    assert [meaning(row) for row in stored] == [meaning(given[row["id"]]) for row in stored]
