"""`headrace history`, `restore`, `delete` and `erase`."""

import json
import os

import pytest

from headrace import Table
from support.files import drop
from support.readers import values
from support.residue import files_holding
from support.tables import rows


def lines(done):
    return list(map(json.loads, done.stdout.splitlines()))


@pytest.mark.slow
def test_a_bad_landed_file_is_found_undone_and_not_loaded_again(cli, landing):
    run = "run", landing, "t", "--key", "id", "--sequence", "at", "--once"
    drop(landing, "good.jsonl", rows([1, 2], at=1, v="good"))
    cli(*run)
    drop(landing, "bad\u202e.jsonl", rows([1, 3], at=9, v="bad"))
    drop(landing, "fine.jsonl", rows([4], at=1, v="fine"))
    cli(*run)

    bad, good = lines(cli("history", "t", "id=1", "--json"))
    listed = cli("history", "t", "--limit", 1).stdout + cli("history", "t", 1).stdout

    assert (bad["source"], bad["inputs"]) == (str(landing), ["bad\u202e.jsonl"])
    assert (bad["change"], bad["row"]["v"], good["change"]) == ("update", "bad", "insert")
    assert "\u202e" not in listed
    assert "inserted" in listed
    assert "Would restore" in cli("restore", "t", "--version", good["version"], "--dry-run").stdout
    done = cli.json("restore", "t", "--timestamp", good["time"])
    assert (done["restored"], done["updated"], done["deleted"]) == (good["version"], 1, 2)
    cli(*run)
    assert values(cli.folder / "t") == {1: "good", 2: "good"}
    cli("files", "t", landing / "fine.jsonl", "--reload")
    cli(*run)
    assert values(cli.folder / "t") == {1: "good", 2: "good", 4: "fine"}


def test_rows_are_deleted_by_key_or_by_condition(cli):
    table = Table.create(cli.folder / "t", key="id", sequence="at")
    table.upsert([*rows([-1, 2, 3], at=5, v="a"), *rows([4], at=5, v="b")])

    assert cli("delete", "t", "--where", "v = 'a'", "--dry-run").stdout == "Would delete 3 rows.\n"
    assert cli.json("delete", "t", -1)["deleted"] == 1
    assert "1 row with a newer sequence stayed" in cli("delete", "t", "id=2", "at=4").stdout
    assert cli.json("delete", "t", "--where", "v = 'a'", "at=6")["deleted"] == 2

    assert values(cli.folder / "t") == {4: "b"}
    assert table.history(limit=1)[0].inputs == ("v = 'a'",)


def test_an_erase_says_its_cost_first_and_takes_its_keys_from_a_file(cli):
    table = Table.create(cli.folder / "t", key="id")
    table.upsert([*rows(["007", "7", "8"], v="secret"), *rows(["07"], v="kept")])
    (cli.folder / "keys.csv").write_text("\ufeffticket;ID\r\na;007\r\nb;7\r\n", newline="")

    plan = cli("erase", "t", "--keys", "keys.csv", "--dry-run")
    assert "takes 2 rows" in plan.stdout
    assert table.version == 0
    done = cli("erase", "t", "--keys", "keys.csv")

    assert "Version 0 can then no longer be read" in done.stderr
    assert "Backups" in done.stdout
    assert cli.json("erase", "t", "id=8")["rows"] == 1
    assert values(cli.folder / "t") == {"07": "kept"}
    assert files_holding("secret", cli.folder / "t", os.environ["HEADRACE_CACHE_DIR"]) == []
    assert cli("erase", "t", "id=8", "--readmit").stdout == "Readmitted 1 key.\n"


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["erase", "t"], 2, "either one key"),
        (["erase", "t", "idd=a"], 2, "headrace erase TABLE id=VALUE"),
        (["erase", "t", "--dryrun"], 2, "no flag --dryrun"),
        (["erase", "t", "--keys", "other.csv"], 1, "must have the key's columns"),
        (["delete", "t", "id=a", "--where", "TRUE"], 2, "either the row's key"),
        (["history", "t", "id=b"], 1, "No version that is kept"),
        (["restore", "t", "--version", 5], 1, "has no version 5"),
    ],
)
def test_a_mistake_changes_nothing(cli, arguments, status, words):
    (table := Table.create(cli.folder / "t", key="id")).upsert(rows(["a"]))
    (cli.folder / "other.csv").write_text("name\na\n")

    assert words in cli.error(*arguments, status=status)

    assert table.version == 0
