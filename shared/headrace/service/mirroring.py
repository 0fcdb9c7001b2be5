"""Running the service for one mirror, until it has caught up or is asked to stop."""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from redis import RedisError

from headrace.cluster.core import names
from headrace.cluster.core.sources import withdraw_source
from headrace.cluster.core.transport.connection import check_redis, connect
from headrace.errors import InvalidUsage, ServiceError
from headrace.service.mirror_watch import MirrorWatch
from headrace.service.processes import reader_part
from headrace.service.reporter import Reporter, Troubles
from headrace.service.service import Service, serving
from headrace.service.supervision.stopping import StopRequest
from headrace.service.supervision.supervisor import Supervisor
from headrace.sources.postgres.settings import Mirror, without_secrets
from headrace.sources.postgres.standalone import CatchUp, failures_of
from headrace.storage.storage import Storage, is_within
from headrace.table.core.result import WriteResult

_TICK_SECONDS = 0.1


@dataclass(frozen=True, kw_only=True)
class MirrorOutcome:
    """How a run ended."""

    results: dict[str, WriteResult]  # By table, what it has added.
    left_out: dict[str, str]
    failures: list[str]
    is_done: bool  # False if it was asked to stop first.


def run_mirror(
    mirror: Mirror,
    stop: StopRequest,
    reporter: Reporter,
    *,
    once: bool,
    groups: int | None,
    redis_url: str | None,
    state_dir: Path,
) -> MirrorOutcome:
    """Whatever is wrong with the source is raised before anything is created or started."""
    state = state_dir.absolute()
    if is_within(mirror.lake, Storage(state).location):
        raise InvalidUsage(f"The lake is within the state folder, {state}; keep them apart.")
    run = CatchUp(mirror)
    for warning in run.warnings:
        reporter.note(f"Warning: {warning}")
    if redis_url is not None:
        check_redis(redis_url)
    watch = MirrorWatch([mirror], reporter)
    with (
        Supervisor(state, reporter.note) as supervisor,
        serving(
            watch.declared,
            redis_url,
            supervisor,
            state,
            reporter,
            groups=groups,
            maintains_on_demand=once,
        ) as service,
    ):
        service.set_parts("readers", [reader_part(mirror, service.url, state)])
        ending = "" if once else " Ctrl-C stops."
        reporter.note(f"Mirroring {without_secrets(mirror.url)} into {mirror.lake}.{ending}")
        try:
            failures = _supervise(service, watch, mirror, run if once else None, stop, reporter)
        finally:
            reporter.stopping()
            service.set_parts("readers", [])
            with suppress(RedisError):
                withdraw_source(connect(service.url), mirror.name)
    return MirrorOutcome(
        results=run.finish(maintains=failures is not None),
        left_out=watch.status_of(mirror.name).left_out,
        failures=failures or [],
        is_done=failures is not None,
    )


def _supervise(
    service: Service,
    watch: MirrorWatch,
    mirror: Mirror,
    run: CatchUp | None,
    stop: StopRequest,
    reporter: Reporter,
) -> list[str] | None:
    """Return the tables' failures once the others have caught up, or None when asked to stop."""
    redis, troubles = connect(service.url), Troubles(reporter)
    while not stop.is_set:
        if watch.follow(redis, [mirror]):
            service.declare(watch.declared, service.registrar.groups)
        failures, lasting = service.supervise(), {}
        troubles.update(
            f"{name or 'Redis'}: {each.message}" for name, each in failures if each.times
        )
        for name, failure in failures if run else ():
            if failure.is_lasting and name is None:
                raise ServiceError(failure.message)
            if failure.is_lasting and name and failure.task == names.DRAIN:
                lasting[name.removeprefix(f"{mirror.name}.")] = failure.message
        if run and run.is_done(status := watch.status_of(mirror.name), but_for=lasting):
            return [*failures_of(status), *(f"{name}: {why}" for name, why in lasting.items())]
        time.sleep(_TICK_SECONDS if run else 2.5 * _TICK_SECONDS)
    return None
