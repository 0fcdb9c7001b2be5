"""Landing folders that are named by a symbolic link, which is then repointed."""

import shutil

import pytest

from headrace import Table
from support.cluster import write_config
from support.files import drop
from support.processes import wait_until
from support.readers import values
from support.tables import rows

RUN = "run", "current", "lake/t", "--key", "id", "--set", "settle_time=0", "--once"


def point(cli, target):
    (cli.folder / "current").unlink(missing_ok=True)
    (cli.folder / "current").symlink_to(target)


def load_day(cli, day):
    drop(cli.folder / f"v{day}", "a.csv", f"id,v\n{day},file\n", modified=1_700_000_000 + day)
    point(cli, f"v{day}")
    cli(*RUN)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["run", "up"])
def test_a_link_that_is_repointed_is_reported_while_its_old_folder_still_loads(cli, command):
    path, link = cli.folder / "lake/t", cli.folder / "current"
    drop(cli.folder / "v1", "a.csv", "id,v\n1,file\n")
    link.symlink_to("v1")
    Table.create(path, key="id", options={"settle_time": 0}).upsert(rows([1], v="first"))
    write_config(cli.folder, {"t": {"landing": "current"}}, flower={"enabled": False})
    cli.start(command, *(["current", path] if command == "run" else []))
    wait_until(lambda: values(path) == {1: "file"})

    link.unlink()
    wait_until(lambda: "current is gone, but t still loads" in cli.stderr)
    link.symlink_to("v2")
    wait_until(lambda: f"current now leads to {cli.folder}/v2" in cli.stderr)
    if command == "up":
        changed = {"t": {"landing": "current", "glob": "*.csv"}}
        write_config(cli.folder, changed, flower={"enabled": False})
        wait_until(lambda: "Changing t." in cli.stderr)
    drop(cli.folder / "v1", "last.csv", "id,v\n2,last\n")

    wait_until(lambda: values(path) == {1: "file", 2: "last"})
    assert "restart to follow the link" in cli("status", "--check", status=1).stdout


@pytest.mark.slow
def test_daily_folders_load_though_an_earlier_days_is_deleted(cli):
    load_day(cli, 1)
    load_day(cli, 2)
    shutil.rmtree(cli.folder / "v1")
    load_day(cli, 3)

    assert sorted(values(cli.folder / "lake/t")) == [1, 2, 3]


def test_a_copy_without_times_is_refused_in_place_of_the_links_last_folder(cli):
    load_day(cli, 1)
    shutil.copytree(cli.folder / "v1", cli.folder / "v2", copy_function=shutil.copy)
    shutil.rmtree(cli.folder / "v1")
    point(cli, "v2")

    assert "have other times" in cli.error(*RUN, status=2)


@pytest.mark.slow
def test_a_link_is_not_followed_while_its_old_folder_has_files_to_load(cli):
    load_day(cli, 1)
    drop(cli.folder / "v1", "late.csv", "id,v\n2,late\n")
    drop(cli.folder / "v2", "b.csv", "id,v\n2,next\n3,next\n")
    point(cli, "v2")

    assert "not loaded yet, such as late.csv" in cli.error(*RUN, status=2)
    point(cli, "v1")
    cli(*RUN)
    assert values(cli.folder / "lake/t") == {1: "file", 2: "late"}
    point(cli, "v2")
    cli(*RUN)
    assert values(cli.folder / "lake/t") == {1: "file", 2: "next", 3: "next"}


@pytest.mark.slow
def test_a_loaded_file_that_is_taken_to_an_earlier_folder_is_refused(cli):
    for day in (1, 2, 3):
        load_day(cli, day)
    Table.open(cli.folder / "lake/t").upsert(rows([2], v="newer"))
    copy = shutil.copy2(cli.folder / "v2/a.csv", cli.folder / "v1/a.csv")
    point(cli, "v1")

    assert "would load again over newer rows" in cli.error(*RUN, status=2)
    (cli.folder / "v2/a.csv").unlink()
    assert "would load again over newer rows" in cli.error(*RUN, status=2)
    shutil.rmtree(cli.folder / "v2")
    assert "would load again over newer rows" in cli.error(*RUN, status=2)
    copy.unlink()
    cli(*RUN)
    assert values(cli.folder / "lake/t") == {1: "file", 2: "newer", 3: "file"}
