"""The service's processes: how each is started, and running or checking on one alone."""

import json
import os
import secrets
import socket
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from headrace.cluster.core.leases import live_parts
from headrace.cluster.core.sinks import Sink
from headrace.cluster.core.transport import settings
from headrace.cluster.core.transport.connection import check_rights, connect, reporting_outages
from headrace.errors import ServiceError
from headrace.service.running import required_url
from headrace.service.supervision.embedded_redis import is_free, write_private
from headrace.service.supervision.stopping import StopRequest
from headrace.service.supervision.supervisor import ChildProcess, Supervisor
from headrace.sources.postgres.settings import Mirror

_FLOWER_PORT = 5555


def part_for(
    role: str, url: str, state_dir: Path, more: Mapping[str, str] | None = None
) -> ChildProcess:
    """The role is a group's number, standby, maintenance, beat, flower, feed or reader."""
    settings.lease_seconds()  # A mistake in it is better reported here than in a log.
    environment = {settings.REDIS_VARIABLE: url, settings.STATE_DIR_VARIABLE: str(state_dir)}
    module = ["headrace_scheduler"] if role == "beat" else ["headrace_workers", role]
    # -P keeps the working folder's files from being imported.
    command = [sys.executable, "-P", "-m", *module]
    return ChildProcess(
        f"group{role}" if role.isdigit() else role, command, {**environment, **(more or {})}
    )


def beat_part(
    url: str, state_dir: Path, rebalance_seconds: float | None, *, on_demand: bool = False
) -> ChildProcess:
    more = {settings.ON_DEMAND_VARIABLE: "1"} if on_demand else {}
    more |= {settings.REBALANCE_VARIABLE: str(rebalance_seconds)} if rebalance_seconds else {}
    return part_for("beat", url, state_dir, more)


def sink_part(sink: Sink, url: str, state_dir: Path) -> ChildProcess:
    part = part_for("feed", url, state_dir, {settings.SINK_VARIABLE: json.dumps(vars(sink))})
    return replace(part, name=f"feed-{sink.name}")


def reader_part(mirror: Mirror, url: str, state_dir: Path) -> ChildProcess:
    part = part_for("reader", url, state_dir, {settings.MIRROR_VARIABLE: mirror.to_json()})
    return replace(part, name=f"reader-{mirror.name}")


def flower_environment(
    state_dir: Path, address: str | None, port: int | None, report: Callable[[str], None]
) -> dict[str, str]:
    """Choose Flower's port and password, and tell the user where it is."""
    address = address or "127.0.0.1"
    if port is None:
        port = next(
            (p for p in range(_FLOWER_PORT, _FLOWER_PORT + 20) if is_free(address, p)), _FLOWER_PORT
        )
    if not is_free(address, port):
        raise ServiceError(
            f"Flower cannot listen on {address}:{port}; choose another address or port."
        )
    source: object = settings.FLOWER_PASSWORD_VARIABLE
    if not (password := os.environ.get(settings.FLOWER_PASSWORD_VARIABLE)):
        source = file = state_dir / "flower-password"
        state_dir.mkdir(0o700, parents=True, exist_ok=True)
        if not file.exists() or not file.read_text().strip():
            write_private(file, secrets.token_urlsafe(18))
        password = file.read_text().strip()
    report(
        f"Flower is at http://{address}:{port}, for the user {settings.FLOWER_USER} with the "
        f"password in {source}. Prometheus metrics are at /metrics."
    )
    return {
        settings.FLOWER_ADDRESS_VARIABLE: f"{address}:{port}",
        settings.FLOWER_PASSWORD_VARIABLE: password,
    }


def run_worker(
    role: str, redis_url: str | None, state_dir: Path, report: Callable[[str], None]
) -> None:
    """Run one worker until asked to stop. Its role is a group's number, standby or maintenance."""
    state = state_dir.absolute()
    with reporting_outages():
        check_rights(url := required_url(redis_url, state))
    keep_running([part_for(role, url, state)], report)


def run_flower(
    address: str | None,
    port: int | None,
    redis_url: str | None,
    state_dir: Path,
    report: Callable[[str], None],
) -> None:
    state = state_dir.absolute()
    url = required_url(redis_url, state)
    environment = flower_environment(state, address, port, report)
    keep_running([part_for("flower", url, state, environment)], report)


def live_roles(role: str | None, redis_url: str | None, state_dir: Path) -> list[str]:
    """Return the roles of this machine's live parts: all, or those of one kind, such as worker."""
    with reporting_outages():
        parts = live_parts(connect(required_url(redis_url, state_dir)))
    wanted = ("group", "standby", "maintenance") if role == "worker" else (role,)
    here = (part.role for part in parts if part.host == socket.gethostname())
    return [found for found in here if role is None or found in wanted]


def keep_running(parts: Sequence[ChildProcess], report: Callable[[str], None]) -> None:
    stop = StopRequest()
    with Supervisor(None, report) as supervisor:
        for part in parts:
            supervisor.start(part)
        while not stop.is_set:
            supervisor.restart_dead_parts()
            time.sleep(0.1)
