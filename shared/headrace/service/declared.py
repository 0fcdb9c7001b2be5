"""Running what a `headrace.toml` declares: the whole cluster, or only its beat or its feeds."""

import time
from functools import partial
from pathlib import Path

from headrace.cluster.core import settings
from headrace.cluster.core.connection import check_redis, reporting_outages
from headrace.cluster.registrar import Declared
from headrace.errors import HeadraceError, InvalidUsage
from headrace.service.config import Config, TableConfig, blaming, read_config
from headrace.service.processes import flower_environment, keep_running, part_for, sink_part
from headrace.service.reporter import Reporter
from headrace.service.running import required_url
from headrace.service.service import Service, serving, start_registrar
from headrace.service.stopping import StopRequest
from headrace.service.supervisor import Supervisor
from headrace.sources.landing.folder import LandingFolder, attach, check_apart, check_cleaning
from headrace.sources.landing.listing import Folder
from headrace.storage.storage import Storage, is_within
from headrace.table.admin import declare
from headrace.table.core.view import TableView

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
    config = read_config(file)
    state, redis_url = _state_dir(config, state_dir), redis_url or config.redis
    declared = _declared(config, state, reporter)
    if redis_url is not None:
        check_redis(redis_url)
    with Supervisor(state, reporter.note) as supervisor:
        flower = None
        if config.flower.enabled:
            flower = flower_environment(
                state, config.flower.address, config.flower.port, reporter.note
            )
        with serving(
            declared,
            redis_url,
            supervisor,
            state,
            reporter,
            groups=groups or config.groups,
            config=str(config.file.resolve()),
            flower=flower,
            sinks=config.sinks,
        ) as service:
            where = "" if redis_url else f" Redis's URL is in {state / settings.URL_FILE}."
            served = ", ".join(table.name for table in declared)
            reporter.note(f"Serving {served}.{where} Ctrl-C stops.")
            _supervise(service, stop, reporter)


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
    config = read_config(file)
    state = _state_dir(config, state_dir)
    declared, url = (
        _declared(config, state, reporter),
        required_url(redis_url or config.redis, state),
    )
    with Supervisor(None, reporter.note) as supervisor:
        with reporting_outages():
            registrar = start_registrar(
                url, declared, groups or config.groups, str(config.file.resolve()), reporter
            )
            service = Service(supervisor, url, registrar)
        supervisor.start(part_for("beat", url, state))
        _supervise(service, stop, reporter)


def run_feeds(
    file: str, reporter: Reporter, *, redis_url: str | None, state_dir: str | None
) -> None:
    """Publish the file's subscriptions until asked to stop."""
    config = read_config(file)
    if not config.sinks:
        raise InvalidUsage(
            f"{file} declares no subscription; add a section such as [subscriptions.search]."
        )
    state = _state_dir(config, state_dir)
    url = required_url(redis_url or config.redis, state)
    keep_running([sink_part(sink, url, state) for sink in config.sinks], reporter.note)


def _supervise(service: Service, stop: StopRequest, reporter: Reporter) -> None:
    told: set[str] = set()
    while not stop.is_set:
        failures = ((f"{name}: " if name else "", failure) for name, failure in service.supervise())
        messages = {prefix + failure.message for prefix, failure in failures if failure.times}
        for message in sorted(messages - told):
            reporter.note(f"Retrying: {message}")
        told = messages
        time.sleep(_TICK_SECONDS)


def _state_dir(config: Config, given: str | None) -> Path:
    default = config.file.parent / settings.DEFAULT_STATE_DIR
    return Path(given or config.state_dir or default).absolute()


def _declared(config: Config, state_dir: Path, reporter: Reporter) -> list[Declared]:
    """Find every mistake in the file before anything is created."""
    declared = []
    locations: dict[str, str] = {}
    for table in config.tables:
        with blaming(config.file, f"tables.{table.name}"):
            folders = [Folder.from_argument(folder, table.glob) for folder in table.landing]
            storage = Storage(table.path)
            check_apart([folder.storage for folder in folders], storage, Storage(state_dir))
            for other, location in locations.items():
                if is_within(location, storage.location) or is_within(storage.location, location):
                    raise InvalidUsage(
                        f"Its path overlaps that of {other}; give each its own folder."
                    )
            locations[table.name] = storage.location
            try:
                view, _ = declare.open_or_define(table.path, table.flags, sets_any_option=True)
                check_cleaning(
                    LandingFolder.of(view, folders), confirms_cleaning=_confirms_cleaning(table)
                )
            except InvalidUsage:
                raise
            except HeadraceError:  # The table's own trouble, which must stop no other.
                pass
        open_view = partial(_open, table, folders, reporter)
        declared.append(Declared(table.name, open_view, folders, table.flags.format))
    return declared


def _open(table: TableConfig, folders: list[Folder], reporter: Reporter) -> TableView:
    view, is_new = declare.open_or_define(table.path, table.flags, sets_any_option=True)
    view = declare.save(view, table.flags, is_new=is_new)
    reporter.attaching(landing := LandingFolder.of(view, folders))
    attach(landing, confirms_cleaning=_confirms_cleaning(table))
    return view


def _confirms_cleaning(table: TableConfig) -> bool:
    return "clean_source" in table.flags.options
