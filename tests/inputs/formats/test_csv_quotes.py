"""Quotes and escapes in CSV, and the lines that are no rows."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.errors import UnreadableFile
from headrace.inputs.roles import Roles
from headrace.options import Options
from support.files import drop
from support.inputs import chunks_of, records_of, rejects_of
from support.landing import load
from support.readers import values


@pytest.fixture
def read(tmp_path):
    def read(text, chunk_bytes=1 << 20, **options):
        settings = {"options": Options.parse(options), "roles": Roles(key=["id"])}
        chunks = chunks_of(drop(tmp_path, "f.csv", text), chunk_bytes=chunk_bytes, **settings)
        return [tuple(row.values()) for row in records_of(chunks)], rejects_of(chunks)

    return read


def test_backslashes_before_quotes_are_found_to_be_escapes(read):
    lines = [r'1,"24\" wide"', r'2,"{\"a\":1,\"b\":2}"', r"3,\\host\x", r'4,"a,\\b\c"', r"5,\N"]

    rows, rejects = read("\n".join(["id,v", *lines, r'6,"\"",x\y']))

    assert [v for _, v in rows] == ['24" wide', '{"a":1,"b":2}', r"\\host\x", r"a,\b\c", None]
    assert rejects == [(7, r'6,"\"",x\y')]


@pytest.mark.parametrize("other", ["x", '5" disk', '5"', '"a ""b"""'])
def test_a_windows_path_may_end_in_a_backslash(read, other):
    rows, rejects = read(f'id,v,n\n1,"C:\\a\\",5\n2,{other},6\n3,"\\\\host\\",7\n')

    assert (rows[0], rows[2], rejects) == (("1", "C:\\a\\", "5"), ("3", "\\\\host\\", "7"), [])


@given(
    cells=st.lists(st.text("x,\"'\n\\é", min_size=1, max_size=5), max_size=10),
    quote=st.sampled_from(['"', "'", None]),
    chunk_bytes=st.integers(20, 60),
)
def test_a_given_quote_and_escape_read_what_was_written_with_them(read, cells, quote, chunk_bytes):
    text, rows = io.StringIO(), [(str(n), cell) for n, cell in enumerate(cells)]
    quoting = csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE
    dialect = {"quotechar": quote, "escapechar": "\\", "doublequote": False, "quoting": quoting}
    csv.writer(text, lineterminator="\n", **dialect).writerows([("id", "v"), *rows])

    assert read(text.getvalue(), chunk_bytes, quote=quote, escape="\\") == (rows, [])


STRAYS = 'id\tv\tn\n1\t"Untitled\t3\n2\tBlue\t4\n3\tVinyl 12"\t5\n4\tLate\t6\n'


def test_strays_that_may_be_one_cell_are_refused_until_the_option_says(read):
    with pytest.raises(UnreadableFile, match=r"line 2 .* --set quote=none"):
        read(STRAYS)

    assert [v for _, v, _ in read(STRAYS, quote="none")[0]] == [
        '"Untitled',
        "Blue",
        'Vinyl 12"',
        "Late",
    ]
    assert [key for key, *_ in read(STRAYS, quote='"')[0]] == ["1", "4"]


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize("chunk_bytes", [64, 100, 333, 1 << 20])
@pytest.mark.parametrize("later", [{}, {7: '7,x,12"'}, {7: '7,"a,b",x'}])
def test_a_stray_quote_costs_only_its_own_row(read, later, chunk_bytes, line_end):
    lines = {n: f"{n},x,y" for n in range(99)} | {5: '5,"stray,y', 90: '90,"a\nb",y'} | later

    rows, rejects = read(line_end.join(["id,v,w", *lines.values()]), chunk_bytes)

    assert [int(key) for key, *_ in rows] == [n for n in range(99) if n != 5]
    assert rejects == [(7, '5,"stray,y')]


def test_a_line_that_a_backslash_continues_brings_the_options_name(tmp_path):
    (chunk,) = chunks_of(drop(tmp_path, "f.tsv", "id\tv\n1\tone\\\ntwo\n"))

    assert "--set escape" in chunk.batch.unparsed[0].reason


def test_a_long_cell_whose_lines_pass_for_rows_is_never_split_unasked(read):
    text = 'id,v\n1,keep\n100,"x\n' + "\n".join(f"{n},{n}" for n in range(25)) + '"\n'

    with pytest.raises(UnreadableFile, match="--set quote"):
        read(text)
    assert [key for key, _ in read(text, quote='"')[0]] == ["1", "100"]


@pytest.mark.parametrize(
    ("key", "cell"),
    [
        ("ab", "12 Main St\nSpringfield, IL"),
        ("ab", '{\n  "a": 1,\n  "b": 2,\n  "c": 3\n}'),
        ("1", "colours\nred,green\nblue,black"),
    ],
)
def test_a_cell_of_several_lines_may_hold_separators(read, key, cell):
    quoted = cell.replace('"', '""')

    assert read(f'id,v\n{key},"{quoted}"\n') == ([(key, cell)], [])


def test_a_quote_in_the_header_or_a_title_swallows_no_row(read):
    assert read('5" disks\nid,size"\n1,5"\n2,6\n') == ([("1", '5"'), ("2", "6")], [])
    with pytest.raises(UnreadableFile, match="quote in its header"):
        read('id,"v\n1,a\n2,5"\n3,b\n')


def test_only_an_unquoted_backslash_n_is_null_in_text(read):
    assert read('id,v\n1,\\N\n2,"\\N"\n')[0] == [("1", None), ("2", "\\N")]


def test_a_cell_that_is_one_nul_does_not_make_a_file_binary(read):
    assert len(read("id,v\r\n1,\0\r\n2,\0\r\n")[0]) == 2
    assert len(read("1,\0\r\n2,\0\r\n3,\0\r\n4,\0\r\n", csv_columns="id,v")[0]) == 4


@pytest.mark.parametrize("again", ["id,v", "\ufeffid,v", '\ufeff"id","v"', "ID, V"])
def test_a_repeated_header_is_rejected_and_steers_no_type(landing, path, again):
    worker = load(landing, path, {"a.csv": f"id,v\n1,5\n{again}\n2,6\n"})

    assert values(path) == {1: 5, 2: 6}
    assert [(reject.line, reject.record) for reject in worker.rejects] == [(3, again)]


@pytest.mark.parametrize(
    "top",
    [
        "",
        "id,unit_price\n",
        '\ufeff"id","Unit Price"\n',
        "Report\n\nid, unit_price\n",
        "sep=,\nReport,\n,\nid,unit_price\n",
    ],
)
def test_csv_columns_passes_over_a_header_that_the_file_has(landing, path, top):
    worker = load(landing, path, {"a.csv": f"{top}1,5\n"}, csv_columns="id,unit_price")

    assert (values(path, "unit_price"), worker.rejects) == ({1: 5}, [])


def test_rows_above_a_header_are_not_taken_for_its_title(read):
    rows, rejects = read("1,a\nid,v\n2,b\n", csv_columns="id,v")

    assert (rows, rejects) == ([("1", "a"), ("2", "b")], [(2, "id,v")])
