"""The running service: Redis, the workers and beat, serving some registered tables."""

import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path

from redis import RedisError

from headrace.cluster.core import names
from headrace.cluster.core.leases import live_parts
from headrace.cluster.core.registry import Failure, Registry
from headrace.cluster.core.transport import settings
from headrace.cluster.core.transport.connection import (
    check_rights,
    connect,
    describe_outage,
    durability_warnings,
    reporting_outages,
)
from headrace.cluster.inbox.inbox import Inbox
from headrace.cluster.registrar import Declared, Registrar
from headrace.service.processes import beat_part, part_for
from headrace.service.reporter import Reporter, Troubles
from headrace.service.supervision import embedded_redis
from headrace.service.supervision.supervisor import ChildProcess, Supervisor

_RENEW_SECONDS = 1
_SILENT_RENEWALS_MAX = 5
# A run that lasts this long gets its maintenance anyway, for beat's surveys also feed the status.
SHORT_RUN_SECONDS = 10


class Service:
    """Running parts and registered tables, which stay so while `supervise` is called."""

    def __init__(
        self,
        supervisor: Supervisor,
        url: str,
        registrar: Registrar,
        reporter: Reporter,
        also: Callable[[], None] = lambda: None,
        start_maintenance: Callable[[], None] | None = None,
    ) -> None:
        """`also` is called after each renewal. `start_maintenance` is for a worker on demand."""
        self._supervisor, self.registrar, self._also = supervisor, registrar, also
        self.url, self._reporter, self._start_maintenance = url, reporter, start_maintenance
        self._redis = connect(url)
        self.parts: dict[str, list[ChildProcess]] = {}  # By kind.
        self._silent_renewals = 0  # Since beat last said that it is alive.
        self._started = self._renewed = time.monotonic()
        self._outages = 0
        self._unheeded = Troubles(reporter, "Not taken up")
        binary_redis = connect(url, as_text=False)
        inboxes = (Inbox(binary_redis, name) for name in registrar.names)
        self._first_pushes = [
            (inbox, last) for inbox in inboxes if (last := inbox.backlog().newest)
        ]

    def supervise(self) -> list[tuple[str | None, Failure]]:
        """Restart what has died and renew the registrations. Return what is failing, by table."""
        self._supervisor.restart_dead_parts()
        try:
            if time.monotonic() - self._renewed > _RENEW_SECONDS:
                self.registrar.renew()
                self._unheeded.update(self.registrar.unheeded)
                self._also()
                self._replace_frozen_beat()
                self._renewed = time.monotonic()
            if self.lacks_maintenance and (
                time.monotonic() - self._started > SHORT_RUN_SECONDS
                or self._redis.exists(names.MAINTENANCE_QUEUE)
            ):
                self.start_maintenance()
            failures = self.registrar.failures()
        except RedisError as error:
            self._outages += 1
            message = describe_outage(error)
            # A restart takes a moment, so only every tenth look counts as a failure.
            return [(None, Failure(message=message, is_transient=True, times=self._outages // 10))]
        self._outages = 0
        return list(failures)

    def declare(self, tables: Sequence[Declared], groups: int) -> None:
        """Serve these tables, from the next call of `supervise`."""
        self.registrar.declare(tables, groups)
        self._renewed = 0

    def set_parts(self, kind: str, wanted: Sequence[ChildProcess]) -> None:
        """Make these the parts of a kind. Those that already run as they should are left alone."""
        running = self.parts.get(kind, [])
        kept = [part for part in running if any(map(part.runs_as, wanted))]
        self._supervisor.stop([part for part in running if part not in kept])
        self.parts[kind] = kept
        for part in (part for part in wanted if not any(map(part.runs_as, running))):
            kept.append(part)
            self._supervisor.start(part)

    def _replace_frozen_beat(self) -> None:
        """Renewals are counted, not seconds, so that an outage of Redis is not held against it."""
        alive = {(part.host, part.pid) for part in live_parts(self._redis)}
        for beat in self.parts.get("beat", ()):
            is_alive = beat.process is None or (socket.gethostname(), beat.process.pid) in alive
            is_silent = not is_alive and time.monotonic() - beat.started > settings.lease_seconds()
            self._silent_renewals = self._silent_renewals + 1 if is_silent else 0
            if self._silent_renewals > _SILENT_RENEWALS_MAX:
                self._reporter.note("The beat process has stopped answering; replacing it.")
                self._supervisor.kill(beat)
                self._silent_renewals = 0

    @property
    def lacks_maintenance(self) -> bool:
        return self._start_maintenance is not None

    def start_maintenance(self) -> None:
        """Start the maintenance worker, unless it has been started."""
        start, self._start_maintenance = self._start_maintenance, None
        if start is not None:
            start()

    def has_first_pushes(self) -> bool:
        """Say whether any push that was waiting at the start still is."""
        with suppress(RedisError):
            oldest = ((inbox.backlog().oldest, last) for inbox, last in self._first_pushes)
            return any(entry is not None and entry <= last for entry, last in oldest)
        return True


@contextmanager
def serving(
    tables: Sequence[Declared],
    redis_url: str | None,
    supervisor: Supervisor,
    state_dir: Path,
    reporter: Reporter,
    *,
    groups: int | None,
    config: str | None = None,
    flower: Mapping[str, str] | None = None,
    rebalance_seconds: float | None = None,
    maintains_on_demand: bool = False,
) -> Iterator[Service]:
    """Start every part, and stop them after. `flower` is that part's environment, if wanted.

    On demand, the maintenance worker and beat's surveys start only once there is work for them.
    """
    url = redis_url or _start_embedded_redis(supervisor, state_dir, config, reporter)
    numbers = set(range(groups or 1))

    def start_late(role: str) -> None:
        parts.append(part_for(role, url, state_dir))
        supervisor.start(parts[-1])

    def start_missing_groups() -> None:
        for group in sorted(set(range(registrar.groups)) - numbers):  # The file asks for more.
            numbers.add(group)
            start_late(str(group))
        for group in sorted(registrar.groups_with_shards() - numbers):
            reporter.note(
                f"Also starting group {group}, for the shards that are there; "
                f"'headrace rebalance --groups {registrar.groups}' moves them."
            )
            numbers.add(group)
            start_late(str(group))

    with reporting_outages():
        registrar = start_registrar(url, tables, groups, config, reporter)
        on_demand = partial(start_late, "maintenance") if maintains_on_demand else None
        service = Service(supervisor, url, registrar, reporter, start_missing_groups, on_demand)
    parts = [part_for(str(number), url, state_dir) for number in sorted(numbers)]
    parts += [] if on_demand else [part_for("maintenance", url, state_dir)]
    beat = beat_part(url, state_dir, rebalance_seconds, on_demand=maintains_on_demand)
    parts += [part_for("flower", url, state_dir, flower)] if flower else []
    for part in parts:
        supervisor.start(part)
    try:
        service.set_parts("beat", [beat])
        start_missing_groups()
        yield service
    finally:
        supervisor.stop([*parts, *chain.from_iterable(service.parts.values())])
        with suppress(RedisError):
            registrar.stop()


def start_registrar(
    url: str, tables: Sequence[Declared], groups: int | None, config: str | None, reporter: Reporter
) -> Registrar:
    check_rights(url)
    redis = connect(url)
    for warning in durability_warnings(redis):
        reporter.note(f"Warning: {warning}")
    registrar = Registrar(redis, tables, groups or 1, config)
    for name in registrar.start():
        reporter.note(f"{name} is no longer declared, but is served until its pushes are written.")
    return registrar


def _start_embedded_redis(
    supervisor: Supervisor, state_dir: Path, config: str | None, reporter: Reporter
) -> str:
    url = embedded_redis.start(supervisor, state_dir, reporter.note)
    registry = Registry(connect(url))
    for earlier in registry.tables():
        # Only this state folder's earlier service can have left them.
        if config is None or earlier.config != config:
            registry.unregister(earlier.name)
    return url
