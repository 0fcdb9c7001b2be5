"""The running service: Redis, the workers and beat, serving some registered tables."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from redis import RedisError

from headrace.cluster.core import names
from headrace.cluster.core.connection import connect, durability_warnings, reporting_outages
from headrace.cluster.core.registry import Failure, Registry
from headrace.cluster.core.settings import ON_DEMAND_VARIABLE
from headrace.cluster.core.sinks import Sink
from headrace.cluster.inbox.inbox import Inbox
from headrace.cluster.registrar import Declared, Registrar
from headrace.service import embedded_redis
from headrace.service.processes import part_for, sink_part
from headrace.service.reporter import Reporter
from headrace.service.supervisor import Supervisor

_RENEW_SECONDS = 1
# A run that lasts this long gets its maintenance anyway, for beat's surveys also feed the status.
SHORT_RUN_SECONDS = 10


class Service:
    """Running parts and registered tables, which stay so while `supervise` is called."""

    def __init__(
        self,
        supervisor: Supervisor,
        url: str,
        registrar: Registrar,
        also: Callable[[], None] = lambda: None,
        start_maintenance: Callable[[], None] | None = None,
    ) -> None:
        """`also` is called after each renewal. `start_maintenance` is for a worker on demand."""
        self._supervisor, self._registrar, self._also = supervisor, registrar, also
        self._redis, self._start_maintenance = connect(url), start_maintenance
        self._started = self._renewed = time.monotonic()
        self._outages = 0
        inboxes = (Inbox(connect(url, as_text=False), name) for name in registrar.names)
        self._first_pushes = [
            (inbox, last) for inbox in inboxes if (last := inbox.backlog().newest)
        ]

    def supervise(self) -> list[tuple[str | None, Failure]]:
        """Restart what has died and renew the registrations. Return what is failing, by table."""
        self._supervisor.restart_dead_parts()
        try:
            if time.monotonic() - self._renewed > _RENEW_SECONDS:
                self._registrar.renew()
                self._also()
                self._renewed = time.monotonic()
            if self.lacks_maintenance and (
                time.monotonic() - self._started > SHORT_RUN_SECONDS
                or self._redis.exists(names.MAINTENANCE_QUEUE)
            ):
                self.start_maintenance()
            failures = self._registrar.failures()
        except RedisError as error:
            self._outages += 1
            message = f"Redis is unreachable: {error}"
            # A restart takes a moment, so only every tenth look counts as a failure.
            return [(None, Failure(message=message, is_transient=True, times=self._outages // 10))]
        self._outages = 0
        return list(failures)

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
    sinks: Sequence[Sink] = (),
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

    def start_stranded_groups() -> None:
        for group in sorted(registrar.groups_with_shards() - numbers):
            reporter.note(
                f"Also starting group {group}, for the shards that are there; "
                f"'headrace rebalance --groups {groups or 1}' moves them."
            )
            numbers.add(group)
            start_late(str(group))

    with reporting_outages():
        registrar = start_registrar(url, tables, groups, config, reporter)
        on_demand = partial(start_late, "maintenance") if maintains_on_demand else None
        service = Service(supervisor, url, registrar, start_stranded_groups, on_demand)
    parts = [part_for(str(number), url, state_dir) for number in sorted(numbers)]
    parts += [] if on_demand else [part_for("maintenance", url, state_dir)]
    parts += [part_for("beat", url, state_dir, {ON_DEMAND_VARIABLE: "1"} if on_demand else {})]
    parts += [part_for("flower", url, state_dir, flower)] if flower else []
    parts += [sink_part(sink, url, state_dir) for sink in sinks]
    for part in parts:
        supervisor.start(part)
    try:
        start_stranded_groups()
        yield service
    finally:
        supervisor.stop(parts)
        with suppress(RedisError):
            registrar.stop()


def start_registrar(
    url: str, tables: Sequence[Declared], groups: int | None, config: str | None, reporter: Reporter
) -> Registrar:
    redis = connect(url)
    for warning in durability_warnings(redis):
        reporter.note(f"Warning: {warning}")
    registrar = Registrar(redis, tables, groups or 1, config)
    for name in registrar.start():
        reporter.note(
            f"{name} is no longer declared, but is served until a restart, for its waiting pushes."
        )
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
