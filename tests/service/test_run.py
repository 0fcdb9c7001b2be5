"""`headrace run` with its real parts: Redis, Celery workers and beat."""

import json
import signal
import stat
from contextlib import suppress

import psutil
import pytest
from redis import AuthenticationError, Redis

from headrace import Table, TableNotFound
from headrace.cluster.core.transport.connection import connect
from support.files import drop
from support.processes import wait_until
from support.readers import values

FLAGS = ["--key", "id", "--set", "settle_time=0"]


def land_and_wait(landing, path, key, value="v"):
    def is_loaded():
        with suppress(TableNotFound):
            return Table.open(path).get({"id": key}) == {"id": key, "v": value}

    drop(landing, f"{key}-{value}.csv", f"id,v\n{key},{value}\n")
    wait_until(is_loaded)


def stop(process, how=signal.SIGTERM):
    process.send_signal(how)
    output, _ = process.communicate(timeout=60)
    assert process.returncode == 0
    return output


def test_once_reports_what_it_did_and_stops_everything(cli, landing, path):
    drop(landing, "1.csv", "id,n,v\n1,5,a\n2,5,a\n,5,no key\n")
    drop(landing, "2.jsonl", [{"id": 1, "n": 6, "v": "b"}, {"id": 2, "n": 4, "v": "stale"}])
    drop(landing, "3.parquet", b"not Parquet")

    done = cli("run", landing, path, "--key", "id", "--sequence", "n", "--once", status=3)

    assert done.stdout == (
        "Loaded 2 files, rejected 1: 2 inserted, 1 updated, 1 skipped as stale, 1 rejected. "
        "The table is at version 0.\n"
    )
    assert "1.csv, line 4: null is not allowed" in done.stderr
    assert "3.parquet is not a whole Parquet file" in done.stderr
    assert (values(path), cli.processes()) == ({1: "b", 2: "a"}, [])


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_everything_cleanly(cli, landing, path, how):
    process = cli.start("run", landing, path, *FLAGS, "--json")
    land_and_wait(landing, path, 1)

    summary = json.loads(stop(process, how))

    assert (summary["inserted"], cli.processes()) == (1, [])
    assert "Traceback" not in cli.stderr


@pytest.mark.slow
def test_each_part_that_dies_is_restarted(cli, landing, path):
    process = cli.start("run", landing, path, *FLAGS, "--json")
    land_and_wait(landing, path, 0)
    parts = ["spawn_main", "headrace_workers", "headrace_scheduler", "-server"]

    for key, part in enumerate(parts, 1):
        for victim in wait_until(lambda part=part: cli.processes(part)):
            victim.kill()
        land_and_wait(landing, path, key)

    assert json.loads(stop(process))["files_loaded"] == 1 + len(parts)
    assert cli.processes() == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "also", [[], ["reaper.py"], [""]], ids=["alone", "with its reaper", "with all"]
)
def test_after_a_kill_the_next_run_carries_on_and_no_orphan_is_left(cli, landing, path, also):
    for number in range(150):
        drop(landing, f"{number}.csv", f"id,v\n{number},{number}\n-1,{number}\n")
    process = cli.start("run", landing, path, *FLAGS, "--set", "max_files_per_batch=1")
    wait_until((path / "_delta_log" / f"{3:020}.json").exists)

    victims = [victim for part in also for victim in cli.processes(part)]
    for victim in [*victims, process]:
        with suppress(psutil.NoSuchProcess):
            victim.kill()
    if also != ["reaper.py"]:
        wait_until(lambda: not cli.processes())
    cli("run", landing, path, "--once")

    assert values(path) == {number: number for number in range(150)} | {-1: 149}
    totals = json.loads(max((path / "_headrace" / "state").iterdir()).read_text())["totals"]
    assert list(totals.values()) == [{"files_loaded": 150, "inserted": 151, "updated": 149}]
    assert cli.processes() == []


@pytest.mark.slow
def test_the_embedded_redis_is_private_and_persistent(cli, landing, path, tmp_path):
    process = cli.start("run", landing, path, *FLAGS)
    land_and_wait(landing, path, 1)
    url_file = tmp_path / ".headrace" / "redis" / "url"
    client = connect(url_file.read_text().strip())
    where = client.connection_pool.connection_kwargs

    assert stat.S_IMODE(url_file.stat().st_mode) == 0o600
    assert client.config_get("bind", "appendonly", "maxmemory-policy") == {
        "bind": "127.0.0.1",
        "appendonly": "yes",
        "maxmemory-policy": "noeviction",
    }
    with pytest.raises(AuthenticationError):
        Redis("127.0.0.1", where["port"], retry=None).ping()
    assert cli.processes(where["password"]) == []
    assert "its own --state-dir" in cli.error("run", landing, path)
    stop(process)
    logs = [log.read_text() for log in (tmp_path / ".headrace" / "logs").iterdir()]
    assert where["password"] not in "".join(logs) + cli.stderr


@pytest.mark.slow
def test_a_named_redis_is_used_and_may_be_wiped(cli, landing, path, redis_server):
    process = cli.start("run", landing, path, *FLAGS, "--redis", redis_server.url, "--json")
    land_and_wait(landing, path, 1, "before")
    assert cli.processes("-server") == []

    redis_server.client.flushall()
    land_and_wait(landing, path, 1, "after")

    assert json.loads(stop(process))["files_loaded"] == 2
    client = redis_server.client
    assert [key for key in client.scan_iter("headrace:*") if client.ttl(key) == -1] == []


def test_a_wrong_redis_password_is_explained_and_not_repeated(cli, landing, path, redis_server):
    url = "redis://:hunter2@" + redis_server.url.partition("@")[2]

    line = cli.error("run", landing, path, *FLAGS, "--redis", url)

    assert "check --redis" in line
    assert "hunter2" not in line
    assert not path.exists()


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["nowhere", "table", "--key", "id"], 1, "nowhere does not exist"),
        (["landing", "table", "--key", "idd"], 1, "a.csv lacks the key column 'idd'"),
        (["landing", "table"], 2, "name its key with --key"),
        (["landing", "landing/table", "--key", "id"], 2, "inside the landing folder"),
        (["landing", "table", "--key", "id", "--redis", "nonsense"], 2, "must look like redis://"),
    ],
)
def test_a_mistake_is_caught_before_anything_starts(
    cli, landing, tmp_path, arguments, status, message
):
    drop(landing, "a.csv", "id\n1\n")

    assert message in cli.error("run", *arguments, "--once", status=status)
    assert sorted(entry.name for entry in tmp_path.rglob("*")) == ["a.csv", "landing"]


def test_once_fails_with_the_workers_error_instead_of_waiting(cli, landing, path):
    Table.create(path, key="id", options={"settle_time": 0}).upsert([{"id": 1}])
    next(path.glob("*.parquet")).write_bytes(b"damaged" * 1000)
    drop(landing, "a.csv", "id\n2\n")

    assert "is damaged" in cli.error("run", landing, path, "--once")


@pytest.mark.slow
def test_damage_to_the_embedded_redis_stops_no_run_and_missing_columns_are_named(
    cli, landing, path
):
    drop(landing, "1.csv", "id,v\n1,a\n")
    cli("run", landing, path, *FLAGS, "--once")
    for file in (cli.folder / ".headrace").rglob("*.incr.aof"):
        file.write_bytes(file.read_bytes() + bytes(100))
    drop(landing, "2.csv", "id,vv\n1,b\n")
    assert "not a whole Parquet" in cli.error("run", landing, path, "--once", "--format", "parquet")

    done = cli("run", landing, path, "--once")

    assert "may be lost" in done.stderr
    assert "the rows written have null there: v." in done.stderr
    assert values(path, "vv") == {1: "b"}
