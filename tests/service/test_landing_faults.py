"""Landing folders in the real service, with faults planted in its workers."""

import json
import shutil
import time
from contextlib import suppress

import psutil
import pytest

from headrace import Table
from support.files import drop
from support.landing import AT_ONCE, Landing
from support.model import Model
from support.processes import wait_until
from support.readers import READERS, by_key, values

STEPS = {
    "listed": r"list landing",
    "logged": r"create _headrace/landing/.*json",
    "read": r"read .*csv",
    "wrote rows": r"write shard",
    "wrote outcomes": r"write _headrace/landing/.*/outcomes",
    "wrote the state": r"write _headrace/state",
    "half made the first commit": r"create _headrace/prelude",
    "committed": r"create _delta_log/.*json",
    "compacted the seen log": r"create _headrace/landing/.*compaction",
}


pytestmark = pytest.mark.usefixtures("faults")


@pytest.mark.slow
def test_every_process_killed_at_each_step_and_all_local_state_wiped(
    cli, landing, path, monkeypatch
):
    options = {"max_files_per_batch": 2, "log_compact_interval": 3, "compact_min_files": 1000}
    Table.create(path, key="id", shards=3, options=AT_ONCE | options)
    model, counts, files = Model(["id", "v"]), [], 0

    for step, call in STEPS.items():
        for _ in range(3):
            files += 1
            records = [{"id": (files * 3 + n) % 25, "v": files} for n in range(9)]
            drop(
                landing,
                f"{99 - files}.csv",
                "id,v\n" + "".join(f"{r['id']},{r['v']}\n" for r in records),
            )
            counts.append(model.apply("upsert", records))
        with monkeypatch.context() as patched:
            patched.setenv("FREEZE_AFTER", call)
            cli.start("run", landing, path)
        wait_until((cli.folder / "frozen").exists)
        while victims := cli.processes():
            for victim in victims:
                with suppress(psutil.NoSuchProcess):
                    victim.kill()
        (cli.folder / "frozen").unlink()
        shutil.rmtree(cli.folder / ".headrace")
        assert (Table.open(path).version is None) == (list(STEPS).index(step) < 6)
    cli("run", landing, path, "--once")

    assert all(by_key(read(path)) == model.rows for read in READERS)
    expected = {
        name: sum(count.get(name, 0) for count in counts) for name in ("inserted", "updated")
    }
    assert Landing(landing, path).totals == expected | {"files_loaded": files}


@pytest.mark.slow
def test_a_file_that_kills_its_worker_blocks_neither_later_files_nor_another_table(
    cli, landing, path, tmp_path, redis_server, monkeypatch
):
    other_landing, other = tmp_path / "other-landing", tmp_path / "other"
    for table in (path, other):
        Table.create(table, key="id", options=AT_ONCE)
    for key, name in enumerate(["before", "poison", "after"]):
        drop(landing, f"{name}.csv", f"id,v\n{key},{name}\n")
    drop(other_landing, "a.csv", "id,v\n1,other\n")
    monkeypatch.setenv("POISON", "poison")
    redis = ["--redis", redis_server.url]

    cli.start("run", other_landing, other, *redis, "--state-dir", "second")
    done = cli("run", landing, path, "--once", *redis, status=3)

    assert "poison.csv: reading it stopped the worker 3 times" in done.stderr
    assert "The worker keeps dying in headrace.load; check its memory" in done.stderr
    assert (values(path), values(other)) == ({0: "before", 2: "after"}, {1: "other"})
    assert cli.json("files", path, "poison.csv")["status"] == "rejected"


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["POISON", "LATE_POISON"])
def test_an_export_that_keeps_killing_its_worker_is_reported(
    cli, landing, path, monkeypatch, fault
):
    Table.create(path, key="id", options=AT_ONCE).upsert([{"id": 0, "v": "before"}])
    (export := landing / "monday").mkdir()
    drop(export, "a.csv", "id,v\n0,sound\n")
    drop(export, "poison.csv", "id,v\n1,poison\n")
    (export / "_SUCCESS").touch()
    monkeypatch.setenv(fault, "poison")

    cli.start("run", landing, path, "--mode", "sync")

    wait_until(lambda: "The worker keeps dying in headrace.load" in cli.stderr, 120)
    assert values(path) == {0: "before"}


@pytest.mark.slow
def test_a_folder_that_goes_missing_is_retried(cli, landing, path, tmp_path):
    table = Table.create(path, key="id", options=AT_ONCE)
    drop(landing, "1.csv", "id\n1\n")
    cli("run", landing, path, "--once")
    away = landing.rename(tmp_path / "away")
    assert "does not exist" in cli.error("run", landing, path, "--once")

    cli.start("run", landing, path)
    wait_until(lambda: "Retrying: The landing folder" in cli.stderr)
    drop(away, "2.csv", "id\n2\n")
    away.rename(landing)

    wait_until(lambda: table.get({"id": 2}))


@pytest.mark.slow
def test_once_takes_several_folders_and_finishes_purging_and_cleaning(cli, landing, path, tmp_path):
    drop(landing, "old.csv", "id\n0\n", modified=time.time() - 200_000)
    drop(landing, "ignored.json", [{"id": 9}])
    drop(landing, "a.csv", "id\n1\n")
    drop(tmp_path, "second/day=2026-03-01/b.csv", "id\n2\n")
    command = ["run", landing, "second", path, "--glob", "*.csv", "--once", "--json"]
    options = [
        "input_retention=1d",
        "clean_source=archive",
        "log_compact_interval=1",
        "settle_time=0",
    ]

    done = cli(*command, "--key", "id", *(flag for option in options for flag in ("--set", option)))

    summary = json.loads(done.stdout)
    assert (summary["files_loaded"], summary["files_skipped"]) == (2, 1)
    assert "Skipping old.csv. It is older than input_retention." in done.stderr
    assert sorted(file.name for file in tmp_path.glob("*/_archive/**/*.csv")) == ["a.csv", "b.csv"]
    assert len(list(path.glob("_headrace/landing/*/compaction-*"))) == 2

    assert json.loads(cli(*command, "--set", "input_retention=30d").stdout)["files_loaded"] == 1
    assert set(values(path, "day")) == {0, 1, 2}
