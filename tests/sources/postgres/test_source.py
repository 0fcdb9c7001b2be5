"""What a mirror asks of its source, and that it does it no harm."""

import shutil
import subprocess
import threading
from contextlib import closing
from unittest.mock import Mock

import psycopg
import pytest

import headrace
from headrace.sources.postgres import following, reader
from headrace.sources.postgres.chunks import parse_lsn
from headrace.sources.postgres.server import snapshot
from support.mirroring import Database, assert_mirrors
from support.processes import wait_until

TABLE = "CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a'), (2, 'b');"
NOISE = (
    "CREATE TABLE IF NOT EXISTS noise (v text); INSERT INTO noise SELECT generate_series(1, 30000)"
)

UNFIT = {
    "no primary key": "CREATE TABLE u (id int, v text)",
    "deferrable": "CREATE TABLE u (id int PRIMARY KEY DEFERRABLE, v text)",
    "IDENTITY DEFAULT": "CREATE TABLE u (id int PRIMARY KEY, v text);"
    "ALTER TABLE u REPLICA IDENTITY NOTHING",
    "is not its primary key": "CREATE TABLE u (id int PRIMARY KEY, v text, w serial UNIQUE);"
    "ALTER TABLE u REPLICA IDENTITY USING INDEX u_w_key",
    "SET LOGGED": "CREATE UNLOGGED TABLE u (id int PRIMARY KEY, v text)",
    "generated": "CREATE TABLE u (id int, v text,"
    "g int GENERATED ALWAYS AS (id) STORED PRIMARY KEY)",
    "public.part": "CREATE TABLE u (id int PRIMARY KEY, v text) PARTITION BY LIST (id);"
    "CREATE TABLE part PARTITION OF u DEFAULT; ALTER TABLE part REPLICA IDENTITY NOTHING",
    "cannot tell apart": 'CREATE TABLE u (id int PRIMARY KEY, v text, "V" text)',
}


def statements_in(message):
    return [part.partition(";")[0] for part in message.replace("run: ", "Run: ").split("Run: ")[1:]]


def assert_untouched(db):
    assert db.slots() == []
    assert db("SELECT pubname FROM pg_publication") == []


@pytest.mark.parametrize("reason", UNFIT)
def test_a_table_that_is_unfit_is_left_out_and_stays_writable(mirroring, reason):
    mirroring.db(f"{TABLE} {UNFIT[reason]}; INSERT INTO u (id) VALUES (1)")
    with pytest.raises(headrace.ServiceError, match=reason):
        headrace.mirror(mirroring.db.url, mirroring.lake, tables=["t", "u"])
    assert_untouched(mirroring.db)

    mirroring.start()
    mirroring.after("UPDATE u SET v = 'x'; DELETE FROM u")

    assert reason in mirroring.reader.status.left_out["public.u"]
    assert mirroring.db.published() == {"t"}
    assert mirroring.db.value("SELECT puballtables FROM pg_publication") is False


def test_full_identity_with_a_generated_column_is_mirrored_only_where_that_is_safe(mirroring):
    mirroring.db(
        TABLE + "ALTER TABLE t ADD g int GENERATED ALWAYS AS (id) STORED, REPLICA IDENTITY FULL"
    )
    mirroring.start()

    mirroring.after("UPDATE t SET v = 'x'")

    if mirroring.db.server.version >= 18:
        assert "generated column" in mirroring.reader.status.left_out["public.t"]
    else:
        mirroring.assert_equal("t", "SELECT id, v FROM t")


def test_a_table_that_loses_its_key_is_unpublished_and_comes_back_with_it(mirroring):
    mirroring.db(TABLE)
    mirroring.start()

    mirroring.after("ALTER TABLE t DROP CONSTRAINT t_pkey")
    mirroring.after("UPDATE t SET v = 'x'", "ALTER TABLE t ADD PRIMARY KEY (id)")

    mirroring.assert_equal("t")


def test_the_checks_never_advise_granting_a_superusers_role(db, tmp_path):
    user = f"{db.name}_user"
    db(f"CREATE ROLE {user} LOGIN REPLICATION; {TABLE} GRANT SELECT ON t TO {user}")

    with pytest.raises(headrace.ServiceError) as refused:
        headrace.mirror(db.url_for(user), tmp_path)

    assert refused.value.problems[-1].endswith("a publication that an administrator has made.")


def test_the_sql_that_the_checks_print_mends_a_users_rights(db, tmp_path):
    user, owner = f"{db.name}_user", f"{db.name}_owner"
    db(
        f"CREATE ROLE {user} LOGIN; CREATE ROLE {owner}; CREATE SCHEMA s; SET search_path = s;"
        f"{TABLE} ALTER TABLE t OWNER TO {owner}; ALTER TABLE t ENABLE ROW LEVEL SECURITY"
    )

    with pytest.raises(headrace.ServiceError) as refused:
        headrace.mirror(db.url_for(user), tmp_path)
    assert_untouched(db)
    for problem in refused.value.problems:
        for statements in problem.replace("run: ", "Run: ").split("Run: ")[1:]:
            db(statements.rpartition(";")[0])
    headrace.mirror(db.url_for(user), tmp_path)

    assert len(refused.value.problems) == 3
    assert_mirrors(db, tmp_path, "s.t")


def test_the_checks_name_every_setting_that_is_missing(own_db, tmp_path):
    own_db.server.stop()
    own_db.server.start("wal_level=replica", "max_replication_slots=1", "max_wal_senders=1")

    with pytest.raises(headrace.ServiceError) as refused:
        headrace.mirror(own_db.url, tmp_path / "lake", tables="public.missing")

    for part in ("wal_level = logical;", "max_replication_slots = 2;", "max_wal_senders = 2;"):
        assert f"ALTER SYSTEM SET {part}" in str(refused.value)
    assert "There is no table public.missing" in str(refused.value)
    assert_untouched(own_db)
    assert not (tmp_path / "lake").exists()


def test_an_administrators_publication_is_followed_and_never_changed(mirroring):
    db, user = mirroring.db, f"{mirroring.db.name}_user"
    db(
        f"{TABLE} ALTER TABLE t ADD secret text DEFAULT 's'; CREATE TABLE u (id int PRIMARY KEY);"
        f"CREATE ROLE {user} LOGIN REPLICATION; GRANT SELECT (id, v) ON t TO {user};"
        'CREATE PUBLICATION "Their\'s" FOR TABLE t (id, v) WHERE (id > 1)'
    )
    mirroring.start(db.url_for(user), publication="Their's")

    mirroring.after("UPDATE t SET id = 5 WHERE id = 1", "INSERT INTO t VALUES (0), (7)")
    mirroring.assert_equal("t", "SELECT id, v FROM t WHERE id > 1")
    assert headrace.Table.open(mirroring.path("t")).verify(source=True).problems == ()
    mirroring.after(
        'ALTER PUBLICATION "Their\'s" DROP TABLE t; DELETE FROM t WHERE id = 7;'
        'ALTER PUBLICATION "Their\'s" ADD TABLE t (id, v)'
    )
    mirroring.assert_equal("t", "SELECT id, v FROM t")
    mirroring.stop()
    headrace.remove_mirror(db.url_for(user), mirroring.lake)

    assert (db.slots(), db.published()) == ([], {"t"})
    assert not mirroring.path("u").exists()


def test_a_publication_that_leaves_changes_out_is_refused(db, tmp_path):
    db(TABLE + "CREATE PUBLICATION p FOR ALL TABLES WITH (publish = 'insert, update')")

    with pytest.raises(headrace.ServiceError) as refused:
        headrace.mirror(db.url, tmp_path, publication="p")
    db(*statements_in(str(refused.value)))
    headrace.mirror(db.url, tmp_path, publication="p")

    assert_mirrors(db, tmp_path, "t")


@pytest.mark.parametrize("has_lake", [True, False])
def test_removing_leaves_nothing_behind_even_if_the_lake_is_gone(db, tmp_path, has_lake):
    db(TABLE)
    headrace.mirror(db.url, lake := tmp_path / "lake")
    if not has_lake:
        shutil.rmtree(lake)

    headrace.remove_mirror(db.url, lake)

    assert_untouched(db)
    db("DELETE FROM t WHERE id = 1")
    headrace.mirror(db.url, lake)
    assert_mirrors(db, lake, "t")


def test_an_idle_mirror_lets_the_log_go_without_any_commit(mirroring):
    mirroring.db(TABLE)
    mirroring.start()
    version = headrace.Table.open(mirroring.path("t")).version

    mirroring.db(NOISE)
    end = parse_lsn(mirroring.db.value("SELECT pg_current_wal_lsn()::text"))
    mirroring.until(lambda: parse_lsn(mirroring.db.slots()[0]["confirmed_flush_lsn"]) >= end)
    mirroring.start()

    assert headrace.Table.open(mirroring.path("t")).version == version


def test_the_slot_is_never_told_of_what_is_not_committed(mirroring):
    mirroring.db(TABLE)
    mirroring.start()
    mirroring.held.add("t")
    mirroring.db("UPDATE t SET v = 'held'")
    mirroring.db(NOISE)
    mirroring.settle(but_for=["t"])

    mirroring.stop()
    mirroring.held.clear()
    mirroring.start()

    mirroring.assert_equal("t")
    assert mirroring.reasons() == []


@pytest.mark.parametrize(
    "mishap",
    [
        "SELECT pg_replication_slot_advance(slot_name, pg_current_wal_lsn()) FROM {slots}",
        "SELECT pg_drop_replication_slot(slot_name) FROM {slots}",
        "DROP PUBLICATION {name}",
    ],
)
def test_changes_that_the_slot_no_longer_has_are_made_up_by_a_copy(mirroring, mishap):
    mirroring.db(TABLE)
    mirroring.start()
    mirroring.stop()
    wait_until(lambda: not any(slot["active"] for slot in mirroring.db.slots()))
    mirroring.db("UPDATE t SET v = 'lost'")
    slots = "pg_replication_slots WHERE database = current_database()"
    mirroring.db(mishap.format(slots=slots, name=mirroring.db.slots()[0]["slot_name"]))

    mirroring.start()

    mirroring.assert_equal("t")


def test_a_slot_that_the_server_has_invalidated_is_made_anew(own_mirroring):
    db = own_mirroring.db
    db(TABLE)
    own_mirroring.start()
    own_mirroring.stop()
    db("ALTER SYSTEM SET max_slot_wal_keep_size = 0")
    db("SELECT pg_reload_conf()")

    def is_lost():
        for statement in ("UPDATE t SET v = v || 'x'", "SELECT pg_switch_wal()", "CHECKPOINT"):
            db(statement)
        return db.slots()[0]["wal_status"] == "lost"

    wait_until(is_lost)
    own_mirroring.start()

    own_mirroring.assert_equal("t")


def test_a_table_that_is_put_back_from_a_backup_is_copied_again(mirroring, tmp_path):
    mirroring.db(TABLE)
    mirroring.start()
    shutil.copytree(mirroring.path("t"), tmp_path / "backup")
    mirroring.after("UPDATE t SET v = 'later'", NOISE)
    mirroring.stop()
    shutil.rmtree(mirroring.path("t"))
    shutil.copytree(tmp_path / "backup", mirroring.path("t"))

    mirroring.start()

    mirroring.assert_equal("t")


def test_a_table_that_stays_stuck_is_let_go_before_it_fills_the_disk(mirroring, monkeypatch):
    monkeypatch.setattr(following, "_STUCK_SECONDS", 0)
    mirroring.db(TABLE)
    mirroring.start(max_retained_log="1MB")
    mirroring.held.add("t")
    mirroring.db("UPDATE t SET v = 'held'")

    mirroring.db(NOISE)
    mirroring.settle()

    assert mirroring.reasons() == ["it was stuck, and retained too much of the log"]
    mirroring.assert_equal("t")


def test_a_table_whose_changes_cannot_be_handed_over_is_let_go_too(mirroring, monkeypatch):
    monkeypatch.setattr(following, "_STUCK_SECONDS", 0.3)
    monkeypatch.setattr(reader, "POLL_SECONDS", 0.5)
    monkeypatch.setattr(reader, "QUOTA_BYTES", 100_000)
    mirroring.db(TABLE)
    mirroring.start(max_retained_log="1MB")
    mirroring.queues["t"].add = Mock(side_effect=headrace.ServiceError("Redis is full."))

    for start in range(10, 30_000, 3000):
        mirroring.db(f"INSERT INTO t SELECT generate_series({start}, {start + 2999})")
    mirroring.settle()

    assert mirroring.reasons() == ["it was stuck, and retained too much of the log"]
    mirroring.assert_equal("t")


def test_following_needs_no_spare_slot(own_db, tmp_path):
    own_db(TABLE)
    headrace.mirror(own_db.url, tmp_path)
    wait_until(lambda: len(own_db.slots()) == 1)
    own_db("SELECT pg_create_physical_replication_slot('s' || n) FROM generate_series(1, 9) n")
    own_db("DELETE FROM t WHERE id = 1")

    headrace.mirror(own_db.url, tmp_path)

    assert_mirrors(own_db, tmp_path, "t")


def test_text_that_is_not_utf8_stops_only_its_table(own_db, tmp_path, monkeypatch):
    monkeypatch.setenv("PGCLIENTENCODING", "UTF8")
    monkeypatch.setattr("headrace.sources.postgres.mirrored.FAILURES_MAX", 1)
    own_db("CREATE DATABASE old ENCODING 'SQL_ASCII' TEMPLATE template0")
    with closing(Database(own_db.server, "old")) as db:
        db(TABLE + "CREATE TABLE u (id int PRIMARY KEY, v text)")
        headrace.mirror(db.url, tmp_path)
        db("UPDATE t SET v = convert_from('\\xe9', 'SQL_ASCII'); INSERT INTO u VALUES (1, 'é')")

        with pytest.raises(headrace.ServiceError, match=r"public\.t: .*invalid byte sequence"):
            headrace.mirror(db.url, tmp_path)
        assert_mirrors(db, tmp_path, "u")
        db("UPDATE t SET v = 'é'")
        headrace.mirror(db.url, tmp_path)

        assert_mirrors(db, tmp_path, "t")


def test_a_mirror_that_keeps_falling_behind_gives_its_slot_up(mirroring, monkeypatch):
    mirroring.db(TABLE)
    mirroring.start(max_retained_log="1MB")
    with monkeypatch.context() as patched:
        patched.setattr(reader, "LOSING_SECONDS", 0)
        patched.setattr(reader, "QUOTA_BYTES", 0)  # It reads nothing.
        mirroring.until(
            lambda: mirroring.db(f"{NOISE}; DELETE FROM t") or mirroring.reader.status.trouble
        )
        assert "cannot catch up" in mirroring.reader.status.trouble.message

    mirroring.settle()

    assert mirroring.reasons() == ["the slot is new"]
    mirroring.assert_equal("t")


def test_a_change_of_a_table_does_not_wait_for_the_whole_of_its_copy(mirroring, monkeypatch):
    monkeypatch.setattr(snapshot, "RANGE_BYTES", 20_000)
    mirroring.db(TABLE + "INSERT INTO t SELECT generate_series(3, 5000)")
    ranges, lock = [], threading.Lock()

    def alter(heap):
        with lock, mirroring.db.connect() as other:
            ranges.append(heap)
            if len(ranges) == 4:
                other.execute("SET lock_timeout = '5s'; ALTER TABLE t ADD w int DEFAULT 1")

    snapshot.BEFORE_RANGE.enable(alter)
    mirroring.start()
    mirroring.settle()

    assert mirroring.reasons() == ["the column 'w' was added with values"]
    mirroring.assert_equal("t")


def test_a_clean_shutdown_does_not_wait_for_a_stuck_table(own_mirroring):
    db = own_mirroring.db
    db(TABLE)
    own_mirroring.start()
    own_mirroring.held.add("t")
    db("UPDATE t SET v = 'held'")
    own_mirroring.settle(but_for=["t"])
    db.close()

    (stopping := threading.Thread(target=db.server.stop, kwargs={"cleanly": True})).start()
    own_mirroring.until(lambda: not stopping.is_alive(), seconds=20)
    db.server.start()
    own_mirroring.held.clear()
    own_mirroring.settle()

    own_mirroring.assert_equal("t")
    assert own_mirroring.reasons() == []


def test_a_failover_that_loses_the_slot_and_some_commits_is_mended_by_a_copy(own_mirroring):
    db = own_mirroring.db
    db(TABLE)
    own_mirroring.start()
    with db.server.standby() as standby:
        standby.promote()
        own_mirroring.after("INSERT INTO t VALUES (3, 'never replicated')")
        db.close()
        db.server.stop()
        db.server = standby
        db("INSERT INTO t VALUES (4, 'on the new primary')")

        own_mirroring.start()

        own_mirroring.assert_equal("t")
        own_mirroring.stop()


@pytest.mark.parametrize("postgres_version", [18], indirect=True)
def test_a_failover_slot_goes_on_and_only_tables_that_ran_ahead_are_copied(own_mirroring):
    db = own_mirroring.db
    db(TABLE + "CREATE TABLE ahead (id int PRIMARY KEY)")
    with db.server.standby("hot_standby_feedback=on", "sync_replication_slots=on") as standby:
        own_mirroring.start()

        def is_synced():
            db("SELECT pg_log_standby_snapshot()")
            own_mirroring.after("UPDATE t SET v = v || '.'")
            return (
                standby.run("SELECT count(*) FROM pg_replication_slots WHERE NOT temporary")
                == "1\n"
            )

        wait_until(is_synced)
        end = db.value("SELECT pg_current_wal_lsn()::text")
        wait_until(lambda: standby.run(f"SELECT pg_last_wal_replay_lsn() >= '{end}'") == "t\n")
        standby.promote()
        own_mirroring.after("INSERT INTO ahead SELECT generate_series(1, 1000)")
        db.close()
        db.server.stop()
        db.server = standby
        db("UPDATE t SET v = 'on the new primary'")
        db(NOISE)

        own_mirroring.start()

        own_mirroring.assert_equal("t")
        own_mirroring.assert_equal("ahead")
        assert own_mirroring.reasons() == ["it has changes that this server never had"]
        own_mirroring.stop()


def test_a_lake_takes_no_other_database_and_no_table_that_has_other_rows(db, tmp_path):
    db(TABLE + "CREATE TABLE u (id int PRIMARY KEY)")
    headrace.Table.create(tmp_path / "public/u", key="id").upsert([{"id": 1}])

    with pytest.raises(headrace.ServiceError, match=r"public\.u: .* rows that no mirror wrote"):
        headrace.mirror(db.url, tmp_path)
    with pytest.raises(headrace.InvalidUsage, match="mirrors another database"):
        headrace.mirror(db.server.url, tmp_path)

    assert_mirrors(db, tmp_path, "t")
    assert len(headrace.Table.open(tmp_path / "public/u").to_arrow()) == 1


def test_a_lake_takes_no_other_servers_database_until_it_is_told_to(own_db, db, tmp_path):
    db(TABLE)
    own_db(f"CREATE DATABASE {db.name}")
    url = f"postgresql:///{db.name}?host=127.0.0.1&user=postgres&port="
    headrace.mirror(f"{url}{db.server.port}", tmp_path)

    with closing(Database(own_db.server, db.name)) as other:
        other(TABLE + "DELETE FROM t WHERE id = 1")
        with pytest.raises(headrace.InvalidUsage, match="mirrors another database"):
            headrace.mirror(f"{url}{other.server.port}", tmp_path)
        (tmp_path / "_headrace/mirror.json").unlink()
        headrace.mirror(other.url, tmp_path)

        assert_mirrors(other, tmp_path, "t")


def test_verify_finds_each_kind_of_difference(db, tmp_path):
    db(TABLE + "INSERT INTO t VALUES (3, 'c')")
    headrace.mirror(db.url, tmp_path)
    table = headrace.Table.open(tmp_path / "public/t")
    table.upsert([{"id": 1, "v": "other"}, {"id": 9, "v": "extra"}])
    table.delete([{"id": 2}])

    problems = " ".join(table.verify(source=True).problems)

    assert '1 row with other values than in the source, such as {"id": 1}' in problems
    assert '1 row of the source missing, such as {"id": 2}' in problems
    assert '1 row that the source lacks, such as {"id": 9}' in problems
    db("TRUNCATE t")
    assert "3 rows that the source lacks" in table.verify(source=True).problems[0]
    db("ALTER TABLE t DROP v")
    assert "The source lacks the column 'v'" in table.verify(source=True).problems[0]


def test_a_password_comes_from_the_url_the_environment_or_pgpass_over_tls(
    own_db, tmp_path, monkeypatch
):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl.")
    server, lake, password = own_db.server, tmp_path / "lake", "p@ss/w:rd"
    own_db(f"{TABLE} CREATE ROLE ann SUPERUSER LOGIN PASSWORD '{password}'")
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=db -addext subjectAltName=IP:127.0.0.1"
    files = ["-keyout", tmp_path / "server.key", "-out", tmp_path / "server.crt"]
    subprocess.run(["openssl", *request.split(), *files], check=True, capture_output=True)
    for name in ("server.key", "server.crt"):
        server.write(name, (tmp_path / name).read_text())
    rules = "host all postgres 127.0.0.1/32 trust\nhostssl all ann 127.0.0.1/32 scram-sha-256\n"
    server.write("pg_hba.conf", rules)
    own_db.close()
    server.stop(cleanly=True)
    server.start("ssl=on")
    tls = f"?sslmode=verify-full&sslrootcert={tmp_path}/server.crt"
    (passfile := tmp_path / "pgpass").write_text("127.0.0.1:*:*:ann:p@ss/w\\:rd\n")
    passfile.chmod(0o600)

    for login, variable, value in [
        ("ann:p%40ss%2Fw:rd", "PGAPPNAME", "test"),
        ("ann", "PGPASSWORD", password),
        ("ann", "PGPASSFILE", str(passfile)),
    ]:
        own_db("INSERT INTO t SELECT max(id) + 1, repeat('x', 1000000) FROM t")
        with monkeypatch.context() as patched:
            patched.setenv(variable, value)
            headrace.mirror(own_db.url_for(login) + tls, lake)
        assert_mirrors(own_db, lake, "t")

    assert not any(b"w:rd" in path.read_bytes() for path in lake.rglob("*") if path.is_file())
    for login, kind in [
        ("ann:wrong-w0rd", headrace.ServiceError),
        (f"ann:{password}", headrace.InvalidUsage),
        ("ann:w0rd%zz", headrace.InvalidUsage),
        ("ann:w0?rd", headrace.InvalidUsage),
        ("ann:w0rd/?x", headrace.InvalidUsage),
    ]:
        with pytest.raises(kind) as refused:
            headrace.mirror(own_db.url_for(login), lake)
        assert "rd" not in str(refused.value).replace("password", "")
    with pytest.raises(psycopg.OperationalError):
        psycopg.connect(own_db.url_for("ann") + "?sslmode=disable", password=password)
