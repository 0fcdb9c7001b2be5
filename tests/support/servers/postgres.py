"""A PostgreSQL of the tests' own, with logical decoding, and the real Debezium that captures it."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from support.engines import QUICK_START
from support.processes import free_port, wait_until

DEBEZIUM_ENGINE = Path(__file__).parent.with_name("debezium_engine")
_NOBODY = 65534
# PostgreSQL refuses to run as root, and another user cannot reach pytest's folders.
_USER = {"user": _NOBODY, "group": _NOBODY, "extra_groups": []} if os.getuid() == 0 else {}


def postgres_programs(version=None):
    """Return the folder of PostgreSQL's programs. Debian keeps the server off the path."""
    named = os.environ.get("POSTGRES_PROGRAMS", "").split(os.pathsep)
    found = [
        shutil.which("initdb"),
        *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))[::-1],
    ]
    found += [Path(folder, "initdb") for folder in named if folder]
    folders = (Path(each).resolve().parent for each in found if each)
    return next((each for each in folders if version in (None, _version_of(each))), None)


@cache
def _version_of(programs):
    said = subprocess.check_output([programs / "initdb", "--version"], text=True)
    return int(re.search(r"\d+", said)[0])


class Postgres:
    """A server on loopback. It can be stopped, started again, and cloned as a standby."""

    def __init__(self, programs, folder, settings):
        self.programs, self.folder, self.port = programs, Path(folder), free_port()
        self.version, self._settings, self._server = _version_of(programs), list(settings), None

    @property
    def url(self):
        return f"postgresql://postgres@127.0.0.1:{self.port}/postgres"

    def command(self, program, *arguments):
        address = ["-h", "127.0.0.1", "-p", str(self.port), "-U", "postgres"]
        return [self.programs / program, *address, *map(str, arguments)]

    def run(self, sql):
        command = self.command("psql", "-XAtq", "-v", "ON_ERROR_STOP=1")
        environment = os.environ | {"PGCLIENTENCODING": "UTF8"}
        return subprocess.check_output(command, input=sql, encoding="utf-8", env=environment)

    def is_ready(self):
        assert self._server.poll() is None, "PostgreSQL did not start."
        command = self.command("pg_isready", "-q", "-d", "postgres")
        return subprocess.run(command, check=False).returncode == 0

    def write(self, name, text):
        """Put a file that only the server can read in its folder."""
        (path := self.folder / name).write_text(text)
        path.chmod(0o600)
        if _USER:
            os.chown(path, _NOBODY, _NOBODY)

    def start(self, *settings):
        self._settings += settings
        own = ["listen_addresses=127.0.0.1", f"port={self.port}", "unix_socket_directories="]
        own += ["wal_level=logical", "fsync=off", "timezone=UTC", "log_min_messages=panic"]
        flags = (f"--{each}" for each in (*own, *self._settings))
        command = [self.programs / "postgres", "-D", self.folder, *flags]
        self._server = subprocess.Popen(command, cwd=self.folder, **_USER)
        wait_until(self.is_ready)

    def stop(self, *, cleanly=False):
        """A clean stop waits for the server's readers. Otherwise it is as after a crash."""
        if self._server.poll() is None:
            self._server.send_signal(signal.SIGINT if cleanly else signal.SIGQUIT)
        self._server.wait(60)

    def promote(self):
        # pg_promote() holds a snapshot, so the replay that comes first can cancel it.
        command = [self.programs / "pg_ctl", "promote", "-D", self.folder]
        subprocess.check_output(command, cwd=self.folder, **_USER)
        wait_until(lambda: self.run("SELECT pg_is_in_recovery()").strip() == "f")

    @contextmanager
    def standby(self, *settings):
        """Yield a server that follows this one until it is promoted."""
        with _folder() as folder:
            copy = self.command("pg_basebackup", "-D", folder, "-R", "-N", "-c", "fast")
            slot = ["-d", "dbname=postgres", "-C", "-S", f"standby_{Path(folder).name.lower()}"]
            subprocess.check_output([*copy, *slot], cwd=folder, **_USER)
            with _running(Postgres(self.programs, folder, [*self._settings, *settings])) as server:
                yield server


@contextmanager
def running_postgres(version=None, settings=()):
    programs = postgres_programs(version)
    with _folder() as folder:
        create = ["-D", folder, "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "-N"]
        subprocess.check_output([programs / "initdb", *create], cwd=folder, **_USER)
        with _running(Postgres(programs, folder, settings)) as server:
            yield server


@contextmanager
def _folder():
    with tempfile.TemporaryDirectory() as folder:
        if _USER:
            os.chown(folder, _NOBODY, _NOBODY)
        yield folder


@contextmanager
def _running(server):
    try:
        server.start()
        yield server
    finally:
        server.stop()


@contextmanager
def capturing(database, folder):
    """Write the database's events to `typed.jsonl`, `bare.jsonl` and `flat.jsonl` in a folder.

    `keys.jsonl` has the keys, with schemas, of the first two. Yield a function that waits until an
    event holds some bytes.
    """
    settings = {
        "name": "test",
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "offset.storage": "org.apache.kafka.connect.storage.MemoryOffsetBackingStore",
        "database.hostname": "127.0.0.1",
        "database.port": database.port,
        "database.user": "postgres",
        "database.password": "unused",
        "database.dbname": "postgres",
        "topic.prefix": "test",
        "plugin.name": "pgoutput",
        "skipped.operations": "none",
        "poll.interval.ms": 50,
    }
    (folder / "connector.properties").write_text("".join(f"{k}={v}\n" for k, v in settings.items()))
    subprocess.run(["bash", DEBEZIUM_ENGINE / "fetch", folder / "classpath"], check=True)
    program = ["-cp", (folder / "classpath").read_text(), DEBEZIUM_ENGINE / "Capture.java", folder]
    command = [os.environ["TRINO_JAVA"], *QUICK_START, "-Xmx1g", *program]
    (events := folder / "bare.jsonl").touch()

    def wait_for(content):
        wait_until(lambda: engine.poll() is not None or content in events.read_bytes(), 200)
        assert engine.poll() is None, (folder / "log").read_text()[-5000:]

    with (
        open(folder / "log", "w") as log,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log) as engine,
    ):
        yield wait_for
