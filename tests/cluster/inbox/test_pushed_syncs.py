"""`client.sync`, in order with the pushes around it."""

import json
import random

import pytest

import headrace
from headrace import Table
from headrace.cluster.core import names
from headrace.cluster.core.registry import Registry
from headrace.cluster.core.transport.wakeups import BEFORE_SEND
from headrace.cluster.inbox import inbox, syncing
from headrace.cluster.inbox.inbox import Inbox
from headrace.cluster.inbox.pushes import DECODING_PUSH
from headrace.cluster.worker import group as groups
from headrace.stored import Members
from headrace.table.core.fence import hand_over
from headrace.table.core.result import counts_of
from headrace.table.sync.comparison import COMPARED
from headrace.table.write.writer import WRITING
from support.cluster import Cluster
from support.readers import read_deltalake, values
from support.tables import before_next_commit, open_view, rows


def counts(result):
    return {name: count for name, count in counts_of(result).items() if count}


def drain(rig):
    """Groups wait for each other at a sync, so one round is not enough."""
    while (lines := {group.drain("t") for group in rig.groups}) != {"0 pushes"}:
        assert all(line.endswith(" pushes") for line in lines), lines


def wait(rig, receipt):
    for _ in range(2):
        if receipt.state in ("accepted", "unknown"):
            drain(rig)
    return receipt.wait(0)


@pytest.mark.parametrize("groups", [1, 3])
def test_a_sync_is_compared_with_the_pushes_before_it_and_leaves_those_after(rig, path, groups):
    rig = rig(groups)
    receipts = [
        rig.client.sync("t", rows(range(10), v=1)),
        rig.client.upsert("t", rows(range(10, 30), v=1)),
        rig.client.sync("t", rows(range(5, 20), v=1) + rows(range(20, 40), v=2)),
        rig.client.upsert("t", rows([0, 39], v=3)),
    ]

    drain(rig)

    assert [counts(receipt.wait(0)) for receipt in receipts] == [
        {"inserted": 10},
        {"inserted": 20},
        {"inserted": 10, "updated": 10, "deleted": 5, "unchanged": 15},
        {"inserted": 1, "updated": 1},
    ]
    synced = dict.fromkeys(range(5, 20), 1) | dict.fromkeys(range(20, 40), 2)
    assert values(path) == synced | {0: 3, 39: 3}
    assert not rig.table.verify().problems


def test_the_last_group_to_come_wakes_the_one_that_syncs_and_that_wakes_all(rig, path):
    rig, woken = rig(2), []
    first, second = rig.groups
    rig.client.upsert("t", rows(range(40), v=1))
    receipt = rig.client.sync("t", rows(range(30), v=1))
    BEFORE_SEND.enable(lambda task, queue: woken.append(queue))

    def drained(group):
        rig.server.client.delete("none", *rig.server.client.keys("headrace:queued:*"))
        rig.server.client.delete(names.group_queue(0), names.group_queue(1))
        woken.clear()
        return group.drain("t"), set(woken)

    first.drain("t"), first.drain("t")
    assert (drained(first), receipt.state) == (("0 pushes", set()), "accepted")
    second.drain("t")
    assert drained(second) == ("0 pushes", {names.group_queue(0)})
    assert drained(first) == ("1 pushes", {names.group_queue(0), names.group_queue(1)})
    assert counts(receipt.wait(0)) == {"deleted": 10, "unchanged": 30}


@pytest.mark.parametrize(
    ("sent", "on_bad_rows", "error", "reason"),
    [
        (rows(range(99), v=2), "raise", headrace.InvalidInput, "101 of .* 200 rows.*force=True"),
        ([*rows(range(199), v=2), {"id": 199, "v": "x"}], "raise", headrace.BadRows, "200"),
        (rows(range(200), v="x"), "reject", headrace.InvalidInput, "200 of its 200 records"),
        ([{"v": 1}], "reject", headrace.InvalidInput, "'id'"),
    ],
)
def test_a_refused_sync_changes_no_row_and_is_kept_once(
    rig, path, sent, on_bad_rows, error, reason
):
    rig = rig(3)
    rig.client.upsert("t", rows(range(200), v=1))
    receipt = rig.client.sync("t", sent, on_bad_rows=on_bad_rows)
    rig.client.upsert("t", rows([500], v=1))

    with pytest.raises(error, match=reason):
        wait(rig, receipt)
    assert (receipt.state, [r.operation for r in rig.rejects()]) == ("refused", ["sync"])
    assert values(path) == dict.fromkeys([*range(200), 500], 1)


def test_a_sync_that_was_refused_can_be_forced_under_the_same_key(rig, path):
    rig = rig(2)
    rig.client.upsert("t", rows(range(200), v=1))
    refused = rig.client.sync("t", rows([1], v=1), idempotency_key="k")

    forced = wait(rig, rig.client.sync("t", rows([1], v=1), idempotency_key="k", force=True))

    assert (refused.state, counts(forced)) == ("refused", {"deleted": 199, "unchanged": 1})


def test_the_producer_refuses_a_sync_that_is_empty_or_too_large(rig):
    rig = rig(options={"push_max_bytes": 2000})

    with pytest.raises(headrace.InvalidInput, match="use truncate"):
        rig.client.sync("t", [], force=True)
    with pytest.raises(headrace.InvalidInput, match="or a landing folder"):
        rig.client.sync("t", rows(range(1000)))
    with pytest.raises(headrace.InvalidUsage, match="True or False"):
        rig.client.sync("t", rows([1]), force="false")
    assert rig.server.client.xlen(names.inbox_keys("t")[0]) == 0


def test_a_table_with_aggregates_refuses_a_sync(rig):
    rig = rig(2, aggregate={"v": "sum"})

    with pytest.raises(headrace.InvalidInput, match="aggregates 'v'"):
        wait(rig, rig.client.sync("t", rows([1], v=1)))


def test_a_rejected_row_keeps_its_key_and_its_number(rig, path):
    rig = rig(2)
    rig.client.upsert("t", rows(range(5), v=1))
    sent = [*rows(range(3), v=1), {"id": 3, "v": "x"}]

    result = wait(rig, receipt := rig.client.sync("t", sent, on_bad_rows="reject"))

    assert counts(result) == {"deleted": 1, "rejected": 1, "unchanged": 3}
    assert [(r.origin, r.line) for r in rig.rejects()] == [(f"push {receipt.id}", 4)]
    assert values(path) == dict.fromkeys(range(4), 1)


def test_a_sync_that_is_sent_again_under_its_key_leaves_later_rows(rig, path):
    rig, sent = rig(2), rows(range(20), v=1)
    rig.client.upsert("t", rows(range(10, 25), v=1), idempotency_key="before")
    first = rig.client.sync("t", sent, idempotency_key="night")
    rig.client.upsert("t", rows([99], v=2))

    again = wait(rig, rig.client.sync("t", sent, idempotency_key="night"))

    assert (again, again.repeated, first.wait(0).repeated) == (first.wait(0), True, False)
    assert counts(again) == {"inserted": 10, "deleted": 5, "unchanged": 10}
    with pytest.raises(headrace.IdempotencyConflict):
        wait(rig, rig.client.upsert("t", sent, idempotency_key="night"))
    with pytest.raises(headrace.IdempotencyConflict):
        wait(rig, rig.client.sync("t", rows(range(10, 25), v=1), idempotency_key="before"))
    assert sorted(values(path)) == [*range(20), 99]


def test_a_sync_that_the_connection_resends_is_applied_once(rig, path, monkeypatch):
    rig, append = rig(2), Inbox.append

    def resent(inbox, *arguments):
        append(inbox, *arguments)
        monkeypatch.undo()
        rig.client.upsert("t", rows([2], v="later"))
        return append(inbox, *arguments)

    monkeypatch.setattr(Inbox, "append", resent)
    result = wait(rig, rig.client.sync("t", rows([1], v="first")))

    assert (counts(result), values(path)) == ({"inserted": 1}, {1: "first", 2: "later"})


@pytest.mark.parametrize(
    "definition",
    [
        {"sequence": "n"},
        {"sequence": "n", "scd2": True},
        {"scd2": True, "scd2_ignore": ["n"]},
        {"derive": {"w": "v * 2"}, "where": "v < 3", "drop": "n"},
    ],
)
def test_a_pushed_sync_does_what_the_librarys_does(rig, path, definition):
    rig, draw = rig(2, **definition), random.Random(0)
    twin = Table.create(path.with_name("twin"), key="id", **definition)

    def content(at):
        found = read_deltalake(at).to_pylist()
        if "sequence" not in definition:  # The periods are then the commits' times.
            found = [r | {"__START_AT": 0, "__END_AT": bool(r.get("__END_AT"))} for r in found]
        return sorted(map(repr, found))

    for night in range(5):
        keys = draw.sample(range(40), 30)
        sent = [{"id": k, "v": draw.randrange(4), "n": draw.randrange(night + 2)} for k in keys]

        assert counts(wait(rig, rig.client.sync("t", sent))) == counts(twin.sync(sent))
        assert content(path) == content(path.with_name("twin"))


@pytest.mark.parametrize("crashes", [False, True])
def test_a_sync_of_several_commits_counts_each_row_once(rig, path, monkeypatch, crashes):
    rig, writes = rig(2), []
    rig.table.upsert(rows(range(200), v=1))
    monkeypatch.setattr(syncing, "COMMIT_BYTES", 1)
    sent = [*rows(range(10), v=1), *rows(range(190, 210), v=2), {"id": 10, "v": "x"}]
    receipt = rig.client.sync("t", sent, force=True, idempotency_key="k", on_bad_rows="reject")

    with WRITING.enabled(lambda write: 1 / 0 if crashes and writes else writes.append(write)):
        rig.groups[0].drain("t")
    assert len(values(path)) == (210 if crashes else 31)
    rig.groups[0] = rig.start(0)

    wanted = {"inserted": 10, "updated": 10, "deleted": 179, "rejected": 1, "unchanged": 10}
    assert (counts(wait(rig, receipt)), len(rig.rejects())) == (wanted, 1)
    assert counts(wait(rig, rig.client.sync("t", sent, idempotency_key="k"))) == wanted
    assert values(path) == dict.fromkeys(range(11), 1) | dict.fromkeys(range(190, 210), 2)


@pytest.mark.parametrize("commit_bytes", [1, 1 << 20])
def test_a_sync_is_written_once_if_shard_0_moves_before_its_commit(
    rig, path, monkeypatch, commit_bytes
):
    rig = rig(2)
    rig.table.upsert(rows(range(20), v=1))
    monkeypatch.setattr(syncing, "COMMIT_BYTES", commit_bytes)
    receipt = rig.client.sync("t", rows(range(10, 30), v=2))
    rig.client.upsert("t", rows([0, 10], v=3))

    def move():
        hand_over(open_view(path), 0, 1, lambda: None)
        rig.recover()
        with monkeypatch.context() as patch:
            patch.setattr(groups.Turn, "should_pause", lambda *_: len(values(path)) > 20)
            assert rig.groups[1].drain("t").endswith(" pushes")

    before_next_commit(monkeypatch, move)

    assert counts(wait(rig, receipt)) == {"inserted": 10, "updated": 10, "deleted": 10}
    assert values(path) == dict.fromkeys(range(10, 30), 2) | {0: 3, 10: 3}


def test_a_comparison_goes_on_where_its_turn_ended(rig, monkeypatch):
    rig, compared = rig(), []
    rig.table.upsert(rows(range(20), v=1))
    monkeypatch.setattr(groups, "STEP_SECONDS", -1)
    COMPARED.enable(compared.append)
    receipt = rig.client.sync("t", rows(range(15), v=1))

    lines = [rig.groups[0].drain("t") for _ in range(20)]

    assert (lines.index("1 pushes") > 1, compared) == (True, [15])
    assert counts(receipt.wait(0)) == {"deleted": 5, "unchanged": 15}


def test_a_sync_that_is_declared_lost_cannot_be_committed_by_a_stalled_worker(
    rig, path, monkeypatch
):
    rig = rig(2)
    rig.table.upsert(rows(range(20), v=1))
    receipt, stalled = rig.client.sync("t", rows([1], v=2)), rig.groups[0]

    def meanwhile():
        rig.server.client.flushall()
        rig.recover()
        rig.groups[0] = rig.start(0)
        with pytest.raises(headrace.ReceiptLost):
            wait(rig, receipt)

    before_next_commit(monkeypatch, meanwhile)
    stalled.drain("t")

    assert (receipt.state, values(path)) == ("lost", dict.fromkeys(range(20), 1))


def test_a_sync_that_redis_brings_back_is_not_applied_again(rig, path):
    rig = rig(2)
    receipt = rig.client.sync("t", rows([1], v=1))
    rig.server.back_up()
    drain(rig)
    wait(rig, rig.client.upsert("t", rows([2], v=1)))

    rig.server.roll_back()
    last = wait(rig, rig.client.sync("t", rows([1, 2, 3], v=1)))

    assert counts(receipt.wait(0)) == {"inserted": 1}
    assert counts(last) == {"inserted": 1, "unchanged": 2}


def test_a_sync_that_keeps_stopping_its_worker_is_refused(rig):
    rig = rig()
    poison, good = rig.client.sync("t", rows([1])), rig.client.upsert("t", rows([2]))
    DECODING_PUSH.enable(lambda entry: 1 / 0 if entry.header.push == poison.id else None)

    for _ in range(6):
        rig.groups[0].drain("t")

    assert (poison.state, good.state) == ("refused", "committed")


def test_deaths_in_a_syncs_commit_are_reported_until_it_is_through(rig, path, monkeypatch):
    class Death(BaseException):
        pass

    def die(write):
        raise Death

    def restart_and_drain():
        folder = path.with_name("worker 0")
        rig.groups[0] = groups.Group(rig.server.url, folder, 0, folder.name, has_ousted=False)
        for _ in range(20):
            rig.groups[0].drain("t")

    rig = rig()
    rig.table.upsert(rows(range(20), v=1))
    monkeypatch.setattr(groups, "STEP_SECONDS", -1)
    receipt, registry = rig.client.sync("t", rows(range(20), v=2)), Registry(rig.server.client)

    for _ in range(3):
        with WRITING.enabled(die), pytest.raises(Death):
            restart_and_drain()
    (failure,) = registry.failures("t").values()
    restart_and_drain()

    assert "keeps dying in headrace.drain" in failure.message
    assert (counts(receipt.wait(0)), registry.failures("t")) == ({"updated": 20}, {})


def test_an_earlier_release_reads_other_pushes_and_leaves_a_sync_in_place(rig, path, monkeypatch):
    rig, earlier = rig(), Members("push", "key", "is_strict", "asks_after")
    upsert = rig.client.upsert("t", rows([1], v=1))
    ((_, fields),) = rig.server.client.xrange(names.inbox_keys("t")[0])
    assert list(json.loads(fields["header"])) == ["format_version", *earlier.names]
    wait(rig, upsert)
    receipt = rig.client.sync("t", rows([2], v=1))

    with monkeypatch.context() as patch:
        patch.setattr(inbox, "_HEADER", earlier)
        assert "upgrade Headrace" in rig.groups[0].drain("t")

    assert (receipt.state, values(path)) == ("accepted", {1: 1})
    assert counts(wait(rig, receipt)) == {"inserted": 1, "deleted": 1}


@pytest.mark.parametrize("seed", range(4))
def test_groups_at_any_pace_and_shards_that_move_agree_with_a_dictionary(rig, path, seed):
    rig, draw, stored, sent = rig(3, shards=5), random.Random(seed), {}, []
    for _ in range(25):
        given = {key: draw.randrange(2) for key in draw.sample(range(200), draw.randrange(20, 180))}
        records = [{"id": key, "v": v} for key, v in given.items()]
        known, missing = len(given.keys() & stored), len(stored.keys() - given)
        wanted = {"inserted": len(given) - known, "updated": known}
        match draw.choice(["sync", "sync", "upsert", "delete"]):
            case "sync":
                receipt, equal = rig.client.sync("t", records), len(given.items() & stored.items())
                wanted |= {"updated": known - equal, "unchanged": equal, "deleted": missing}
                is_refused = len(stored) > 100 and 2 * missing > len(stored)
                wanted, stored = (None, stored) if is_refused else (wanted, given)
            case "upsert":
                receipt, stored = rig.client.upsert("t", records), stored | given
            case "delete":
                receipt = rig.client.delete("t", records)
                wanted = {"deleted": known, "absent": len(given) - known}
                stored = {key: v for key, v in stored.items() if key not in given}
        sent.append((receipt, wanted and {name: n for name, n in wanted.items() if n}))
        for group in draw.choices(rig.groups, k=draw.randrange(4)):
            assert group.drain("t").endswith(" pushes")
        if draw.random() < 0.15:
            hand_over(open_view(path), draw.randrange(5), draw.randrange(3), lambda: None)
            rig.recover()

    drain(rig)

    assert values(path) == stored
    results = [None if r.state == "refused" else counts(r.wait(0)) for r, _ in sent]
    assert results == [wanted for _, wanted in sent]
    assert not rig.table.verify().problems


def test_a_real_cluster_syncs_in_order_with_its_pushes(cli, redis_server):
    cluster = Cluster(cli, redis_server.url, {"t": {"shards": 4}}, groups=2)
    cluster.client.upsert("t", rows(range(200), v=1))
    refused = cluster.client.sync("t", rows(range(10), v=2))
    receipt = cluster.client.sync("t", rows(range(50, 210), v=1), idempotency_key="night")
    cluster.client.upsert("t", rows(range(5), v=2)).wait(120)

    assert counts(receipt.wait(120)) == {"inserted": 10, "deleted": 50, "unchanged": 150}
    with pytest.raises(headrace.InvalidInput, match="would delete 190"):
        refused.wait(120)
    expected = dict.fromkeys(range(50, 210), 1) | dict.fromkeys(range(5), 2)
    assert values(cluster.path("t")) == expected
