"""A mirror as users run it: the command, `headrace.toml`, and a cluster that meets faults."""

import base64
import json
import signal
import subprocess
from contextlib import closing, suppress

import psutil
import psycopg
import pytest
from prometheus_client import generate_latest

import headrace
from headrace.cluster.core.transport.connection import connect
from headrace.cluster.metrics import ClusterCollector
from headrace.cluster.status import StatusReader, fetch_status
from headrace.sources.postgres.chunks import parse_lsn
from headrace.sources.postgres.server.slot import mark_log
from support import workload
from support.cluster import up
from support.mirroring import assert_mirrors, totals_of
from support.processes import Headrace, wait_until
from support.readers import read_duckdb

TABLE = "CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a'), (2, 'b');"
PGBENCH = ["pgbench_accounts", "pgbench_branches", "pgbench_tellers"]

on_the_newest = pytest.mark.parametrize("postgres_version", [18], indirect=True)


def await_mirror(db, redis_url, seconds=120):
    """Wait until every table follows the stream, and the slot has passed the present."""
    with psycopg.connect(db.url, autocommit=True) as connection:
        lsn = mark_log(connection)

    def is_settled():
        with suppress(headrace.ServiceError):
            report = json.loads(connect(redis_url).get("headrace:source:shop") or "{}")
            status = report.get("status", {"settled": 0})
            return status["settled"] >= lsn and all(t["settled"] >= lsn for t in status["tables"])

    wait_until(is_settled, seconds)


def published(redis_url, queue):
    messages = connect(redis_url).lrange(queue, 0, -1)
    return [base64.b64decode(json.loads(message)["body"]) for message in messages]


def write_source(folder, url, more="", top=""):
    text = f'flower.enabled = false\n{top}\n[sources.shop]\nurl = "{url}"\npath = "lake"\n{more}'
    (folder / "headrace.toml").write_text(text)


def test_the_command_copies_follows_verifies_and_removes(db, cli):
    db(TABLE + "CREATE TABLE keyless (v text)")

    first = cli("mirror", db.url, "lake", "--once", "--shards", 2, "--groups", 2)
    db("UPDATE t SET v = 'c' WHERE id = 1; INSERT INTO t VALUES (3, 'd')")
    stale = cli("verify", "lake/public/t", "--source", status=1)
    second = cli.json("mirror", db.url, "lake", "--once")

    assert first.stdout.startswith("Mirrored 1 table: 2 inserted, 0 updated")
    assert "public.keyless is left out. It has no primary key." in first.stderr
    assert "Copied 2 rows of public.t." in first.stderr
    assert "The mirror is not running" in stale.stdout
    assert second["tables"]["public.t"].items() >= {"inserted": 1, "updated": 1}.items()
    assert_mirrors(db, cli.folder / "lake", "t")
    assert "against the source: no problems" in cli("verify", "lake/public/t", "--source").stdout
    assert "Dropped the slot" in cli("mirror", db.url, "lake", "--remove").stdout
    assert (db.slots(), db("SELECT pubname FROM pg_publication")) == ([], [])


@on_the_newest
def test_mistakes_get_one_line_each_and_change_nothing(db, cli):
    db(TABLE)

    unready = cli("mirror", db.url, "lake", "--tables", "public.tt", status=1)

    assert "There is no table public.tt; did you mean 'public.t'?" in unready.stderr
    assert "must look like" in cli.error("mirror", "mysql://u@127.0.0.1/d", "lake", status=2)
    assert "not exist" in cli.error("mirror", f"{db.url}x", "lake")
    assert "a size" in cli.error("mirror", db.url, "lake", "--max-retained-log", "x", status=2)
    headrace.Table.create(cli.folder / "plain", key="id")
    assert "mirrors no table" in cli.error("verify", "plain", "--source", status=2)
    assert (db.slots(), (cli.folder / "lake").exists()) == ([], False)


@on_the_newest
@pytest.mark.parametrize(
    ("section", "said"),
    [
        ('t.hash = "vv"', "no column 'vv' to hash or drop; did you mean 'v'?"),
        ('t.where = "w = 1"', "no column 'w', which 'w = 1' reads"),
        ('t.partition_by = "day"', "lacks the partition column 'day'"),
        ('t.drop = "id"', "cannot be dropped"),
        ('"public.tt".drop = "v"', "matches no table; did you mean 'public.t'?"),
    ],
)
def test_check_tries_each_section_on_its_tables(db, cli, monkeypatch, section, said):
    monkeypatch.setenv("HEADRACE_HASH_KEY", "a key for this test alone")
    db(TABLE)
    write_source(cli.folder, db.url, f"per_table.{section}")

    assert said in cli("check", status=2).stderr
    assert not (cli.folder / "lake").exists()


def test_without_the_driver_the_command_says_how_to_install_it(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['psycopg'] = None\n")
    cli = Headrace(tmp_path, str(tmp_path))

    said = cli.error("mirror", "postgresql://ann@127.0.0.1:1/shop", "lake", status=2)

    assert "pip install 'headrace[postgres]'" in said


@on_the_newest
def test_a_failing_table_stops_no_other_and_fails_the_run(db, cli):
    db(TABLE + 'CREATE TABLE bad (id int PRIMARY KEY, "__delta_rs_file_id__" int)')

    done = cli("mirror", db.url, "lake", "--once", status=1)

    assert "headrace: public.bad: A table cannot have the column" in done.stderr
    assert_mirrors(db, cli.folder / "lake", "t")


@on_the_newest
def test_the_password_reaches_no_file_no_redis_and_no_command_line(db, cli):
    db(TABLE)
    mirror = cli.start("mirror", db.url_for("postgres:hunter2secret"), "lake")
    wait_until(lambda: "Copied 2 rows" in cli.stderr)
    db("DELETE FROM t WHERE id = 1")
    wait_until(lambda: len(read_duckdb(cli.folder / "lake/public/t")) == 1)

    lines = [" ".join(process.cmdline()) for process in cli.processes()]
    status = cli("status").stdout
    mirror.send_signal(signal.SIGTERM)

    assert mirror.wait(30) == 0
    assert any(" mirror " in line for line in lines)
    assert not any("hunter2" in line for line in lines)
    files = [path for path in cli.folder.rglob("*") if path.is_file()]  # Redis's own among them.
    assert [path for path in files if b"hunter2" in path.read_bytes()] == []
    assert f"Source {db.name}: the slot headrace_" in status
    assert f"{db.name}.public.t" in status


@on_the_newest
def test_a_declared_source_is_shaped_monitored_rebalanced_and_published(db, cli):
    db(TABLE + "CREATE TABLE u (id int PRIMARY KEY, ssn text); INSERT INTO u VALUES (1, 's')")
    more = '[sources.shop.per_table]\n"*".shards = 2\n"public.u" = { scd2 = true, drop = "ssn" }\n'
    write_source(cli.folder, db.url, more, "groups = 2")
    assert "shop.public.t: would copy it to" in cli("check").stdout
    assert db.slots() == []
    _, url = up(cli)
    await_mirror(db, url)
    copied = {"shop.public.t": 2, "shop.public.u": 1}  # Either may be created first.
    wait_until(lambda: {t["name"]: t["rows"] for t in fetch_status(url)["tables"]} == copied)

    with (cli.folder / "headrace.toml").open("a") as file:
        file.write('[subscriptions.search]\ntables = "shop.public.t"\n')
    db("UPDATE t SET v = 'before'; DELETE FROM u")
    cli("rebalance", "--groups", 1)
    db("INSERT INTO t VALUES (3, 'after'); CREATE TABLE late (id int PRIMARY KEY)")
    await_mirror(db, url)

    assert_mirrors(db, cli.folder / "lake", "t")
    (ended,) = read_duckdb(cli.folder / "lake/public/u").to_pylist()
    assert ended.keys() == {"id", "__START_AT", "__END_AT"}
    assert ended["__END_AT"] is not None
    wait_until(lambda: any(b"after" in body for body in published(url, "search")))
    wait_until(lambda: len(fetch_status(url)["tables"]) == 3)
    routings = {table["name"]: table["routing"] for table in fetch_status(url)["tables"]}
    assert routings["shop.public.t"] == [0, 0]
    assert "3 tables would stay as before" in cli("check").stdout
    metrics = generate_latest(ClusterCollector(StatusReader(url))).decode()
    assert 'headrace_source_up{source="shop"} 1.0' in metrics
    assert 'headrace_source_retained_log_bytes{source="shop"}' in metrics


@on_the_newest
def test_a_standby_takes_the_reader_over_and_the_lack_of_one_shows(
    db, cli, redis_server, monkeypatch
):
    monkeypatch.setenv("HEADRACE_LEASE_SECONDS", "2")
    db(TABLE)
    write_source(cli.folder, db.url, 'max_retained_log = "1MB"')
    url = redis_server.url

    def start(*command):
        flags = ["--redis", url, "--state-dir", f"machine{len(cli.processes())}"]
        return psutil.Process(cli.start(*command, *flags).pid)

    def kill(part):
        for process in [part, *part.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def problems():
        return " ".join(fetch_status(url)["problems"])

    start("beat"), start("worker")
    first = start("reader")
    await_mirror(db, url)
    second = start("reader")
    wait_until(lambda: sum(part["role"] == "reader" for part in fetch_status(url)["parts"]) == 2)

    kill(first)
    db("UPDATE t SET v = 'after the takeover'")
    await_mirror(db, url)
    assert_mirrors(db, cli.folder / "lake", "t")
    assert totals_of(cli.folder / "lake/public/t") == {"inserted": 2, "updated": 2}
    with db.connect() as open_transaction:
        open_transaction.execute("CREATE TABLE noise AS SELECT generate_series(1, 50000)")
        db("CHECKPOINT")
        wait_until(lambda: "over half of max_retained_log" in problems())
    kill(second)
    wait_until(lambda: "shop has no live reader" in problems())


def test_pgbench_and_a_mix_of_changes_survive_every_fault(own_db, cli, monkeypatch):
    monkeypatch.setenv("HEADRACE_LEASE_SECONDS", "3")
    db, primary, lake = own_db, own_db.server, cli.folder / "lake"
    db(workload.SETUP)
    subprocess.run(primary.command("pgbench", "-iq", "postgres"), check=True, capture_output=True)
    with primary.standby() as standby:
        hosts = f"127.0.0.1:{primary.port},127.0.0.1:{standby.port}"
        more = '[sources.shop.per_table."*"]\nshards = 2'
        write_source(cli.folder, f"postgresql://postgres@{hosts}/postgres", more, "groups = 2")
        service, url = up(cli)
        benches = []

        def kill(part):
            for process in wait_until(lambda: cli.processes(part)):
                with suppress(psutil.NoSuchProcess):
                    process.kill()

        def restart_service():
            nonlocal service
            service.kill()
            wait_until(lambda: not cli.processes())
            service, _ = up(cli)

        def restart_server():
            db.close()
            primary.stop()
            primary.start()

        def fail_over():
            standby.promote()
            await_progress()  # The mirror takes commits that the new primary will never have.
            db.close()
            primary.stop()
            db.server = standby

        def await_progress():
            if not benches or benches[-1].poll() is not None:
                load = db.server.command("pgbench", "-n", "-T", 280, "-R", 100, "postgres")
                benches.append(
                    subprocess.Popen(load, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
                )
            count, end = len(committed), parse_lsn(db.value("SELECT pg_current_wal_lsn()::text"))
            wait_until(lambda: len(committed) > count + 20)
            wait_until(
                lambda: any(
                    parse_lsn(s["confirmed_flush_lsn"] or "0/0") > end
                    for s in db.slots()
                    if not s["temporary"]
                ),
                120,
            )

        faults = [
            lambda: kill("headrace_workers reader"),
            lambda: kill("headrace_workers 0"),
            lambda: (kill("headrace_scheduler"), kill("headrace_workers maintenance")),
            db.drop_connections,
            lambda: connect(url).flushall(),
            lambda: (kill("headrace_workers 1"), kill("-server")),
            restart_server,
            restart_service,
            fail_over,
        ]
        try:
            with workload.mixed_load(lambda: db.url, seed=db.server.version) as committed:
                await_progress()
                for fault in faults:
                    fault()
                    await_progress()
                cli("verify", "lake/public/pgbench_branches", "--source")  # Under live writes.
        finally:
            for bench in benches:
                bench.kill()
                bench.wait()
        await_mirror(db, url)

        with closing(db):
            for table in (*PGBENCH, *workload.TABLES):
                assert_mirrors(db, lake, table, read=read_duckdb)
                cli("verify", f"lake/public/{table}", "--source")
        log = (cli.folder / ".headrace/logs/reader-shop.log").read_text()
        assert "Traceback" not in cli.stderr + log
