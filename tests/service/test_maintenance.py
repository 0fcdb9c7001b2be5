"""Maintenance in the running service, as Celery tasks that beat and the write path send."""

import os
import subprocess
import sys
from contextlib import suppress

import pytest

from headrace import Table
from support.events import watching_tasks
from support.files import data_files, drop, live_files
from support.processes import wait_until
from support.readers import values
from support.tables import rows

pytestmark = pytest.mark.slow


def set_flags(**options):
    return [flag for name, value in options.items() for flag in ("--set", f"{name}={value}")]


def land(landing, table, keys):
    drop(landing, f"{keys[0]}.csv", "id\n" + "".join(f"{key}\n" for key in keys))
    wait_until(lambda: table.get({"id": keys[-1]}))


def fills(table):
    return [bucket.rows for bucket in table.buckets()]


@pytest.mark.parametrize("requester", ["beat", "the write path", "the command"])
def test_deletes_free_a_bucket_and_a_refresh_makes_new_keys_reuse_it(
    cli, landing, path, redis_server, requester
):
    options = {"target_row_num": 5, "settle_time": 0, "scheduled_refresh": requester == "beat"}
    options["empty_bucket_threshold"] = 0 if requester == "the write path" else -1
    table = Table.create(path, key="id", options=options | {"min_refresh_interval": 0})
    redis = ["--redis", redis_server.url]

    def counted():
        return [bucket["counted"] for bucket in cli.json("status", path, *redis)["buckets"]]

    def recounters():
        # Beat sends a refresh again while it is owed, and the spare task finds nothing to do.
        return [worker for worker, result in results["headrace.refresh"] if result == "'recounted'"]

    with watching_tasks(redis_server.url) as results:
        cli.start("run", landing, path, *redis)
        land(landing, table, range(5))
        land(landing, table, range(5, 10))
        if requester == "the write path":  # The sixth key asked for one, which found nothing.
            wait_until(recounters)
        earlier = len(recounters())
        table.delete(rows([0, 1, 2]))
        if requester != "beat":
            land(landing, table, [10])
            assert fills(table) == [2, 5, 1]
        if requester == "the command":
            assert counted() == [5, 5, 1]
            assert "▒" in cli("status", path, *redis).stdout
            assert cli.json("refresh", path, *redis)["refreshed"] == 1
        else:
            assert wait_until(lambda: recounters()[earlier:])[0].startswith("maintenance-")

    assert counted()[:2] == [2, 5]
    land(landing, table, range(11, 15))
    assert fills(table) == [5, 5, 1 if requester == "beat" else 2]
    assert cli.json("verify", path, *redis)["ok"]


def test_two_beats_keep_a_busy_table_compacted_checkpointed_and_vacuumed(
    cli, landing, path, redis_server
):
    flags = set_flags(settle_time=0, max_files_per_batch=1, checkpoint_interval=20)
    flags += set_flags(history_retention="1s", allow_short_history="true")
    expected = {}
    environment = {**os.environ, "HEADRACE_REDIS_URL": redis_server.url}
    second_beat = subprocess.Popen([sys.executable, "-m", "headrace_scheduler"], env=environment)

    def land(numbers):
        for number in numbers:
            keys = [number, number * 7 % 40, 1000 + number % 3]
            rows = "".join(f"{key},{number}\n" for key in keys)
            drop(landing, f"{number:03}.csv", f"id,v\n{rows}")
            expected.update(dict.fromkeys(keys, number))

    def is_tidy():
        with suppress(Exception):  # With one second of history, a reader can lose its files.
            first_commit = path / "_delta_log" / f"{0:020}.json"
            is_vacuumed = data_files(path) == live_files(path) and not first_commit.exists()
            return is_vacuumed and len(live_files(path)) < 8 and values(path) == expected

    try:
        with watching_tasks(redis_server.url) as results:
            land(range(40))
            cli.start("run", landing, path, "--key", "id", *flags, "--redis", redis_server.url)
            # The log is cleaned only up to a checkpoint that is 50 versions old.
            wait_until((path / "_delta_log" / "_last_checkpoint").exists)
            land(range(40, 120))
            wait_until(is_tidy)
    finally:
        second_beat.kill()
        second_beat.wait()

    for task in ("compact", "checkpoint", "vacuum"):
        assert {worker.split("-")[0] for worker, _ in results[f"headrace.{task}"]} == {
            "maintenance"
        }
    assert "Retrying" not in cli.stderr
    assert cli.json("verify", path)["problems"] == []


def test_once_finishes_the_maintenance_that_is_due(cli, landing, path):
    for key in range(12):
        drop(landing, f"{key}.csv", f"id\n{key}\n")
    flags = set_flags(settle_time=0, max_files_per_batch=1, checkpoint_interval=10)

    first = cli.json("run", landing, path, "--key", "id", *flags, "--once")

    status = cli.json("status", path)
    assert status["due"] == {"compactions": 0, "checkpoint": False, "vacuum": False}
    assert (status["rows"], status["files"] < 8) == (12, True)
    assert (path / "_delta_log" / "_last_checkpoint").exists()
    assert cli.json("run", landing, path, "--once")["version"] == first["version"]
