"""A database of a test's own, and a mirror of it whose reader the test steps by itself."""

import time
import uuid
from contextlib import ExitStack, closing

import psycopg
import pytest
from psycopg.rows import dict_row

from headrace.sources.postgres.reader import Reader
from headrace.sources.postgres.server.slot import mark_log
from headrace.sources.postgres.settings import TableName, declare_mirror
from headrace.sources.postgres.standalone import WritingQueue
from headrace.storage.storage import Storage
from headrace.table.core.view import TableView
from support.processes import wait_until
from support.readers import read_deltalake
from support.servers.postgres import postgres_programs, running_postgres

VERSIONS = [15, 18]


def require_postgres(version):
    if postgres_programs(version) is None:
        pytest.skip(f"needs PostgreSQL {version}; name its programs' folder in POSTGRES_PROGRAMS.")


@pytest.fixture(scope="session")
def postgres_servers():
    """Start the server of a version at its first use."""
    with ExitStack() as stack:
        started = {}

        def server(version):
            require_postgres(version)
            if version not in started:
                settings = [
                    "max_slot_wal_keep_size=10GB",
                    "autovacuum=off",
                    "wal_writer_delay=10ms",
                ]
                started[version] = stack.enter_context(running_postgres(version, settings))
            return started[version]

        yield server


@pytest.fixture(params=VERSIONS, ids="pg{}".format)
def postgres_version(request):
    require_postgres(request.param)
    return request.param


@pytest.fixture
def db(postgres_servers, postgres_version):
    server, name = postgres_servers(postgres_version), f"db_{uuid.uuid4().hex[:8]}"
    with closing(Database(server)) as admin:
        admin(f"CREATE DATABASE {name}")
        with closing(Database(server, name)) as database:
            yield database
        wait_until(lambda: admin.has_dropped(name))


@pytest.fixture
def own_db(postgres_version):
    """A database on a server that the test may stop, or set up as it likes."""
    with running_postgres(postgres_version) as server, closing(Database(server)) as database:
        yield database


class Database:
    def __init__(self, server, name="postgres"):
        self.server, self.name, self._connection = server, name, None

    def url_for(self, login):
        return f"postgresql://{login}@127.0.0.1:{self.server.port}/{self.name}"

    @property
    def url(self):
        return self.url_for("postgres")

    def connect(self, **keywords):
        return psycopg.connect(self.url, row_factory=dict_row, **keywords)

    def __call__(self, sql, *values):
        """Run statements in one transaction, and return the rows of the first."""
        if self._connection is None or self._connection.closed:
            self._connection = self.connect(autocommit=True, prepare_threshold=None)
        cursor = self._connection.execute(sql, values or None)
        return cursor.fetchall() if cursor.description else None

    def value(self, sql, *values):
        (row,) = self(sql, *values)
        return next(iter(row.values()))

    def slots(self):
        return self("SELECT * FROM pg_replication_slots WHERE database = current_database()")

    def published(self):
        return {row["tablename"] for row in self("SELECT tablename FROM pg_publication_tables")}

    def drop_connections(self, kind="%"):
        self(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE application_name = "
            "'headrace' AND backend_type LIKE %s AND datname = current_database()",
            kind,
        )

    def has_dropped(self, name):
        self("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s", name)
        try:
            self(f"DROP DATABASE {name} (FORCE)")
        except psycopg.errors.ObjectInUse:
            return False
        return True

    def close(self):
        if self._connection is not None:
            self._connection.close()


def in_order(rows):
    return sorted(rows, key=lambda row: repr([row[name] for name in sorted(row)]))


def assert_mirrors(db, lake, table, query=None, read=read_deltalake):
    """An outside reader finds in the lake just the rows and the columns that the source has."""
    schema, _, name = table.rpartition(".")
    found = read(lake / (schema or "public") / name).to_pylist()
    wanted = db(query or f"SELECT * FROM {table}")
    assert len(found) == len(wanted)
    assert in_order(found) == in_order(wanted)


def totals_of(path):
    """Return the counts of all that mirrors have ever committed to a table."""
    view = TableView.open(Storage(path))
    return view.at_latest(lambda: view.state.totals["postgres"])


class HeldQueue(WritingQueue):
    """A queue whose writer can be stopped, and which can lose what it holds."""

    def __init__(self, location, is_held):
        super().__init__(location)
        self._is_held, self.waiting, self.added = is_held, {}, 0

    def add(self, span, content):
        self.waiting[span] = content
        self.added += 1
        self.release()

    def release(self):
        while self.waiting and not self._is_held():
            super().add(span := next(iter(self.waiting)), self.waiting.pop(span))

    def spans(self):
        return [*super().spans(), *(self.waiting if self._is_held() else ())]

    def remove(self, spans):
        super().remove(spans)
        if self._is_held():
            self.waiting = {span: c for span, c in self.waiting.items() if span not in spans}


class Mirroring:
    """A reader that works only while the test waits for it."""

    def __init__(self, db, folder):
        self.db, self.lake, self._cache = db, folder / "lake", folder / "cache"
        self.reader, self.notes, self.queues, self.held = None, [], {}, set()
        self._keywords = {}

    def start(self, url=None, **keywords):
        """Start it, or start it again, and wait until it has caught up."""
        self.begin(url, **keywords)
        self.settle()

    def begin(self, url=None, **keywords):
        self.stop()
        self._keywords |= keywords
        mirror = declare_mirror(url or self.db.url, self.lake, **self._keywords)

        def queue_of(name):
            queue = HeldQueue(mirror.location_of(name), lambda: name.table in self.held)
            self.queues[name.table] = queue
            return queue

        self.reader = Reader(mirror, queue_of, self._cache, self.notes.append)

    def stop(self):
        if self.reader is not None:
            self.reader.close()
            for table in self.reader.tables.values():
                if table.copy:
                    table.copy.outcome.exception(60)
        self.reader = None

    def until(self, condition, seconds=20):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, (self.reader.status, self.notes)
            self.reader.step()
            for queue in self.queues.values():
                queue.release()

    def settle(self, but_for=()):
        with psycopg.connect(self.db.url, autocommit=True) as connection:
            lsn = mark_log(connection)

        def is_settled():
            status = self.reader.status
            others = (table for table in status.tables if table.name.table not in but_for)
            return status.settled >= lsn and all(table.settled >= lsn for table in others)

        self.reader.step()
        self.until(is_settled)

    def after(self, *statements):
        """Run each statement in a transaction of its own. Return why tables were copied again."""
        before = len(self.notes)
        for statement in statements:
            self.db(statement)
        self.settle()
        return self.reasons(before)

    def reasons(self, since=0):
        notes = (note.partition(" again, because ") for note in self.notes[since:])
        return [reason.removesuffix(".") for _, found, reason in notes if found]

    def table(self, name):
        return next(t for t in self.reader.status.tables if t.name == TableName("public", name))

    def trouble_of(self, name):
        def has_trouble():
            return any(t.name.table == name and t.trouble for t in self.reader.status.tables)

        self.until(has_trouble)
        return self.table(name).trouble.message

    def path(self, name):
        return self.lake / "public" / name

    def rows(self, name):
        return sorted(read_deltalake(self.path(name)).to_pylist(), key=lambda row: row["id"])

    def assert_equal(self, table, query=None):
        assert_mirrors(self.db, self.lake, table, query)


@pytest.fixture
def quick_reader(monkeypatch):
    for name, seconds in [
        ("reader.POLL_SECONDS", 0.02),
        ("reader._POLL_SHARE", 1),
        ("reader._STEP_SECONDS", 0.01),
        ("reader._REST_SECONDS", 0),
        ("reader._STORE_SECONDS", 0.05),
        ("reader._STATUS_SECONDS", 0.05),
        ("following._LOOK_SECONDS", 0),
        ("mirrored._LOOK_SECONDS", 0),
    ]:
        monkeypatch.setattr(f"headrace.sources.postgres.{name}", seconds)


@pytest.fixture
def mirroring(db, tmp_path, quick_reader):
    yield (found := Mirroring(db, tmp_path))
    found.stop()


@pytest.fixture
def own_mirroring(own_db, tmp_path, quick_reader):
    yield (found := Mirroring(own_db, tmp_path))
    found.stop()
