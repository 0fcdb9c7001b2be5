from headrace import Table
from support.files import data_files, drop
from support.tables import rows


def test_compact_then_vacuum_leave_one_file(cli, path):
    table = Table.create(path, key="id")
    for key in range(3):
        table.upsert(rows([key]))

    assert cli("compact", path).stdout.startswith("Compacted 3 files into 1, with 3 rows.")
    assert "under an hour" in cli.error("vacuum", path, "--retention", "0", status=2)
    assert "such as 30s" in cli.error("vacuum", path, "--retention", "soon", status=2)
    *listed, summary = cli(
        "vacuum", path, "--retention", "0", "--force", "--dry-run"
    ).stdout.splitlines()
    assert (summary.split(",")[0], len(data_files(path))) == ("Would delete 3 files", 4)
    assert cli.json("vacuum", path, "--retention", "0", "--force")["paths"] == listed
    assert len(data_files(path)) == 1


def test_upsert_does_the_maintenance_that_it_makes_due(cli, tmp_path, path):
    table = Table.create(path, key="id", options={"checkpoint_interval": 7})
    for key in range(7):
        table.upsert(rows([key]))

    cli("upsert", path, drop(tmp_path, "a.csv", "id\n7\n"))

    assert table.buckets()[0].files == 1
    assert (path / "_delta_log" / "_last_checkpoint").exists()


def test_status_draws_each_buckets_fill(cli, path):
    Table.create(path, key="id", partition_by="p", options={"target_row_num": 3}).upsert(
        rows(range(4), p="EU")
    )

    *_, full, third = cli("status", path).stdout.splitlines()

    assert full.split() == ["p=EU", "0", "0", "█" * 30, "100%", "3", "0", "1"]
    assert third.split() == ["p=EU", "0", "1", "█" * 10 + "·" * 20, "33%", "1", "0", "1"]


def test_verify_fails_on_a_problem(cli, path):
    Table.create(path, key="id").upsert(rows([1]))
    assert cli("verify", path).stdout == "Checked 1 row in 1 file: no problems.\n"

    data_files(path).pop().unlink()

    assert "is missing" in cli("verify", path, status=1).stdout


def test_every_command_copes_with_a_table_that_has_no_rows(cli, path):
    Table.create(path, key="id")

    for command in ("status", "compact", "refresh", "vacuum", "verify"):
        assert len(cli(command, path).stdout.splitlines()) == 1
