"""Workers that die or freeze, and a Redis that loses everything."""

import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import headrace
from headrace import Table
from support.cluster import Producer
from support.processes import wait_until
from support.readers import by_key, read_deltalake, values
from support.tables import counts, open_view, rows

pytestmark = pytest.mark.slow


def roles(cluster):
    return sorted(part["role"] for part in cluster.figures()["parts"])


def suspend(processes):
    for process in processes:
        process.suspend()
    wait_until(lambda: all(process.status() == psutil.STATUS_STOPPED for process in processes))


def test_a_worker_frozen_past_its_lease_commits_nothing_and_then_stands_by(
    start_cluster, cli, monkeypatch
):
    monkeypatch.setenv("HEADRACE_LEASE_SECONDS", "4")
    Table.create(cli.folder / "lake" / "t", key="id").upsert(rows([1], v="first"))
    with monkeypatch.context() as patched:
        patched.setenv("FREEZE_AFTER", "write _headrace/state")  # Its commit would be next.
        cluster = start_cluster({"t": {}}, groups=1)
    cluster.start("standby", "worker", "--standby")
    wait_until(lambda: "standby" in roles(cluster))
    path = cluster.path("t")

    in_flight = cluster.client.upsert("t", rows([1], v="old"))
    wait_until((cli.folder / "frozen").exists)
    frozen = cluster.processes_of(0)
    (child,) = (process for process in frozen if "--billiard-fork" in process.cmdline())
    # Suspended between its note and its own stop, it would stop again when it is resumed.
    wait_until(lambda: child.status() == psutil.STATUS_STOPPED)
    suspend(frozen)
    assert counts(in_flight.wait(60)) == {"updated": 1}
    version = cluster.client.upsert("t", rows([1], v="new")).wait(60).version

    its_files = set(path.glob("*.parquet"))
    child.resume()  # Alone at first, since its parent would end it before it could try.
    wait_until(lambda: set(path.glob("*.parquet")) < its_files)
    for process in frozen:
        process.resume()
    wait_until(lambda: "has taken group 0 over" in cli.stderr and "standby" in roles(cluster))
    assert (open_view(path).version, values(path)) == (version, {1: "new"})
    logged = [json.loads(line) for line in cli.stderr.splitlines() if line.startswith("{")]
    assert [line["message"] for line in logged if line["part"] == "standby"] == [
        "Taking over group 0."
    ]


def test_a_standby_takes_over_a_group_whose_worker_died(start_cluster, monkeypatch):
    monkeypatch.setenv("HEADRACE_LEASE_SECONDS", "4")
    cluster = start_cluster({"t": {"shards": 4}}, groups=2)
    cluster.start("second", "worker", "--group", 1)
    producer = Producer(cluster.client, "t", 0)
    producer.push("upsert")[0].wait(60)
    wait_until(lambda: "standby" in roles(cluster))

    with producer.pushing() as sent:
        cluster.kill(1)
        so_far = len(sent)
        wait_until(lambda: len(sent) > so_far + 6)

    assert [counts(receipt.wait(60)) for receipt, _ in sent] == [wanted for _, wanted in sent]
    assert by_key(read_deltalake(cluster.path("t"))) == producer.model.rows


def test_after_a_wipe_the_cluster_recovers_by_itself_and_no_receipt_lies(
    start_cluster, redis_server, cli
):
    cluster = start_cluster({"t": {"shards": 2}}, groups=2)
    client, path = cluster.client, cluster.path("t")
    client.execute_migration(client.calculate_plan(2, 1))
    sent = {key: client.upsert("t", rows([key], v=key)) for key in range(20)}
    sent[10].wait(60)
    (cli.folder / "hold fence").touch()
    client.execute_migration(client.calculate_plan(1, 2), wait=False)
    wait_until(lambda: client.get_progress().phase == "fence")
    # The table is asked, because a receipt that has seen its outcome would keep it.
    wait_until(lambda: len(values(path)) == 20)
    suspend(frozen := cluster.processes_of(0))
    sent |= {key: client.upsert("t", rows([key], v=key)) for key in range(20, 30)}

    redis_server.client.flushall()
    for process in frozen:
        process.resume()

    with ThreadPoolExecutor(len(sent)) as pool:  # Each waits a while before it asks the table.
        answers = {key: pool.submit(receipt.wait, 60) for key, receipt in sent.items()}
    for key, answer in answers.items():
        if key < 20:
            assert counts(answer.result()) == {"inserted": 1}
        else:
            with pytest.raises(headrace.ReceiptLost):
                answer.result()
    assert counts(client.upsert("t", rows([99], v=99)).wait(60)) == {"inserted": 1}
    assert (set(values(path)), cluster.routing("t")) == ({*range(20), 99}, [0, 0])
    wait_until(lambda: not (list(path.glob("_headrace/moves/*")) or cluster.indexed_shards(1)))
