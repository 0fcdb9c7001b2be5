import datetime as dt
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import write_deltalake

import headrace
from headrace import InvalidUsage, Table, VersionNotFound
from headrace.delta.log import upkeep as log_upkeep
from headrace.table.admin.erasure.erasing import AFTER_STEP, Erasure
from headrace.table.core import transaction
from headrace.table.reading import stored_keys
from support.readers import READERS, by_key, read_deltalake
from support.residue import files_holding
from support.tables import before_next_commit, counts, open_view, rows

# It sorts last, so that it is a file's greatest value.
SECRET = "zz-top-secret"
ADA = {"id": 7, "at": 5, "name": SECRET, "n": 1}


def people(keys, at=1):
    return [{"id": key, "at": at, "name": f"person {key}", "n": key} for key in keys]


def residue(path):
    return files_holding(SECRET, path, os.environ["HEADRACE_CACHE_DIR"])


def others(table):
    return {key: row for key, row in by_key(table.to_arrow()).items() if key != 7}


DEFINITIONS = {
    "plain": {},
    "sequence": {"sequence": "at", "shards": 3},
    "partitioned by the value": {"partition_by": "name"},
    "no vectors": {"deletion_vectors": False},
    "mapped": {"options": {"column_mapping": True}},
    "sums": {"aggregate": {"n": "sum"}},
    "scd2": {"sequence": "at", "scd2": True, "scd2_ignore": ["name"]},
}


@pytest.mark.parametrize("kind", DEFINITIONS)
@pytest.mark.parametrize("before", ["live", "deleted", "deleted and vacuumed"])
def test_no_file_has_an_erased_value_raw_or_decoded(path, tmp_path, kind, before):
    definition = dict(DEFINITIONS[kind])
    options = {"patch_cache": True, "checkpoint_interval": 3} | definition.pop("options", {})
    table = Table.create(path, key="id", options=options, **definition)
    table.upsert([*people(range(7)), ADA])
    table.upsert([ADA | {"at": 6}, *people(range(8, 12))])
    table.patch([{"id": 7, "at": 7, "n": 2}, {"id": 3, "at": 7, "n": 2}])
    bad = [ADA | {"n": "x"}, ADA | {"id": 2, "n": "y", "name": "kept"}]
    table.upsert(bad, on_bad_rows="reject", idempotency_key="bad")
    (tmp_path / "a.csv").write_text(
        f"id,at,name,n\n4,8,four,4\n007,8,{SECRET},1,more\n5,8,five,5,more\n"
    )
    table.load(tmp_path / "a.csv")
    (path / f"shard0-bucket0-{'0' * 32}.parquet").write_bytes(f"half of {SECRET}".encode())
    if before != "live":
        table.delete([{"id": 7, "at": 9}])
    if before == "deleted and vacuumed":
        table.compact(full=True)
        table.vacuum(0, force=True)
    kept = sorted(map(str, (r for r in table.to_arrow().to_pylist() if r["id"] != 7)))
    assert len(residue(path)) > 3

    done = table.erase([{"id": 7}])

    assert residue(path) == []
    assert (done.keys, done.rejects) == (1, 2)
    assert sorted(map(str, table.to_arrow().to_pylist())) == kept
    assert [r.record for r in table.rejects()] == [
        '{"id": 2, "at": 5, "name": "kept", "n": "y"}',
        "",
        "5,8,five,5,more",
    ]
    assert table.verify().problems == ()


def test_other_readers_and_other_handles_go_on_after_an_erase(path):
    table, other = Table.create(path, key="id"), Table.open(path)
    other.upsert([*people(range(5)), ADA])
    kept = others(table)

    table.erase([{"id": 7}])

    assert all(by_key(read(path)) == kept for read in READERS)
    assert counts(other.upsert(people([4, 5]))) == {"updated": 1, "inserted": 1}
    other.compact()
    assert other.vacuum(0, force=True).oldest_version == table.version


def test_the_rejects_beside_an_erased_one_still_replay(path):
    table = Table.create(path, key="id")
    table.upsert(people([0]))
    table.upsert(
        [ADA | {"id": n, "n": "x", "name": f"p{n}"} for n in range(5, 10)], on_bad_rows="reject"
    )

    table.erase([{"id": 7}])
    table.alter(types={"n": "string"})

    assert counts(table.replay_rejects()) == {"inserted": 4}
    assert (sorted(by_key(table.to_arrow())), table.rejects()) == ([0, 5, 6, 8, 9], [])


def test_a_key_that_is_the_secret_goes_too(path):
    table = Table.create(path, key=["region", "name"], sequence="at")
    table.upsert([ADA | {"region": "eu"}, ADA | {"region": "eu", "name": "bob"}])
    table.delete([ADA | {"region": "eu"}])
    table.upsert([ADA | {"region": "eu", "at": 6}])

    table.erase([{"region": "eu", "name": SECRET}])

    assert (residue(path), table.to_arrow()["name"].to_pylist()) == ([], ["bob"])


def test_it_finds_rows_from_before_a_rename_and_a_wider_key(path):
    schema = pa.schema({"id": pa.int32(), "at": pa.int64(), "name": pa.string(), "n": pa.int64()})
    table = Table.create(path, key="id", schema=schema, deletion_vectors=False)
    table.upsert([ADA, *people([1])])
    table.delete([{"id": 7}])
    table.alter(types={"id": "long"})
    table.alter(rename_columns={"id": "n", "n": "id"})

    table.erase([{"n": 7}])

    assert residue(path) == []


def test_only_the_files_that_held_the_key_are_rewritten(path):
    table = Table.create(path, key="id", partition_by="n")
    table.upsert([*people(range(2, 6)), ADA, ADA | {"id": 8, "name": "bob"}])
    table.upsert([ADA | {"n": 2}])
    before = {file.path for file in table._view.snapshot.files.values()}

    done = table.erase([{"id": 7}])

    table.status()
    gone = before - table._view.snapshot.files.keys()
    assert sorted(name.partition("/")[0] for name in gone) == ["n=1", "n=2"]
    assert (done.rows, done.files_rewritten) == (1, 2)


def test_a_dry_run_changes_nothing_and_says_what_the_erase_then_does(path):
    table = Table.create(path, key="id")
    for batch in ([ADA], people([1]), people([2])):
        table.upsert(batch)
    before = {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}

    plan = table.erase([{"id": 7}], dry_run=True)

    assert {file: file.read_bytes() for file in path.rglob("*") if file.is_file()} == before
    done = table.erase([{"id": 7}])
    assert (plan.rows, plan.versions_lost) == (done.rows, done.versions_lost) == (1, 3)
    assert any("Backups" in place for place in done.unreached)
    with pytest.raises(VersionNotFound):
        table.restore(2)


def test_it_takes_only_the_history_that_had_the_key(path):
    table = Table.create(path, key="id")
    table.upsert([ADA])
    table.delete([{"id": 7}])
    versions = [table.upsert(people([n])).version for n in range(3)]

    assert table.erase([{"id": 99}]).versions_lost == 0
    assert table.to_arrow(0).to_pylist() == [ADA]
    done = table.erase([{"id": 7}])

    assert (done.oldest_version, residue(path)) == (versions[0], [])
    assert counts(table.restore(versions[0])) == {"deleted": 2}


def test_only_a_newer_sequence_brings_the_key_back(path):
    table = Table.create(path, key="id", sequence="at", options={"tombstone_retention": 0})
    table.upsert([ADA])
    table.erase([{"id": 7}])
    table.truncate()
    table.alter(types={"at": "double"})
    table.erase([{"id": 7}])

    late = table.upsert([ADA | {"at": 4}, ADA, *people([1])])

    assert (counts(late), residue(path)) == ({"stale": 2, "inserted": 1}, [])
    assert "erased key" in late.notices[0]
    again = table.upsert([ADA | {"at": 6, "name": "new"}])
    assert counts(again) == {"inserted": 1}
    assert "has a row again" in again.notices[0]


@pytest.mark.parametrize("write", ["upsert", "patch", "sync", "stream"])
def test_without_a_sequence_the_key_stays_out_until_it_is_readmitted(path, write):
    table = Table.create(path, key="id")
    table.upsert([ADA, *people([1])])
    table.erase([{"id": 7}])
    late = [ADA, *people([1])]

    if write == "stream":
        result = table.upsert(pa.Table.from_pylist(late).to_reader())
    else:
        result = getattr(table, write)(late)

    assert (result.stale, residue(path)) == (1, [])
    assert table.readmit([{"id": 7}, {"id": 1}]) == 1
    assert counts(table.upsert([ADA])) == {"inserted": 1}


@pytest.mark.parametrize("step", [1, 2, 3, 4])
def test_the_next_erase_finishes_one_that_crashed(path, step):
    table = Table.create(path, key="id")
    table.upsert([ADA, *people(range(3))])
    table.upsert([ADA | {"n": 2}])

    def crash(number):
        if number == step:
            raise KeyboardInterrupt

    with AFTER_STEP.enabled(crash), pytest.raises(KeyboardInterrupt):
        table.erase([{"id": 7}])

    assert "erase" in table.verify().problems[0]
    with pytest.raises((InvalidUsage, VersionNotFound)):
        table.restore(1)
    Table.open(path).erase([{"id": 99}])
    assert (residue(path), table.verify().problems, len(table.to_arrow())) == ([], (), 3)


@pytest.mark.parametrize("rival", ["compaction", "retyping", "write", "restore"])
def test_work_that_began_before_an_erase_cannot_put_the_value_back(path, rival):
    table = Table.create(path, key="id")
    table.upsert([ADA, *people([1])])
    table.upsert(people([1, 2], at=2) + ([ADA | {"name": "other"}] if rival == "restore" else []))
    raced = []

    def erase_first(operation):
        if not raced:
            raced.append(operation)
            Table.open(path).erase([{"id": 7}])

    transaction.BEFORE_COMMIT.enable(erase_first)
    if rival == "compaction":
        table.compact(full=True)
    elif rival == "retyping":
        table.alter(types={"n": "double"})
    elif rival == "write":
        assert counts(table.upsert([ADA, *people([2], at=2)])) == {"stale": 1, "updated": 1}
    else:
        with pytest.raises(VersionNotFound):
            table.restore(0)

    assert raced
    assert residue(path) == []
    assert {key: row["at"] for key, row in by_key(table.to_arrow()).items()} == {1: 2, 2: 2}


def test_a_new_type_that_copies_the_masked_row_during_an_erase_is_found_too(path):
    table, raced = Table.create(path, key="id"), []
    table.upsert([ADA, *people([1])])

    def retype_first(operation):
        if operation == "OPTIMIZE" and not raced:
            raced.append(operation)
            Table.open(path).alter(types={"n": "double"})

    transaction.BEFORE_COMMIT.enable(retype_first)
    table.erase([{"id": 7}])

    assert (raced, residue(path), len(table.to_arrow())) == (["OPTIMIZE"], [], 1)


def test_writes_and_compactions_go_on_beside_erases(path):
    table = Table.create(path, key="id", sequence="at", options={"compact_min_files": 3})
    table.upsert([ADA | {"id": n} for n in range(100, 104)] + people(range(20)))
    finished = threading.Event()

    def write():
        own, at = Table.open(path), 1
        while not finished.is_set():
            own.upsert(people(range(20), at := at + 1))
            finished.wait(0.02)
        return at

    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write)
        try:
            for key in range(100, 104):
                table.erase([{"id": key}])
        finally:
            finished.set()

    assert by_key(table.to_arrow()) == {
        row["id"]: row for row in people(range(20), writing.result())
    }
    assert (residue(path), table.verify().problems) == ([], ())


def test_a_running_subscriber_gets_the_delete_and_a_stopped_one_is_named(path):
    table = Table.create(path, key="id")
    table.upsert([ADA, *people([1])])
    for batch in headrace.subscribe(path, name="stopped"):
        batch.ack()
    feed, seen = headrace.subscribe(path, name="running", follow=True, since="latest"), []

    def follow():
        for batch in feed:
            seen.extend(batch.rows.to_pylist() if batch.kind == "rows" else [])
            batch.ack()
            if any(row["id"] == 2 for row in seen):
                feed.close()

    with ThreadPoolExecutor(1) as pool, feed:
        following = pool.submit(follow)
        assert table.erase([{"id": 7}], dry_run=True).subscriptions_lost == ("stopped",)
        assert table.erase([{"id": 7}]).subscriptions_lost == ("stopped",)
        table.upsert(people([2]))
        following.result(60)

    assert [(row["id"], row["_change_type"]) for row in seen] == [(7, "delete"), (2, "insert")]
    with pytest.raises(headrace.HistoryExpired):
        list(headrace.subscribe(path, name="stopped"))


def test_a_stopped_subscriber_that_has_read_the_delete_keeps_its_place(path):
    table = Table.create(path, key="id")
    table.upsert([ADA, *people([1])])
    table.delete([{"id": 7}])
    for batch in headrace.subscribe(path, name="nightly"):
        batch.ack()

    assert table.erase([{"id": 7}]).subscriptions_lost == ()

    table.upsert(people([2]))
    batches = [b.rows for b in headrace.subscribe(path, name="nightly") if b.kind == "rows"]
    assert pa.concat_tables(batches)["id"].to_pylist() == [2]


def test_another_programs_stray_files_go_only_if_they_hold_the_key(path):
    table = Table.create(path, key="id")
    table.upsert([ADA, *people([1])])
    (path / "backup").mkdir()
    strays = {"theirs.parquet": [ADA], "pending.parquet": people([3]), "backup/a.parquet": [ADA]}
    for name, own in strays.items():
        pq.write_table(pa.Table.from_pylist(own), path / name)

    done = table.erase([{"id": 7}])

    assert residue(path) == [str(path / "backup/a.parquet")]
    assert (path / "pending.parquet").exists()
    assert "backup/a.parquet" in done.unreached[-1]


@pytest.mark.parametrize(
    ("keys", "words"),
    [([], "no key to erase"), ([{"name": "x"}], "each key column"), ([{"id": "x"}], "No row can")],
)
def test_wrong_keys_are_refused_before_anything_is_lost(path, keys, words):
    table = Table.create(path, key="id")
    table.upsert(rows([1]))

    with pytest.raises(InvalidUsage, match=words):
        table.erase(keys)

    assert table.version == 0


def test_a_second_erase_does_not_move_a_subscriber_that_has_lost_its_place(path):
    table = Table.create(path, key="id")
    table.upsert([ADA, *people([1, 2])])
    for batch in headrace.subscribe(path, name="nightly"):
        batch.ack()

    lost = [table.erase([{"id": key}]).subscriptions_lost for key in (7, 99)]

    assert lost == [("nightly",), ("nightly",)]
    with pytest.raises(headrace.HistoryExpired):
        list(headrace.subscribe(path, name="nightly"))


def test_a_reject_that_only_has_the_keys_value_in_another_column_stays(path):
    table = Table.create(path, key="id")
    table.upsert(people([1]))
    bad = [{"id": None, "n": 7}, {"id": "B22", "name": "7 High St"}, {"id": "#7", "name": SECRET}]
    table.upsert(bad, on_bad_rows="reject", idempotency_key="bad")

    done = table.erase([{"id": 7}])

    assert (done.absent, residue(path)) == (1, [])
    assert [(r.line, bool(r.record)) for r in table.rejects()] == [(1, True), (2, True), (3, False)]


def test_a_line_that_cannot_be_parsed_is_found_by_debeziums_spelling_of_a_date(path, tmp_path):
    table = Table.create(path, key="day")
    table.upsert([{"day": dt.date(2024, 1, 2), "v": "a"}])
    (tmp_path / "a.jsonl").write_text(
        f'{{"day": "2024-01-03"}}\n{{"day": 19724, "v": "{SECRET}"\n{{}}\n'
    )
    table.load(tmp_path / "a.jsonl")
    assert residue(path)

    table.erase([{"day": "2024-01-02"}])

    assert residue(path) == []


@pytest.mark.parametrize("name", ["v2", "env=dev"])
def test_a_table_inside_the_folder_is_left_whole(path, name):
    table = Table.create(path, key="id")
    table.upsert(people([1]))
    (inner := Table.create(path / name, key="id")).upsert([ADA])

    table.erase([{"id": 7}])

    assert inner.get({"id": 7}) == ADA


def test_a_table_that_shares_a_partition_folder_loses_no_file_and_shelters_none(path):
    table = Table.create(path, key="id", partition_by="day")
    table.upsert([{"id": 7, "day": 1}])
    (own,) = path.glob("day=1/*.parquet")
    write_deltalake(path / "day=1", pa.table({"id": [7]}))

    table.erase([{"id": 7}])

    assert read_deltalake(path / "day=1")["id"].to_pylist() == [7]
    assert not own.exists()


def test_the_versions_that_an_erase_keeps_are_restored_with_their_deletes_and_floors(path):
    table = Table.create(path, key="id", sequence="at")
    table.upsert(people([1, 2]))
    good = table.delete(people([1], at=5)).version
    table.truncate()
    table.truncate(sequence=100)
    table.erase([{"id": 99}])
    table.alter(drop_columns=["name"])

    table.restore(good)

    assert counts(table.upsert(people([1, 2], at=2))) == {"stale": 1, "updated": 1}


def test_a_key_that_returns_during_its_erase_is_reported(path):
    table = Table.create(path, key="id", sequence="at")
    table.upsert([ADA, *people([1])])
    AFTER_STEP.enable(lambda step: Table.open(path).upsert(people([7], at=10 + step)))

    done = table.erase([{"id": 7}])

    assert "erase them again" in done.unreached[-1]
    assert (residue(path), table.verify().problems) == ([], ())


@pytest.mark.parametrize("stalled", ["commit", "checkpoint", "erase"])
def test_a_file_that_is_written_to_the_log_during_an_erase_does_not_keep_the_value(
    path, monkeypatch, stalled
):
    table, raced = Table.create(path, key="id", partition_by="name"), []
    table.upsert([ADA, *people([1, 2])])
    table.upsert(people([3]))

    def erase_first(*_):
        if not raced:
            raced.append(Table.open(path))
            raced[0].erase([{"id": 7}])

    def encode_slowly(*arguments, encode=log_upkeep.encode_checkpoint):
        encoded = encode(*arguments)
        erase_first()
        return encoded

    monkeypatch.setattr(log_upkeep, "encode_checkpoint", encode_slowly)
    if stalled == "commit":
        before_next_commit(monkeypatch, erase_first)
        with pytest.raises(headrace.CommitUnknown):
            table.upsert([ADA])
        raced[0].erase([{"id": 7}])  # Its data file is a crash's orphan.
    elif stalled == "checkpoint":
        table.compact()
    else:
        table.erase([{"id": 1}])

    assert raced
    assert (residue(path), table.verify().problems) == ([], ())
    assert {2, 3} <= by_key(READERS[0](path)).keys()


@pytest.mark.parametrize("is_compacted", [False, True])
def test_a_record_that_a_restore_has_undone_is_late_too(path, is_compacted):
    table = Table.create(path, key="id", sequence="at")
    table.upsert(people([1, 7]))
    table.upsert([ADA, *people([2])])
    table.restore(0)
    if is_compacted:
        table.compact(full=True)

    table.erase([{"id": 7}])

    assert counts(table.upsert([ADA, *people([7], at=6)])) == {"stale": 1, "inserted": 1}


def test_a_later_deletes_condition_that_names_the_key_goes(path):
    table = Table.create(path, key="name")
    table.upsert([ADA])
    table.delete([ADA])
    table.upsert(people([1, 2]))
    table.delete_where(f"name IN ('{SECRET}', 'person 1')")

    table.erase([ADA])

    assert residue(path) == []


def test_an_erase_follows_the_log_on_from_where_its_preview_left_it(path):
    table = Table.create(path, key="id", sequence="at")
    table.upsert(people([1, 2]))
    view = open_view(path)
    erasure = Erasure(view, stored_keys(view, [{"id": 7}]), [])
    assert erasure.preview().versions_lost == 0
    table.upsert(people([7]))
    table.delete(people([7], at=5))

    assert erasure.run().oldest_version == 3
