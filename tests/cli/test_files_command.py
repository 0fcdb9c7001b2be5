import json
import time

import pytest

from headrace import Table
from support.files import drop
from support.landing import AT_ONCE, Landing
from support.readers import values


@pytest.fixture
def worker(landing, path):
    Table.create(path, key="id", options=AT_ONCE | {"input_retention": "1d"})
    drop(landing, "old.csv", "id,v\n9,old\n", modified=time.time() - 200_000)
    drop(landing, "sub/loaded.csv", "id,v\n1,a\n2,a\n,no key\n")
    drop(landing, "rejected.csv", "other\n1\n")
    drop(landing, "notes.txt", "")
    drop(landing, "half.csv.part", "")
    worker = Landing(landing, path, glob="*.csv")
    worker.run()
    return worker


def test_each_file_has_a_status_and_its_details(cli, landing, path, worker):
    drop(landing, "logged.csv", "id\n3\n")
    worker.poll()
    drop(landing, "new.csv", "id\n4\n")

    reports = [json.loads(line) for line in cli("files", path, "--json").stdout.splitlines()]

    found = {report["path"]: report for report in reports}
    assert {name: report["status"] for name, report in found.items()} == {
        "old.csv": "skipped",
        "sub/loaded.csv": "loaded",
        "rejected.csv": "rejected",
        "logged.csv": "waiting",
        "new.csv": "waiting",
    }
    assert [found["sub/loaded.csv"][name] for name in ("rows", "rejected", "version")] == [2, 1, 0]
    assert "input_retention" in found["old.csv"]["reason"]
    assert "lacks the key column" in found["rejected.csv"]["reason"]
    assert len(cli("files", path).stdout.splitlines()) == 2 + len(reports)


def test_one_file_is_found_by_any_of_its_names_or_explained(cli, landing, path, worker):
    for name in ("sub/loaded.csv", "landing/sub/loaded.csv", landing / "sub"):
        assert cli.json("files", path, name)["path"] == "sub/loaded.csv"
    assert "glob" in cli.json("files", path, "notes.txt")["reason"]
    assert "unfinished" in cli.json("files", path, "half.csv.part")["reason"]
    assert "not in the table's landing folders" in cli.error("files", path, "never.csv")


def test_a_file_loads_again_on_request_whatever_its_age(cli, path, worker):
    Table.open(path).upsert([{"id": 1, "v": "changed"}])

    for name in ("old.csv", "sub/loaded.csv", "sub/loaded.csv"):
        assert cli.json("files", path, name, "--reload") == {"queued": [name]}
    worker.run()

    assert values(path) == {1: "a", 2: "a", 9: "old"}
    assert (worker.totals["files_loaded"], worker.run()) == (3, 0)
    assert "needs the PATH" in cli.error("files", path, "--reload", status=2)


def test_a_stored_clean_source_does_not_reach_a_new_folder_unasked(cli, landing, path, tmp_path):
    Table.create(path, key="id", options={"clean_source": "delete"})
    Landing(landing, path)
    kept = drop(tmp_path, "master/a.csv", "id\n1\n")

    assert "is new to it" in cli.error("run", "master", path, "--once", status=2)
    assert kept.exists()
