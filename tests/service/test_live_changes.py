"""Editing `headrace.toml` under a running cluster, and checking it first."""

import pytest

import headrace
from headrace import Table
from headrace.cluster.status import StatusReader
from support.cluster import Producer, up, write_config
from support.files import drop
from support.processes import wait_until
from support.readers import by_key, read_deltalake, values
from support.tables import counts, open_view, rows

NO_FLOWER = {"enabled": False}


@pytest.mark.slow
def test_tables_are_added_changed_and_removed_while_another_is_written(cli, landing):
    def declare(said, **top):
        before = cli.stderr.count(said)
        write_config(cli.folder, tables, flower=NO_FLOWER, **top)
        wait_until(lambda: cli.stderr.count(said) > before)

    def served():
        return {table["name"] for table in reader.read()["tables"]}

    lake = cli.folder / "lake"
    tables = {"steady": {}, "going": {}, "faulty": {"shards": "two"}}
    write_config(cli.folder, tables, flower=NO_FLOWER)
    _, url = up(cli)
    client, reader = headrace.connect(url), StatusReader(url)
    assert "Not taken up: headrace.toml: tables.faulty.shards" in cli.stderr
    client.upsert("going", rows([1], v=1)).wait(60)
    producer = Producer(client, "steady", 0)

    with producer.pushing() as sent:
        workers = set(cli.processes("headrace_workers"))
        drop(landing, "a.jsonl", rows([1], v="landed"))
        tables |= {"faulty": {"landing": str(landing), "options": {"settle_time": 0}}}
        del tables["going"]
        declare("Removing going.")
        wait_until(lambda: served() == {"steady", "faulty"})
        with pytest.raises(headrace.TableNotFound):
            client.upsert("going", rows([2]))

        tables["steady"] = {"options": {"compact_min_files": 3}}
        declare("Changing steady.")
        wait_until(lambda: open_view(lake / "steady").options.compact_min_files == 3)

        tables["steady"] = {"key": "other"}
        declare("Not taken up: headrace.toml: tables.steady")
        (cli.folder / "headrace.toml").write_text("[tables")
        wait_until(lambda: any("not valid TOML" in p for p in reader.read()["problems"]))

        tables["steady"] = {"path": "headrace.toml/steady"}
        declare("Changing steady.")
        wait_until(lambda: any("steady is failing" in p for p in reader.read()["problems"]))

        tables["steady"] = {}
        declare("Changing steady.", groups=2)
        wait_until(lambda: [g["is_live"] for g in reader.read()["groups"]] == [True, True])
        wait_until(lambda: not reader.read()["problems"])
        assert workers < set(cli.processes("headrace_workers"))

    assert [counts(receipt.wait(60)) for receipt, _ in sent] == [wanted for _, wanted in sent]
    assert by_key(read_deltalake(lake / "steady")) == producer.model.rows
    wait_until(lambda: Table.open(lake / "faulty").version is not None)
    assert (values(lake / "faulty"), values(lake / "going")) == ({1: "landed"}, {1: 1})


def test_check_says_what_would_change_and_every_mistake_and_changes_nothing(cli):
    for name in ("same", "tuned", "rekeyed"):
        Table.create(cli.folder / "lake" / name, key="id")
    tables = {"same": {}, "tuned": {"options": {"compact_min_files": 3}}, "new": {"landing": "in"}}
    write_config(cli.folder, tables)
    before = sorted(cli.folder.rglob("*"))

    assert cli("check").stdout.splitlines() == [
        "tuned: would change compact_min_files from 8 to 3.",
        f"new: would create {cli.folder}/lake/new; load {cli.folder}/in.",
        f"new: The landing folder {cli.folder}/in does not exist yet.",
        "1 table would stay as before.",
    ]
    write_config(cli.folder, tables | {"rekeyed": {"key": "other"}, "typo": {"shard": 2}})
    typo, rekeyed = cli.json("check", status=2)["mistakes"]
    assert "tables.typo.shard is not a setting; did you mean 'shards'?" in typo
    assert "was created with key id" in rekeyed
    assert sorted(cli.folder.rglob("*")) == before


@pytest.mark.slow
def test_check_compares_a_draft_with_what_is_served_and_beat_tells_what_stays(cli, redis_server):
    def mistakes():
        return StatusReader(redis_server.url).read()["mistakes"]

    old = {"landing": "in", "glob": "*.csv", "delete_when": "v=9"}
    tables, draft = {"a": old, "b": {"landing": "b"}, "c": {}}, cli.folder / "draft.toml"
    edited = {"z": {"path": "lake/a"}, "a": {"landing": "in"}, "b": {}}
    write_config(cli.folder, edited)
    (cli.folder / "headrace.toml").rename(draft)
    write_config(cli.folder, tables, subscriptions={"s": {"tables": "c"}})
    cli.start("beat", "--redis", redis_server.url)
    assert "Nothing publishes the subscription s;" in wait_until(mistakes)[0]

    found = cli.json("check", draft, "--redis", redis_server.url, status=2)
    draft.rename(cli.folder / "headrace.toml")

    assert found["changes"] == {
        "a": [f"change the glob of {cli.folder}/in from *.csv to *"],
        "b": [f"stop loading {cli.folder}/b"],
        "c": ["stop serving it, and keep its files"],
    }
    assert "keeps delete_when=v=9" in found["warnings"]["a"][-1]
    (refusal,) = (mistake.partition(": ")[2] for mistake in found["mistakes"])
    wait_until(lambda: mistakes() == [f"headrace.toml: {refusal}"])
    assert refusal.startswith("tables.z: Its path overlaps")
    assert ("keeps delete_when" in cli.stderr, "--name s --drop" in cli.stderr) == (True, True)
