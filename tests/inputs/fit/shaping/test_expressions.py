"""What an expression sees, what it may do, and what becomes of a row on which it fails."""

import datetime as dt
from decimal import Decimal

import pyarrow as pa
import pytest

from headrace import BadRows, InvalidUsage, MissingColumn, Table
from headrace.inputs.fit.shaping.programs import Program
from support.entrances import by_file, by_json_lines, create
from support.shaping import ALL_ENTRANCES, by_csv, column, stored

LATE = "2026-03-01T23:30:00Z"
MARCH_1 = dt.date(2026, 3, 1)
CASES = [
    ("a + 1", [10, None, -3], [11, None, -2]),
    ("a > 9", [10, 9], [True, False]),
    ("a > '9'", [10, 9], [True, False]),
    ("a * 2", [1.25, 3.0], [2.5, 6.0]),
    ("a * 1.19", [100, 3], [Decimal("119"), Decimal("3.57")]),
    ("COALESCE(a, 0)", [None, 4], [0, 4]),
    ("COALESCE(a, 'none')", [None, "1.10", "x"], ["none", "1.10", "x"]),
    ("a", ["1.10", "x"], ["1.10", "x"]),
    ("a || '!'", ["1.10", "007", "TRUE", None], ["1.10!", "007!", "TRUE!", None]),
    ("SUBSTR(a, 1, 2)", ["01234", "12345"], ["01", "12"]),
    ("a = '01234'", ["01234", "1234"], [True, False]),
    ("a IN ('01234', '12345')", ["01234", "12345", "1234"], [True, True, False]),
    ("LOWER(A)", ["Ab", None], ["ab", None]),
    ("a LIKE '1%'", [12, 21], [True, False]),
    ("CAST(a AS DATE)", [LATE, None], [MARCH_1, None]),
    ("CAST(a AS DATE)", ["2026-03-01", "2026-03-02 00:30+01:00"], [MARCH_1, MARCH_1]),
    ("DATE(a, '%d.%m.%Y')", ["01.03.2026"], [MARCH_1]),
    ("CAST(a AT TIME ZONE 'Europe/Berlin' AS DATE)", [LATE], [dt.date(2026, 3, 2)]),
    ("CAST(DATE_TRUNC('year', a) AS DATE)", [LATE, None], [dt.date(2026, 1, 1), None]),
    ("EXTRACT(year FROM a)", [LATE, None], [2026, None]),
    ("STRFTIME(a, '%Y-%m')", [LATE], ["2026-03"]),
    ("a >= '2026-03-01'", [LATE, "2026-02-01T00:00:00Z"], [True, False]),
    ("a > TIMESTAMP '2026-03-01 23:00:00'", [LATE], [True]),
    ("CASE WHEN a = 0 THEN -1 ELSE 6 / a END", [0, 4], [-1, 1.5]),
    ("a <> 0 AND 6 / a > 1", [0, 4], [False, True]),
    ("6 % NULLIF(a, 0)", [0, 4], [None, 2]),
    ("TRY_CAST(a AS BIGINT)", ["x", "4"], [None, 4]),
    ("SPLIT_PART(a, '@', 2)", ["a@b.c", None], ["b.c", None]),
    ("(a & 2) > 0", [3, 4], [True, False]),
    ("NOT a", [True, False, None], [False, True, None]),
    ("'fixed'", [1], ["fixed"]),
    ("a || '|'", ["2026-03-01 10:00:00"], ["2026-03-01 10:00:00|"]),
    ("a || '|'", ["2026-03-01T10:00:00.000+01:00"], ["2026-03-01T10:00:00.000+01:00|"]),
    ("CONCAT(a * 100, '')", [10, 1.5], ["1000", "150"]),
    ("CAST(a * 1.5 AS VARCHAR)", [10, 0.5], ["15", "0.75"]),
    ("CONCAT(a * -1, '')", [0, 1.5, 10**15], ["0", "-1.5", "-1" + "0" * 15]),
    ("RIGHT(a, 4)", ["25.03.2026"], ["2026"]),
    ("LENGTH(a)", ["10.00", "1e3"], [5, 3]),
    ("a = 'TRUE'", ["TRUE"], [True]),
    ("a <> '01234'", ["1234"], [True]),
    ("a IS DISTINCT FROM 'x'", ["10", "x", None], [True, False, True]),
    ("a IN ('2026-03-01 23:30:00')", ["2026-03-01 23:30:00", LATE[:10]], [True, False]),
    ("a IN ('2026-03-01')", ["2026-03-01", "2026-03-02"], [True, False]),
    ("a < 5 * 1024 * 1024 * 1024", [2_000_000_000, 2**33], [True, False]),
    ("a / 1000000000.0", [7], [7e-9]),
    ("DATE(a, '%y/%m/%d')", ["26/03/01"], [MARCH_1]),
    ("DATE(a, '%Y%m%d')", [20260301], [MARCH_1]),
    ("CAST(TO_TIMESTAMP(a) AS DATE)", [1772400000, None], [MARCH_1, None]),
    ("EXTRACT(hour FROM CAST(a AS DATE) + INTERVAL '2 hours')", [LATE], [2]),
]


@pytest.mark.parametrize("drop", [None, "a"], ids=["stored", "dropped"])
@pytest.mark.parametrize(("sql", "cells", "expected"), CASES)
def test_an_expression_gives_the_same_from_every_entrance(tmp_path, drop, sql, cells, expected):
    for enter in ALL_ENTRANCES:
        create(path := tmp_path / enter.__name__, derive={"v": sql}, drop=drop)

        for _ in ("before the table has types", "after"):
            assert not enter(path, [{"id": n, "a": a} for n, a in enumerate(cells)]), enter
            assert column(path, "v") == dict(enumerate(expected)), enter


@pytest.mark.parametrize(
    ("sql", "good", "bad", "why"),
    [
        ("CAST(a AS BIGINT)", "4", "x", "cannot be converted"),
        ("CAST(a AS SMALLINT)", 4, 70_000, "cannot be converted"),
        ("CAST(a AS DATE)", "2026-03-01", "2026-02-30", "cannot be converted"),
        ("DATE(a, '%d.%m.%Y')", "01.03.2026", "soon", "cannot be converted"),
        ("a * 4", 4, 2**62, "too large"),
        ("a + a", 4, 2**62, "too large"),
        ("ABS(a)", 4, -(2**63), "too large"),
        ("a * 1.5 * a * a", 4, 2**62, "too large"),
        ("1 / a", 4, 0, "divides by zero"),
        ("1.5 / a", 4, 0, "divides by zero"),
        ("7 % a", 4, 0, "divides by zero"),
        ("a > 5", 4, "x", "'a' is string"),
        ("CASE WHEN a = 0 THEN 1 / 0 ELSE 1 END", 4, 0, "divides by zero"),
        ("TO_TIMESTAMP(a)", 1772400000, 1772400000000, "out of its range"),
        ("CAST(a AS DATE)", "2026-03-01", 20260301, "a number is no time"),
        ("a + a", "4", "x", "'a' is string"),
    ],
)
def test_an_expression_that_fails_rejects_only_that_row(path, sql, good, bad, why):
    table = create(path, derive={"v": sql})
    records = [{"id": 1, "a": good}, {"id": 2, "a": bad}, {"id": 3, "a": good}]

    with pytest.raises(BadRows, match="Row 2: The expression for 'v' fails"):
        table.upsert(records)
    (reject,) = table.upsert(records, on_bad_rows="reject").rejects

    assert (reject.line, why in reject.reason, set(stored(path))) == (2, True, {1, 3})


def test_cells_are_compared_alike_once_their_columns_are_text(path):
    create(path, where="a > b")

    for _ in ("before the table has types", "after"):
        by_file(path, "csv", "id,a,b\n1,y,x\n2,10,9\n3,9,10\n")

        assert set(stored(path)) == {1, 2}


def test_text_columns_are_equal_only_if_they_are_spelled_alike(path):
    create(path, where="a <> b", derive={"most": "GREATEST(a, b)"})
    by_file(path, "csv", "id,a,b\n1,x,y\n")

    by_file(path, "csv", "id,a,b\n2,1.1,1.10\n3,7,7\n4,2026-03-01,5\n")

    assert set(stored(path)) == {1, 2, 4}
    assert column(path, "most")[4] == "5"


def test_a_new_copy_of_a_text_column_is_text(path):
    table = create(path)
    by_file(path, "csv", "id,a\n1,x\n")
    table.alter(derive={"v": "a"})

    by_file(path, "csv", "id,a\n2,1.10\n")

    assert column(path, "v") == {1: None, 2: "1.10"}


def test_narrow_integers_do_not_wrap(path):
    rows = pa.table({"id": [1], "a": pa.array([2**31 - 1], pa.int32())})

    create(path, derive={"v": "a + 1", "w": "CAST(a AS INT) * 2", "p": "POW(a, 3)"}).upsert(rows)

    row = stored(path)[1]
    assert (row["v"], row["w"], row["p"]) == (2**31, 2**32 - 2, pytest.approx(2.0**93))


def test_very_many_failing_rows_are_found_in_a_few_runs(path, monkeypatch):
    runs, run = [], Program.run
    monkeypatch.setattr(Program, "run", lambda *given: runs.append(1) or run(*given))
    cells = [f"x{n}" if n % 2 else str(n) for n in range(4000)]
    table = create(path, derive={"v": "CAST(a AS BIGINT)"})

    result = table.upsert(pa.table({"id": range(4000), "a": cells}), on_bad_rows="reject")

    assert (result.inserted, result.rejected, len(runs)) == (2000, 2000, 1)


@pytest.mark.parametrize(
    ("sql", "why"),
    [
        ("a +", "is wrong"),
        ("nonsense(a)", "unsupported function"),
        ("a, b", "unexpected token"),
        ("unit price", "stray name 'price'"),
        ("'open", "quote is not closed"),
        ("a; a", "outside quotes"),
        ("a -- note", "outside quotes"),
        ("a IN (SELECT a FROM read_csv('missing.csv'))", "subquery"),
        ("a IN (FROM read_csv('missing.csv'))", "subquery"),
        ("read_csv('missing.csv')", "unsupported function"),
        ("SUM(a)", "only its own row"),
        ("a - AVG(a)", "only its own row"),
        ("QUANTILE_CONT(a, 0.5)", "only its own row"),
        ("CORR(a, a)", "only its own row"),
        ("COUNT(*)", "only its own row"),
        ("LAG(a) OVER (ORDER BY a)", "only its own row"),
        ("UNNEST(a)", "only its own row"),
        ("COLUMNS('a')", "only its own row"),
        ("RANDOM()", "another result"),
        ("NOW()", "another result"),
        ("a > CURRENT_DATE", "another result"),
        ("a ~ '('", "regex"),
        ("DATE_TRUNC('moon', a)", "DATE_TRUNC takes"),
        ("a AT TIME ZONE 'Europe/Atlantis'", "time zone"),
    ],
)
def test_a_wrong_expression_is_refused_when_it_is_declared(path, sql, why):
    with pytest.raises(InvalidUsage, match=why):
        create(path, derive={"v": sql})

    assert not path.exists()


@pytest.mark.parametrize(
    ("shaping", "why"),
    [
        ({"derive": {"v": "amont + 1"}}, "no column 'amont'; did you mean 'amount'"),
        ({"derive": {"v": "name + 1"}}, "'name' is string"),
        ({"derive": {"v": "home.twon"}}, "no column 'home.twon'"),
        ({"where": "amount"}, "neither true nor false"),
        ({"where": "name > 5"}, "'name' is string"),
    ],
)
def test_names_and_types_are_checked_against_a_schema(path, shaping, why):
    home = pa.struct({"town": pa.string()})
    schema = pa.schema({"id": pa.int64(), "amount": pa.int64(), "name": pa.string(), "home": home})

    with pytest.raises(InvalidUsage, match=why):
        create(path, schema=schema, **shaping)
    with pytest.raises(InvalidUsage, match=why):
        create(path, schema=schema).alter(**shaping)


@pytest.mark.parametrize("shaping", [{"where": "contry = 'DE'"}, {"derive": {"v": "contry"}}])
@pytest.mark.parametrize("enter", [by_csv, by_json_lines])
def test_a_misspelt_column_refuses_the_input(path, shaping, enter):
    create(path, **shaping)

    (reject,) = enter(path, [{"id": 1, "country": "DE"}])

    assert "lacks the column 'contry'" in reject.reason
    assert "did you mean 'country'?" in reject.reason


def test_a_file_without_the_column_of_where_deletes_nothing(path):
    table = create(path, where="country = 'DE'")
    table.upsert([{"id": 1, "country": "DE"}])

    with pytest.raises(MissingColumn, match="which where reads"):
        table.upsert(pa.table({"id": [1]}))

    assert set(stored(path)) == {1}


def test_a_declared_type_counts_for_a_dropped_input(path):
    schema = pa.schema({"id": pa.int64(), "month": pa.int64(), "code": pa.string()})
    derive = {"m": "month || ''", "is_low": "code < '9'"}
    create(path, schema=schema, derive=derive, drop=["month", "code"])

    rejects = by_file(path, "csv", "id,month,code\n1,07,10\n2,x,1\n")

    assert stored(path) == {1: {"id": 1, "m": "7", "is_low": True}}
    assert "'month' does not fit the type long" in rejects[0].reason


def test_an_expression_reads_numbers_and_dates_as_their_file_spells_them(path):
    derive = {"twice": "price * 2", "month": "EXTRACT(month FROM sold)"}
    create(path, rename={"Preis": "price"}, derive=derive, drop=["price", "sold"])

    by_file(path, "csv", "id;Preis;sold\n1;1,25;13/4/2026\n2;1.250;3/4/2026\n3;NA;\n")

    assert column(path, "twice") == {1: 2.5, 2: 2500, 3: None}
    assert column(path, "month") == {1: 4, 2: 4, 3: None}


def test_an_expression_reads_fields_earlier_results_and_its_files_path(path):
    derive = {"town": "home.town", "loud": "UPPER(town)", "file": "_file"}
    table = create(path, derive=derive, drop="home")

    by_json_lines(path, [{"id": 1, "home": {"town": "Ulm"}}, {"id": 2, "home": None}])
    table.upsert([{"id": 3, "home": {"zip": 1}}])

    assert [tuple(row.values()) for _, row in sorted(stored(path).items())] == [
        (1, "Ulm", "ULM", "0.jsonl"),
        (2, None, None, "0.jsonl"),
        (3, None, None, None),
    ]
    assert Table.open(path).schema.names == ["id", *derive]


def test_a_value_that_widens_its_column_reaches_the_expression(path):
    table = create(path, derive={"v": "a * 2"}, where="a > 1")
    table.upsert([{"id": 1, "a": 2}])

    by_file(path, "csv", "id,a\n2,1.25\n")

    assert column(path, "v") == {1: 4, 2: 2.5}


def test_many_inputs_that_have_had_no_value_give_null(path):
    names = "abcdefg"
    table = create(path, derive={"v": " + ".join(f"YEAR({n}) * ROUND({n}2)" for n in names)})

    table.upsert([{"id": 1, **dict.fromkeys([*names, *(f"{n}2" for n in names)])}])

    assert table.get({"id": 1}).get("v") is None
