import csv
import io
import json
import subprocess
import sys
from decimal import Decimal

import pytest

from headrace import Table
from headrace.cli.main import headrace
from support.cluster import write_config
from support.files import drop
from support.readers import values


def test_upsert_loads_files_in_the_order_given_and_reports(cli, tmp_path, path):
    second = drop(tmp_path, "b.jsonl", [{"id": 1, "n": 2, "v": "b"}, {"id": 2, "n": 0, "v": "b"}])
    first = drop(tmp_path, "a.csv", "id,n,v\n1,2,a\n2,1,a\n")

    done = cli("upsert", path, first, second, "--key", "id", "--sequence", "n")

    assert done.stdout == (
        "Loaded 2 files: 2 inserted, 1 updated, 1 skipped as stale, 0 rejected. "
        "The table is at version 0.\n"
    )
    assert values(path) == {1: "b", 2: "a"}
    assert cli.json("upsert", path, first)["updated"] == 2


def test_bad_rows_are_kept_and_give_status_3(cli, tmp_path, path):
    drop(tmp_path, "a.csv", "id,v\n1,a\n,b\n")

    done = cli("upsert", path, "a.csv", "--key", "id", status=3)

    assert done.stderr == "a.csv, line 3: null is not allowed in the key column 'id'.\n"
    kept = cli.json("rejects", path)
    assert (kept["origin"], kept["line"], kept["record"]) == ("a.csv", 3, ",b")


def test_an_empty_file_is_done_and_output_is_utf_8_in_any_locale(cli, tmp_path, path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    files = drop(tmp_path, "empty.csv", ""), drop(tmp_path, "a.csv", "id\nKöln\n")

    cli("upsert", path, *files, "--key", "id")

    assert cli.json("cat", path) == {"id": "Köln"}


def test_declared_types_override_inference(cli, tmp_path, path):
    drop(tmp_path, "a.csv", "id,price\n7,1.5\n")

    cli("upsert", path, "a.csv", "--key", "id", "--type", "id=text", "--type", "price=decimal(5,2)")

    assert values(path, "price") == {"7": Decimal("1.50")}


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["good.csv"], 2, "name its key with --key"),
        (["good.csv", "--kye", "id"], 2, "No such option '--kye'"),
        (
            ["good.csv", "--key", "idd"],
            1,
            "good.csv lacks the key column 'idd'; did you mean 'id'?",
        ),
        (["good.csv", "--key", "id", "--partition-by", "p"], 1, "lacks the partition column 'p'"),
        (["good.csv", "--key", "id", "--shards", "0"], 2, "shards must be from 1"),
        (["good.csv", "--key", "id", "--set", "settle=1"], 2, "did you mean 'settle_time'?"),
        (["good.csv", "--key", "id", "--type", "v=word"], 2, "no type 'word'"),
        (["good.csv", "missing.csv", "--key", "id"], 1, "There is no file missing.csv"),
        (["good.csv", "cut.parquet", "--key", "id"], 1, "cut.parquet is not a whole Parquet file"),
        (["good.csv", ".", "--key", "id"], 1, "is a folder"),
    ],
)
def test_a_mistake_gets_one_sentence_and_writes_nothing(
    cli, tmp_path, path, arguments, status, message
):
    drop(tmp_path, "good.csv", "id,v\n1,a\n")
    drop(tmp_path, "cut.parquet", b"PAR1...")

    assert message in cli.error("upsert", path, *arguments, status=status)
    assert not path.exists()


@pytest.mark.parametrize(
    "flags",
    [
        ["--key", "v"],
        ["--sequence", "v"],
        ["--shards", "2"],
        ["--set", "target_row_num=5"],
        ["--type", "id=text"],
    ],
)
def test_flags_must_agree_with_the_table(cli, tmp_path, path, flags):
    Table.create(path, key="id").upsert([{"id": 1, "v": "a"}])
    drop(tmp_path, "a.csv", "id,v\n1,b\n")

    assert flags[0] in cli.error("upsert", path, "a.csv", *flags, status=2)
    assert values(path) == {1: "a"}


def test_an_input_inside_the_table_is_refused_before_vacuum_can_take_it(cli, path):
    Table.create(path, key="id")

    assert "move it" in cli.error("upsert", path, drop(path, "a.csv", "id\n1\n"), status=2)


def test_cat_prints_any_version_in_any_form(cli, path):
    table = Table.create(path, key="id")
    table.upsert([{"id": 1, "v": "first"}])
    table.upsert([{"id": 1, "v": None, "blob": b"\xff"}])

    assert cli("cat", path, "--version", "0").stdout == "id  v\n--  -----\n1   first\n"
    assert json.loads(cli("cat", path, "--output", "jsonl").stdout) == {
        "id": 1,
        "v": None,
        "blob": "/w==",
    }
    assert cli("cat", path, "--output", "csv").stdout == "id,v,blob\n1,,/w==\n"
    assert "it has 0 to 1" in cli.error("cat", path, "--version", "2")
    assert "no table at" in cli.error("cat", "nowhere")


def test_cells_stay_text_in_terminals_and_spreadsheets(cli, path):
    row = {"id": -1, "formula": "=1+1", "escape": "\x1b[2J\x9b\x7f"}
    Table.create(path, key="id").upsert([row])

    for output in ("table", "jsonl"):
        assert cli("cat", path, "--output", output).stdout.replace("\n", "").isprintable()
    assert cli.json("cat", path) == row
    _, cells = csv.reader(io.StringIO(cli("cat", path, "--output", "csv").stdout))
    assert cells[:2] == ["-1", "'=1+1"]


def test_cat_into_a_closed_pipe_is_quiet(cli, path):
    Table.create(path, key="id").upsert([{"id": key} for key in range(100_000)])
    process = cli.start("cat", path)

    process.stdout.readline()
    process.stdout.close()
    process.wait()

    assert cli.stderr == ""


def test_get_takes_a_key_by_name_or_by_position(cli, path):
    row = {"shop": "a=b", "id": -7, "v": "x"}
    Table.create(path, key=["shop", "id"]).upsert([row])

    assert cli.json("get", path, "id=-7", "shop=a=b") == cli.json("get", path, "a=b", "-7") == row
    assert "No row has the key" in cli.error("get", path, "a", "1")
    assert "shop=VALUE id=VALUE" in cli.error("get", path, "1", status=2)
    assert "does not fit column 'id'" in cli.error("get", path, "a", "b", status=2)


@pytest.mark.parametrize("command", headrace.commands)
def test_help_is_there_without_loading_the_heavy_libraries(command):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "headrace", command, "--help"],
        capture_output=True,
        text=True,
        check=True,
    )

    assert f"Usage: headrace {command}" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"pyarrow", "polars", "celery", "redis", "numpy"}


def test_the_working_folders_file_names_the_cluster_and_its_tables(cli, redis_server):
    write_config(cli.folder, {"orders": {}}, redis=redis_server.url)

    assert cli.json("status")["tables"] == []
    assert "give its path, lake/orders" in cli.error("cat", "orders")
