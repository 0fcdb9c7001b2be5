"""The compose file, validated by Docker's own tool, and its commands run as processes."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from support.processes import wait_until
from support.readers import values

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, ["docker-compose", "redis-server", "redis-cli"])),
    reason="docker-compose, redis-server and redis-cli must be on PATH.",
)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


def read_services(**passwords):
    command = ["docker-compose", "--env-file", os.devnull, "config", "--format", "json"]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | passwords, capture_output=True, text=True
    )
    return json.loads(done.stdout)["services"] if done.returncode == 0 else None


def test_it_needs_passwords_publishes_only_on_loopback_and_does_not_run_as_root():
    services = read_services(REDIS_PASSWORD="a", FLOWER_PASSWORD="b")

    assert read_services(REDIS_PASSWORD="", FLOWER_PASSWORD="b") is None
    assert {port["host_ip"] for s in services.values() for port in s.get("ports", [])} == {
        "127.0.0.1"
    }
    assert "\nUSER headrace\n" in (ROOT / "Dockerfile").read_text()


def test_its_commands_make_a_healthy_cluster_that_takes_the_example_producer(cli, monkeypatch):
    services = read_services(REDIS_PASSWORD="one", FLOWER_PASSWORD="two")
    redis, port = services.pop("redis"), free_port()
    on_loopback = {"0.0.0.0": "127.0.0.1", "5555": free_port()}
    shutil.copy(services["beat"]["volumes"][1]["source"], cli.folder)
    server = subprocess.Popen(
        [*redis["command"], "--bind", "127.0.0.1", "--port", port],
        cwd=cli.folder,
        stdout=subprocess.DEVNULL,
    )

    def passes(command, service):
        environment = os.environ | service["environment"]
        return subprocess.run(command, env=environment, capture_output=True).returncode == 0

    def is_healthy(service):
        return passes([sys.executable, "-m", *service["healthcheck"]["test"][1:]], service)

    try:
        _, program, *check = redis["healthcheck"]["test"]
        wait_until(lambda: passes([program, "-h", "127.0.0.1", "-p", port, *check], redis))
        for service in services.values():
            url = service["environment"]["HEADRACE_REDIS_URL"].replace(
                "redis:6379", f"127.0.0.1:{port}"
            )
            service["environment"]["HEADRACE_REDIS_URL"] = url
        assert not is_healthy(services["beat"])
        for name, service in services.items():
            for variable, value in (service["environment"] | {"HEADRACE_STATE_DIR": name}).items():
                monkeypatch.setenv(variable, value)
            cli.start(*(on_loopback.get(word, word) for word in service["command"]))
        for service in services.values():
            wait_until(lambda service=service: is_healthy(service))

        subprocess.run(
            [sys.executable, ROOT / "examples/cluster/producer.py"], check=True, timeout=120
        )

        assert len(values(cli.folder / "lake" / "orders", "status")) == 99
        assert [group["shards"] for group in cli.json("status")["groups"]] == [3, 2]
        assert "Warning" not in cli.stderr
    finally:
        server.kill()
        server.wait()
