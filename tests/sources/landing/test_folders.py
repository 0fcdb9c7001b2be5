import datetime as dt
import shutil

import pytest

from headrace import StorageError, Table
from headrace.errors import FetchFailed
from headrace.inputs.formats import readers
from headrace.service import watch
from headrace.sources.landing.listing import Folder
from headrace.storage.storage import Storage
from support.files import drop
from support.landing import AT_ONCE, Landing
from support.readers import by_key, read_deltalake, values
from support.tables import before_next_commit

NAMES = ["a.csv", "a.json", "x/b.csv", "x/y/c.csv"]


def files_in(folder):
    return sorted(str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file())


@pytest.mark.parametrize(
    ("suffix", "glob", "expected"),
    [
        ("", None, NAMES),
        ("", "*.csv", ["a.csv", "x/b.csv", "x/y/c.csv"]),
        ("", "x/*.csv", ["x/b.csv"]),
        ("", "x/**", ["x/b.csv", "x/y/c.csv"]),
        ("/*.csv", None, ["a.csv"]),
        ("/**/[bc].csv", None, ["x/b.csv", "x/y/c.csv"]),
    ],
)
def test_globs_choose_files(landing, suffix, glob, expected):
    for name in NAMES:
        drop(landing, name, "")

    listed = Folder.from_argument(f"{landing}{suffix}", glob).list_files()

    assert sorted(entry.path for entry in listed) == expected


def test_name_value_folders_become_columns(landing, path):
    Table.create(path, key="id", partition_by="region", options=AT_ONCE)
    drop(landing, "region=a%2Fb/day=2026-12-31/month=12/1.jsonl", [{"id": 1, "note": "NA"}])
    drop(landing, "region=__HIVE_DEFAULT_PARTITION__/day=2027-01-01/month=01/2.csv", "id\n2\n")
    drop(landing, "plain/region=folder/3.csv", "id,Region\n3,own\n")

    Landing(landing, path).run()

    assert by_key(read_deltalake(path)) == {
        1: {"id": 1, "note": "NA", "region": "a/b", "day": dt.date(2026, 12, 31), "month": 12},
        2: {"id": 2, "note": None, "region": None, "day": dt.date(2027, 1, 1), "month": 1},
        3: {"id": 3, "note": None, "region": "own", "day": None, "month": None},
    }


def test_several_folders_keep_one_order_and_a_missing_one_stops_no_other(tmp_path, landing, path):
    Table.create(path, key="id", options=AT_ONCE)
    other = tmp_path / "other"
    for number, folder in enumerate([landing, other, other, landing, other]):
        drop(
            folder, f"{number}.csv", "id,v\n" + "".join(f"{k},{number}\n" for k in range(number, 5))
        )
    worker = Landing(landing, path, also=[other])
    worker.run()
    assert values(path) == {key: key for key in range(5)}

    drop(other, "logged.csv", "id,v\n5,5\n")
    worker.poll()
    away = other.rename(tmp_path / "away")
    drop(landing, "next.csv", "id,v\n6,6\n")
    for step in (worker.poll, worker.loader.load):
        with pytest.raises(StorageError, match="other"):
            step()
    assert set(values(path)) == {0, 1, 2, 3, 4, 6}

    away.rename(other)
    worker.run()
    assert values(path) == {key: key for key in range(7)}


def test_files_under_a_mount_that_looked_empty_load_when_it_is_back(tmp_path, landing, path):
    Table.create(path, key="id", options=AT_ONCE)
    drop(landing, "a.csv", "id,v\n1,a\n")
    worker = Landing(landing, path)
    worker.poll()
    away = landing.rename(tmp_path / "away")
    landing.mkdir()
    worker.run()
    assert worker.fates == {"a.csv": "skipped"}

    away.rename(landing)
    worker.run()

    assert (worker.fates, values(path)) == ({"a.csv": "loaded"}, {1: "a"})


def test_a_file_that_changes_while_it_is_read_is_read_again(landing, path, monkeypatch):
    Table.create(path, key="id", options=AT_ONCE)
    drop(landing, "a.csv", "id,v\n" + "".join(f"{key},old\n" for key in range(20)))
    read = readers._READERS["csv"]

    def replaced_after_a_chunk(file, start):
        chunks = read(file, start)
        yield next(chunks)
        monkeypatch.setitem(readers._READERS, "csv", read)
        drop(landing, "a.csv", "id,v\n19,new\n")
        yield from chunks

    monkeypatch.setitem(readers._READERS, "csv", replaced_after_a_chunk)
    worker = Landing(landing, path, chunk_bytes=30)
    worker.run()
    worker.run()

    assert values(path) == {19: "new"}


def test_a_large_file_continues_from_its_committed_position_in_each_task(landing, path):
    Table.create(path, key="id", shards=3, options=AT_ONCE)
    drop(landing, "a.csv", "id,v\n" + "".join(f"{n % 7},{n}\n" for n in range(40)) + ",bad\n")
    Landing(landing, path).poll()

    tasks = 0
    while (worker := Landing(landing, path, chunk_bytes=40, commit_bytes=1)).loader.shards_behind():
        assert worker.fates == {"a.csv": "waiting"}
        tasks += worker.loader.load(should_pause=lambda: True)

    (file,) = worker.log.latest.values()
    assert tasks > 4
    assert (file.rows, file.rejected, file.version) == (40, 1, worker.view.version)
    assert values(path) == {n % 7: n for n in range(40)}


def test_small_files_that_are_cast_together_keep_their_own_rejects(landing, path):
    Table.create(path, key="id", options=AT_ONCE)
    for key in range(12):
        drop(landing, f"{key}.csv", f"id,v\n{key},{'x' if key in (4, 9) else key}\n-1,{key}\n")
    worker = Landing(landing, path)

    worker.run()

    assert [(reject.origin, reject.line) for reject in worker.rejects] == [
        ("4.csv", 2),
        ("9.csv", 2),
    ]
    assert values(path) == {key: key for key in range(12) if key not in (4, 9)} | {-1: 11}


@pytest.mark.parametrize(
    ("error", "fate"), [(MemoryError(), "rejected"), (StorageError("down"), "waiting")]
)
def test_a_file_that_keeps_failing_is_set_aside_unless_storage_is_at_fault(
    landing, path, monkeypatch, error, fate
):
    Table.create(path, key="id", options=AT_ONCE)
    for name in ("1.csv", "2.jsonl", "3.csv"):
        drop(landing, name, f"id\n{name[0]}\n")

    def fail(file, start):
        raise error

    monkeypatch.setitem(readers._READERS, "jsonl", fail)
    for _ in range(4):
        with pytest.raises((FetchFailed, MemoryError)):
            Landing(landing, path).run()
    worker = Landing(landing, path)
    if fate == "rejected":
        worker.run()

    others = "loaded" if fate == "rejected" else "waiting"
    assert worker.fates == {"1.csv": others, "2.jsonl": fate, "3.csv": others}


def test_crashes_outside_the_reading_blame_no_file(landing, path, monkeypatch):
    Table.create(path, key="id", options=AT_ONCE)
    drop(landing, "a.csv", "id,v\n1,a\n")

    def crash():
        raise MemoryError

    before_next_commit(monkeypatch, crash, times=6)
    for _ in range(6):
        with pytest.raises(MemoryError):
            Landing(landing, path).run()
    Landing(landing, path).run()

    assert values(path) == {1: "a"}


@pytest.mark.parametrize(
    ("how", "archived"), [("delete", []), ("archive", ["_archive/x/loaded.csv"])]
)
def test_only_files_that_are_committed_and_unchanged_are_cleaned(landing, path, how, archived):
    Table.create(path, key="id", options=AT_ONCE | {"clean_source": how})
    drop(landing, "x/loaded.csv", "id\n1\n")
    drop(landing, "changed.csv", "id\n2\n")
    drop(landing, "rejected.csv", "other\n3\n")
    worker = Landing(landing, path)
    worker.poll()
    worker.poll()
    assert len(files_in(landing)) == 3

    worker.loader.load()
    worker.log.compact()
    drop(landing, "changed.csv", "id\n4\n")
    Landing(landing, path).poll()

    assert files_in(landing) == [*archived, "changed.csv", "rejected.csv"]


def test_the_archive_keeps_each_content_of_a_reused_name(landing, path):
    Table.create(path, key="id", options=AT_ONCE | {"clean_source": "archive"})
    worker = Landing(landing, path)
    for key in range(3):
        drop(landing, "a.csv", f"id\n{key}\n")
        worker.run()
        worker.poll()

    assert sorted(file.read_text() for file in landing.glob("_archive/a*.csv")) == [
        f"id\n{key}\n" for key in range(3)
    ]
    shutil.rmtree(landing / "_archive")
    assert files_in(landing) == []


def test_a_file_that_is_replaced_at_the_last_moment_is_not_deleted(landing, path, monkeypatch):
    Table.create(path, key="id", options=AT_ONCE | {"clean_source": "delete"})
    drop(landing, "a.csv", "id,v\n1,old\n")
    worker = Landing(landing, path)
    worker.run()
    move = Storage.move

    def replaced_first(*arguments):
        monkeypatch.setattr(Storage, "move", move)
        drop(landing, "a.csv", "id,v\n1,new\n")
        move(*arguments)

    monkeypatch.setattr(Storage, "move", replaced_first)
    worker.poll()
    worker.run()

    assert values(path) == {1: "new"}


def test_files_that_gave_no_row_or_lie_behind_a_link_are_not_cleaned(tmp_path, landing, path):
    Table.create(path, key="id", options=AT_ONCE | {"clean_source": "delete"})
    drop(landing, "good.csv", "id,v\n1,a\n")
    drop(landing, "notes.txt", "Keep this\n")
    drop(landing, "all-bad.csv", "id,v\n,b\n")
    master = drop(tmp_path, "master/a.csv", "id,v\n2,c\n")
    (landing / "link").symlink_to(master.parent)
    worker = Landing(landing, path)

    worker.run()
    worker.poll()

    assert worker.fates["notes.txt"] == "rejected"
    assert (sorted(f.name for f in landing.iterdir()), master.exists()) == (
        ["all-bad.csv", "link", "notes.txt"],
        True,
    )


def test_a_task_that_is_out_of_time_commits_what_it_has_read(landing, path):
    Table.create(path, key="id", options=AT_ONCE)
    for key in range(5):
        drop(landing, f"{key}.csv", f"id,v\n{key},a\n")
    worker = Landing(landing, path)
    worker.poll()

    worker.loader.load(should_pause=lambda: True)

    assert values(path) == {0: "a"}


def test_odd_dates_and_paths_block_nothing(landing, path, clock):
    Table.create(path, key="id", options=AT_ONCE)
    drop(landing, "far.csv", "id,v\n1,a\n", modified=10_500_000_000)
    drop(landing, "s/a.csv", "id,v\n2,a\n")
    clock.now += 60
    worker = Landing(landing, path, clock)
    worker.poll()
    shutil.rmtree(landing / "s")
    drop(landing, "s", "id,v\n3,a\n")

    worker.run()

    assert set(values(path)) == {1, 3}


def test_once_waits_for_the_new_content_of_a_file_that_changed_after_it_was_logged(
    landing, path, monkeypatch
):
    monkeypatch.setattr(watch, "RELIST_SECONDS", -1)
    Table.create(path, key="id", options=AT_ONCE)
    drop(landing, "a.csv", "id,v\n1,old\n")
    worker, folder = Landing(landing, path), Landing(landing, path).folder
    watching = watch.Watch([folder], [folder.list_files()], watch.Reporter(), folder.view)
    worker.poll()
    assert watching.files_left() == 1
    drop(landing, "a.csv", "id,v\n1,new\n")

    worker.loader.load()
    assert watching.files_left() == 1
    worker.run()
    assert (watching.files_left(), values(path)) == (0, {1: "new"})
