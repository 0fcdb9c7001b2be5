"""Resharding beside real workers that share no local disk, while pushes and files go on."""

import signal
from collections import Counter

import pytest

from headrace import Table
from headrace.table.core.fence import standing_of
from support.cluster import Cluster, Producer
from support.files import drop
from support.landing import AT_ONCE
from support.mirroring import assert_mirrors, totals_of
from support.processes import wait_until
from support.resharding import SUMS, ones, sums
from support.tables import counts, open_view
from support.topics import on_the_kafka_worker


class Adder(Producer):
    """Pushes ones, lands every third push as a file too, and keeps the sums that they must give."""

    def __init__(self, client, landing):
        self.client, self.landing, self.pushes, self.sums = client, landing, 0, Counter()

    def push(self):
        self.pushes += 1
        keys = [(7 * self.pushes + n) % 300 for n in range(50)]
        self.sums.update(keys)
        if self.pushes % 3 == 0:
            drop(self.landing, f"{self.pushes}.jsonl", ones(keys))
            self.sums.update(keys)
        return self.client.upsert("t", ones(keys)), len(keys)


def await_writers(cluster, groups):
    """Wait until each of these groups has committed to its shards, and no other has one."""

    def standings():
        view = open_view(cluster.path("t"))
        return [standing_of(view, shard) for shard in range(view.definition.shards)]

    def reached():
        return [shard.positions["inbox"] for shard in standings()]

    before = reached()
    wait_until(lambda: all(map(tuple.__ne__, reached(), before)))
    owners = [shard.owner for shard in standings()]
    wait_until(lambda: cluster.routing("t") == owners)
    assert set(owners) == set(groups)


@pytest.mark.slow
def test_a_hot_table_spreads_over_the_groups_and_back_through_kills(
    cli, redis_server, landing, monkeypatch
):
    monkeypatch.setenv(
        "HEADRACE_LEASE_SECONDS", "120"
    )  # So a group is not given up as it restarts.
    path = cli.folder / "lake" / "t"
    Table.create(path, key="id", options=AT_ONCE, **SUMS)
    cluster = Cluster(cli, redis_server.url, {"t": {"landing": str(landing)}}, groups=1, spare=1)
    adder = Adder(cluster.client, landing)
    adder.push()[0].wait(60)

    with adder.pushing() as sent:
        said = cli("reshard", path, "--shards", 4).stdout
        assert said.startswith("Resharded from 1 shard to 4, in 2 groups.")
        await_writers(cluster, [0, 1])

        for process in cluster.processes_of(1):
            process.send_signal(signal.SIGSTOP)
        command = cli.start("reshard", path, "--shards", 3)
        wait_until(lambda: (pending := open_view(path).state.reshard) and pending.ready)
        command.kill()
        cluster.kill(1)
        cluster.start(1, "worker", "--group", 1)
        wait_until(lambda: open_view(path).definition.shards == 3)
        await_writers(cluster, [0, 1])

        cli("rebalance", "--groups", 1, "--redis", cluster.url)
        await_writers(cluster, [0])
        assert cli.json("reshard", path, "--shards", 3)["groups"] == [0]

    assert all(sum(counts(receipt.wait(60)).values()) == rows for receipt, rows in sent)
    wait_until(lambda: sums(path) == adder.sums)
    assert Table.open(path).verify().problems == ()
    assert "Traceback" not in cli.stderr


@on_the_kafka_worker
def test_a_topic_is_read_on_by_more_groups(cli, topic):
    path, keys = cli.folder / "t", range(100)
    Table.create(path, key="id", **SUMS)
    topic.send(*ones(keys))
    cli.start("run", topic.url, "t", "--groups", 2)
    wait_until(lambda: sums(path) == Counter(keys))

    command, rounds = cli.start("reshard", path, "--shards", 4), 1
    while rounds < 3 or command.poll() is None:
        topic.send(*ones(keys), partition=rounds % 3)
        rounds += 1
        wait_until(lambda rounds=rounds: sums(path).total() >= 100 * (rounds - 1))

    assert command.stdout.read().startswith("Resharded from 1 shard to 4, in 2 groups.")
    topic.send(*ones(keys))
    wait_until(lambda: sums(path) == Counter([*keys] * (rounds + 1)))


@pytest.mark.parametrize("postgres_version", [18], indirect=True)
def test_a_mirror_follows_its_source_through_more_and_fewer_shards(cli, db):
    db("CREATE TABLE t (id int PRIMARY KEY, n int)")
    db("INSERT INTO t SELECT generate_series(0, 99), 0")
    path, rounds = cli.folder / "lake" / "public" / "t", 0
    cli.start("mirror", db.url, "lake", "--shards", 2, "--groups", 2)
    wait_until(lambda: "Copied 100 rows" in cli.stderr)

    def change():
        nonlocal rounds
        db("UPDATE t SET n = n + 1")
        rounds += 1
        wait_until(lambda: min(sums(path).values()) >= rounds)

    change()
    for shards in (5, 1):
        command = cli.start("reshard", path, "--shards", shards)
        while command.poll() is None:
            change()
        assert command.returncode == 0
        change()

    assert_mirrors(db, cli.folder / "lake", "t")
    assert totals_of(path)["updated"] == 100 * rounds
    assert cli.stderr.count("Copied") == 1
