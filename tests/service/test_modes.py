"""The modes of landing folders, with the real service."""

import pytest

from headrace import Table
from support.cluster import up
from support.files import drop
from support.processes import wait_until
from support.readers import values
from support.tables import rows

CONFIG = """
flower.enabled = false

[tables.t]
path = "table"
key = "id"
shards = 2
mode = "sync"
landing = ["landing/exports", { path = "landing/fixes", mode = "patch" }]
options.settle_time = 0
"""


@pytest.mark.slow
def test_run_syncs_with_several_groups_and_remembers_the_mode(cli, landing, path):
    flags = "--key", "id", "--shards", 4, "--set", "settle_time=0", "--mode", "sync"
    drop(landing, "1.jsonl", rows(range(200), v="a"))
    drop(landing, "2/part-0.jsonl", rows(range(50, 150), v="a"))
    drop(landing, "2/part-1.jsonl", rows(range(150, 210), v="b"))
    drop(landing, "2/_SUCCESS", "")
    first = cli.json("run", landing, path, *flags, "--groups", 2, "--once")
    drop(landing, "3.jsonl", rows(range(50, 60), v="a"))
    drop(landing, "4/part-0.jsonl", rows([1], v="unfinished"))

    second = cli("run", landing, path, "--groups", 2, "--once", status=3)

    counts = [first[name] for name in ("inserted", "updated", "deleted", "unchanged")]
    assert (counts, first["files_loaded"]) == ([210, 50, 50, 100], 3)
    assert "3.jsonl is refused, because it would delete 150 of the table's 160" in second.stderr
    assert "4/part-0.jsonl waits. Its export is not whole until" in second.stderr
    assert values(path) == dict.fromkeys(range(50, 150), "a") | dict.fromkeys(range(150, 210), "b")


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--mode", "sync", "--format", "debezium"], "hold changes, not the whole table"),
        (["--mode", "sync", "--aggregate", "v=max"], "aggregates 'v'"),
        (["--mode", "patch", "--format", "dms"], "cannot be loaded as patches"),
    ],
)
def test_run_refuses_a_mode_that_could_load_nothing(cli, landing, path, flags, reason):
    refused = cli("run", landing, path, "--key", "id", "--once", *flags, status=2)

    assert reason in refused.stderr
    assert not path.exists()


@pytest.mark.slow
def test_up_gives_each_folder_its_mode(cli, landing, path):
    (cli.folder / "headrace.toml").write_text(CONFIG)
    drop(landing, "exports/1.jsonl", rows(range(9), v="a", w="a"))
    drop(landing, "fixes/2.jsonl", rows(range(4), w="fixed"))
    up(cli, "--groups", 2)
    table = Table.open(path)

    def has_loaded(count):
        return [file.status for file in table.files()] == ["loaded"] * count

    wait_until(lambda: has_loaded(2))
    assert table.get({"id": 3}) == {"id": 3, "v": "a", "w": "fixed"}
    drop(landing, "exports/3/part-0.jsonl", rows(range(3, 9), v="a", w="a"))
    drop(landing, "exports/3/_SUCCESS", "")
    wait_until(lambda: has_loaded(3))

    assert values(path, "w") == dict.fromkeys(range(3, 9), "a")
    changed = CONFIG.replace('mode = "sync"\n', "").replace("patch", "upsert")
    (cli.folder / "draft.toml").write_text(changed)
    checked = cli("check", "draft.toml")
    assert "fixes from patch to upsert" in checked.stdout
    assert "exports keeps the mode sync" in checked.stdout + checked.stderr
