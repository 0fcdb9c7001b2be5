"""Resharding a table that groups are writing, a step at a time, on a real Redis."""

import os
import random
from collections import Counter
from contextlib import suppress

import pytest

import headrace
from headrace.cluster.core import names
from headrace.cluster.core.leases import LiveProcess, announce
from headrace.cluster.core.mirror import RedisMirror
from headrace.cluster.core.registry import Registry
from headrace.cluster.core.routing import Routing, read_routing
from headrace.cluster.inbox import syncing
from headrace.cluster.rebalance.migration import read_migration
from headrace.cluster.worker import resharding
from headrace.sources.landing.listing import Folder
from headrace.storage.storage import Storage
from headrace.table.core.fence import hand_over, standing_of
from headrace.table.core.transaction import AFTER_COMMIT
from headrace.table.index import shard_index
from headrace.table.index.index_build import BEFORE_INDEXING
from support.files import drop
from support.landing import AT_ONCE, Landing
from support.readers import values
from support.resharding import SUMS, ones, reshard, sums
from support.tables import before_next_commit, counts, open_view, rows

KEYS = range(60)


def take_turn(rig, number):
    """The rig's groups hold their leases, but do not announce themselves as workers do."""
    for group in range(len(rig.groups)):
        announce(rig.server.client, LiveProcess.here("group", group), 600)
    return rig.groups[number].reshard("t")


def take_turns(rig):
    return [take_turn(rig, number) for number in range(len(rig.groups))]


def with_groups(rig, shards):
    done = reshard(rig.path, shards, lambda: take_turns(rig), rewrite=False)
    follow(rig)
    return done


def alone(rig, shards):
    reshard(rig.path, shards, rewrite=False)
    follow(rig)


def follow(rig):
    """Do what beat and the registrar would."""
    for _ in range(2):
        RedisMirror(rig.server.client, registration(rig), open_view(rig.path)).send()
        rig.registrar.renew()


def registration(rig):
    return Registry(rig.server.client).find("t")


def owners(rig):
    return read_routing(rig.server.client, "t").owners


def test_the_new_shards_spread_over_the_groups_which_index_them_beforehand(rig, path):
    rig = rig(3, shards=1, **SUMS)
    rig.wait(rig.client.upsert("t", ones(KEYS)))
    registered, read = registration(rig), []

    assert with_groups(rig, 6).groups == (0, 1, 2)
    with BEFORE_INDEXING.enabled(read.append):
        receipt = rig.client.upsert("t", ones(KEYS))
        written = [group.drain("t") for group in rig.groups]

    assert (written, read) == (["1 pushes"] * 3, [])
    assert Counter(owners(rig)) == {0: 2, 1: 2, 2: 2}
    assert (counts(receipt.wait(0)), sums(path)) == ({"updated": 60}, Counter([*KEYS] * 2))
    assert registration(rig) == registered  # Or each group would open the table afresh.


def test_shards_that_no_group_has_prepared_are_placed_as_a_new_tables(rig, path):
    rig = rig(3, shards=1, **SUMS)
    rig.wait(rig.client.upsert("t", ones(KEYS)))

    reshard(path, 6, rewrite=False)
    RedisMirror(rig.server.client, registration(rig), open_view(path)).send()
    assert owners(rig) == [0]
    follow(rig)
    rig.wait(rig.client.upsert("t", ones(KEYS)))

    assert owners(rig) == [standing_of(open_view(path), n).owner for n in range(6)] == [0, 1, 2] * 2
    assert sums(path) == Counter([*KEYS] * 2)


@pytest.mark.parametrize("way", [with_groups, alone])
@pytest.mark.parametrize("shards", [1, 3, 8])
def test_a_push_that_only_some_groups_have_committed_counts_once(rig, path, way, shards):
    rig = rig(2, **SUMS)
    receipt = rig.client.upsert("t", ones(KEYS), idempotency_key="k")
    rig.groups[1].drain("t")
    assert 0 < len(sums(path)) < 60

    way(rig, shards)

    assert counts(rig.wait(receipt)) == {"inserted": 60}
    again = rig.wait(rig.client.upsert("t", ones(KEYS), idempotency_key="k"))
    assert (counts(again), again.repeated) == ({"inserted": 60}, True)
    assert sums(path) == Counter(KEYS)


@pytest.mark.parametrize(("sender", "losses"), [("client", 1), ("library", 33)])
def test_a_push_that_redis_lost_halfway_is_finished_by_its_key_two_reshards_later(
    rig, path, sender, losses
):
    """After 32 losses the shards' positions agree again, and only the key's record differs."""
    rig = rig(2, **SUMS)
    rig.client.upsert("t", ones(KEYS), idempotency_key="k")
    rig.groups[0].drain("t")
    for _ in range(losses):
        rig.server.client.flushall()
        rig.recover()
        rig.wait(rig.client.delete("t", rows([100])))
    with_groups(rig, 3)
    rig.wait(rig.client.upsert("t", ones([100])))
    with_groups(rig, 1)

    if sender == "client":
        result = rig.wait(rig.client.upsert("t", ones(KEYS), idempotency_key="k"))
    else:
        result = rig.table.upsert(ones(KEYS), idempotency_key="k")

    assert (counts(result), sums(path)) == ({"inserted": 60}, Counter([*KEYS, 100]))


@pytest.mark.parametrize("shards", [1, 4, 7])
def test_a_group_whose_commit_is_in_flight_at_the_switch_is_fenced(rig, path, monkeypatch, shards):
    rig = rig(2, shards=2, **SUMS)
    receipt = rig.client.upsert("t", ones(KEYS))
    before_next_commit(monkeypatch, lambda: reshard(path, shards))  # Redis hears nothing of it.

    rig.drain()
    rig.registrar.renew()  # No beat has told it.

    assert (counts(rig.wait(receipt)), sums(path)) == ({"inserted": 60}, Counter(KEYS))


@pytest.mark.parametrize("shards", [1, 3])
def test_a_truncate_that_only_some_groups_have_committed_takes_only_earlier_rows(rig, path, shards):
    rig = rig(2, **SUMS)
    rig.wait(rig.client.upsert("t", ones(KEYS)))
    truncate, later = rig.client.truncate("t"), rig.client.upsert("t", ones(range(30, 90)))
    rig.groups[0].drain("t")

    with_groups(rig, shards)

    assert (rig.wait(truncate).deleted, rig.wait(later).inserted) == (60, 60)
    assert sums(path) == Counter(range(30, 90))


@pytest.mark.parametrize("shards", [1, 7])
def test_a_pushed_sync_goes_on_across_a_switch(rig, path, monkeypatch, shards):
    monkeypatch.setattr(syncing, "COMMIT_BYTES", 1)
    rig = rig(2)
    rig.wait(rig.client.upsert("t", rows(KEYS, v=0)))
    receipt, operations = rig.client.sync("t", rows(range(20, 80), v=1)), []

    def switch_after_the_first(operation):
        operations.append(operation)
        if len(operations) == 1:
            reshard(path, shards, rewrite=False)

    with AFTER_COMMIT.enabled(switch_after_the_first):
        rig.drain()
        follow(rig)
        result = rig.wait(receipt)

    assert operations[0] == operations[-1] == "MERGE"
    assert counts(result) == {"inserted": 20, "updated": 40, "deleted": 20}
    assert values(path) == dict.fromkeys(range(20, 80), 1)


def test_a_landed_export_goes_on_across_a_switch(rig, path, landing, monkeypatch):
    rig = rig(2, [Folder(Storage(landing), mode="sync")], options=AT_ONCE)
    rig.wait(rig.client.upsert("t", rows(KEYS, v=0)))
    drop(landing, "a.jsonl", rows(range(20, 80), v=1))
    rig.groups[0].poll("t")
    before_next_commit(monkeypatch, lambda: reshard(path, 7, rewrite=False))

    rig.groups[0].load("t")

    assert values(path) == dict.fromkeys(range(20, 80), 1)
    assert Landing(landing, path, mode="sync").fates == {"a.jsonl": "loaded"}


def test_the_groups_finish_a_reshard_whose_caller_and_redis_have_died(rig, path):
    rig = rig(2, shards=1, **SUMS)
    rig.wait(rig.client.upsert("t", ones(KEYS)))

    def die():
        raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        reshard(path, 4, die)
    outcomes = []
    for number in (0, 1, 0):
        outcomes.append(take_turn(rig, number))
        rig.server.client.flushall()
        rig.recover()
        rig.groups[number] = rig.start(number)

    assert outcomes == ["planned", "ready", "switched"]
    rig.wait(rig.client.upsert("t", ones(KEYS)))
    assert (owners(rig), sums(path)) == ([0, 0, 1, 1], Counter([*KEYS] * 2))


def test_a_group_that_dies_while_it_prepares_is_left_out(rig):
    rig = rig(3, shards=1, **SUMS)
    rig.wait(rig.client.upsert("t", ones(KEYS)))

    def lose_the_third():
        take_turn(rig, 0), take_turn(rig, 1)
        rig.server.client.delete(names.lease_key(2))

    assert reshard(rig.path, 6, lose_the_third).groups == (0, 1)


def test_a_later_request_takes_the_place_of_one_that_waits(rig, path):
    rig = rig(2, **SUMS)
    rig.wait(rig.client.upsert("t", ones(KEYS)))

    with pytest.raises(headrace.HeadraceError, match="Another reshard"):
        reshard(path, 8, lambda: reshard(path, 4))

    assert (rig.groups[0].reshard("t"), open_view(path).definition.shards) == ("no reshard", 4)


def test_a_routing_from_before_a_reshard_does_not_replace_the_new_one():
    old, new = Routing([0, 1], [3, 1]), Routing([1, 0, 2], [4, 4, 4])

    assert new.merged_with(old) == old.merged_with(new) == new


def step_migration(rig):
    migration = read_migration(rig.server.client)
    move = migration.move
    runner = rig.groups[migration.runner({move.source: "", move.target: ""})]
    runner.move("t", move.shard, move.source, move.target, migration.step)


def migrate(rig):
    while read_migration(rig.server.client).state == "running":
        step_migration(rig)
    return read_migration(rig.server.client)


def test_a_move_after_a_reshard_copies_the_old_shards_index_too(rig, path, monkeypatch):
    monkeypatch.setattr(shard_index, "UNSTORED_ENTRIES_MAX", 0)
    rig = rig(2, shards=2, **SUMS)
    rig.wait(rig.client.upsert("t", ones(KEYS)))
    with_groups(rig, 4)
    rig.wait(rig.client.upsert("t", ones(range(30))))
    read = []

    rig.client.execute_migration(rig.client.calculate_plan(2, 1), wait=False)
    with BEFORE_INDEXING.enabled(read.append):
        assert migrate(rig).state == "completed"
        rig.wait(rig.client.upsert("t", ones(KEYS)))

    assert (read, owners(rig)) == ([], [0] * 4)
    assert sums(path) == Counter([*KEYS, *KEYS, *range(30)])
    rig.groups[1].reconcile("t")
    assert not list(path.with_name("worker 1").rglob("shard*"))


def test_the_groups_let_a_migration_end_first_and_show_that_they_are_alive(rig, monkeypatch):
    monkeypatch.setattr(resharding, "SIGN_SECONDS", -1)
    rig = rig(2, **SUMS)
    rig.wait(rig.client.upsert("t", ones(KEYS)))
    rig.client.execute_migration(rig.client.calculate_plan(2, 1), wait=False)
    outcomes, steps = [], []

    def move_on():
        outcomes.extend(take_turns(rig))
        if read_migration(rig.server.client).state == "running":
            steps.append(open_view(rig.path).state.reshard.steps)
            step_migration(rig)

    reshard(rig.path, 2, move_on)

    assert outcomes[:20] == ["waits for a migration"] * 20
    assert (steps[-1] > 0, "switched" in outcomes) == (True, True)


@pytest.mark.parametrize("steps", range(5))
@pytest.mark.parametrize("shards", [1, 5])
def test_a_switch_at_any_step_of_a_move_leaves_every_shard_a_writer(
    rig, path, monkeypatch, steps, shards
):
    monkeypatch.setattr(shard_index, "UNSTORED_ENTRIES_MAX", 0)
    rig = rig(2, shards=2, **SUMS)
    rig.wait(rig.client.upsert("t", ones(KEYS)))
    rig.client.execute_migration(rig.client.calculate_plan(2, 1), wait=False)
    for _ in range(steps):
        step_migration(rig)
    receipt = rig.client.upsert("t", ones(KEYS))
    rig.groups[0].drain("t")

    alone(rig, shards)
    migration = migrate(rig)

    assert migration.state == "completed" or "has been resharded" in migration.error
    assert (counts(rig.wait(receipt)), sums(path)) == ({"updated": 60}, Counter([*KEYS] * 2))


@pytest.mark.parametrize("seed", range(int(os.environ.get("RESHARD_ROUNDS", 4))))
def test_pushes_files_moves_and_reshards_in_any_order_give_the_sums_of_a_dict(
    rig, path, landing, monkeypatch, seed
):
    chance, model, sent, files = random.Random(seed), Counter(), {}, 0
    options = AT_ONCE | {"max_files_per_batch": 2, "target_row_num": 20}
    rig = rig(3, [landing], shards=chance.randint(1, 5), options=options, **SUMS)
    steps = ["push", "land", "drain", "load"] * 3 + ["reshard"] * 2 + ["race", "move", "wipe"]

    for number in range(70):
        at, keys = chance.randrange(3), chance.choices(range(100), k=20)
        match chance.choice([*steps, "restart", "compact"]):
            case "push":
                rig.client.upsert("t", ones(keys), idempotency_key=str(number))
                sent[str(number)] = keys
                model.update(keys)
            case "land":
                bad = {"id": 2000 + (files := files + 1), "n": "bad"}
                drop(landing, f"{files}.jsonl", [*ones(keys), bad])
                model.update(keys)
                rig.groups[at].poll("t")
            case "drain":
                assert rig.groups[at].drain("t").endswith(" pushes")
            case "load":
                assert rig.groups[at].load("t").endswith(" commits")
            case "reshard":
                chance.choice([with_groups, alone])(rig, chance.randint(1, 7))
            case "race":
                shards = chance.randint(1, 7)
                before_next_commit(monkeypatch, lambda n=shards: reshard(path, n, rewrite=False))
                outcome = chance.choice([rig.groups[at].drain, rig.groups[at].load])("t")
                assert outcome.endswith((" pushes", " commits"))
                monkeypatch.undo()
                follow(rig)
            case "move":
                view = open_view(path)
                hand_over(view, chance.randrange(view.definition.shards), at, lambda: None)
                follow(rig)
            case "wipe":
                rig.server.client.flushall()
                rig.recover()
            case "restart":
                rig.groups[at] = rig.start(at)
            case "compact":
                rig.table.compact(full=True)
    for group in rig.groups:
        group.poll("t")
    for group in rig.groups * 2:
        group.load("t")
    again = {key: rig.client.upsert("t", ones(k), idempotency_key=key) for key, k in sent.items()}
    rig.drain()

    assert sums(path) == model
    assert [sum(counts(receipt.wait(0)).values()) for receipt in again.values()] == [20] * len(sent)
    worker = Landing(landing, path)
    assert (worker.totals["files_loaded"], len(worker.rejects)) == (files, files)
    assert rig.table.verify().problems == ()
