"""What the commands say to the mistakes that a new user is likely to make."""

import pytest

from headrace import Table
from support.cluster import write_config
from support.files import drop


@pytest.fixture
def stock(path):
    Table.create(path, key="sku").upsert([{"sku": "a", "count": 4}])
    return path


def test_a_file_in_the_tables_place_is_told_the_order(cli, landing, stock):
    drop(landing, "a.jsonl", [{"sku": "b"}])

    assert "the table comes first" in cli.error("upsert", landing / "a.jsonl", stock, status=2)


def test_a_table_in_a_landing_folders_place_is_not_loaded(cli, stock):
    said = cli.error("run", stock, "incoming", "--key", "sku", "--once", status=2)

    assert ("comes last" in said, (cli.folder / "incoming").exists()) == (True, False)


def test_a_row_that_is_asked_for_by_another_column_is_told_the_key(cli, stock):
    assert "The table is keyed by sku." in cli.error("get", stock, "count=4")
    assert "keyed by" not in cli.error("get", stock, "sku=b")


def test_setting_the_shards_points_to_reshard(cli, stock):
    assert "reshard TABLE --shards 2" in cli.error("alter", stock, "--set", "shards=2", status=2)


def test_a_type_for_a_misspelt_column_shows_as_a_new_column(cli, stock):
    said = cli("alter", stock, "--type", "cont=double", "--type", "count=double", "--dry-run")

    assert said.stdout == "Would add the column cont, as double.\nColumn count would be double.\n"


def test_check_does_not_count_no_unchanged_tables(cli):
    write_config(cli.folder, {"t": {}})

    assert "would stay" not in cli("check").stdout


def test_a_load_of_one_commit_is_summed_up_once(cli, landing, path):
    drop(landing, "a.jsonl", [{"id": 1}])

    done = cli("run", landing, path, "--key", "id", "--once")

    assert (done.stdout + done.stderr).count("Loaded 1 file") == 1
