"""Subscriptions that `headrace up` publishes to a kombu exchange."""

import json
import random
import sqlite3
from contextlib import suppress

import pytest
from kombu import Connection, Exchange, Queue

import headrace
from headrace import Table
from support.cluster import Producer, up, write_config
from support.processes import wait_until
from support.readers import by_key, read_deltalake
from support.servers.production import Servers
from support.tables import rows


class SqliteReplica:
    def __init__(self, lake):
        self._lake, self._database = lake, sqlite3.connect(":memory:")
        self._database.row_factory = sqlite3.Row
        self.syncpoints = []

    def apply(self, body, message):
        run, table = self._database.execute, body.get("table")
        if body["kind"] == "schema":
            run(f"CREATE TABLE IF NOT EXISTS {table} (id PRIMARY KEY)")
            for column in body["columns"].keys() - {
                c["name"] for c in run(f"PRAGMA table_info({table})")
            }:
                run(f"ALTER TABLE {table} ADD COLUMN {column}")
        for row in body.get("rows", ()):
            change = row.pop("_change_type")
            if change == "delete":
                run(f"DELETE FROM {table} WHERE id = :id", row)
            elif change != "update_preimage":
                run(f"REPLACE INTO {table} ({', '.join(row)}) VALUES (:{', :'.join(row)})", row)
        for table, version in body.get("versions", {}).items():
            if version is not None:
                found = by_key(list(map(dict, run(f"SELECT * FROM {table}"))))
                assert found == by_key(read_deltalake(self._lake / table, version))
        self.syncpoints += [body["versions"]] if body["kind"] == "syncpoint" else []
        message.ack()


def feeds(cli, name):
    return [
        p
        for p in cli.processes("headrace_workers feed")
        if f'"name": "{name}"' in p.environ()["HEADRACE_SINK"]
    ]


@pytest.mark.slow
def test_a_sqlite_replica_equals_its_tables_at_every_syncpoint_beside_stuck_sinks(
    cli, redis_server
):
    options = {"options": {"compact_min_files": 3}}
    both = {"tables": ["a", "b"], "syncpoint_interval": "200ms"}
    sinks = {
        "replica": both | {"exchange": "changes", "memory_quota": "1MiB"},
        "unread": both | {"max_queued": 3},
        "unreachable": both | {"broker": "redis://:hunter2@" + redis_server.url.partition("@")[2]},
    }
    write_config(
        cli.folder, {"a": options, "b": options}, subscriptions=sinks, flower={"enabled": False}
    )
    cli.start("up", "--redis", redis_server.url)
    wait_until(lambda: "Serving" in cli.stderr)
    client, lake, chance = headrace.connect(redis_server.url), cli.folder / "lake", random.Random(0)
    producers, replica = [Producer(client, table, 0) for table in "ab"], SqliteReplica(lake)

    with Connection(redis_server.url) as connection:

        def has_caught_up():
            with suppress(TimeoutError):
                connection.drain_events(timeout=0.1)
            return replica.syncpoints[-1:] == [
                {table: Table.open(lake / table).version for table in "ab"}
            ]

        queue = Queue("replica", Exchange("changes"), "replica")
        with connection.Consumer(queue, callbacks=[replica.apply], accept=["json"]):
            for round_number in range(4):
                for _ in range(12):
                    chance.choice(producers).push()[0].wait(60)
                    has_caught_up()
                client.patch("a", rows([round_number], **{f"new{round_number}": "x"})).wait(60)
                if round_number:
                    wait_until(lambda: feeds(cli, "replica"))[0].kill()
                if round_number == 2:
                    redis_server.client.delete("_kombu.binding.changes")
                for producer in producers:
                    producer.push("delete")[0].wait(60)
                wait_until(has_caught_up)

    assert len({tuple(versions.values()) for versions in replica.syncpoints}) > 6
    assert any(b'"OPTIMIZE"' in commit.read_bytes() for commit in lake.glob("a/_delta_log/*.json"))
    assert redis_server.client.llen("unread") == 3

    def lags():
        (table,) = (
            table
            for table in cli.json("status", "--redis", redis_server.url)["tables"]
            if table["name"] == "a"
        )
        return {found["name"]: found["lag_versions"] > 0 for found in table["subscriptions"]}

    wait_until(lambda: lags() == {"replica": False, "unread": True})
    assert "Retrying: a: Subscription unreachable" in cli.stderr
    assert (
        "hunter2"
        not in cli.stderr + (cli.folder / ".headrace/logs/feed-unreachable.log").read_text()
    )


def test_no_change_is_lost_after_its_queue_is_deleted_in_rabbitmq(cli, tmp_path_factory):
    def received_through(key):
        def drain():
            with suppress(*connection.channel_errors), connection.channel() as channel:
                while message := channel.basic_get("s", no_ack=True):
                    keys.extend(row["id"] for row in json.loads(message.body).get("rows", ()))
            return key in keys

        keys = []
        wait_until(drain)
        return set(keys)

    with Servers(tmp_path_factory.mktemp("servers")) as servers:
        url, table = servers.rabbitmq(), Table.create(cli.folder / "lake" / "t", key="id")
        sinks = {"s": {"tables": "t", "broker": url}}
        write_config(cli.folder, {"t": {}}, subscriptions=sinks, flower={"enabled": False})
        table.upsert(rows([1]))
        up(cli)
        with Connection(url) as connection:
            assert received_through(1) == {1}

            connection.default_channel.queue_delete("s")
            table.upsert(rows([2]))
            table.upsert(rows([3]))

            assert received_through(3) >= {2, 3}
