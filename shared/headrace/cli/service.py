"""The running service: Redis, the workers and beat, serving one registered table."""

import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from redis import Redis, RedisError

from headrace.cli import embedded_redis
from headrace.cli.output import note
from headrace.cli.supervisor import Part, Supervisor
from headrace.cluster import settings
from headrace.cluster.connection import connect
from headrace.cluster.registry import Failure, Registration, Registry
from headrace.errors import ServiceError

_REDIS_START_SECONDS = 60
_RENEW_SECONDS = 1
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class StopRequest:
    """Turns the signals that ask us to stop into a flag, so that none cuts a clean-up short."""

    def __init__(self) -> None:
        self.is_set = False
        for number in _STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._set)

    def _set(self, *signal_and_frame: object) -> None:
        self.is_set = True


class Service:
    def __init__(self, supervisor: Supervisor, redis: Redis, table: Registration) -> None:
        self.redis = redis
        self._supervisor, self._registry, self._table = supervisor, Registry(redis), table
        self._renewed = time.monotonic()
        self._outages = 0

    def tend(self) -> list[Failure]:
        """Restart what has died and renew the table's registration. Return what is failing."""
        self._supervisor.restart_dead_parts()
        try:
            if time.monotonic() - self._renewed > _RENEW_SECONDS:
                self._registry.register(self._table)
                self._renewed = time.monotonic()
            failures = list(self._registry.failures(self._table.name).values())
        except RedisError as error:
            self._outages += 1
            message = f"Redis is unreachable: {error}"
            # A restart takes a moment, so count only each second of an outage.
            return [Failure(message=message, is_transient=True, times=self._outages // 10)]
        self._outages = 0
        return failures


@contextmanager
def serving(
    table: Registration, redis_url: str | None, supervisor: Supervisor, state_dir: Path
) -> Iterator[Service]:
    is_embedded = redis_url is None
    if redis_url is None:
        server, redis_url = embedded_redis.prepare(state_dir)
        supervisor.start(server)
    redis = connect(redis_url)
    try:
        _wait_for(redis, supervisor)
    except ServiceError:
        if not is_embedded or (kept := embedded_redis.set_data_aside(state_dir)) is None:
            raise
        note(f"Redis cannot load its data, which is now in {kept}; starting it empty.")
        supervisor.stop([server])
        supervisor.start(server)
        _wait_for(redis, supervisor)
    registry = Registry(redis)
    if is_embedded:  # A run that was killed has left its table here.
        for earlier in registry.tables():
            registry.unregister(earlier.name)
    registry.register(table)

    environment = {settings.REDIS_VARIABLE: redis_url, settings.STATE_DIR_VARIABLE: str(state_dir)}
    # glibc gives each thread a heap of its own, and each would keep its largest buffers.
    environment["MALLOC_ARENA_MAX"] = os.environ.get("MALLOC_ARENA_MAX", "2")
    # -P keeps the working folder's files from being imported.
    python = [sys.executable, "-P", "-m"]
    parts = [
        Part("worker", [*python, "headrace_workers", "0"], environment),
        Part("maintenance", [*python, "headrace_workers", "maintenance"], environment),
        Part("beat", [*python, "headrace_scheduler"], environment),
    ]
    for part in parts:
        supervisor.start(part)
    try:
        yield Service(supervisor, redis, table)
    finally:
        with suppress(RedisError):
            registry.unregister(table.name)
        supervisor.stop(parts)


def _wait_for(redis: Redis, supervisor: Supervisor) -> None:
    deadline = time.monotonic() + _REDIS_START_SECONDS
    while True:
        try:
            redis.ping()
        except RedisError as error:
            if time.monotonic() > deadline:
                raise ServiceError(f"Redis did not start ({error}); see its log.") from None
            supervisor.restart_dead_parts()
            time.sleep(0.01)
        else:
            return
