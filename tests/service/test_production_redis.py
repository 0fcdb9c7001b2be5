"""Redis as it is run in production: failover, Sentinel, TLS, and a user with few rights."""

import re
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
from celery import Celery
from redis import ResponseError

import headrace
from headrace.cluster.core import names
from headrace.cluster.core.transport.connection import connect
from headrace.cluster.core.transport.redis_url import for_kombu
from support.cluster import write_config
from support.files import drop
from support.monitoring import Flower, program
from support.processes import wait_until
from support.readers import values
from support.servers.production import Servers
from support.tables import rows

GUIDE = Path(__file__).parents[2] / "docs" / "guides" / "redis.md"
RIGHTS = re.search(r"ACL SETUSER headrace on >PASSWORD (.*)", GUIDE.read_text())[1]


@pytest.fixture
def servers(tmp_path_factory):
    with Servers(tmp_path_factory.mktemp("servers")) as started:
        yield started


class Served:
    """`headrace up` on a given Redis, with one producer that lives as long."""

    def __init__(self, cli, landing, url, **top):
        options = {"settle_time": 0, "compact_min_files": 2}
        tables = {"t": {"landing": "landing", "options": options}}
        write_config(cli.folder, tables, **{"flower": {"enabled": False}} | top)
        cli.start("up", "--redis", url)
        wait_until(lambda: "Serving" in cli.stderr)
        self.client, self.landing = headrace.connect(url), landing
        self.path, self.rows = cli.folder / "lake" / "t", {}

    def check_writes(self):
        """A push and a file both reach the table, and the file needs beat."""
        key = len(self.rows)

        def push():
            with suppress(headrace.ServiceError, headrace.ReceiptLost):
                return self.client.upsert("t", rows([key], v="pushed")).wait(60)

        wait_until(push)
        drop(self.landing, f"{key}.jsonl", rows([key + 1], v="landed"))
        self.rows |= {key: "pushed", key + 1: "landed"}
        wait_until(lambda: values(self.path) == self.rows)


def test_all_parts_follow_a_failover_that_leaves_their_connections_on_the_replica(
    cli, landing, servers
):
    (old_port, old), (new_port, new) = servers.pair()
    address = servers.address(old_port)
    served = Served(cli, landing, f"redis://127.0.0.1:{address.server_address[1]}/0")
    served.check_writes()

    new.replicaof("NO", "ONE")
    address.target = new_port
    old.replicaof("127.0.0.1", new_port)

    served.check_writes()
    served.check_writes()


def test_all_parts_find_the_master_through_sentinel_and_follow_it(cli, landing, servers):
    (old_port, old), (_, new) = servers.pair(
        "requirepass secret1", "masterauth secret1", password="secret1"
    )
    watching = f"sentinel monitor lake 127.0.0.1 {old_port} 1", "sentinel auth-pass lake secret1"
    port, sentinel = servers.redis(
        *watching, "requirepass secret2", flags=["--sentinel"], password="secret2"
    )
    url = f"sentinel://:secret1@127.0.0.1:{port},127.0.0.1:{port}/lake/1?sentinel_password=secret2"
    served = Served(cli, landing, url, subscriptions={"s": {"tables": "t"}})
    served.check_writes()
    broker, options = for_kombu(url)
    with Celery(broker=broker, broker_transport_options=options, set_as_current=False) as app:
        # One worker only: another's late reply would use up the next question's limit.
        workers = app.control.inspect(pattern="group0-*", matcher="glob", limit=1, timeout=60)
        for answer in (workers.stats(), workers.conf(), workers.report()):  # As Flower asks.
            assert ("sentinel" in str(answer), "secret1" in str(answer)) == (True, False)
            assert "secret2" not in str(answer)

    def fail_over():
        with suppress(ResponseError):  # It has not heard from the replica yet.
            return sentinel.execute_command("SENTINEL FAILOVER lake")

    wait_until(fail_over)
    wait_until(lambda: new.info("replication")["role"] == "master")
    wait_until(lambda: sentinel.sentinel_get_master_addr_by_name("lake", True)[0][1] != old_port)
    old.shutdown(nosave=True, now=True)

    served.check_writes()
    assert connect(url).llen("s") > 0
    assert "group 0 is live" in cli("status", "--redis", url).stdout


def test_tls_with_the_rights_that_the_guide_lists_is_enough_for_everything(cli, landing, servers):
    key, certificate = cli.folder / "key.pem", cli.folder / "certificate.pem"
    request = "req -x509 -nodes -newkey rsa:2048 -subj /CN=t -addext subjectAltName=IP:127.0.0.1"
    command = [program("openssl"), *request.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    port, admin = servers.redis(
        "port 0",
        "tls-port {port}",
        f"tls-cert-file {certificate}",
        f"tls-key-file {key}",
        "tls-auth-clients no",
        f"user headrace on >secret {RIGHTS} ~s*",
        ssl=True,
        ssl_ca_certs=certificate,
    )
    untrusted = f"rediss://headrace:secret@127.0.0.1:{port}/0"
    url = f"{untrusted}?ssl_ca_certs={certificate}"
    assert "certificate verify failed" in cli.error("status", "--redis", untrusted)

    served = Served(cli, landing, url, flower={}, groups=2, subscriptions={"s": {"tables": "t"}})
    served.check_writes()
    plain = Celery(broker=for_kombu(url)[0], backend=for_kombu(url)[0], set_as_current=False)
    assert "accepted" in plain.send_task(names.DELETE, ["t", rows([9])]).get(60)
    cli("rebalance", "--empty", 0, "--redis", url)
    served.check_writes()
    flower = Flower(cli)
    wait_until(lambda: flower.metrics().get(("headrace_table_shards", "1", "t")) == 1)
    wait_until(lambda: admin.llen("s"))

    assert admin.acl_log() == []
    logs = "".join(log.read_text() for log in cli.folder.glob(".headrace/logs/*"))
    assert "secret" not in logs + cli.stderr


@pytest.mark.parametrize("lack", ["-info", "resetchannels", "-@scripting", "resetkeys"])
def test_a_user_who_lacks_a_right_is_refused_at_once_and_told_where_they_are_listed(
    cli, servers, lack
):
    port, _ = servers.redis(f"user headrace on >secret {RIGHTS} {lack}")
    url = f"redis://headrace:secret@127.0.0.1:{port}/0"

    said = cli.error("worker", "--redis", url)

    assert ("lacks a right" in said, "secret" in said) == (True, False)


def test_a_subscription_whose_queue_is_forbidden_names_the_right(cli, servers):
    port, _ = servers.redis(f"user headrace on >secret {RIGHTS}")
    url, subscriptions = f"redis://headrace:secret@127.0.0.1:{port}/0", {"search": {"tables": "t"}}
    write_config(cli.folder, {"t": {}}, flower={"enabled": False}, subscriptions=subscriptions)

    cli.start("up", "--redis", url)

    wait_until(lambda: "give it ~search*" in cli("status", "--redis", url).stdout)
