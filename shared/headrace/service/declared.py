"""Running what a `headrace.toml` declares: the whole cluster, or its beat, feeds or readers."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from headrace.cluster.core.registry import Registration, Registry
from headrace.cluster.core.transport import settings
from headrace.cluster.core.transport.connection import check_redis, connect, reporting_outages
from headrace.errors import HeadraceError, InvalidUsage
from headrace.service.configuration.checking import check_tables
from headrace.service.configuration.config import read_config, read_sections
from headrace.service.configuration.live_config import LiveConfig, state_dir_of
from headrace.service.mirror_watch import MirrorWatch
from headrace.service.processes import (
    beat_part,
    flower_environment,
    keep_running,
    reader_part,
    sink_part,
)
from headrace.service.reporter import Reporter
from headrace.service.running import required_url, running_url
from headrace.service.service import Service, serving, start_registrar
from headrace.service.supervision.stopping import StopRequest
from headrace.service.supervision.supervisor import Supervisor

_TICK_SECONDS = 0.25


@dataclass(frozen=True, kw_only=True)
class ConfigReport:
    """What serving a file would do, by table."""

    changes: dict[str, list[str]]
    unchanged: list[str]
    warnings: dict[str, list[str]]
    mistakes: list[str]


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
                service.keep_running("feeds", list(sinks))
                readers = (reader_part(each, service.url, state) for each in live.mirrors.values())
                service.keep_running("readers", list(readers))
                beat = beat_part(service.url, state, live.config.rebalance_seconds)
                service.keep_running("beat", [beat])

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
            service.keep_running("beat", [beat])

        keep_parts()
        _supervise(service, live, watch, groups, keep_parts, stop, reporter)


def run_feeds(
    file: str, reporter: Reporter, *, redis_url: str | None, state_dir: str | None
) -> None:
    """Publish the file's subscriptions until asked to stop."""
    config = read_config(file)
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
    config = read_config(file)
    if not config.mirrors:
        raise InvalidUsage(f"{file} declares no source; add a section such as [sources.shop].")
    state = state_dir_of(config, state_dir)
    url = required_url(redis_url or config.redis, state)
    keep_running([reader_part(mirror, url, state) for mirror in config.mirrors], reporter.note)


def check_config(file: str, *, redis_url: str | None, state_dir: str | None) -> ConfigReport:
    """Compare the file with its tables, and with the cluster if that is running."""
    config = read_sections(file)
    state = state_dir_of(config, state_dir)
    served = []
    if url := running_url(redis_url or config.redis, state):
        with reporting_outages():
            served = _served_from(config.file.resolve(), Registry(connect(url)).tables())
    tables, mistakes = check_tables(config, state, {}, served)
    changes = {name: table.changes for name, table in tables.items() if table.changes}
    warnings = {name: table.warnings for name, table in tables.items() if table.warnings}
    for name, checked in tables.items():
        for problem in checked.input_problems():
            mistakes[f"{name} {problem}"] = f"{config.file}: tables.{name}: {problem}"
    known = list(tables)
    for mirror in config.mirrors:
        from headrace.sources.postgres.preview import preview

        try:
            found = preview(mirror)
        except HeadraceError as error:
            mistakes[f"sources.{mirror.name}"] = f"{config.file}: sources.{mirror.name}: {error}"
        else:
            known += found.tables
            mistakes |= {
                each: f"{config.file}: sources.{mirror.name}: {each}" for each in found.mistakes
            }
            changes |= found.changes
            warnings |= {mirror.name: found.warnings} if found.warnings else {}
    for table in served:
        sections = {f"tables.{table.name}", f"sources.{table.name.partition('.')[0]}"}
        if table.name not in known and sections.isdisjoint(mistakes):
            changes[table.name] = ["stop serving it, and keep its files"]
    return ConfigReport(
        changes=changes,
        unchanged=[name for name in known if name not in changes],
        warnings=warnings,
        mistakes=list(mistakes.values()),
    )


def _served_from(file: Path, tables: Sequence[Registration]) -> list[Registration]:
    """A file that declares none of them is taken for a draft of the one in its folder."""
    beside = [
        table for table in tables if table.config and Path(table.config).parent == file.parent
    ]
    return [table for table in beside if table.config == str(file)] or beside


def _supervise(
    service: Service,
    live: LiveConfig,
    watch: MirrorWatch,
    groups: int | None,
    keep_parts: Callable[[], None],
    stop: StopRequest,
    reporter: Reporter,
) -> None:
    told: set[str] = set()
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
        messages = {
            prefix + failure.message
            for prefix, failure in failures
            if failure.times and failure.message not in live.mistakes.values()
        }
        for message in sorted(messages - told):
            reporter.note(f"Retrying: {message}")
        told = messages
        time.sleep(_TICK_SECONDS)
