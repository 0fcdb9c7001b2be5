"""A key that is mistyped in `headrace.toml`."""

import shutil

import pytest

from headrace import Table
from support.cluster import up, write_config
from support.files import drop
from support.processes import wait_until
from support.readers import values
from support.tables import rows


@pytest.fixture
def declare(cli, landing):
    def declare(key):
        table = {"key": key, "landing": str(landing), "options": {"settle_time": 0}}
        write_config(cli.folder, {"t": table}, flower={"enabled": False})

    return declare


@pytest.mark.slow
def test_a_table_is_not_created_while_no_landed_file_has_its_key(cli, landing, declare):
    path = cli.folder / "lake" / "t"
    drop(landing, "0.parquet", b"PAR1, and no more")
    drop(landing, "a.jsonl", rows([1], v="a"))
    declare("idd")

    report = cli.json("check", status=2)
    (mistake,) = report["mistakes"]
    assert (report["changes"], report["unchanged"]) == ({}, [])
    up(cli)
    wait_until(lambda: "did you mean 'id'" in " ".join(cli.json("status")["problems"]))
    assert "did you mean 'id'" in mistake
    assert not path.exists()

    declare("id")

    wait_until(lambda: [table["rows"] for table in cli.json("status")["tables"]] == [1])
    assert values(path) == {1: "a"}


@pytest.mark.slow
def test_a_table_without_rows_is_refused_with_the_way_out(cli, landing, declare):
    path = cli.folder / "lake" / "t"
    declare("idd")
    process, _ = up(cli)
    drop(landing, "a.jsonl", rows([1], v="a"))
    wait_until(lambda: [table["rejected_files"] for table in cli.json("status")["tables"]] == [1])
    process.terminate()
    process.wait()
    declare("id")

    assert f"stop the service, delete {path}, and start again" in cli.error("up", status=2)

    shutil.rmtree(path)
    up(cli)
    wait_until(lambda: [table["rows"] for table in cli.json("status")["tables"]] == [1])


@pytest.mark.parametrize("deleted", [[], [1]])
def test_deleting_a_table_that_has_had_a_row_is_not_suggested(cli, declare, deleted):
    table = Table.create(cli.folder / "lake" / "t", key="id")
    table.upsert(rows([1]))
    table.delete(rows(deleted))
    declare("other")

    (mistake,) = cli.json("check", status=2)["mistakes"]

    assert mistake.endswith("or use a new table.")
