"""The definition changes only by a commit, and every writer follows it."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import headrace
from headrace import Table
from headrace.table.admin.altering import set_options
from headrace.table.core.documents import encode_document
from support.files import age, drop
from support.landing import load
from support.processes import wait_until
from support.readers import values
from support.tables import before_next_commit, counts, open_view, rows


def test_an_open_table_follows_a_declared_type_and_an_option(cli, path):
    older = Table.create(path, key="id")
    older.upsert(rows([1], qty=1))

    cli("alter", path, "--type", "qty=integer", "--set", "new_columns=refuse")

    assert counts(older.upsert(rows([2], qty=1.5), on_bad_rows="reject")) == {"rejected": 1}
    with pytest.raises(headrace.InvalidInput):
        older.upsert(rows([2], qty=1, other=1))
    assert str(older.schema.field("qty").type) == "int32"


def test_a_table_without_columns_follows_too(cli, path):
    older = Table.create(path, key="id")

    cli("alter", path, "--type", "qty=string")
    older.upsert(rows([1], qty=1))

    assert (older.version, values(path, "qty")) == (0, {1: "1"})


def test_a_type_that_is_declared_during_a_widening_stands(cli, path, monkeypatch):
    table = Table.create(path, key="id")
    table.upsert(rows([1], qty=1))
    before_next_commit(monkeypatch, lambda: cli("alter", path, "--type", "qty=long"))

    assert counts(table.upsert(rows([2], qty=1.5), on_bad_rows="reject")) == {"rejected": 1}
    assert str(table.schema.field("qty").type) == "int64"


def test_two_changes_of_options_at_once_both_hold(path):
    Table.create(path, key="id").upsert(rows([1]))
    stores = {name: open_view(path) for name in ("max_buckets", "max_fetchers", "target_row_num")}

    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: set_options(stores[name], {name: 7}), stores))

    assert open_view(path).definition.options == dict.fromkeys(stores, 7)


@pytest.mark.slow
def test_a_running_service_follows_an_option_at_its_next_write(cli, landing, path):
    drop(landing, "1.csv", "id,op\n1,I\n2,I\n")
    cli.start("run", landing, path, "--key", "id", "--set", "settle_time=0")
    wait_until(lambda: (path / "_delta_log" / f"{0:020}.json").exists())

    cli("alter", path, "--set", "delete_when=op=D")
    drop(landing, "2.csv", "id,op\n1,D\n3,I\n")

    wait_until(lambda: 3 in values(path, "op"))
    assert values(path, "op") == {2: "I", 3: "I"}


def test_files_that_were_read_ahead_are_read_again_after_a_change(landing, path, monkeypatch):
    worker = load(landing, path, {"1.csv": "id,op\n1,I\n"})
    drop(landing, "2.csv", "id,op\n1,D\n")
    before_next_commit(monkeypatch, lambda: set_options(open_view(path), {"delete_when": "op=D"}))

    worker.run()

    assert values(path, "op") == {}


def test_vacuum_keeps_only_the_current_definition(path):
    table = Table.create(path, key="id")
    table.upsert(rows([1]))
    set_options(open_view(path), {"max_buckets": 3})
    age(path, 60)
    table.upsert(rows([1]))

    table.vacuum(0, force=True)

    assert len(list(path.glob("_headrace/definitions/*"))) == 1
    assert open_view(path).options.max_buckets == 3


@pytest.mark.parametrize("by_hand", [False, True], ids=["by a later release", "by hand"])
@pytest.mark.parametrize(
    ("files", "addition"),
    [
        ("table.json", lambda stored: stored.update(novelty=1)),
        ("table.json", lambda stored: stored["options"].update(novelty=1)),
        ("definitions/*", lambda stored: stored["features"].append("novelty")),
        ("definitions/*", lambda stored: stored["options"].update(new_columns="novelty")),
        ("state/*", lambda stored: stored.update(novelty=1)),
        ("state/*", lambda stored: stored["journals"]["idempotency"][0].update(novelty=1)),
    ],
)
def test_what_this_release_does_not_know_is_refused_by_name(path, files, addition, by_hand):
    Table.create(path, key="id").upsert(rows([1]), idempotency_key="k")
    file = max(path.glob(f"_headrace/{files}"))
    addition(stored := json.loads(file.read_text()))
    if by_hand:
        file.write_text(json.dumps(stored))
    else:
        file.write_bytes(encode_document({n: v for n, v in stored.items() if n != "checksum"}))
    before = set(path.rglob("*"))

    with pytest.raises(headrace.UnsupportedTable, match=r"'novelty'.*upgrade Headrace"):
        Table.open(path).upsert(rows([2]))
    assert set(path.rglob("*")) == before


@pytest.mark.parametrize(("was", "key", "shards"), [(1, "id", 4), (4, "id", 1), (4, "code", 4)])
@pytest.mark.parametrize("in_place", [False, True], ids=["copied", "in place"])
def test_a_table_without_its_headrace_folder_can_be_adopted_anew(
    tmp_path, path, was, key, shards, in_place
):
    batch = [{"id": n, "code": -n, "v": "old"} for n in range(1000)]
    Table.create(path, key="id", shards=was).upsert(batch, idempotency_key="k")
    copy = path if in_place else shutil.copytree(path, tmp_path / "copy")
    shutil.rmtree(copy / "_headrace")

    table = Table.adopt(copy, key=key, shards=shards)

    changed = [row | {"v": "new"} for row in batch[:900]]
    assert counts(table.upsert(changed, idempotency_key="k")) == {"updated": 900}
    table.compact(full=True)
    assert sum(bucket.rows for bucket in table.buckets()) == len(values(copy)) == 1000
    assert Table.open(copy).verify().ok
