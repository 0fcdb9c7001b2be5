"""Producers and groups on a real Redis. The groups run in this process, a step at a time."""

import random
import threading
from unittest import mock

import pyarrow as pa
import pytest

import headrace
from headrace.cluster.core import names, records
from headrace.cluster.core.transport.connection import connect
from headrace.cluster.inbox.inbox import Inbox, PushHeader
from headrace.cluster.inbox.pushes import DECODING_PUSH, encode_push
from headrace.cluster.rebalance import migration
from headrace.inputs.batch import Batch
from headrace.storage.storage import AFTER_READ
from headrace.table.core.fence import Fenced, hand_over, keep_with
from headrace.table.core.keys.hashing import hash_keys
from headrace.table.core.transaction import BEFORE_COMMIT
from support.cluster import Producer
from support.files import drop
from support.landing import Landing
from support.model import Model
from support.processes import wait_until
from support.readers import by_key, read_deltalake, values
from support.tables import before_next_commit, counts, open_view, rows

COLUMNS = pa.schema(dict.fromkeys(["id", "v", "w"], pa.int64()))


def test_a_large_push_is_compressed_in_redis_but_counts_with_its_whole_size(rig, path):
    rig, table = rig(), pa.table({"id": range(20_000), "v": ["long enough " * 10] * 20_000})
    receipt = rig.client.upsert("t", table)

    (stored,) = (binary := connect(rig.server.url, as_text=False)).hvals(names.inbox_keys("t")[1])
    assert 10 * len(stored) < table.nbytes < Inbox(binary, "t").backlog().size
    assert counts(rig.wait(receipt)) == {"inserted": 20_000}
    assert set(values(path).values()) == {"long enough " * 10}


def test_small_pushes_share_a_commit_and_each_has_its_own_result(rig, path):
    rig = rig()
    receipts = [
        rig.client.upsert("t", rows([1, 2], v="a", w=1)),
        rig.client.patch("t", rows([2, 3], w=2)),
        rig.client.delete("t", rows([1, 9])),
    ]
    assert [receipt.state for receipt in receipts] == ["accepted"] * 3
    with pytest.raises(headrace.ReceiptTimeout):
        receipts[0].wait(0.01)

    rig.drain()

    assert [(r.state, r.wait().version, counts(r.wait())) for r in receipts] == [
        ("committed", 0, {"inserted": 2}),
        ("committed", 0, {"inserted": 1, "updated": 1}),
        ("committed", 0, {"deleted": 1, "absent": 1}),
    ]
    assert (values(path), values(path, "w")) == ({2: "a", 3: None}, {2: 2, 3: 2})
    assert rig.server.client.hgetall(names.inbox_keys("t")[1]) == {}


@pytest.mark.parametrize("patch_cache", [False, True])
def test_waiting_patches_share_a_commit_that_reads_each_file_once(rig, path, patch_cache):
    rig, read = rig(options={"patch_cache": patch_cache}), []
    rig.wait(rig.client.upsert("t", rows(range(100), v=0, w=0, kept="k")))
    files = sorted(open_view(path).snapshot.files)
    receipts = [rig.client.patch("t", rows([n, 99 - n], **{"vw"[n % 2]: n})) for n in range(20)]

    with AFTER_READ.enabled(lambda storage, name: read.append(name)):
        rig.drain()

    assert {receipt.wait(0).version for receipt in receipts} == {1}
    assert sorted(name for name in read if name in files) == files
    assert (values(path)[18], values(path, "w")[80]) == (18, 19)
    assert set(values(path, "kept").values()) == {"k"}


def test_a_push_is_committed_only_when_every_group_has_it(rig):
    rig = rig(2)
    receipt = rig.client.upsert("t", [*rows(range(50)), {"id": None}], on_bad_rows="reject")

    rig.groups[1].drain("t")
    assert (receipt.state, 0 < len(rig.table.to_arrow()) < 50) == ("accepted", True)
    rig.groups[0].drain("t")

    assert counts(receipt.wait(0)) == {"inserted": 50, "rejected": 1}
    assert [(r.origin, r.line) for r in rig.rejects()] == [(f"push {receipt.id}", 51)]


@pytest.mark.parametrize(
    ("bad", "error"),
    [
        ([{"id": 5, "v": 5}, {"id": 6, "v": "x"}], headrace.BadRows),
        ([{"v": 5}], headrace.MissingColumn),
    ],
)
def test_a_bad_push_is_refused_whole_kept_once_and_blocks_nothing(rig, path, bad, error):
    rig = rig(2, schema=COLUMNS)
    before, refused, after = (
        rig.client.upsert("t", r) for r in (rows([1], v=1), bad, rows([2], v=2))
    )

    rig.drain()

    with pytest.raises(error):
        refused.wait(0)
    assert (before.state, refused.state, after.state) == ("committed", "refused", "committed")
    assert values(path) == {1: 1, 2: 2}
    assert [len(reject.record.splitlines()) for reject in rig.rejects()] == [len(bad)]


def test_a_push_that_keeps_breaking_its_worker_is_set_aside(rig):
    rig = rig()
    poison, good = (rig.client.upsert("t", rows([key])) for key in (1, 2))

    def breaking(entry):
        return 1 / 0 if entry.header.push == poison.id else None

    DECODING_PUSH.enable(breaking)
    for _ in range(5):
        rig.groups[0].drain("t")

    assert (poison.state, good.state) == ("refused", "committed")


@pytest.mark.parametrize(
    "error",
    [
        pa.ArrowMemoryError("malloc of size 1073741824 failed"),
        OSError("ZSTD decompression failed: Allocation error : not enough memory"),
    ],
)
def test_a_push_that_memory_ran_out_on_is_committed_later(rig, error):
    rig = rig()
    receipt = rig.client.upsert("t", rows([1]))

    with mock.patch("headrace.cluster.inbox.pushes.decode_batch", side_effect=error):
        rig.groups[0].drain("t")

    assert counts(rig.wait(receipt)) == {"inserted": 1}


def test_an_idempotency_key_holds_across_pushes_groups_and_the_library(rig, path):
    rig, batch = rig(2), rows(range(20), v=1)
    first = rig.client.upsert("t", batch, idempotency_key="k")
    rig.client.upsert("t", rows(range(20), v=2))
    again = rig.client.upsert("t", batch, idempotency_key="k")
    other = rig.client.upsert("t", rows([1], v=3), idempotency_key="k")

    assert (counts(rig.wait(first)), first.wait().repeated) == ({"inserted": 20}, False)
    assert (again.wait(0), again.wait().repeated) == (first.wait(), True)
    with pytest.raises(headrace.IdempotencyConflict):
        other.wait(0)
    assert rig.table.upsert(batch, idempotency_key="k") == first.wait()
    assert set(values(path).values()) == {2}


def test_a_push_that_the_connection_resends_is_applied_once(rig, path, monkeypatch):
    rig, append = rig(), Inbox.append

    def resent(inbox, *arguments):
        append(inbox, *arguments)
        monkeypatch.undo()
        rig.client.upsert("t", rows([1], v="later"))
        return append(inbox, *arguments)

    monkeypatch.setattr(Inbox, "append", resent)
    receipt = rig.client.upsert("t", rows([1], v="first"))

    assert (counts(rig.wait(receipt)), values(path)) == ({"inserted": 1}, {1: "later"})


def test_mistakes_are_refused_at_once_and_an_empty_push_commits_nothing(rig):
    rig = rig(options={"push_max_bytes": "10kB"})

    with pytest.raises(headrace.TableNotFound, match="did you mean 't'"):
        rig.client.upsert("tt", rows([1]))
    with pytest.raises(headrace.InvalidInput, match="raise push_max_bytes"):
        rig.client.upsert("t", rows(range(5000)))
    with pytest.raises(headrace.InvalidInput, match="list of dicts"):
        rig.client.upsert("t", {"id": 1})
    assert counts(rig.client.upsert("t", []).wait(0)) == {}
    assert rig.groups[0].drain("t") == "0 pushes"


def test_rows_that_take_no_bytes_count_against_the_limit(rig):
    rig = rig(options={"push_max_bytes": "10kB"})

    for keys in (pa.nulls(20_000), pa.RunEndEncodedArray.from_arrays([20_000], [1])):
        with pytest.raises(headrace.InvalidInput, match="raise push_max_bytes"):
            rig.client.upsert("t", pa.table({"id": keys}))


def test_a_push_task_past_the_limit_never_reaches_the_inbox(rig):
    rig = rig(options={"push_max_bytes": "10kB"})

    with pytest.raises(headrace.InvalidInput, match="raise push_max_bytes"):
        rig.groups[0].accept("upsert", "task", "t", rows(range(5000)))

    assert rig.groups[0].drain("t") == "0 pushes"


@pytest.mark.parametrize("keys", [pa.nulls(20_000), pa.repeat(1, 200_000)], ids=["null", "lz4"])
def test_a_worker_refuses_a_push_that_unpacks_past_the_limit(rig, path, keys):
    rig, content = (
        rig(options={"push_max_bytes": "10kB"}),
        encode_push(Batch(rows=pa.table({"id": keys}))),
    )
    inbox = Inbox(connect(rig.server.url, as_text=False), "t")
    inbox.append(PushHeader("large"), content, str(path), bytes_max=10**6)

    assert counts(rig.wait(rig.client.upsert("t", rows([2])))) == {"inserted": 1}
    assert ["push_max_bytes" in reject.reason for reject in rig.rejects()] == [True]


def test_a_push_that_was_accepted_is_written_although_the_limit_is_lowered(rig):
    rig = rig()
    receipt = rig.client.upsert("t", rows(range(200_000)))

    rig.table.alter(options={"push_max_bytes": "10kB"})

    assert counts(rig.wait(receipt)) == {"inserted": 200_000}


def test_a_full_inbox_makes_a_push_wait_and_then_fail(rig, monkeypatch):
    rig = rig(options={"inbox_max_bytes": "12kB"})
    rig.client.upsert("t", rows(range(1000)))
    with pytest.raises(headrace.InboxFull, match="not accepted"):
        rig.client.upsert("t", rows(range(1000, 2000)))

    patient, is_waiting, receipts = headrace.connect(rig.server.url), threading.Event(), []
    monkeypatch.setattr(
        "headrace.cluster.inbox.producing.time.sleep", lambda seconds: is_waiting.set()
    )
    threading.Thread(
        target=lambda: receipts.append(patient.upsert("t", rows(range(2000, 3000))))
    ).start()
    assert (is_waiting.wait(30), receipts) == (True, [])
    rig.drain()

    assert rig.wait(wait_until(lambda: receipts)[0]).inserted == 1000
    assert len(rig.table.to_arrow()) == 2000


def test_dicts_go_into_a_map_column(rig):
    rig = rig(schema=pa.schema({"id": pa.int64(), "v": pa.map_(pa.int64(), pa.string())}))

    rig.wait(rig.client.upsert("t", rows([1], v={7: None})))

    assert rig.table.get({"id": 1})["v"] == {7: None}


def test_a_crash_between_commit_and_receipt_applies_the_push_once(rig, monkeypatch):
    rig = rig()
    receipt = rig.client.upsert("t", rows([1]))
    with monkeypatch.context() as patched:
        patched.setattr(Inbox, "settle", lambda *_: 1 / 0)
        rig.groups[0].drain("t")
    rig.groups[0] = rig.start(0)

    assert (counts(rig.wait(receipt)), rig.table.version) == ({"inserted": 1}, 0)


def test_after_a_wipe_no_receipt_lies(rig, path):
    rig = rig(2)
    committed = rig.client.upsert("t", rows(range(10), v="committed"))
    rig.drain()
    batch = rows(range(10, 60), v="half")
    half = rig.client.upsert("t", batch, idempotency_key="half")
    rig.groups[0].drain("t")
    lost = rig.client.upsert("t", rows([99], v="lost"))

    rig.server.client.flushall()
    assert committed.state == "unknown"
    rig.recover()

    assert counts(rig.wait(committed)) == {"inserted": 10}
    for receipt in (half, lost):
        with pytest.raises(headrace.ReceiptLost):
            rig.wait(receipt)
    since = [key for key in values(path) if key >= 10]
    rig.client.upsert("t", rows(since, v="since"))
    assert counts(rig.wait(rig.client.upsert("t", batch, idempotency_key="half"))) == {
        "inserted": 50
    }
    expected = dict.fromkeys(range(10), "committed") | dict.fromkeys(range(10, 60), "half")
    assert (values(path), 0 < len(since) < 50) == (expected | dict.fromkeys(since, "since"), True)


def test_a_push_that_is_declared_lost_cannot_be_committed_by_a_stalled_worker(rig, monkeypatch):
    rig = rig(schema=COLUMNS)
    receipt, stalled = rig.client.upsert("t", rows([1])), rig.groups[0]

    def meanwhile():
        rig.server.client.flushall()
        rig.recover()
        rig.groups[0] = rig.start(0)
        with pytest.raises(headrace.ReceiptLost):
            rig.wait(receipt)

    before_next_commit(monkeypatch, meanwhile)
    stalled.drain("t")

    assert (receipt.state, len(rig.table.to_arrow())) == ("lost", 0)


def test_a_push_that_one_group_has_called_lost_is_passed_over_by_another(rig):
    """After a failover, a group may still be reading the old master, which has the push."""
    rig, keys = rig(2, schema=COLUMNS), names.inbox_keys("t")
    redis, receipt = rig.server.client, rig.client.upsert("t", rows(range(20)))
    for key in keys:
        redis.rename(key, f"old {key}")
    assert (receipt.state, rig.groups[1].drain("t")) == ("unknown", "1 pushes")
    for key in keys:
        redis.rename(f"old {key}", key)

    assert rig.groups[0].drain("t") == "1 pushes"

    with pytest.raises(headrace.ReceiptLost):
        rig.wait(receipt)
    assert (len(rig.table.to_arrow()), rig.rejects()) == (0, [])


def test_a_redis_that_lost_its_tail_neither_repeats_nor_skips_a_push(rig, path):
    rig = rig()
    old = rig.client.upsert("t", rows([1], v="old"))
    rig.server.back_up()
    for number in range(3):
        rig.wait(rig.client.upsert("t", rows([1], v=f"new {number}")))

    for key in (2, 3):
        rig.server.roll_back()
        assert counts(rig.wait(rig.client.upsert("t", rows([key], v="after")))) == {"inserted": 1}

    assert (counts(old.wait(0)), values(path)) == (
        {"inserted": 1},
        {1: "new 2", 2: "after", 3: "after"},
    )


def test_a_result_that_is_no_longer_kept_is_not_called_lost(rig):
    rig = rig(options={"receipt_retention": 0})
    receipt = rig.client.upsert("t", rows([1]))
    rig.drain()
    rig.wait(rig.client.upsert("t", rows([2])))
    rig.server.client.delete(names.receipt_key(receipt.id))

    with pytest.raises(headrace.ReceiptExpired):
        rig.wait(receipt)


@pytest.mark.parametrize("ousted_by", ["a standby", "a move"])
def test_an_old_epoch_cannot_commit(rig, path, monkeypatch, ousted_by):
    rig = rig(schema=COLUMNS, shards=1)
    rig.client.upsert("t", rows([1]))
    ousters = {
        "a standby": lambda: rig.start(0, has_ousted=True).reconcile("t"),
        "a move": lambda: hand_over(open_view(path), 0, 1, lambda: None),
    }
    before_next_commit(monkeypatch, ousters[ousted_by])

    assert rig.groups[0].drain("t") == "0 pushes"
    assert (rig.table.version, len(rig.table.to_arrow())) == (1, 0)


@pytest.mark.parametrize("seed", range(4))
def test_groups_at_any_pace_and_shards_moved_at_any_moment_equal_the_model(
    rig, path, landing, seed
):
    options = {"settle_time": 0, "max_files_per_batch": 2}
    rig = rig(3, [landing], shards=5, schema=COLUMNS, options=options)
    chance, producer, landed = (
        random.Random(seed),
        Producer(rig.client, "t", 0),
        Model(COLUMNS.names),
    )
    sent, files = [], 0
    for _ in range(70):
        group = chance.choice(rig.groups)
        match chance.choice(["push", "push", "land", "drain", "load", "move"]):
            case "push":
                sent.append(producer.push())
            case "land":
                records = rows(chance.choices(range(1000, 1030), k=10), v=(files := files + 1))
                drop(landing, f"{files}.jsonl", [*records, {"id": 2000 + files, "v": "bad"}])
                landed.apply("upsert", records)
                group.poll("t")
            case "drain":
                group.drain("t")
            case "load":
                group.load("t")
            case "move":
                hand_over(open_view(path), chance.randrange(5), chance.randrange(3), lambda: None)
                rig.recover()
    rig.drain()
    for group in rig.groups:
        group.load("t")

    assert by_key(read_deltalake(path)) == producer.model.rows | landed.rows
    assert [counts(receipt.wait(0)) for receipt, _ in sent] == [wanted for _, wanted in sent]
    worker = Landing(landing, path)
    assert (worker.totals["files_loaded"], len(worker.rejects)) == (files, files)
    assert set(worker.fates.values()) == {"loaded"}


def test_a_file_is_not_cleaned_away_before_every_group_has_loaded_it(rig, landing):
    rig = rig(2, [landing], options={"settle_time": 0, "clean_source": "delete"})
    file = drop(landing, "a.jsonl", rows(range(20)))

    for group, is_kept in zip(rig.groups, [True, False], strict=True):
        group.poll("t")
        group.load("t")
        group.poll("t")
        assert file.exists() == is_kept
    assert len(rig.table.to_arrow()) == 20


def keys_of_each_group(rig):
    rig.table.upsert(rows(range(20), n=0))
    shards = hash_keys(pa.table({"id": range(20)})).shards(2).tolist()
    return shards.index(0), shards.index(1)


def test_a_push_that_one_group_has_committed_is_not_refused_by_another(rig, path):
    rig = rig(2, shards=2)
    first, second = keys_of_each_group(rig)
    receipt = rig.client.upsert("t", [{"id": first, "n": 7}, {"id": second, "n": 2**53 + 1}])
    rig.client.upsert("t", rows([first], n=1.5))  # It widens the column before group 1 comes.

    assert counts(rig.wait(receipt)) == {"updated": 1, "rejected": 1}
    assert [reject.line for reject in rig.rejects()] == [2]


@pytest.mark.parametrize("order", [1, -1])
def test_the_earlier_push_types_a_new_column_whichever_group_is_first(rig, path, order):
    rig = rig(2, shards=2)
    first, second = keys_of_each_group(rig)[::order]
    earlier = rig.client.upsert("t", rows([second], v=5))
    rig.groups[0].drain("t")
    later = rig.client.upsert("t", rows([first], v="text"))

    rig.drain()

    assert (earlier.state, later.state, len(rig.rejects())) == ("committed", "refused", 1)


def test_a_fence_that_stalled_cannot_land_after_its_move_is_undone(rig, path, monkeypatch):
    rig(schema=COLUMNS)
    is_undone = []

    def check():
        if is_undone:
            raise Fenced

    before_next_commit(monkeypatch, lambda: is_undone.append(keep_with(open_view(path), 0, 0)))
    with pytest.raises(Fenced):
        hand_over(open_view(path), 0, 1, check)

    assert (is_undone, open_view(path).state.shard(0).owner) == ([True], 0)


def test_pushes_are_held_back_before_redis_is_too_full_to_drain(rig):
    rig, receipts = rig(), []
    rig.server.client.config_set("maxmemory", "10mb")

    with pytest.raises(headrace.InboxFull):
        receipts.extend(rig.client.upsert("t", rows([n], v="x" * 100_000)) for n in range(200))

    assert rig.wait(receipts[-1]).inserted == 1


def test_a_later_releases_records_are_refused_and_left_in_place(rig, monkeypatch):
    rig = rig()
    with monkeypatch.context() as later:
        later.setattr(records, "FORMAT", 2)
        with pytest.raises(headrace.ServiceError, match="registration in format 1"):
            rig.client.upsert("t", rows([1]))
        inbox = Inbox(rig.server.client, "t")
        inbox._append(
            [*names.inbox_keys("t"), names.registration_key("t")],
            [records.encode_record({}), "", 1, 9, 0, ""],
        )

    assert "a push in format 2" in rig.groups[0].drain("t")
    assert rig.server.client.xlen(names.inbox_keys("t")[0]) == 1


@pytest.mark.parametrize("keyword", ["name", "rows", "on_bad_row"])
def test_a_push_task_with_an_unknown_keyword_is_refused(rig, keyword):
    with pytest.raises(headrace.InvalidUsage, match=keyword):
        rig().groups[0].accept("upsert", "task", "t", rows([1]), **{keyword: 1})


def test_following_a_migration_gives_up_on_a_redis_that_stays_down(rig, monkeypatch):
    rig = rig(groups=2)
    rig.client.execute_migration(rig.client.calculate_plan(2, 1), wait=False)
    following = rig.client._migrations.follow(rig.client._migrations.read())
    monkeypatch.setattr(migration, "OUTAGE_SECONDS_MAX", 0)
    rig.server.stop()

    with pytest.raises(headrace.ServiceError, match="--resume"):
        list(following)


def test_a_wake_up_that_read_a_running_migration_leaves_no_lock_after_its_end(rig):
    rig = rig(groups=2)
    rig.client.execute_migration(rig.client.calculate_plan(2, 1), wait=False)
    migrations = rig.client._migrations
    running = migrations.read()
    assert migrations.hold_lock(running)

    migrations.change(running, lambda found: found.after_move(is_done=False))

    assert not migrations.hold_lock(running)
    assert not rig.server.client.exists(names.MIGRATION_LOCK)


def test_pushes_are_decoded_while_those_before_them_commit(rig, path, monkeypatch):
    monkeypatch.setattr("headrace.cluster.worker.group.COMMIT_BYTES", 1)
    monkeypatch.setattr("headrace.cluster.worker.group.DRAIN_SECONDS", 60)
    rig, is_decoded, overlaps = rig(schema=COLUMNS), threading.Event(), []
    *_, second = (rig.client.upsert("t", rows([key], v=key)) for key in (1, 2))
    DECODING_PUSH.enable(lambda entry: entry.header.push == second.id and is_decoded.set())
    BEFORE_COMMIT.enable(lambda operation: overlaps.append(is_decoded.wait(30)))

    rig.drain()

    assert (overlaps, values(path)) == ([True, True], {1: 1, 2: 2})
