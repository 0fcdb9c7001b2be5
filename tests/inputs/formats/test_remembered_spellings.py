"""A table reads a file that shows nothing as it read the last one that did."""

import datetime as dt

import pytest

from headrace import Table
from support.files import drop
from support.landing import AT_ONCE, Landing, load
from support.readers import values

WAYS = [
    ("12,50", "1.450", 1450),
    ("12,50", "1,450", 1.45),
    ("12.50", "1,450", 1450),
    ("25/03/2026", "03/04/2026", dt.date(2026, 4, 3)),
    ("03-25-2026", "03/04/2026", dt.date(2026, 3, 4)),
]


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize(("shows", "cell", "value"), WAYS)
def test_a_later_file_is_read_as_an_earlier_one_showed(landing, path, shows, cell, value, together):
    files = {"a.csv": f"id;v\n1;{shows}\n", "b.csv": f"id;v\n2;{cell}\n"}

    for landed in [files] if together else [{name: text} for name, text in files.items()]:
        load(landing, path, landed)

    assert values(path)[2] == value


def test_upsert_remembers_within_a_command_and_after_it(cli, tmp_path, path):
    cells = ["12,50", "1.450", "2.500"]
    files = [drop(tmp_path, f"{n}.csv", f"id;v\n{n};{cell}\n") for n, cell in enumerate(cells)]

    cli("upsert", path, *files[:2], "--key", "id")
    done = cli("upsert", path, files[2])

    assert values(path) == {0: 12.5, 1: 1450, 2: 2500}
    assert "decimal_separator" in done.stderr


@pytest.mark.parametrize("chunk_bytes", [1 << 19, 16 << 20])
@pytest.mark.parametrize("at", [6_000, 11_999])
@pytest.mark.parametrize(("shows", "cell", "value"), [WAYS[0], WAYS[3]])
def test_one_cell_deep_in_a_file_settles_all_of_it_and_the_next(
    landing, path, shows, cell, value, at, chunk_bytes
):
    Table.create(path, key="id", options=AT_ONCE)
    rows = (f"{n};{shows if n == at else cell};{'x' * 200}\n" for n in range(12_000))
    drop(landing, "a.csv", "id;v;note\n" + "".join(rows))
    drop(landing, "b.csv", f"id;v;note\n-1;{cell};x\n")

    Landing(landing, path, chunk_bytes=chunk_bytes, commit_bytes=chunk_bytes).run()

    assert {v for key, v in values(path).items() if key != at} == {value}
    assert len(values(path)) == 12_001


def test_a_file_that_shows_otherwise_is_read_as_it_shows(landing, path):
    load(landing, path, {"a.csv": "id;v;day\n1;12,50;25/03/2026\n"})

    load(landing, path, {"b.csv": "id;v;day\n2;1.450;03/04/2026\n3;2.5;03/25/2026\n"})

    assert (values(path)[2], values(path, "day")[2]) == (1.45, dt.date(2026, 3, 4))


def test_an_option_wins_over_what_is_remembered(cli, tmp_path, landing, path):
    load(landing, path, {"a.csv": "id;v\n1;12,50\n"})

    file = drop(tmp_path, "b.csv", "id;v\n2;1.450\n")
    cli("upsert", path, file, "--set", "decimal_separator=point")

    assert values(path)[2] == 1.45


def test_a_text_column_teaches_nothing(landing, path):
    load(landing, path, {"a.csv": "id;v;tag\n1;12,50;new\n"})

    load(landing, path, {"b.csv": "id;v;tag\n2;1.450;1.2\n"})

    assert values(path)[2] == 1450


def test_a_list_between_commas_teaches_nothing(landing, path):
    files = {"a.csv": 'id,v,tags\n1,1.259,"1,2"\n', "b.csv": "id,v,tags\n2,1.259,\n"}

    load(landing, path, files)

    assert values(path) == {1: 1.259, 2: 1.259}
