"""Folders that move or are copied, and tables that are replaced by their backups."""

import os
import shutil

import pytest

import headrace
from headrace import Table
from headrace.table.write.writer import WRITING
from support.cluster import write_config
from support.files import drop
from support.landing import Landing, load
from support.processes import wait_until
from support.readers import values
from support.tables import rows

RUN = "--key", "id", "--set", "settle_time=0", "--once"


@pytest.fixture
def home(tmp_path):
    """A loaded file, whose row has been replaced since."""
    load(tmp_path / "old/in", tmp_path / "old/t", {"a.csv": "id,v\n1,file\n"})
    Table.open(tmp_path / "old/t").upsert(rows([1], v="newer"))
    return tmp_path / "old"


@pytest.mark.slow
def test_nothing_loads_twice_after_the_whole_folder_is_moved(cli, tmp_path):
    drop(tmp_path / "old/in", "a.csv", "id,v\n1,file\n")
    cli("run", "old/in", "old/t", *RUN)
    Table.open(tmp_path / "old/t").upsert(rows([1], v="newer"))
    (tmp_path / "old").rename(tmp_path / "new")
    drop(tmp_path / "new/in", "b.csv", "id,v\n2,file\n")

    assert "do not load again" in cli("run", "new/in", "new/t", *RUN).stderr

    assert values(tmp_path / "new/t") == {1: "newer", 2: "file"}
    assert cli("files", "new/t").stdout.count("loaded") == 2


def test_a_landing_folder_that_moves_alone_keeps_its_log_and_frees_its_path(home):
    (home / "in").rename(home / "renamed")

    assert Landing(home / "renamed", home / "t").run() == 0
    load(home / "in", home / "t", {"a.csv": "id,v\n2,file\n"})
    assert Landing(home / "renamed", home / "t").run() == 0
    assert values(home / "t") == {1: "newer", 2: "file"}


def test_a_table_that_moves_alone_keeps_its_folder(home, tmp_path):
    assert Landing(home / "in", (home / "t").rename(tmp_path / "elsewhere")).run() == 0


@pytest.mark.slow
@pytest.mark.parametrize("is_released", [False, True])
def test_nothing_loads_twice_in_a_copy_of_the_whole(tmp_path, cli, released_cli, is_released):
    drop(tmp_path / "old/in", "a.csv", "id,v\n1,file\n")
    (released_cli if is_released else cli)("run", "old/in", "old/t", *RUN)
    copy = shutil.copytree(tmp_path / "old", tmp_path / "copy")

    assert Landing(copy / "in", copy / "t").run() == 0


def test_a_copy_that_lost_its_files_times_is_refused(home, tmp_path):
    copy = shutil.copytree(home, tmp_path / "copy", copy_function=shutil.copy)

    with pytest.raises(headrace.InvalidUsage, match=r"a\.csv, have other times.*cp -a"):
        Landing(copy / "in", copy / "t")


def test_a_folder_that_is_moved_by_a_copy_without_times_is_refused(home):
    shutil.copytree(home / "in", home / "copy", copy_function=shutil.copy)
    shutil.rmtree(home / "in")

    with pytest.raises(headrace.InvalidUsage, match="have other times"):
        Landing(home / "copy", home / "t")


@pytest.mark.slow
def test_the_releases_folders_are_refused_after_a_copy_without_times(tmp_path, released_cli):
    drop(tmp_path / "old/in", "a.csv", "id,v\n1,file\n")
    released_cli("run", "old/in", "old/t", *RUN)
    copy = shutil.copytree(tmp_path / "old", tmp_path / "copy", copy_function=shutil.copy)

    with pytest.raises(headrace.InvalidUsage, match="have other times"):
        Landing(copy / "in", copy / "t")


def test_a_move_is_refused_while_the_old_path_is_a_folder_again(home):
    (home / "in").rename(home / "renamed")
    (home / "in").mkdir()

    with pytest.raises(headrace.InvalidUsage, match="remove what is at its old path"):
        Landing(home / "renamed", home / "t")
    (home / "in").rmdir()
    assert Landing(home / "renamed", home / "t").run() == 0


@pytest.mark.slow
def test_a_sibling_of_a_cleaned_folder_loads_though_its_file_looks_alike(cli, tmp_path, path):
    for key, name in enumerate(["eu", "us"]):
        drop(tmp_path / name, "a.csv", f"id,v\n{key},x\n", modified=1_700_000_000)
        cli("run", name, path, *RUN, "--set", "clean_source=delete")

    assert sorted(values(path)) == [0, 1]


def test_a_folder_that_is_replaced_by_a_link_to_it_keeps_its_log(home):
    (home / "in").symlink_to((home / "in").rename(home / "big"))

    assert Landing(home / "in", home / "t").run() == 0


def test_a_copy_behind_a_link_is_refused_until_the_old_folder_is_gone(cli, home):
    shutil.copytree(home / "in", home / "copy")
    drop(home / "copy", "b.csv", "id,v\n2,file\n")
    (link := home / "current").symlink_to("copy")

    assert "would load again over newer rows" in cli.error("run", link, home / "t", *RUN, status=2)
    shutil.rmtree(home / "in")
    cli("run", link, home / "t", *RUN)

    assert values(home / "t") == {1: "newer", 2: "file"}


def test_files_that_come_back_with_whole_seconds_do_not_load_again(home):
    os.utime(home / "in/a.csv", ((home / "in/a.csv").stat().st_mtime_ns // 10**9,) * 2)

    assert Landing(home / "in", home / "t").run() == 0


def test_a_lost_record_of_a_folder_is_an_error(home):
    next(home.glob("t/_headrace/landing/*/folder.json")).unlink()

    with pytest.raises(headrace.CorruptTable, match=r"folder\.json is missing"):
        Landing(home / "in", home / "t")
    assert "folder.json is missing" in Table.open(home / "t").verify().problems[0]


def test_a_copied_tables_clean_source_does_not_reach_its_new_neighbour(cli, tmp_path):
    load(tmp_path / "old/in", tmp_path / "old/t", {"a.csv": "id\n1\n"}, clean_source="delete")
    shutil.copytree(tmp_path / "old/t", tmp_path / "copy/t")
    precious = drop(tmp_path / "copy/in", "b.csv", "id\n2\n")

    assert "clean_source=delete, and" in cli.error("run", "copy/in", "copy/t", "--once", status=2)
    assert precious.exists()


def test_the_next_days_folder_loads_though_its_export_is_the_same(home):
    load(home / "next", home / "t", {"a.csv": "id,v\n1,file\n"})

    assert values(home / "t") == {1: "file"}


def test_a_table_is_sound_after_a_seen_log_is_deleted(cli, home):
    shutil.rmtree(home / "t/_headrace/landing")

    cli("run", home / "in", home / "t", *RUN)

    assert not Table.open(home / "t").verify().problems


def test_another_folder_with_a_file_of_the_same_name_size_and_time_loads(home, tmp_path):
    table, first = (home / "t").rename(tmp_path / "moved"), (home / "in/a.csv").stat()
    twin = drop(tmp_path / "twin", "a.csv", "id,v\n2,twin\n")
    os.utime(twin, ns=(first.st_atime_ns, first.st_mtime_ns))

    Landing(twin.parent, table).run()

    assert values(table) == {1: "newer", 2: "twin"}


def test_a_stored_clean_source_reaches_no_new_folder_by_any_command(cli, tmp_path):
    load(tmp_path / "in", tmp_path / "lake/t", {"a.csv": "id\n1\n"}, clean_source="delete")
    backfill = drop(tmp_path / "backfill", "b.csv", "id\n2\n")
    write_config(tmp_path, {"t": {"landing": "backfill"}})

    for command in (["up"], ["beat"], ["run", "backfill", "lake/t", "--once"]):
        assert "clean_source=delete, and" in cli.error(*command, status=2)
    assert backfill.exists()


def restore(path, backup):
    gone = path.rename(path.with_name("gone"))
    backup.rename(path)
    shutil.rmtree(gone)


@pytest.mark.slow
def test_every_file_loads_after_a_restore_under_the_running_service(cli, tmp_path, landing, path):
    def land(*keys):
        for key in keys:
            drop(landing, f"{key}.csv", f"id,v\n{key},x\n")

    land(0)
    cli("run", landing, path, *RUN, "--set", "max_files_per_batch=1")
    backup = shutil.copytree(path, tmp_path / "backup")
    service = cli.start("run", landing, path)
    land(1, 2, 3)
    wait_until(lambda: len(values(path)) == 4)

    restore(path, backup)
    wait_until(lambda: len(values(path)) == 4)
    service.terminate()
    service.wait()
    for loaded in landing.iterdir():
        loaded.unlink()
    land(4, 5, 6, 7)

    assert cli.json("run", landing, path, "--once")["files_loaded"] == 4
    assert sorted(values(path)) == list(range(8))


def test_a_restore_just_before_a_commit_loses_no_file(tmp_path, landing, path):
    worker = load(landing, path, {"0.csv": "id,v\n0,x\n"})
    backups = [shutil.copytree(path, tmp_path / "backup")]
    drop(landing, "1.csv", "id,v\n1,x\n")

    def restore_once(write):
        if backups:
            restore(path, backups.pop())

    WRITING.enable(restore_once)
    worker.run()

    assert load(landing, path, {"2.csv": "id,v\n2,x\n"}).totals["files_loaded"] == 3


def test_a_seen_log_from_another_time_than_the_table_is_an_error(tmp_path, landing, path):
    load(landing, path, {"0.csv": "id,v\n0,x\n"})
    backup = shutil.copytree(path / "_delta_log", tmp_path / "backup")
    load(landing, path, {"1.csv": "id,v\n1,x\n"}).log.compact()
    restore(path / "_delta_log", backup)

    with pytest.raises(headrace.CorruptTable, match=r"seen log.*newer.*delete that seen log"):
        Landing(landing, path).run()

    shutil.rmtree(path / "_headrace/landing")
    Landing(landing, path).run()
    assert sorted(values(path)) == [0, 1]


@pytest.mark.parametrize("later_writes", [0, 2, 5])
def test_a_subscription_that_is_ahead_of_a_restored_table_says_so(
    cli, tmp_path, path, later_writes
):
    table = Table.create(path, key="id")
    table.upsert(rows([0]))
    batches = headrace.subscribe(path, name="search", follow=True)
    backup = shutil.copytree(path, tmp_path / "backup")
    table.upsert(rows([1]))
    table.upsert(rows([2]))
    for batch in batches:
        batch.ack()
        if batch.version == 2:
            break
    for key in range(later_writes):
        Table.open(backup).upsert(rows([10 + key]))

    restore(path, backup)

    with pytest.raises(headrace.HistoryExpired, match="is ahead of"):
        list(batches)
    with pytest.raises(headrace.HistoryExpired, match="is ahead of"):
        headrace.subscribe(path, name="search")
    assert "ahead of the table" in cli("status", path).stdout
