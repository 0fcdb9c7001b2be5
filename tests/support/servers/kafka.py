"""A Kafka broker and a schema registry of the tests' own, on loopback."""

import json
import os
import shutil
import subprocess
import urllib.request
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient

from support.engines import QUICK_START
from support.processes import free_port, wait_until

FETCH = Path(__file__).parent.with_name("kafka_server") / "fetch"
USER, PASSWORD = "ann", "hunter2secret"
QUIET = {"log_level": 0, "enable.metrics.push": False}

_SETTINGS = """
process.roles=broker,controller
node.id=1
controller.quorum.voters=1@127.0.0.1:{controller}
controller.listener.names=CONTROLLER
listeners=PLAINTEXT://127.0.0.1:{port},SASL_SSL://127.0.0.1:{secure},\
CONTROLLER://127.0.0.1:{controller}
listener.security.protocol.map=PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL,CONTROLLER:PLAINTEXT
log.dirs={folder}/data
auto.create.topics.enable=false
offsets.topic.replication.factor=1
offsets.topic.num.partitions=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
transaction.state.log.num.partitions=1
broker.session.timeout.ms=3000
broker.heartbeat.interval.ms=500
log.cleaner.backoff.ms=200
log.cleaner.dedupe.buffer.size=8000000
sasl.enabled.mechanisms=PLAIN
listener.name.sasl_ssl.plain.sasl.jaas.config=\
org.apache.kafka.common.security.plain.PlainLoginModule required user_{user}="{password}";
ssl.keystore.type=PEM
ssl.keystore.location={folder}/broker.pem
"""
_CERTIFICATE = (
    "req -x509 -newkey rsa:2048 -nodes -subj /CN=kafka -addext subjectAltName=IP:127.0.0.1"
)


def can_run_kafka():
    return all(map(shutil.which, ("java", "mvn", "openssl")))


def fetch_programs(folder):
    subprocess.run(["bash", FETCH, folder], check=True, capture_output=True)
    return Path(folder)


class Kafka:
    """One node. Its second port wants TLS and a password."""

    def __init__(self, programs, folder, java_flags):
        self.folder, self._server = folder, None
        self.port, self.secure_port, controller = free_port(), free_port(), free_port()
        self.address, self.certificate = f"127.0.0.1:{self.port}", folder / "broker.crt"
        files = ["-keyout", folder / "broker.key", "-out", self.certificate]
        subprocess.run(["openssl", *_CERTIFICATE.split(), *files], check=True, capture_output=True)
        (folder / "broker.pem").write_text(files[1].read_text() + self.certificate.read_text())
        ports = {"port": self.port, "secure": self.secure_port, "controller": controller}
        self._settings = folder / "server.properties"
        self._settings.write_text(
            _SETTINGS.format(folder=folder, user=USER, password=PASSWORD, **ports)
        )
        self._java = ["java", *java_flags, "-Xmx1g", "-cp", (programs / "classpath").read_text()]
        formatting = ["format", "-t", uuid.uuid4().hex[:21] + "A", "-c", self._settings]
        subprocess.check_output([*self._java, "kafka.tools.StorageTool", *formatting], stderr=-2)
        self.admin = AdminClient(self.client_settings())

    def client_settings(self, **more):
        return {"bootstrap.servers": self.address, "reconnect.backoff.max.ms": 200, **QUIET, **more}

    def start(self):
        with open(self.folder / "log", "a") as log:
            command = [*self._java, "kafka.Kafka", self._settings]
            self._server = subprocess.Popen(command, stdout=log, stderr=log)
        wait_until(self._is_ready, 120)

    def kill(self):
        self._server.kill()
        self._server.wait()

    def _is_ready(self):
        assert self._server.poll() is None, (self.folder / "log").read_text()[-5000:]
        with suppress(KafkaException):
            found = self.admin.list_topics(timeout=0.5)
            leaders = (p.leader for t in found.topics.values() for p in t.partitions.values())
            return found.brokers and all(leader == 1 for leader in leaders)


@contextmanager
def running_kafka(programs, folder, java_flags=QUICK_START):
    server = Kafka(programs, Path(folder), java_flags)
    try:
        server.start()
        yield server
    finally:
        server.kill()


class Registry:
    """Apicurio's registry, through its copy of Confluent's interface."""

    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}/apis/ccompat/v6"

    def register(self, schema, kind="AVRO", subject=None, references=()):
        """Return the header of the messages that have this schema."""
        text = schema if isinstance(schema, str) else json.dumps(schema)
        body = {"schema": text, "schemaType": kind, "references": references}
        request = urllib.request.Request(
            f"{self.url}/subjects/{subject or uuid.uuid4().hex}/versions",
            json.dumps(body).encode(),
            {"Content-Type": "application/vnd.schemaregistry.v1+json"},
        )
        with urllib.request.urlopen(request, timeout=60) as response:
            return b"\0" + json.load(response)["id"].to_bytes(4)

    def is_ready(self):
        with suppress(OSError), urllib.request.urlopen(f"{self.url}/subjects", timeout=5):
            return True


@contextmanager
def running_registry(programs, folder):
    registry = Registry(port := free_port())
    (program,) = (programs / "registry").glob("*-runner.jar")
    flags = ["-Dquarkus.http.host=127.0.0.1", f"-Dquarkus.http.port={port}", "-Xmx512m"]
    with open(Path(folder) / "log", "w") as log:
        server = subprocess.Popen(
            ["java", *QUICK_START, *flags, f"-Djava.io.tmpdir={folder}", "-jar", program],
            cwd=folder,
            stdout=log,
            stderr=log,
            env=os.environ | {"ENABLE_SENTRY": "false"},
        )
    try:
        wait_until(lambda: server.poll() is not None or registry.is_ready(), 120)
        assert server.poll() is None, (Path(folder) / "log").read_text()[-5000:]
        yield registry
    finally:
        server.kill()
        server.wait()
