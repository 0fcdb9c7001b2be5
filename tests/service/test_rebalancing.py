"""Migrations between real workers that share no local disk."""

import json
from contextlib import ExitStack

import pytest

import headrace
from headrace import Table
from headrace.cluster.core import names
from headrace.cluster.rebalance.migration import read_migration
from support.cluster import Producer
from support.processes import wait_until
from support.readers import READERS, by_key, read_deltalake
from support.tables import counts, open_view, rows

pytestmark = pytest.mark.slow

STEPS = ["copy out", "copy in", "fence", "sweep", "cleanup"]


def check_settled(cluster, owners, producer, groups=(0, 1)):
    """Each shard has one owner, who takes its writes, and nothing else is left of any move."""
    receipt, expected = producer.push("upsert")
    assert counts(receipt.wait(60)) == expected
    path, store = cluster.path("t"), open_view(cluster.path("t"))
    assert by_key(read_deltalake(path)) == producer.model.rows
    assert (
        cluster.routing("t") == [store.state.shard(n).owner for n in range(len(owners))] == owners
    )
    wait_until(lambda: not list(path.glob("_headrace/moves/*")))
    wait_until(lambda: all(owners[n] == g for g in groups for n in cluster.indexed_shards(g)))


def hold_at(cluster, redis_server, step, plan=None):
    (gate := cluster.cli.folder / f"hold {step}").touch()
    if plan is not None:
        cluster.client.execute_migration(plan, wait=False)
        wait_until(lambda: read_migration(redis_server.client).step == step)
    return gate


def test_producers_write_through_two_three_and_one_groups(start_cluster, cli):
    cluster = start_cluster({"t": {"shards": 4}, "u": {"shards": 2}}, groups=2, spare=1)
    producers = [Producer(cluster.client, table, seed) for seed, table in enumerate("ttu")]
    redis = ["--redis", cluster.url]
    for producer in producers:
        producer.push("upsert")[0].wait(60)
    assert (cluster.routing("t"), cluster.routing("u")) == ([0, 1, 0, 1], [0, 1])
    assert "Group 3 has no live worker" in cli("rebalance", "--groups", 4, *redis, status=1).stderr
    assert len(cli.json("rebalance", "--groups", 3, "--dry-run", *redis)["moves"]) == 4

    with ExitStack() as stack:
        sent = [stack.enter_context(producer.pushing()) for producer in producers]
        done = cli("rebalance", "--groups", 3, *redis)
        assert (cluster.routing("t"), cluster.routing("u")) == ([0, 1, 2, 0], [1, 2])
        assert cluster.client.calculate_plan(3, 3).moves == ()
        progress = cluster.client.execute_migration(cluster.client.calculate_plan(3, 1))

    assert "t shard 2: group 0 to 2" in done.stderr
    assert done.stdout == "The migration is complete, with 4 of 4 moves done.\n"
    assert (progress.state, progress.completed, cluster.routing("u")) == ("completed", 4, [0, 0])
    for pushes in sent:
        assert [counts(receipt.wait(60)) for receipt, _ in pushes] == [e for _, e in pushes]
    for read in READERS:
        assert by_key(read(cluster.path("t"))) == producers[0].model.rows | producers[1].model.rows
        assert by_key(read(cluster.path("u"))) == producers[2].model.rows
    assert (cluster.indexed_shards(1), cluster.indexed_shards(2)) == (set(), set())
    assert "Traceback" not in cli.stderr


def test_writes_and_compaction_in_every_phase_and_there_and_back(start_cluster, redis_server):
    cluster = start_cluster(
        {"t": {"shards": 2, "options": {"compact_min_files": 1000}}}, groups=1, spare=1
    )
    client, path = cluster.client, cluster.path("t")
    producer = Producer(client, "t", 0)
    assert client.get_progress() == headrace.MigrationProgress(state="idle")
    producer.push("upsert")[0].wait(60)
    plan = client.calculate_plan(1, 2)
    gates = {step: hold_at(cluster, redis_server, step) for step in STEPS}
    client.execute_migration(plan, wait=False)

    with pytest.raises(headrace.MigrationRefused, match="Another migration"):
        client.execute_migration(plan)
    for step in STEPS:
        wait_until(lambda step=step: read_migration(redis_server.client).step == step)
        progress = client.get_progress()
        assert (progress.phase, progress.completed) == (step.split()[0], 0)
        assert cluster.routing("t") == [0, int(step in ("sweep", "cleanup"))]
        sent = [producer.push(operation) for operation in ("upsert", "delete", "patch")]
        if step == "sweep":
            with pytest.raises(headrace.ReceiptTimeout):
                sent[0][0].wait(1)
        else:
            assert [counts(receipt.wait(60)) for receipt, _ in sent] == [e for _, e in sent]
        Table.open(path).compact(full=True)
        gates[step].unlink()
    wait_until(lambda: client.get_progress().state == "completed")
    check_settled(cluster, [0, 1], producer)

    with pytest.raises(headrace.MigrationRefused, match="routing has changed"):
        client.execute_migration(plan)
    deleted = rows(producer.model.rows)
    client.delete("t", deleted).wait(60)
    producer.model.apply("delete", deleted)
    gates = [hold_at(cluster, redis_server, "copy in", client.calculate_plan(2, 1))]
    producer.push("upsert")[0].wait(60)
    Table.open(path).compact(full=True)
    gates[0].unlink()
    wait_until(lambda: client.get_progress().state == "completed")
    check_settled(cluster, [0, 0], producer)


def test_a_kill_in_every_phase_leaves_one_owner_and_no_debris(start_cluster, cli):
    cluster = start_cluster({"t": {"shards": 2}}, groups=1, spare=1)
    producer = Producer(cluster.client, "t", 0)
    producer.push("upsert")[0].wait(60)
    orders = [cli.folder / f"kill {step}" for step in STEPS]
    for order in orders:
        order.touch()

    with producer.pushing():
        progress = cluster.client.execute_migration(cluster.client.calculate_plan(1, 2))

    assert (progress.state, [order for order in orders if order.exists()]) == ("completed", [])
    check_settled(cluster, [0, 1], producer)


def test_a_cancel_in_every_phase_leaves_one_owner_and_no_debris(start_cluster, redis_server, cli):
    cluster = start_cluster({"t": {"shards": 6}}, groups=1, spare=1)
    client, owners = cluster.client, [0] * 6
    producer = Producer(client, "t", 0)
    producer.push("upsert")[0].wait(60)

    for step in STEPS:
        gate = hold_at(cluster, redis_server, step, plan := client.calculate_plan(1, 2))
        client.cancel_migration(wait=False)
        gate.unlink()
        progress = client.cancel_migration()

        is_past_the_fence = step in ("sweep", "cleanup")
        owners[plan.moves[0].shard] = int(is_past_the_fence)
        assert (progress.state, progress.completed) == ("cancelled", is_past_the_fence)
        check_settled(cluster, owners, producer)

    assert cli.json("rebalance", "--resume", "--redis", cluster.url)["state"] == "completed"
    check_settled(cluster, [0, 1] * 3, producer)
    assert not redis_server.client.exists(names.MIGRATION_LOCK)


def test_when_the_third_of_five_moves_fails_two_stay_done_and_it_can_resume(start_cluster, cli):
    cluster = start_cluster({"t": {"shards": 10}}, groups=1, spare=1)
    producer, redis = Producer(cluster.client, "t", 0), ["--redis", cluster.url]
    producer.push("upsert")[0].wait(60)
    (fault := cli.folder / "fail fence 5").touch()

    failed = cli("rebalance", "--groups", 2, *redis, status=1)

    assert "t shard 5: group 0 to 1 failed in its fence: The disk is on fire." in failed.stderr
    assert "failed, with 2 of 5 moves done" in cli("rebalance", "--status", *redis).stdout
    (table,) = json.loads(cli("status", "--json", *redis).stdout)["tables"]
    assert (table["moves_completed"], table["moves_planned"]) == (2, 5)
    check_settled(cluster, [0, 1, 0, 1, *[0] * 6], producer)
    fault.unlink()
    assert cluster.client.resume_migration().completed == 5
    check_settled(cluster, [0, 1] * 5, producer)


def test_a_dead_target_undoes_a_move_and_a_dead_source_blocks_none(
    start_cluster, redis_server, monkeypatch
):
    monkeypatch.setenv("HEADRACE_LEASE_SECONDS", "4")
    cluster = start_cluster({"t": {"shards": 3}}, groups=2, spare=1)
    client, producer = cluster.client, Producer(cluster.client, "t", 0)
    producer.push("upsert")[0].wait(60)

    gate = hold_at(cluster, redis_server, "copy in", client.calculate_plan(2, 3))
    cluster.kill(2)
    cluster.kill(1)
    gate.unlink()
    with pytest.raises(headrace.MigrationFailed, match="group 2 has no live worker"):
        client.resume_migration()
    assert cluster.routing("t") == [0, 1, 0]

    waiting, expected = producer.push()
    assert client.execute_migration(client.calculate_plan(2, 1)).state == "completed"
    assert counts(waiting.wait(60)) == expected
    check_settled(cluster, [0, 0, 0], producer, groups=[0])


def test_the_index_that_moves_is_real_so_the_target_needs_no_data_file(start_cluster, cli):
    Table.create(path := cli.folder / "lake" / "t", key="id", shards=2).upsert(
        rows(range(1000), v=1)
    )
    first = {file: file.read_bytes() for file in path.glob("shard1*")}
    cluster = start_cluster({"t": {"shards": 2}}, groups=1, spare=1)
    cluster.client.upsert("t", rows(range(10), v=2)).wait(60)
    for file in first:
        file.write_bytes(b"unreadable")

    cluster.client.execute_migration(cluster.client.calculate_plan(1, 2))
    result = cluster.client.upsert("t", rows(range(10, 20), v=2)).wait(60)

    assert (len(first), counts(result), cluster.routing("t")) == (1, {"updated": 10}, [0, 1])
