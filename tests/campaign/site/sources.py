"""PostgreSQL and Kafka, each on a host of its own."""

import os
import subprocess
import uuid
from contextlib import suppress

import psycopg
from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient

from support.engines import QUICK_START
from support.processes import wait_until
from support.servers.kafka import QUIET
from support.servers.postgres import postgres_programs

_NOBODY = 65534
_AS_NOBODY = f"setpriv --reuid {_NOBODY} --regid {_NOBODY} --clear-groups".split()
_POSTGRES = (
    "-D data --listen_addresses=* --unix_socket_directories= --wal_level=logical --fsync=off "
    "--shared_buffers=16MB --max_wal_senders=40 --max_replication_slots=40"
)
_KAFKA = """
process.roles=broker,controller
node.id=1
controller.quorum.voters=1@127.0.0.1:9093
controller.listener.names=CONTROLLER
listeners=PLAINTEXT://{address}:9092,CONTROLLER://127.0.0.1:9093
log.dirs=data
offsets.topic.replication.factor=1
offsets.topic.num.partitions=1
broker.session.timeout.ms=3000
broker.heartbeat.interval.ms=500
log.cleaner.enable=false
"""


class Database:
    def __init__(self, site):
        self.host, programs = site.host("postgres", has_clock=False), postgres_programs()
        self.url = f"postgresql://postgres@{self.host.address}/postgres"
        os.chown(folder := self.host.disk.path, _NOBODY, _NOBODY)
        creating = [programs / "initdb", "-Ddata", "-Upostgres", "-Atrust", "-EUTF8", "-N"]
        subprocess.check_output([*_AS_NOBODY, *creating, "--no-locale"], cwd=folder)
        (folder / "data/pg_hba.conf").write_text("host all all all trust\n")

        def command():
            # Its process ids begin again with each boot, so it cannot tell that this is stale.
            (folder / "data/postmaster.pid").unlink(missing_ok=True)
            return [*_AS_NOBODY, programs / "postgres", *_POSTGRES.split()]

        self.host.run(command)

    def connect(self):
        return psycopg.connect(self.url, autocommit=True, connect_timeout=2, tcp_user_timeout=3000)

    def query(self, sql):
        """Return None if the server cannot answer just now."""
        with suppress(psycopg.OperationalError), self.connect() as connection:
            answer = connection.execute(sql)
            return answer.fetchall() if answer.description else []

    def insist(self, sql):
        return wait_until(lambda: (rows := self.query(sql)) is not None and [rows])[0]

    def is_ready(self):
        return self.query("SELECT 1")


class Broker:
    def __init__(self, site, programs):
        self.host = host = site.host("kafka", has_clock=False)
        self.address = f"{host.address}:9092"
        self.settings = {"bootstrap.servers": self.address, "reconnect.backoff.max.ms": 200} | QUIET
        (host.disk.path / "kafka.properties").write_text(_KAFKA.format(address=host.address))
        classes = (programs / "classpath").read_text()
        java = ["java", *QUICK_START, "-XX:-UsePerfData", "-Xmx512m", "-cp", classes]
        formatting = f"kafka.tools.StorageTool format -t {uuid.uuid4().hex[:21]}A -c".split()
        subprocess.check_output(
            [*java, *formatting, "kafka.properties"], cwd=host.disk.path, stderr=subprocess.STDOUT
        )
        host.run([*java, "kafka.Kafka", "kafka.properties"])
        self.admin = AdminClient(self.settings)

    def is_ready(self):
        with suppress(KafkaException):
            found = self.admin.list_topics(timeout=0.5)
            leaders = (p.leader for t in found.topics.values() for p in t.partitions.values())
            return found.brokers and all(leader == 1 for leader in leaders)
