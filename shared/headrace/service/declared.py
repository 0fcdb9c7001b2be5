"""Running what a `headrace.toml` declares: the whole cluster, or its beat, feeds or readers."""

import time
from collections.abc import Callable

from headrace.cluster.core.transport import settings
from headrace.cluster.core.transport.connection import check_redis, connect, reporting_outages
from headrace.errors import InvalidUsage
from headrace.service.configuration.config import Config, read_sections, state_dir_of
from headrace.service.configuration.live_config import LiveConfig
from headrace.service.mirror_watch import MirrorWatch
from headrace.service.processes import (
    beat_part,
    flower_environment,
    keep_running,
    reader_part,
    sink_part,
)
from headrace.service.reporter import Reporter, Troubles
from headrace.service.running import required_url
from headrace.service.service import Service, serving, start_registrar
from headrace.service.supervision.stopping import StopRequest
from headrace.service.supervision.supervisor import Supervisor

_TICK_SECONDS = 0.25


def run_cluster(
    file: str,
    stop: StopRequest,
    reporter: Reporter,
    *,
    groups: int | None,
    redis_url: str | None,
    state_dir: str | None,
) -> None:
    """Serve the file's tables until asked to stop. The keywords override the file's settings."""
    live = LiveConfig(file, state_dir, reporter)
    config, state, redis_url = live.config, live.state_dir, redis_url or live.config.redis
    if redis_url is not None:
        check_redis(redis_url)
    with Supervisor(state, reporter.note) as supervisor:
        flower = None
        if config.flower.enabled:
            flower = flower_environment(
                state, config.flower.address, config.flower.port, reporter.note
            )
        watch = MirrorWatch(live.mirrors.values(), reporter)
        with serving(
            [*live.declared, *watch.declared],
            redis_url,
            supervisor,
            state,
            reporter,
            groups=groups or config.groups,
            config=str(config.file.resolve()),
            flower=flower,
            rebalance_seconds=config.rebalance_seconds,
        ) as service:

            def keep_parts() -> None:
                sinks = (sink_part(sink, service.url, state) for sink in live.sinks.values())
                service.set_parts("feeds", list(sinks))
                readers = (reader_part(each, service.url, state) for each in live.mirrors.values())
                service.set_parts("readers", list(readers))
                beat = beat_part(service.url, state, live.config.rebalance_seconds)
                service.set_parts("beat", [beat])

            where = "" if redis_url else f" Redis's URL is in {state / settings.URL_FILE}."
            keep_parts()
            reporter.note(
                f"Serving {', '.join([*live.tables, *live.mirrors])}.{where} Ctrl-C stops."
            )
            _supervise(service, live, watch, groups, keep_parts, stop, reporter)


def run_beat(
    file: str,
    stop: StopRequest,
    reporter: Reporter,
    *,
    groups: int | None,
    redis_url: str | None,
    state_dir: str | None,
) -> None:
    """Keep the file's tables registered and run beat, for workers that were started apart."""
    live = LiveConfig(file, state_dir, reporter)
    watch = MirrorWatch(live.mirrors.values(), reporter)
    config, tables = live.config, [*live.declared, *watch.declared]
    url = required_url(redis_url or config.redis, live.state_dir)
    with Supervisor(None, reporter.note) as supervisor:
        with reporting_outages():
            registrar = start_registrar(
                url, tables, groups or config.groups, str(config.file.resolve()), reporter
            )
            service = Service(supervisor, url, registrar, reporter)

        def keep_parts() -> None:
            beat = beat_part(url, live.state_dir, live.config.rebalance_seconds)
            service.set_parts("beat", [beat])

        keep_parts()
        _supervise(service, live, watch, groups, keep_parts, stop, reporter)


def run_feeds(
    file: str, reporter: Reporter, *, redis_url: str | None, state_dir: str | None
) -> None:
    """Publish the file's subscriptions until asked to stop."""
    config = _read_for(file, reporter, lambda config: config.sinks)
    if not config.sinks:
        raise InvalidUsage(
            f"{file} declares no subscription; add a section such as [subscriptions.search]."
        )
    state = state_dir_of(config, state_dir)
    url = required_url(redis_url or config.redis, state)
    keep_running([sink_part(sink, url, state) for sink in config.sinks], reporter.note)


def run_readers(
    file: str, reporter: Reporter, *, redis_url: str | None, state_dir: str | None
) -> None:
    """Read the file's sources, or stand by for their readers, until asked to stop."""
    config = _read_for(file, reporter, lambda config: config.mirrors)
    if not config.mirrors:
        raise InvalidUsage(f"{file} declares no source; add a section such as [sources.shop].")
    state = state_dir_of(config, state_dir)
    url = required_url(redis_url or config.redis, state)
    keep_running([reader_part(mirror, url, state) for mirror in config.mirrors], reporter.note)


def _read_for(file: str, reporter: Reporter, own: Callable[[Config], object]) -> Config:
    """Read the file for a part. A mistake stops that only if none of its own sections is sound."""
    if (config := read_sections(file)).mistakes and not own(config):
        raise InvalidUsage(" ".join(config.mistakes.values()))
    for mistake in config.mistakes.values():
        reporter.note(f"Not taken up: {mistake}")
    return config


def _supervise(
    service: Service,
    live: LiveConfig,
    watch: MirrorWatch,
    groups: int | None,
    keep_parts: Callable[[], None],
    stop: StopRequest,
    reporter: Reporter,
) -> None:
    troubles = Troubles(reporter)
    registrar, redis = service.registrar, connect(service.url)
    registrar.mistakes, registrar.sinks = list(live.mistakes.values()), list(live.sinks)
    while not stop.is_set:
        has_changed = live.follow()
        if watch.follow(redis, live.mirrors.values()) or has_changed:
            service.declare([*live.declared, *watch.declared], groups or live.config.groups or 1)
        if has_changed:
            registrar.mistakes, registrar.sinks = list(live.mistakes.values()), list(live.sinks)
            keep_parts()
        failures = ((f"{name}: " if name else "", failure) for name, failure in service.supervise())
        troubles.update(
            prefix + failure.message
            for prefix, failure in failures
            if failure.times and failure.message not in live.mistakes.values()
        )
        time.sleep(_TICK_SECONDS)
