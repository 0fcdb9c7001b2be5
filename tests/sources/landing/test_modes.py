"""Landing folders whose files are patches, or exports of the whole table."""

import io
import json
import os
import time
import zipfile

import pytest

from headrace import InvalidUsage, Table
from headrace.sources.landing.polling.watcher import FolderSubscription, _note
from headrace.table.core.transaction import AFTER_COMMIT
from headrace.table.sync.comparison import COMPARED
from support.files import drop
from support.landing import AT_ONCE, Landing
from support.processes import wait_until
from support.readers import values

SMALL_STEPS = {"chunk_bytes": 32, "commit_bytes": 1}


def csv(keys, v="a"):
    return "id,v\n" + "".join(f"{key},{v}\n" for key in keys)


def create(path, keys=(), shards=1, **options):
    table = Table.create(path, key="id", shards=shards, options=AT_ONCE | options)
    table.upsert([{"id": key, "v": "a"} for key in keys])
    return table


def mark(folder, name=""):
    return drop(folder / name, "_SUCCESS", "")


def after(file):
    """Wait for the file system's coarse clock to pass the moment at which a file came."""
    probe = file.with_name(".probe")
    wait_until(lambda: probe.touch() or probe.stat().st_ctime_ns > file.stat().st_ctime_ns)


def statuses(table):
    return {file.path: file.status for file in table.files()}


def test_each_file_is_an_export_and_a_restart_keeps_the_mode(path, landing):
    table = create(path)
    drop(landing, "1.csv", csv([1, 2, 3]))
    Landing(landing, path, mode="sync").run()
    drop(landing, "2.csv", csv([2, 3, 4]))
    drop(landing, "3.csv", csv([3, 4], "b") + "2,a\n")

    (worker := Landing(landing, path)).run()

    assert values(path) == {2: "a", 3: "b", 4: "b"}
    assert worker.totals == {
        "inserted": 4,
        "updated": 2,
        "deleted": 1,
        "unchanged": 3,
        "files_loaded": 3,
    }
    assert [(file.status, file.rows) for file in table.files()] == [("loaded", 3)] * 3


def test_a_file_is_loaded_in_the_mode_that_it_was_logged_with(path, landing):
    create(path, [1, 2])
    worker = Landing(landing, path)
    Landing(landing, path, mode="patch")
    drop(landing, "1.csv", "id,w\n1,x\n")
    worker.poll()
    Landing(landing, path, mode="upsert")
    drop(landing, "2.csv", "id,w\n2,x\n")

    worker.run()

    assert (values(path), values(path, "w")) == ({1: "a", 2: None}, {1: "x", 2: "x"})
    stored = [json.loads(file.read_text()) for file in sorted(path.glob("*/landing/*/*.json"))]
    assert [each.get("mode") for each in stored] == ["patch", None, None]


def test_an_archive_is_one_export(path, landing):
    table, content = create(path, [1, 2, 3]), io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("a.csv", csv([1]))
        archive.writestr("b.csv", csv([2, ""], "b"))
    drop(landing, "night.zip", content.getvalue())

    Landing(landing, path, mode="sync").run()

    assert values(path) == {1: "a", 2: "b"}
    assert [(file.rows, file.rejected) for file in table.files()] == [(2, 1)]


def test_a_subfolder_waits_for_its_marker_and_holds_up_no_other_file(path, landing):
    table, worker = create(path, [9]), Landing(landing, path, mode="sync", glob="*.csv")
    drop(landing, "night/v=a/part-0.csv", "id\n1\n")
    drop(landing, "later.csv", csv([8]))
    drop(landing, "night/v=b/part-0.csv", "id\n2\n")

    worker.run()
    waiting = table.files("night")
    assert values(path) == {8: "a"}
    mark(landing, "night/v=a")
    mark(landing, "night")
    worker.run()

    assert {(file.status, file.reason) for file in waiting} == {
        ("waiting", "Its export is not whole until there is a file night/_SUCCESS.")
    }
    assert values(path) == {1: "a", 2: "b"}


@pytest.mark.parametrize("folder", ["", "night/"])
def test_last_nights_marker_releases_nothing_and_unchanged_parts_count(path, landing, folder):
    table, worker = create(path), Landing(landing, path, mode="sync")
    drop(landing, f"{folder}part-0.csv", csv([1, 2]))
    drop(landing, f"{folder}part-1.csv", csv([3, 4]))
    assert worker.poll() == 0
    marker = mark(landing, folder)
    worker.run()
    after(marker)
    drop(landing, f"{folder}part-1.csv", csv([3], "b"), modified=1e9)

    assert worker.poll() == 0
    assert "_SUCCESS is older than" in table.files(f"{folder}part-1.csv")[0].reason
    mark(landing, folder)
    worker.run()

    assert values(path) == {1: "a", 2: "a", 3: "b"}


def test_the_watcher_tells_of_a_marker_but_not_of_one_in_a_hidden_folder(landing):
    subscription = FolderSubscription(str(landing), lambda: None)
    watched = {str(landing): [subscription]}

    assert _note(watched, f"{landing}/night/_SUCCESS") == [subscription]
    assert _note(watched, f"{landing}/_temporary/_SUCCESS") == []


@pytest.mark.parametrize("limit", ["input_retention", "max_file_age"])
def test_an_age_limit_takes_or_skips_an_export_whole(path, landing, limit):
    table, worker = create(path, **{limit: "1d"}), Landing(landing, path, mode="sync")
    drop(landing, "first.csv", csv([1]))
    worker.run()
    old = time.time() - 3 * 86400
    drop(landing, "old/part-0.csv", csv([7]), modified=old)
    drop(landing, "mixed/part-0.csv", csv([1]), modified=old)
    drop(landing, "mixed/part-1.csv", csv([2]))
    mark(landing, "old"), mark(landing, "mixed")

    worker.run()

    assert (values(path), statuses(table)["old/part-0.csv"]) == ({1: "a", 2: "a"}, "skipped")


def test_an_export_that_loses_a_file_is_not_loaded_without_it(path, landing):
    table, worker = create(path, [1, 2, 3]), Landing(landing, path, mode="sync")
    drop(landing, "night/part-0.csv", csv([1, 2], "b"))
    lost = drop(landing, "night/part-1.csv", csv([3], "b"))
    mark(landing, "night")
    worker.poll()
    lost.unlink()

    worker.loader.load()

    assert (worker.poll(), values(path)) == (0, {1: "a", 2: "a", 3: "a"})
    assert statuses(table) == {"night/part-0.csv": "rejected", "night/part-1.csv": "skipped"}
    with pytest.raises(InvalidUsage, match=r"was loaded with night/part-1\.csv"):
        table.reload_files("night")


def test_a_refused_export_changes_nothing_until_it_is_forced(path, landing):
    table, worker = create(path, range(200)), Landing(landing, path, mode="sync")
    drop(landing, "night/part-0.csv", csv([1], "b"))
    drop(landing, "night/part-1.csv", csv([2]))
    mark(landing, "night")

    worker.run()
    assert len(values(path)) == 200
    assert all("--reload --force" in file.reason for file in table.files())
    queued = [table.reload_files("night/part-1.csv", force=True) for _ in range(2)]
    worker.run()

    assert queued == [["night/part-0.csv", "night/part-1.csv"]] * 2
    assert (values(path), worker.totals["files_loaded"]) == ({1: "b", 2: "a"}, 2)


def test_a_table_with_a_sum_reloads_only_by_force(cli, path, landing):
    table = Table.create(path, key="id", aggregate={"v": "sum"}, options=AT_ONCE)
    drop(landing, "a.csv", "id,v\n1,5\n")
    Landing(landing, path).run()

    refused = cli("files", path, "a.csv", "--reload", status=2)

    assert "sums 'v', so a row that is loaded again counts twice" in refused.stderr
    assert statuses(table) == {"a.csv": "loaded"}
    assert cli.json("files", path, "a.csv", "--reload", "--force") == {"queued": ["a.csv"]}


class Crash(Exception):
    pass


@pytest.mark.parametrize("commits", range(1, 8))
def test_a_crash_after_any_commit_counts_each_record_once(path, landing, commits):
    table = create(path, range(24), shards=2, clean_source="delete")
    drop(landing, "night/part-0.csv", csv(range(10, 16), "b") + ",no key\n16,a\n17,a\n3,a,b\n")
    drop(landing, "night/part-1.csv", csv(range(18, 30)) + "10,a\n,no key\n")
    mark(landing, "night")
    left = iter(range(commits, 0, -1))

    def crash(operation):
        if operation == "MERGE" and next(left) == 1:
            raise Crash

    with AFTER_COMMIT.enabled(crash), pytest.raises(Crash):
        Landing(landing, path, mode="sync", **SMALL_STEPS).run()
    (worker := Landing(landing, path, **SMALL_STEPS)).run()
    worker.poll()

    expected = dict.fromkeys([3, *range(10, 30)], "a") | dict.fromkeys(range(11, 16), "b")
    assert values(path) == expected
    totals = {name: count for name, count in worker.totals.items() if ":" not in name}
    assert totals == {
        "inserted": 6,
        "updated": 7,
        "deleted": 9,
        "unchanged": 8,
        "rejected": 3,
        "files_loaded": 2,
    }
    assert [reject.line for reject in worker.rejects] == [8, 11, 15]
    assert [(file.rows, file.rejected) for file in table.files()] == [(8, 2), (13, 1)]
    assert os.listdir(landing / "night") == ["_SUCCESS"]


def test_a_sync_that_always_pauses_compares_each_chunk_once(path, landing):
    create(path, range(30))
    worker, compared = Landing(landing, path, mode="sync", **SMALL_STEPS), []
    drop(landing, "a.csv", csv(range(10, 40), "b"))
    worker.poll()

    with COMPARED.enabled(compared.append):
        turns = 1
        while worker.loader.load(lambda: True) or worker.loader.is_syncing:
            turns += 1

    assert compared == sorted(set(compared))
    assert turns > 2 * len(compared) > 6
    assert values(path) == dict.fromkeys(range(10, 40), "b")
    assert worker.totals == {"inserted": 10, "updated": 20, "deleted": 10, "files_loaded": 1}


def test_an_export_that_keeps_stopping_its_worker_is_rejected(path, landing, monkeypatch):
    table = create(path, [1])
    drop(landing, "a.csv", csv([2]))
    Landing(landing, path, mode="sync").poll()

    def die(*arguments):
        raise Crash

    # A process that dies closes nothing.
    monkeypatch.setattr("headrace.sources.exports.read_chunks", die)
    monkeypatch.setattr("headrace.table.write.crash_guard.CrashGuard._forget", lambda self: None)
    for _ in range(4):
        with pytest.raises(Crash):
            Landing(landing, path).run()
    Landing(landing, path).run()

    assert "stopped the worker 3 times" in table.files()[0].reason
    assert values(path) == {1: "a"}


def test_a_lost_batch_of_patches_is_logged_again_as_patches(path, landing):
    create(path, range(20))
    drop(landing, "a.csv", "id,w\n" + "".join(f"{key},x\n" for key in range(20)))
    worker = Landing(landing, path, mode="patch", **SMALL_STEPS)
    worker.poll()
    worker.loader.load(lambda: worker.view.version > 0)
    assert None in values(path, "w").values()
    next(path.glob("*/landing/*/0*.json")).unlink()

    Landing(landing, path).run()

    assert (set(values(path).values()), set(values(path, "w").values())) == ({"a"}, {"x"})


def test_an_older_export_that_is_completed_late_is_skipped_until_it_is_reloaded(path, landing):
    table, worker = create(path), Landing(landing, path, mode="sync")
    drop(landing, "monday/part-0.csv", csv([1, 2]))
    drop(landing, "tuesday.csv", csv([1, 3], "b"))
    worker.run()
    mark(landing, "monday")

    worker.run()
    (late,) = table.files("monday")
    assert (late.status, values(path)) == ("skipped", {1: "b", 3: "b"})
    assert "older than tuesday.csv" in late.reason
    table.reload_files("monday")
    worker.run()

    assert values(path) == {1: "a", 2: "a"}


def test_a_newer_export_that_was_refused_holds_back_no_older_one(path, landing):
    table, worker = create(path, [9]), Landing(landing, path, mode="sync")
    drop(landing, "monday/part-0.csv", csv([1, 2]))
    drop(landing, "tuesday.json", '[{"id":1},\n')
    worker.run()
    mark(landing, "monday")

    worker.run()

    assert "array has no end" in table.files("tuesday.json")[0].reason
    assert values(path) == {1: "a", 2: "a"}


@pytest.mark.parametrize("name", ["part-1.csv", "part-1.csv.tmp"])
def test_an_export_waits_for_a_dangling_link_or_an_unfinished_part(path, landing, name):
    table, worker = create(path, [1, 2]), Landing(landing, path, mode="sync", glob="*.csv")
    drop(landing, "night/part-0.csv", csv([1], "b"))
    part = landing / "night" / name
    part.touch() if name.endswith(".tmp") else part.symlink_to(landing / "gone")
    mark(landing, "night")

    worker.run()
    (waiting,) = table.files()
    assert (waiting.status, values(path)) == ("waiting", {1: "a", 2: "a"})
    assert waiting.reason.startswith(f"night/{name} is")
    part.unlink()
    worker.run()

    assert values(path) == {1: "b"}


def test_dropping_a_dated_folders_column_leaves_equal_rows_unchanged(path, landing):
    Table.create(path, key="id", drop="dt", options=AT_ONCE)
    for day in "dt=2026-01-01", "dt=2026-01-02":
        drop(landing, f"{day}/part-0.csv", csv([1, 2]))
        mark(landing, day)

    (worker := Landing(landing, path, mode="sync")).run()

    assert worker.totals == {"inserted": 2, "unchanged": 2, "files_loaded": 2}
