import datetime as dt
import io
import re
import sys
import zipfile
from decimal import Decimal

import pytest

from headrace import HeadraceError, InvalidInput, InvalidUsage, Table
from headrace.errors import UnreadableFile
from headrace.inputs.roles import Roles
from headrace.inputs.shaping import Shaping
from headrace.sources.landing.outcomes import FileStatus
from support.files import drop
from support.inputs import chunks_of, records_of, rejects_of
from support.landing import AT_ONCE, Landing, load
from support.uploads import rows_of, upsert, workbook, zipped

PLAIN = [["id", "v"], [1, "a"]]
OTHER = [["id", "v"], [2, "b"]]


def rewritten(content, change):
    """Return a workbook whose sheet's XML is as another program would have written it."""
    archive = zipfile.ZipFile(io.BytesIO(content))
    parts = {name: archive.read(name).decode() for name in archive.namelist()}
    changed = change(parts["xl/worksheets/sheet1.xml"])
    assert changed not in parts.values()
    return zipped(parts | {"xl/worksheets/sheet1.xml": changed})


@pytest.mark.parametrize("date_1904", [False, True])
def test_a_workbook_gives_the_table_that_its_csv_gives(tmp_path, date_1904):
    header = ["ID ", "zip", "amount", "day", "at", "time", "paid", "ratio", "long", None, "note"]
    day, at, time = dt.date(2026, 3, 25), dt.datetime(2026, 3, 25, 14, 30, 1), dt.time(9, 5)
    sheet = [
        ["Orders of March"],
        [],
        header,
        [1, "00123", 0.1 + 0.2, day, at, time, True, None, 123456789012345, 7, "two\nlines"],
        [],
        [2.0, "4", 1234.5, "26.03.2026", day, time, False, 1e-7, 5, None, " \\N"],
        header,
        [None, "no key"],
        [3, "5", "\\N"],
        ["Total", None, 1234.8],
    ]
    text = (
        "Orders of March,,,,,,,,,,\n,,,,,,,,,,\n{header}\n"
        '1,00123,0.3,2026-03-25,2026-03-25 14:30:01,09:05:00,TRUE,#N/A,123456789012345,7,"two\n'
        'lines"\n,,,,,,,,,,\n2,4,1234.5,26.03.2026,2026-03-25,09:05:00,FALSE,1E-07,5,, \\N\n'
        "{header}\n,no key,,,,,,,,,\n3,5,\\N,,,,,,,,\nTotal,,1234.8,,,,,,,,\n"
    ).format(header=",".join(name or "" for name in header))
    content = workbook(
        sheet,
        lambda book: book.worksheets()[0].write_formula("H4", "=NA()", None, "#N/A"),
        date_1904=date_1904,
    )

    result = upsert(tmp_path / "excel", "a.xlsx", content)
    expected = upsert(tmp_path / "csv", "a.csv", text)

    tables = [Table.open(tmp_path / name).to_arrow().sort_by("ID") for name in ("excel", "csv")]
    assert tables[0].equals(tables[1])
    assert tables[0]["day"].to_pylist() == [day, dt.date(2026, 3, 26), None]
    assert [r.reason for r in result.rejects] == [r.reason for r in expected.rejects]
    assert [r.line for r in result.rejects] == [7, 8, 10]


def test_a_table_may_begin_anywhere_in_its_sheet(path):
    def edit(book):
        for row, cells in enumerate([["id", "v"], [1, "a"], [None, "b"]], 99):
            book.worksheets()[0].write_row(row, 3, cells)

    result = upsert(path, "no-suffix", workbook([], edit))

    assert rows_of(path) == [{"id": 1, "v": "a"}]
    assert [reject.line for reject in result.rejects] == [102]


def test_cells_need_not_say_where_they_are(path):
    upsert(path, "a.xlsx", rewritten(workbook(PLAIN), lambda xml: re.sub(r' r="\w+"', "", xml)))

    assert rows_of(path) == [{"id": 1, "v": "a"}]


def test_a_duration_is_hours_minutes_and_seconds(path):
    def edit(book):
        book.worksheets()[0].write("B2", 1.5, book.add_format({"num_format": "[h]:mm"}))

    upsert(path, "a.xlsx", workbook(PLAIN, edit))

    assert rows_of(path) == [{"id": 1, "v": "36:00:00"}]


@pytest.mark.parametrize("declared", [{}, {"types": {"n": "decimal(10,3)"}}])
@pytest.mark.parametrize("options", [{}, {"decimal_separator": "comma"}])
def test_a_decimal_comma_applies_to_text_cells_alone(path, declared, options):
    upsert(path, "a.csv", "id;n;label\n1;12,50;x\n", options=options, **declared)
    sheet = [["id", "n", "label", "new"], [2, 1.234, 1.234, 2.125], [3, "1.250", 2.5, 7]]

    upsert(path, "b.xlsx", workbook(sheet))
    upsert(path, "c.csv", "id;n\n4;1.500\n")

    rows = rows_of(path)
    assert [Decimal(str(row["n"])) for row in rows] == [12.5, Decimal("1.234"), 1250, 1500]
    assert [(row["label"], row["new"]) for row in rows[1:3]] == [("1.234", 2.125), ("2.5", 7)]


def test_text_cells_show_their_own_spelling_beside_real_numbers(path):
    upsert(path, "a.xlsx", workbook([["id", "n"], [1, "1.234,50"], [2, 1.125], [3, 0.5]]))

    assert [row["n"] for row in rows_of(path)] == [1234.5, 1.125, 0.5]


@pytest.mark.parametrize("types", [{}, {"id": "string"}])
def test_a_key_that_may_have_lost_digits_is_rejected(path, types):
    keys = [1234567890123456, 4111111111111110, 12345678901234567890, "1234567890123456789"]

    result = upsert(path, "a.xlsx", workbook([["id"], *([key] for key in keys)]), types=types)

    assert [str(row["id"]) for row in rows_of(path)] == ["1234567890123456", keys[3]]
    assert [reject.line for reject in result.rejects] == [3, 4]
    assert "Cell A3 is a key of over 15 digits" in result.rejects[0].reason


def test_an_error_cell_does_not_fit_a_number_column(path):
    def edit(book):
        book.worksheets()[0].write_formula("B3", "=1/0", None, "#DIV/0!")

    result = upsert(path, "a.xlsx", workbook([["id", "v"], [1, 2], [2]], edit), types={"v": "long"})

    assert rows_of(path) == [{"id": 1, "v": 2}]
    assert result.rejects[0].reason.startswith('"#DIV/0!" does not fit')


@pytest.mark.parametrize("stored", ["<v>0</v>", "<v/>", ""])
def test_a_formula_that_was_never_calculated_rejects_its_row(path, stored):
    content = workbook([*PLAIN, [2, "=1+1"], ["=A3+1"]])
    content = rewritten(content, lambda xml: xml.replace("</f><v>0</v>", f"</f>{stored} "))

    result = upsert(path, "a.xlsx", content)

    assert rows_of(path) == [{"id": 1, "v": "a"}]
    assert [(r.line, r.reason[:7]) for r in result.rejects] == [(3, "Cell B3"), (4, "Cell A4")]


def test_a_formula_gives_its_stored_result(path):
    def edit(book):
        book.worksheets()[0].write_formula("B2", "=1+1", None, 2)
        book.worksheets()[0].write_formula("B3", "=1-1", None, 0)

    upsert(path, "a.xlsx", workbook([["id", "v"], [1], [2]], edit))

    assert rows_of(path) == [{"id": 1, "v": 2}, {"id": 2, "v": 0}]


def test_a_date_before_the_calendar_rejects_its_row(path):
    result = upsert(path, "a.xlsx", workbook([["id", "v"], [1, dt.date(1850, 1, 1)], [2, -5]]))

    assert rows_of(path) == [{"id": 2, "v": -5}]
    assert "Cell B2 is a date before" in result.rejects[0].reason


def test_merged_cells_hold_their_value_once_and_the_summary_says_so(path):
    sheet = [["id", "v"], [1], [2]]

    result = upsert(
        path, "a.xlsx", workbook(sheet, lambda b: b.worksheets()[0].merge_range("B2:B3", "x"))
    )

    assert rows_of(path) == [{"id": 1, "v": "x"}, {"id": 2, "v": None}]
    assert any("Merged cells" in notice for notice in result.notices)


def test_the_only_visible_sheet_with_the_key_is_read(path):
    sheets = {"Cover": [["Read me"]], "Empty": [], "Old": OTHER, "Data": PLAIN}

    result = upsert(path, "a.xlsx", workbook(sheets, lambda book: book.worksheets()[2].hide()))

    assert rows_of(path) == [{"id": 1, "v": "a"}]
    assert any("Only sheet 'Data'" in notice for notice in result.notices)


@pytest.mark.parametrize(("sheet", "key"), [("march", 1), ("2", 3), ("1", 3), ("Hidden", 2)])
def test_the_option_chooses_a_sheet_by_name_or_else_by_its_tab(path, sheet, key):
    sheets = {"March": PLAIN, "Hidden": OTHER, "1": [["id"], [3]]}
    content = workbook(sheets, lambda book: book.worksheets()[1].hide())

    upsert(path, "a.xlsx", content, options={"sheet": sheet})

    assert [row["id"] for row in rows_of(path)] == [key]


@pytest.mark.parametrize("sheet", [0, "", True, 1.5])
def test_the_option_must_be_a_name_or_a_number_from_one(path, sheet):
    with pytest.raises(InvalidUsage, match="a sheet's name, or its number"):
        Table.create(path, key="id", options={"sheet": sheet})


@pytest.mark.parametrize(
    "shaping",
    [Shaping(rename={"cust no": "id"}), Shaping(derive={"id": 'CAST("Cust No" AS DATE)'})],
)
def test_the_header_is_found_by_what_the_key_is_made_from(tmp_path, shaping):
    sheets = {"Notes": [["x"]], "Data": [["Date"], ["Cust No", "v"], [1, "a"]]}
    if shaping.derive:
        sheets["Notes"] = [["id"]]
    file = drop(tmp_path, "a.xlsx", workbook(sheets))

    chunks = chunks_of(file, roles=Roles(key=["id"], shaping=shaping))

    assert records_of(chunks) == [{"Cust No": "1", "v": "a"}]


def test_a_reject_that_is_not_shaped_keeps_no_dropped_value(tmp_path):
    file = drop(tmp_path, "a.xlsx", workbook([["id", "ssn", "n"], [1, "secret", "=1+1"]]))

    chunks = chunks_of(file, roles=Roles(key=["id"], shaping=Shaping(drop=["ssn"])))

    assert rejects_of(chunks) == [(2, '{"id": "1"}')]


@pytest.mark.parametrize("top", [[], [["Title"], ["I D", "V"]]])
def test_csv_columns_name_a_sheet_with_or_without_its_own_header(path, top):
    upsert(path, "a.xlsx", workbook([*top, [1, "a"]]), options={"csv_columns": "id,v,w"})

    assert [(row["id"], row["v"]) for row in rows_of(path)] == [(1, "a")]


def test_resuming_repeats_and_skips_no_row_and_no_reject(tmp_path):
    rows = [[key, "=1+1" if key % 7 == 0 else "text"] for key in range(36)]
    file = drop(tmp_path, "a.xlsx", workbook([["id", "v"], *rows]))

    chunks = chunks_of(file, chunk_bytes=64)

    assert (len(records_of(chunks)), len(rejects_of(chunks))) == (30, 6)
    assert len(chunks) > 3
    for done, chunk in enumerate(chunks[:-1], 1):
        rest = chunks_of(file, chunk.next, chunk_bytes=100)
        assert records_of(rest) == records_of(chunks[done:])
        assert rejects_of(rest) == rejects_of(chunks[done:])


@pytest.mark.parametrize("rows", [[], [["id", "v"]]])
def test_a_sheet_without_rows_loads_none(tmp_path, rows):
    assert records_of(chunks_of(drop(tmp_path, "a.xlsx", workbook(rows)))) == []


def with_far_cell(cell):
    return workbook(PLAIN, lambda book: book.worksheets()[0].write(cell, "stray"))


def with_only_a_hidden_sheet():
    return workbook({"Front": [], "Back": PLAIN}, lambda book: book.worksheets()[1].hide())


REFUSED = {
    r"several sheets with data \('A', 'B'\); choose": lambda: workbook({"A": PLAIN, "B": OTHER}),
    "none names the key": lambda: workbook({"A": [["x"]], "B": [["y"]]}),
    "lacks the key column 'id'": lambda: workbook([["x"], [1]]),
    r"only in hidden sheets \('Back'\)": with_only_a_hidden_sheet,
    "header that cannot be read. Cell B1": lambda: workbook([["id", "=1+1"], [1, 2]]),
    "row 1,048,576 and column XFD; delete": lambda: with_far_cell("XFD1048576"),
    "row 900,000 and column CV; delete": lambda: with_far_cell("CV900000"),
    "5,001 columns": lambda: workbook([["id", *range(5000)]]),
    "expands over 250 times.*CSV": lambda: workbook([["id"], *[["x" * 32_000]] * 2000]),
    "old .xls workbook, or has a password": lambda: (
        b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(512)
    ),
    "OpenDocument": lambda: zipped({"mimetype": "", "META-INF/manifest.xml": ""}),
    "an .xlsb workbook": lambda: zipped({"xl/workbook.bin": ""}),
    "not a valid workbook": lambda: rewritten(workbook(PLAIN), lambda xml: xml[:-200]),
    "cut off": lambda: workbook(PLAIN)[:-100],
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_workbook_that_cannot_be_read_is_refused_with_the_cause(path, message):
    with pytest.raises(InvalidInput, match=message):
        upsert(path, "a.xlsx", REFUSED[message]())


def test_a_sheet_that_is_not_there_is_answered_with_those_that_are(path):
    with pytest.raises(UnreadableFile, match="no sheet '2'; choose among 'Data'"):
        upsert(path, "a.xlsx", workbook(PLAIN), options={"sheet": "2"})


@pytest.mark.parametrize(
    ("format", "content"), [("xlsx", "id\n1\n"), ("csv", workbook(PLAIN))], ids=["xlsx", "csv"]
)
def test_a_format_that_contradicts_the_content_is_refused(path, format, content):
    with pytest.raises(UnreadableFile, match="--format"):
        upsert(path, "a", content, format=format)


def test_a_sync_keeps_the_key_of_a_row_with_an_uncalculated_formula(path):
    upsert(path, "a.csv", "id,v\n1,a\n2,b\n3,c\n4,d\n")

    upsert(path, "b.xlsx", workbook([*PLAIN, [2, "=1+1"], [3, "new"]]), mode="sync")

    assert [row["v"] for row in rows_of(path)] == ["a", "b", "new"]


@pytest.mark.parametrize("key", ["=1+1", 12345678901234567890])
def test_a_sync_refuses_a_sheet_with_a_key_that_is_not_known(path, key):
    with pytest.raises(UnreadableFile, match=r"cannot be synced\. Cell A3"):
        upsert(path, "a.xlsx", workbook([*PLAIN, [key, "b"]]), mode="sync")


def test_a_landing_folder_reads_the_tables_sheet_and_counts_its_rejects(landing, path):
    content = workbook({"A": OTHER, "B": [*PLAIN, [None, "x"]]})

    worker = load(landing, path, {"region=eu/a.xlsx": content, "~$a.xlsx": "lock"}, sheet=2)

    assert rows_of(path) == [{"id": 1, "v": "a", "region": "eu"}]
    assert [(file.rows, file.rejected) for file in worker.log.latest.values()] == [(1, 1)]


def test_a_landed_workbook_waits_until_its_reader_is_installed(landing, path, monkeypatch):
    Table.create(path, key="id", options=AT_ONCE)
    drop(landing, "a.xlsx", workbook(PLAIN))
    with monkeypatch.context() as without:
        without.setitem(sys.modules, "python_calamine", None)
        for _ in range(6):
            with pytest.raises(HeadraceError, match=r"pip install 'headrace\[excel\]'"):
                Landing(landing, path).run()

    (worker := Landing(landing, path)).run()

    assert worker.fates == {"a.xlsx": FileStatus.LOADED}
    assert rows_of(path) == [{"id": 1, "v": "a"}]


def test_an_expression_reads_a_number_by_its_value_beside_decimal_commas(path, tmp_path):
    derive = {"value": "TRY_CAST(n AS DOUBLE)", "label": "'v' || n", "twice": "m * 2"}
    table = Table.create(path, key="id", derive=derive)
    sheet = [["id", "n", "m"], [1, 1.125, "1,5"], [2, "k.A.", 2.125]]
    (file := tmp_path / "a.xlsx").write_bytes(workbook(sheet))

    for _ in ("before the table has types", "after"):
        table.load(file)

        assert [tuple(row.values()) for row in rows_of(path)] == [
            (1, "1.125", 1.5, 1.125, "v1.125", 3),
            (2, "k.A.", 2.125, None, "vk.A.", 4.25),
        ]


def test_a_key_is_not_derived_from_a_number_that_may_have_lost_digits(path, tmp_path):
    table = Table.create(path, key="id", derive={"id": "'A-' || account"})
    (file := tmp_path / "a.xlsx").write_bytes(workbook([["account"], [7], [12345678901234567]]))

    result = table.load(file)

    assert ([row["id"] for row in rows_of(path)], result.rejected) == (["A-7"], 1)
