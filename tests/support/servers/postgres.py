"""A PostgreSQL of the tests' own, with logical decoding, and the real Debezium that captures it."""

import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from support.engines import QUICK_START
from support.processes import wait_until

DEBEZIUM_ENGINE = Path(__file__).parent.with_name("debezium_engine")
_NOBODY = 65534


def postgres_programs():
    """Return the folder of PostgreSQL's programs. Debian keeps the server off the path."""
    debians = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    found = shutil.which("initdb") or (debians and debians[-1])
    return Path(found).resolve().parent if found else None


class Postgres:
    def __init__(self, port):
        self.port = port
        self._address = ["-h", "127.0.0.1", "-p", str(port), "-U", "postgres"]

    def command(self, program, *arguments):
        return [postgres_programs() / program, *self._address, *map(str, arguments)]

    def run(self, sql):
        command = self.command("psql", "-XAtq", "-v", "ON_ERROR_STOP=1")
        environment = os.environ | {"PGCLIENTENCODING": "UTF8"}
        return subprocess.check_output(command, input=sql, encoding="utf-8", env=environment)

    def is_ready(self):
        return (
            subprocess.run(
                self.command("pg_isready", "-q", "-d", "postgres"), check=False
            ).returncode
            == 0
        )


@contextmanager
def running_postgres():
    # PostgreSQL refuses to run as root, and another user cannot reach pytest's folders.
    user = {"user": _NOBODY, "group": _NOBODY, "extra_groups": []} if os.getuid() == 0 else {}
    programs, port = postgres_programs(), _free_port()
    settings = ["listen_addresses=127.0.0.1", f"port={port}", "unix_socket_directories="]
    settings += ["wal_level=logical", "fsync=off", "timezone=UTC", "log_min_messages=fatal"]
    with tempfile.TemporaryDirectory() as folder:
        if user:
            os.chown(folder, _NOBODY, _NOBODY)
        create = ["-D", folder, "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "-N"]
        subprocess.check_output([programs / "initdb", *create], cwd=folder, **user)
        start = [programs / "postgres", "-D", folder, *(f"--{each}" for each in settings)]
        with subprocess.Popen(start, cwd=folder, **user) as server:
            try:
                database = Postgres(port)
                wait_until(database.is_ready)
                yield database
            finally:
                server.send_signal(signal.SIGQUIT)


@contextmanager
def capturing(database, folder):
    """Write the database's events to `typed.jsonl`, `bare.jsonl` and `flat.jsonl` in a folder.

    Yield a function that waits until an event holds some bytes.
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


def _free_port():
    """The system hands the ports from 32768 to clients, so one of those may be taken meanwhile."""
    for port in random.sample(range(20_000, 32_768), 100):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("No port is free.")
