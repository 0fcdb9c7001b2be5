"""Tables of format 1 migrate on their own, and the release then refuses them."""

import shutil

import pytest

from headrace import Table
from support.files import drop
from support.readers import values
from support.tables import counts, rows

CREATE = """
    table = Table.create(sys.argv[1], "id", sequence="n", options={"new_columns": "refuse"})
    table.upsert([{"id": 1, "n": 1, "v": 1}, {"id": 2, "n": 1, "v": 1}])
"""


def content_of(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


def test_reading_an_old_table_leaves_it_to_the_release(path, released):
    released.run(CREATE, path)
    before = content_of(path)

    table = Table.open(path)

    assert (table.get({"id": 1})["v"], len(table.to_arrow()), table.verify().ok) == (1, 2, True)
    assert content_of(path) == before


def test_the_first_write_migrates_with_what_the_release_last_set(path, released, released_cli):
    released.run(CREATE, path)
    table = Table.open(path)
    assert table.version == 0
    released_cli("alter", path, "--type", "v=long")

    written = table.upsert([*rows([1], n=2, v=2), *rows([2], n=2, v=1.5)], on_bad_rows="reject")

    assert (written.version, counts(written)) == (1, {"updated": 1, "rejected": 1})


@pytest.mark.parametrize("is_migrated", [True, False], ids=["migrated", "new"])
def test_the_release_refuses_a_table_of_this_one(
    path, landing, released, released_cli, is_migrated
):
    if is_migrated:
        released.run(CREATE, path)
    table = Table.open(path) if is_migrated else Table.create(path, "id", sequence="n")
    table.upsert(rows([1], n=2, v=2))
    file, before = drop(landing, "a.csv", "id,n,v\n1,3,3\n"), content_of(path)

    for command in (
        ["upsert", path, file],
        ["run", landing, path, "--once"],
        ["alter", path, "--set", "max_buckets=1"],
        ["compact", path, "--full"],
        ["vacuum", path, "--retention", "0", "--force"],
    ):
        assert "upgrade Headrace" in released_cli.error(*command)
    assert "already" in released_cli.error("adopt", path, "--key", "id")
    assert content_of(path) == before


def test_a_released_writer_that_has_the_table_open_stops_at_the_migration(path, released):
    program = f"""{CREATE}
    print("open")
    input()
    for attempt in (
        lambda: table.upsert([{{"id": 1, "n": 9, "v": 9.5}}]),
        lambda: table.delete([{{"id": 2, "n": 9}}]),
        lambda: table.vacuum(0, force=True),
        lambda: table.compact(full=True),
    ):
        try:
            attempt()
        except headrace.UnsupportedTable:
            print("refused")
    """
    with released.start(program, path) as old:
        assert old.stdout.readline() == "open\n"
        Table.open(path).upsert(rows([1], n=2, v=2))
        printed, _ = old.communicate("\n", timeout=100)

    assert printed.split() == ["refused"] * 4
    assert (values(path), Table.open(path).verify().ok) == ({1: 2, 2: 1}, True)


def test_a_copy_that_the_release_adopted_with_other_shards_is_mended(tmp_path, path, released):
    released.run('Table.create(sys.argv[1], "id").upsert([{"id": n} for n in range(100)])', path)
    copy = shutil.copytree(path, tmp_path / "copy", ignore=shutil.ignore_patterns("_headrace"))
    released.run('Table.adopt(sys.argv[1], "id", shards=4)', copy)

    assert counts(Table.open(copy).upsert(rows(range(50)))) == {"updated": 50}
    assert counts(Table.open(copy).upsert(rows(range(100)))) == {"updated": 100}


@pytest.mark.slow
def test_files_that_the_release_left_waiting_after_a_restore_load(
    cli, released_cli, tmp_path, landing, path
):
    run = "run", landing, path, "--key", "id", "--set", "settle_time=0", "--once"
    for key in range(3):
        drop(landing, f"{key}.csv", f"id,v\n{key},old\n")
    released_cli(*run, "--set", "max_files_per_batch=1")
    for lost in sorted(path.glob("_headrace/landing/*/0*.json"))[1:]:
        lost.unlink()  # As its running service left the log of a restored table.
    released_cli("upsert", path, drop(tmp_path, "newer.csv", "id,v\n2,newer\n"))
    drop(landing, "3.csv", "id,v\n3,new\n")

    assert cli.json(*run)["files_loaded"] == 1
    assert values(path) == {0: "old", 1: "old", 2: "newer", 3: "new"}
