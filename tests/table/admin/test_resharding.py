"""Resharding beside the library's writers. `tests/cluster/worker` has it beside groups."""

import json
import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

import headrace
from headrace import Table
from headrace.inputs import streams
from headrace.inputs.batch import Operation
from headrace.inputs.rows import batch_from_rows
from headrace.inputs.truncates import truncating_batch
from headrace.sources.postgres.chunks import POLICY, SOURCE, Chunk, ChunkSource, LogPosition, Span
from headrace.table.admin.resharding.reshard import reshard as reshard_view
from headrace.table.core.fence import ShardFence
from headrace.table.core.keys.hashing import Hashes, hash_keys
from headrace.table.core.keys.sharding import Sharding
from headrace.table.core.transaction import AFTER_COMMIT, transact
from headrace.table.index import shard_index
from headrace.table.index.index_folder import default_cache_dir
from headrace.table.maintenance import compaction_policy
from headrace.table.standalone import StandaloneWriter
from headrace.table.write.ingest import ingest
from headrace.table.write.write import Write
from support.files import drop
from support.readers import READERS, by_key, read_deltalake, values
from support.resharding import SUMS, ones, reshard, sums
from support.tables import before_next_commit, counts, open_view, rows, table_with_clock


def rows_by_shard(table):
    found = Counter()
    for bucket in table.buckets():
        found[bucket.shard] += bucket.rows
    return found


@pytest.mark.parametrize(("old", "new"), [(1, 1024), (3, 7), (1024, 1000), (6, 4), (7, 1)])
def test_ranges_of_hashes_agree_with_the_shards_of_their_keys(old, new):
    before = Sharding(old)
    after = Sharding(new, seams=tuple(before.starts))
    tops = np.array([n for start in after.starts for n in (start, (start - 1) % 2**32)], np.uint64)
    hashes = Hashes(tops << np.uint64(32), tops)
    stripes = after.stripes_of(hashes).tolist()

    for stripe, was, now in zip(stripes, hashes.shards(old), hashes.shards(new), strict=True):
        assert after.shard_of(stripe) == now
        assert stripe in after.stripes_in(now)
        assert before.stripes_meeting(after, [stripe]) == {was}
        assert was in before.shards_meeting(after, now)


@pytest.mark.parametrize("vectors", [True, False])
@pytest.mark.parametrize(("old", "new"), [(1, 4), (3, 2)])
def test_a_resharded_table_has_the_rows_and_buckets_of_one_that_was_made_so(
    path, old, new, vectors
):
    keywords = {"partition_by": "p", "deletion_vectors": vectors}
    keywords["options"] = {"target_row_num": 20}
    records = [{"id": n, "p": n % 2, "v": n} for n in range(300)]
    table = Table.create(path, key="id", shards=old, **keywords)
    made = Table.create(path.with_name("made"), key="id", shards=new, **keywords)
    table.upsert(records), made.upsert(records)

    done = reshard(path, new)

    assert (done.shards_before, done.shards, done.rows_moved, done.groups) == (old, new, 300, ())
    for each in (table, made):
        assert counts(each.upsert(rows(range(280, 340), p=0, v=0))) == {
            "inserted": 40,
            "updated": 20,
        }
    assert [b.rows for b in table.buckets() if b.partition["p"] == 0] == [
        b.rows for b in made.buckets() if b.partition["p"] == 0
    ]
    assert rows_by_shard(table) == rows_by_shard(made)
    assert all(by_key(read(path)) == by_key(made.to_arrow()) for read in READERS)
    assert table.verify().problems == ()


def test_the_switch_rewrites_no_file_and_no_key_is_indexed_again(path, rows_read, monkeypatch):
    monkeypatch.setattr(shard_index, "UNSTORED_ENTRIES_MAX", 0)
    table = Table.create(path, key="id", shards=2)
    table.upsert(rows(range(100), v=0))
    files = set(open_view(path).snapshot.files)

    for shards in (5, 1024, 1):
        assert reshard(path, shards, rewrite=False).rows_moved == 0
    assert set(open_view(path).snapshot.files) == files
    assert counts(table.upsert(rows(range(90, 110), v=1))) == {"inserted": 10, "updated": 10}
    assert counts(Table.open(path).delete(rows([0, 95, 200]))) == {"deleted": 2, "absent": 1}

    assert rows_read == []
    assert table.verify().problems == ()


def test_the_index_of_the_old_shards_goes_with_their_last_file(path, monkeypatch):
    monkeypatch.setattr(shard_index, "UNSTORED_ENTRIES_MAX", 0)
    Table.create(path, key="id", shards=2).upsert(rows(range(100), v=0))

    reshard(path, 3)

    mark = open_view(path).definition.mark
    folders = {folder.name for folder in default_cache_dir().glob("index/*/shard*")}
    assert folders == {f"shard{n}-{mark}" for n in range(3)}


def test_tombstones_floors_and_idempotency_keys_carry_over(path):
    table = Table.create(path, key="id", sequence="at", shards=3)
    table.upsert(rows(range(40), at=1))
    table.truncate(sequence=5)
    first = table.upsert(rows(range(20), at=6), idempotency_key="k")
    table.delete(rows(range(20), at=9))

    reshard(path, 8)

    again = table.upsert(rows(range(20), at=6), idempotency_key="k")
    assert (again, again.repeated) == (first, True)
    assert counts(table.upsert(rows(range(20), at=8))) == {"stale": 20}
    assert counts(table.upsert(rows(range(20, 40), at=4))) == {"stale": 20}
    assert open_view(path).definition.stripes == 8


def test_each_key_keeps_its_own_floor_when_only_some_shards_were_truncated(path):
    table = Table.create(path, key="id", sequence="at", shards=3)
    table.upsert(rows(range(90), at=1))
    partial = Write(batches=[truncating_batch(5)], stripes=frozenset([1]))
    StandaloneWriter(open_view(path)).write(partial)
    kept = set(values(path, "at"))

    reshard(path, 2)
    reshard(path, 1)

    assert table.upsert(rows(range(90), at=3)).stale == 90 - len(kept) > 0
    assert values(path, "at") == dict.fromkeys(kept, 3)
    table.truncate(sequence=6)
    reshard(path, 2)
    assert (values(path, "at"), open_view(path).definition.stripes) == ({}, 2)


@pytest.mark.parametrize("way", ["upsert", "stream", "load", "sync"])
@pytest.mark.parametrize(("old", "new"), [(1, 3), (4, 1)])
def test_a_write_that_loses_its_race_to_the_switch_is_applied_once(
    path, tmp_path, monkeypatch, way, old, new
):
    table = Table.create(path, key="id", shards=old, **({} if way == "sync" else SUMS))
    table.upsert(ones(range(30)))
    records = ones(range(10, 60))
    before_next_commit(monkeypatch, lambda: reshard(path, new, rewrite=False))

    if way == "stream":
        monkeypatch.setattr(streams, "CHUNK_BYTES", 100)
        table.upsert(pa.Table.from_pylist(records).to_reader(5), idempotency_key="k")
    elif way == "load":
        table.load(drop(tmp_path, "a.jsonl", records))
    else:
        getattr(table, way)(records)

    assert open_view(path).definition.shards == new
    earlier = () if way == "sync" else range(30)
    assert sums(path) == Counter([*earlier, *range(10, 60)])
    assert counts(table.delete(rows(range(10, 60)))) == {"deleted": 50}
    assert table.verify().problems == ()


def test_a_file_that_was_staged_for_an_old_shard_is_not_committed_for_a_new_one(path, monkeypatch):
    table = Table.create(path, key="id", **SUMS)
    key = int(hash_keys(pa.table({"id": range(9)})).shards(2).argmin())  # It stays in shard 0.
    before_next_commit(monkeypatch, lambda: reshard(path, 2))

    table.upsert(ones([key]))

    assert rows_by_shard(table) == {0: 1}
    assert (table.upsert(ones([key])).updated, sums(path)) == (1, {key: 2})


def test_a_compaction_that_began_before_the_switch_still_counts(path, monkeypatch):
    table = Table.create(path, key="id", shards=2, **SUMS)
    for start in range(0, 40, 10):
        table.upsert(ones(range(start, start + 20)))
    expected = sums(path)

    def switch_and_write():
        reshard(path, 3, rewrite=False)
        table.upsert(ones(range(5)))

    before_next_commit(monkeypatch, switch_and_write)
    assert table.compact().files_added
    table.upsert(ones(range(50)))

    assert sums(path) == expected + Counter([*range(5), *range(50)])
    assert table.verify().problems == ()


@pytest.mark.parametrize("shards", [1, 5])
def test_a_truncate_of_a_history_ends_every_row_across_a_switch(path, monkeypatch, shards):
    table = Table.create(path, key="id", sequence="at", scd2=True, shards=2)
    table.upsert(rows(range(40), at=1, v=0))
    table.upsert(rows(range(40), at=5, v=1))
    before_next_commit(monkeypatch, lambda: reshard(path, shards, rewrite=False))

    assert table.truncate(sequence=9).deleted == 40
    table.upsert(rows(range(40), at=20, v=2))
    table.upsert(rows(range(40), at=30, v=3))
    reshard(path, 3, rewrite=False)
    table.upsert(rows(range(40), at=25, v=4))  # Late, so it needs the ended versions.

    periods = Counter((r["__START_AT"], r["__END_AT"]) for r in read_deltalake(path).to_pylist())
    assert periods == dict.fromkeys([(1, 5), (5, 9), (20, 25), (25, 30), (30, None)], 40)


class Killed(BaseException):
    pass


def test_a_reshard_that_is_killed_after_each_commit_goes_on(path, monkeypatch):
    monkeypatch.setattr(compaction_policy, "STEP_BYTES", 100 * 384)
    table = Table.create(path, key="id", shards=2, **SUMS)
    table.upsert(ones(range(400)))
    shown, kills = [], 0

    def kill(operation):
        raise Killed

    while True:
        try:
            with AFTER_COMMIT.enabled(kill):
                reshard(path, 3, show=shown.append)
            break
        except Killed:
            kills += 1
            table.upsert(ones([0, 1]))

    assert kills > 3
    assert shown[0] == "Moving rows into the new shards' buckets, 0 of 398 done."
    assert sums(path) == Counter(range(400)) + Counter({0: kills, 1: kills})
    assert (rows_by_shard(table).total(), len(open_view(path).definition.reshards)) == (400, 1)


def test_routine_compaction_takes_up_the_old_files_only_if_the_reshard_has_not(path, clock):
    table = table_with_clock(path, clock, key="id", shards=12)
    table.upsert(rows(range(200), v=0))
    reshard_view(open_view(path, clock), 2, default_cache_dir(), rewrite=False)

    table.upsert(rows([0], v=1))
    assert rows_by_shard(table).total() == 1
    clock.now += 600
    table.upsert(rows([0], v=2))

    assert rows_by_shard(table).total() == 200


def test_new_keys_fill_the_new_shards_buckets_from_the_first(path):
    table = Table.create(path, key="id", shards=2, options={"target_row_num": 20})
    table.upsert(rows(range(200), v=0))
    reshard(path, 1, rewrite=False)

    table.upsert(rows(range(200, 230), v=0))

    assert [(each.bucket, each.rows) for each in table.buckets()] == [(0, 20), (1, 10)]


def test_a_table_without_columns_can_be_resharded(path):
    table = Table.create(path, key="id")

    assert reshard(path, 3).version is None
    table.upsert(rows(range(60), v=0))

    assert (set(rows_by_shard(table)), table.verify().problems) == ({0, 1, 2}, ())


def test_another_programs_rows_are_found_and_its_duplicates_noticed(path):
    write_deltalake(path, pa.Table.from_pylist(rows(range(40), v=0)))
    table = Table.adopt(path, key="id", shards=2)
    reshard(path, 3, rewrite=False)
    assert counts(table.upsert(rows(range(30, 50), v=1))) == {"inserted": 10, "updated": 10}
    write_deltalake(path, pa.Table.from_pylist(rows([60], v=2)), mode="append")
    assert counts(table.upsert(rows([60], v=3))) == {"updated": 1}

    write_deltalake(path, pa.Table.from_pylist(rows([45], v=2)), mode="append")

    with pytest.raises(headrace.DuplicateKeys):
        table.upsert(rows(range(100, 120), v=0))
    with pytest.raises(headrace.DuplicateKeys):
        Table.open(path).upsert(rows([45], v=0))
    assert table.repair().duplicate_rows == 1
    assert counts(table.upsert(rows([45], v=4))) == {"updated": 1}


def test_files_that_a_restore_brings_back_from_before_a_reshard_are_found(path):
    table = Table.create(path, key="id", shards=2, deletion_vectors=False)
    version = table.upsert(rows(range(40), v=0)).version
    reshard(path, 3)
    table.upsert(rows(range(20, 60), v=1))

    DeltaTable(path).restore(version)

    assert counts(table.upsert(rows(range(30, 50), v=2))) == {"inserted": 10, "updated": 10}
    assert table.verify().problems == ()


def test_a_restore_reaches_back_across_a_reshard(path):
    table = Table.create(path, key="id", shards=2, **SUMS)
    version = table.upsert(ones(range(40))).version
    table.reshard(5)
    table.upsert(ones(range(20, 60)))

    table.restore(version)

    assert counts(table.upsert(ones(range(30, 50)))) == {"inserted": 10, "updated": 10}
    assert (sums(path), table.verify().problems) == (Counter([*range(40), *range(30, 50)]), ())
    assert open_view(path).definition.shards == 5


def test_the_feed_shows_no_change_for_a_reshard(path):
    table = Table.create(path, key="id", shards=2)
    version = table.upsert(rows(range(40), v=0)).version
    reshard(path, 3, rewrite=False)
    table.upsert(rows([1], v=1))
    reshard(path, 5)
    table.delete(rows([2]))

    with headrace.subscribe(path, since=version + 1, follow=False) as feed:
        changes = [(r["id"], r["_change_type"]) for b in feed for r in b.rows.to_pylist()]

    assert changes == [(1, "update_preimage"), (1, "update_postimage"), (2, "delete")]


class Chunks(dict):
    add, spans = dict.__setitem__, lambda self: list(self)

    def remove(self, spans):
        for span in spans:
            del self[span]


@pytest.mark.parametrize("shards", [1, 2, 5])
def test_a_mirrors_chunks_reach_each_key_once_from_unlike_positions(path, shards):
    Table.create(path, key="id", shards=3, **SUMS)
    view, queue, start = open_view(path), Chunks(), LogPosition(1, 1, 1, 1)
    first = view.state.advanced(SOURCE, dict.fromkeys(range(3), tuple(start)), {})
    transact(view, lambda transaction: transaction.commit("SET POSITION", state=first))
    writer = StandaloneWriter(view)

    for lsn in range(1, 4):
        batch = batch_from_rows(ones(range(60)), Operation.UPSERT, lambda: view.snapshot.schema)
        chunk = Chunk(
            batch=batch, lsns=np.full(60, lsn), ordinals=np.arange(60), times=np.zeros(60, int)
        )
        queue.add(Span(start.at(lsn), start.at(lsn + 1)), chunk.encode())
        fence = ShardFence(view, lsn, lambda lsn=lsn: [lsn - 1])
        ingest(ChunkSource(queue, view), writer, fence, POLICY)
    assert set(sums(path).values()) == {1, 2, 3}
    reshard(path, shards, rewrite=False)
    ingest(ChunkSource(queue, view), writer, None, POLICY)

    assert (sums(path), queue) == (Counter(dict.fromkeys(range(60), 3)), {})


@pytest.mark.parametrize("seed", range(3))
def test_writers_reshards_and_compactions_in_any_order_give_the_sums_of_a_dict(
    path, monkeypatch, seed
):
    chance, model = random.Random(seed), Counter()
    monkeypatch.setattr(shard_index, "UNSTORED_ENTRIES_MAX", chance.choice([0, 60]))
    vectors, options = seed != 1, {"target_row_num": 30}
    Table.create(path, key="id", deletion_vectors=vectors, options=options, **SUMS)
    tables = [Table.open(path), Table.open(path)]

    for _ in range(50):
        table, keys = chance.choice(tables), chance.choices(range(200), k=25)
        if (step := chance.random()) < 0.2:
            reshard(path, chance.randint(1, 9), rewrite=chance.random() < 0.3)
        elif step < 0.3:
            table.compact(full=chance.random() < 0.5)
        elif step < 0.45:
            assert table.delete(rows(keys)).deleted == len(model.keys() & keys)
            model = Counter({key: n for key, n in model.items() if key not in keys})
        else:
            assert table.upsert(ones(keys)).inserted == len({*keys} - model.keys())
            model.update(keys)

    assert sums(path) == model
    assert [table.verify().problems for table in tables] == [(), ()]


@pytest.mark.parametrize("shards", [0, 1025, "4", 2.0, True, None])
def test_a_number_that_cannot_be_one_of_shards_is_refused(path, shards):
    Table.create(path, key="id")

    with pytest.raises(headrace.InvalidUsage, match="shards must be from 1 to 1,024"):
        reshard_view(open_view(path), shards, default_cache_dir())


def test_only_a_resharded_table_has_the_member_that_earlier_releases_refuse(path):
    Table.create(path, key="id").upsert(rows([1], v=0))

    def members():
        newest = max((path / "_headrace" / "definitions").iterdir())
        return json.loads(newest.read_text()).keys()

    before = members()
    reshard(path, 1)
    assert members() == before
    reshard(path, 2)
    assert members() - before == {"reshards"}


def test_the_command_says_what_it_did(cli, path):
    Table.create(path, key="id").upsert(rows(range(50), v=0))

    assert cli("reshard", path, "--shards", 4, "--no-rewrite").stdout == (
        "Resharded from 1 shard to 4.\n"
    )
    assert cli("reshard", path, "--shards", 4).stdout == (
        "The table has 4 shards already.\nMoved 50 rows into the new shards' buckets.\n"
    )
    assert cli.json("reshard", path, "--shards", 2)["shards_before"] == 4
    assert "from 1 to 1,024, not 0" in cli.error("reshard", path, "--shards", 0, status=2)
