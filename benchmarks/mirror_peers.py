"""The programs that `mirror.py` sets beside `headrace mirror`, and what a program's run costs."""

import os
import resource
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path

import duckdb
import psutil

from measuring import private_bytes

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support.servers.postgres import DEBEZIUM_ENGINE

SAMPLE_SECONDS, RUN_SECONDS_MAX = 0.1, 1200
PUBLICATION = "peers"
OFFLINE = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
DUCKDB_COPY = f"""
import sys, duckdb
extension, url, file = sys.argv[1:]
connection = duckdb.connect(config={OFFLINE})
connection.load_extension(extension)
connection.execute(f"COPY (FROM postgres_scan('{{url}}', 'public', 'orders')) TO '{{file}}'")
"""


@dataclass
class Cost:
    """What a process and its descendants took. The peak is of their private memory together."""

    seconds: float = 0
    cpu_by_part: Counter = field(default_factory=Counter)
    peak_by_part: Counter = field(default_factory=Counter)

    @property
    def cpu_seconds(self):
        return self.cpu_by_part.total()

    @property
    def peak_bytes(self):
        return self.peak_by_part.total()


def part_of(process):
    """Name a process by its module and role, or else by its program."""
    words = process.cmdline()
    if "--billiard-fork" in words:
        return f"{part_of(process.parent())}, pool"
    if "-m" in words:
        return " ".join(words[words.index("-m") + 1 :][:2])
    return next((Path(word).name for word in words if word.endswith(".py")), process.name())


@contextmanager
def sampling(pid):
    """Yield the `Cost` of a process and its descendants, which is whole when the block ends."""
    cost, parts, cpu, has_ended = Cost(), {}, {}, threading.Event()
    root, started = psutil.Process(pid), time.perf_counter()

    def sample():
        memory = Counter()
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.Error):
                if process.cmdline():  # One that is exiting has none, and keeps its name.
                    parts[process] = part_of(process)
                cpu[process] = sum(process.cpu_times()[:2])
                memory[parts.setdefault(process, "other")] += private_bytes(process)
        cost.peak_by_part = max(cost.peak_by_part, memory, key=Counter.total)

    def watch():
        while not has_ended.wait(SAMPLE_SECONDS):
            with suppress(psutil.Error):
                sample()

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield cost
    finally:
        cost.seconds = time.perf_counter() - started
        has_ended.set()
        watcher.join()
        for process, seconds in cpu.items():
            cost.cpu_by_part[parts[process]] += seconds


def run_measured(command, folder):
    """Run a command to its end, and return its `Cost`."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    with (
        open(folder / "log", "w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as process,
        sampling(process.pid) as cost,
    ):
        (limit := threading.Timer(RUN_SECONDS_MAX, process.terminate)).start()
        try:
            process.wait()
        finally:
            limit.cancel()
    if process.returncode:
        sys.exit(f"{command[0]} exited with {process.returncode}:\n{(folder / 'log').read_text()}")
    # Samples miss a process's last moments, and the kernel's sum misses those not waited for.
    waited_for = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    cost.cpu_by_part["between samples"] = max(0, waited_for - cost.cpu_seconds)
    return cost


def url_of(database):
    return f"postgresql://postgres@127.0.0.1:{database.port}/postgres"


def make_slots(database):
    database.run(f"CREATE PUBLICATION {PUBLICATION} FOR TABLE orders")
    for slot in ("debezium", "recvlogical"):
        database.run(f"SELECT pg_create_logical_replication_slot('{slot}', 'pgoutput')")


def recvlogical_command(database, end_lsn):
    flags = ["-d", "postgres", "--slot", "recvlogical", "--start", "--no-loop", "--endpos", end_lsn]
    flags += ["-o", "proto_version=1", "-o", f"publication_names={PUBLICATION}", "-f", os.devnull]
    return database.command("pg_recvlogical", *flags)


def debezium_command(database, changes, folder):
    """Fetch and compile it beforehand. It leaves out the schemas, which is its cheaper form."""
    settings = {
        "name": "benchmark",
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "offset.storage": "org.apache.kafka.connect.storage.MemoryOffsetBackingStore",
        "converter.schemas.enable": "false",
        "database.hostname": "127.0.0.1",
        "database.port": database.port,
        "database.user": "postgres",
        "database.password": "unused",
        "database.dbname": "postgres",
        "topic.prefix": "benchmark",
        "plugin.name": "pgoutput",
        "slot.name": "debezium",
        "publication.name": PUBLICATION,
        "publication.autocreate.mode": "disabled",
        "snapshot.mode": "no_data",
        "poll.interval.ms": 50,
    }
    (properties := folder / "properties").write_text(
        "".join(f"{name}={value}\n" for name, value in settings.items())
    )
    subprocess.run(["bash", DEBEZIUM_ENGINE / "fetch", folder / "classpath"], check=True)
    java = Path(os.environ["TRINO_JAVA"])
    classes = ["-cp", f"{folder}:{(folder / 'classpath').read_text()}"]
    source = Path(__file__).with_name("Drain.java")
    subprocess.run([java.with_name("javac"), *classes, "-d", folder, source], check=True)
    return [java, "-Xmx1g", *classes, "Drain", properties, str(changes)]


def duckdb_command(database, file):
    extension = extension_file("postgres_scanner")
    return [sys.executable, "-c", DUCKDB_COPY, extension, url_of(database), file]


def extension_file(name):
    return str(next(files(f"duckdb_extension_{name}").rglob(f"{name}.duckdb_extension")))


def connect_duckdb():
    """Return a DuckDB that reads both PostgreSQL and Delta."""
    connection = duckdb.connect(config=OFFLINE)
    for name in ("postgres_scanner", "delta"):
        connection.load_extension(extension_file(name))
    connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
    return connection
